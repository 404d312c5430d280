//! The output head and the loss of distillation, without ever holding all the student's logits or the teacher's.
//!
//! Hinton et al., 2015, "Distilling the Knowledge in a Neural Network".

use hasten_torch::{autocast_dtype, operator, with_autocast, with_grad, without_autocast};

use super::head_loss::{Chunk, ChunkLoss, HeadLoss, HeadOptions, MIN_LOG_PROBABILITY};
use crate::{DType, Result, Tensor};

/// A token's loss is `kd_ratio * temperature² * KL(teacher ‖ student) + (1 - kd_ratio) * cross_entropy`.
#[derive(Clone, Copy, Debug)]
pub struct Distillation {
    /// Divides both models' logits in the divergence.
    pub temperature: f64,
    /// The divergence's share of the loss.
    pub kd_ratio: f64,
}

/// Sums over the tokens.
pub struct DistillationLoss {
    /// The only one with a gradient.
    pub loss: Tensor,
    /// `KL(teacher ‖ student)` at the temperature.
    pub divergence: Tensor,
    /// With the targets.
    pub cross_entropy: Tensor,
}

/// One chunk's `[rows, 1]` terms.
struct Terms {
    divergence: Tensor,
    cross_entropy: Tensor,
}

impl Distillation {
    /// The loss of a student whose head is as for [`head_cross_entropy`](super::head_cross_entropy).
    ///
    /// `teacher_logits` gives the logits of so many tokens from a start. Where the two tables are padded to different
    /// sizes, the teacher's extra classes are left out, and the student's have no probability in the teacher.
    pub fn of_head(
        self,
        hidden_states: &Tensor,
        weight: &Tensor,
        targets: &Tensor,
        options: &HeadOptions,
        teacher_logits: impl Fn(usize, usize) -> Result<Tensor>,
    ) -> Result<DistillationLoss> {
        let device = hidden_states.device();
        let autocast = autocast_dtype(device)?;
        let head = HeadLoss::new(hidden_states, weight, targets, options)?;
        let mut terms = Vec::new();
        let loss_of = |Chunk { start, logits, targets }| {
            let teacher = with_autocast(device, autocast, || teacher_logits(start, targets.numel()))?;
            let (log_probs, capped) = head.log_probabilities(&logits)?;
            drop(logits);
            let (of_chunk, soft_log_probs, teacher_probs) = self.terms(&log_probs, teacher, &targets)?;
            let losses = self.mix(&of_chunk)?;
            terms.push(of_chunk);
            let mut grad_logits = None;
            if head.wants_gradients() {
                grad_logits = Some(self.gradient(&log_probs, &soft_log_probs, &teacher_probs, &targets)?);
            }
            Ok(ChunkLoss { losses, grad_logits, capped })
        };
        let computed = with_grad(false, || without_autocast(device, || head.in_chunks(loss_of)))?;
        let (is_counted, _) = head.mask_and_targets()?;
        DistillationLoss::new(head.attach_sum(computed)?, &terms, &is_counted)
    }

    /// The same loss for a student that has already made all its logits. No target may be ignored.
    pub fn of_logits(self, logits: &Tensor, teacher_logits: Tensor, targets: &Tensor) -> Result<DistillationLoss> {
        without_autocast(logits.device(), || {
            let log_probs = logits.to_dtype(DType::F32)?.log_softmax(1)?;
            let (terms, ..) = self.terms(&log_probs, teacher_logits, &targets.unsqueeze(1)?)?;
            let is_counted = terms.divergence.ones_like()?;
            DistillationLoss::new(self.mix(&terms)?.sum()?, &[terms], &is_counted)
        })
    }

    /// Also gives the student's log-probabilities and the teacher's probabilities, both at the temperature.
    fn terms(self, log_probs: &Tensor, teacher_logits: Tensor, targets: &Tensor) -> Result<(Terms, Tensor, Tensor)> {
        let classes = log_probs.shape()[1].min(teacher_logits.shape()[1]);
        let teacher_log_probs =
            self.soften(&teacher_logits.narrow(1, 0, classes)?.to(log_probs.device(), DType::F32)?)?;
        drop(teacher_logits);
        operator!("aten::clamp_min_", teacher_log_probs, MIN_LOG_PROBABILITY)?;
        let teacher_probs = teacher_log_probs.exp()?;
        let soft_log_probs = if self.is_softened() { self.soften(log_probs)? } else { log_probs.clone() };
        let log_ratios = teacher_log_probs.sub(&soft_log_probs.narrow(1, 0, classes)?)?;
        drop(teacher_log_probs);
        let terms = Terms {
            divergence: log_ratios.mul(&teacher_probs)?.sum_over(&[1], true)?,
            cross_entropy: log_probs.gather(1, targets)?.scale(-1.0)?,
        };
        Ok((terms, soft_log_probs, teacher_probs))
    }

    fn is_softened(self) -> bool {
        self.temperature.to_bits() != 1_f64.to_bits()
    }

    fn soften(self, logits: &Tensor) -> Result<Tensor> {
        if self.is_softened() { logits.scale(self.temperature.recip())?.log_softmax(1) } else { logits.log_softmax(1) }
    }

    fn mix(self, terms: &Terms) -> Result<Tensor> {
        let divergence = terms.divergence.scale(self.kd_ratio * self.temperature.powi(2))?;
        divergence.add(&terms.cross_entropy.scale(1.0 - self.kd_ratio)?)
    }

    /// The logits' gradient: `kd_ratio * temperature * (soft - teacher) + (1 - kd_ratio) * (probs - one_hot)`.
    fn gradient(
        self,
        log_probs: &Tensor,
        soft_log_probs: &Tensor,
        teacher_probs: &Tensor,
        targets: &Tensor,
    ) -> Result<Tensor> {
        let probabilities = |log_probs: &Tensor| {
            let probs = operator!("aten::clamp_min", log_probs, MIN_LOG_PROBABILITY)?.remove(0);
            probs.exp_()?;
            Ok::<_, crate::Error>(probs)
        };
        let soft_factor = self.kd_ratio * self.temperature;
        let hard_factor = 1.0 - self.kd_ratio;
        let gradient = probabilities(soft_log_probs)?;
        if self.is_softened() {
            gradient.scale_(soft_factor)?;
            operator!("aten::add_.Tensor", gradient, probabilities(log_probs)?, hard_factor)?;
        }
        let shared_classes = gradient.narrow(1, 0, teacher_probs.shape()[1])?;
        operator!("aten::add_.Tensor", shared_classes, teacher_probs, -soft_factor)?;
        gradient.scatter_add_(
            1,
            targets,
            &Tensor::full(&targets.shape(), -hard_factor, DType::F32, targets.device())?,
        )?;
        Ok(gradient)
    }
}

impl DistillationLoss {
    fn new(loss: Tensor, chunks: &[Terms], is_counted: &Tensor) -> Result<Self> {
        let sum = |term: fn(&Terms) -> &Tensor| {
            let parts: Vec<Tensor> = chunks.iter().map(|terms| term(terms).clone()).collect();
            with_grad(false, || Tensor::cat(&parts, 0)?.mul(is_counted)?.sum())
        };
        Ok(Self {
            loss,
            divergence: sum(|terms| &terms.divergence)?,
            cross_entropy: sum(|terms| &terms.cross_entropy)?,
        })
    }
}
