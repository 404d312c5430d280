//! The output head and its loss, without ever holding all the logits.

use std::cell::RefCell;

use hasten_torch::{attach_backward, autocast_dtype, grad_enabled, operator, with_grad, without_autocast};

use super::attention::check_softcap;
use super::head_loss_value::capped_cross_entropy_value;
use super::matmul::add_matmul;
use crate::precision::loss_scale;
use crate::{DType, Device, Result, Tensor, bug, kernels, refuse};

/// A target that adds nothing to the loss, as in PyTorch.
pub const IGNORED: i64 = -100;

/// 64 MiB of logits: enough rows for a CPU's matmuls to run at full speed.
pub(crate) const LOGITS_PER_CHUNK: usize = 16 << 20;
/// Smaller probabilities change no sum, and subnormal ones make a CPU's matmuls many times slower.
pub(crate) const MIN_LOG_PROBABILITY: f64 = -60.0;

/// The summed cross-entropy of the logits `hidden_states @ weightᵀ` with `targets`.
///
/// It equals `hidden_states.linear(weight, None)?.cross_entropy_sum(targets)` for `hidden_states` of
/// `[tokens, hidden_size]`, `weight` of `[vocab_size, hidden_size]` and a class for each token. It works in chunks of
/// tokens, and computes each chunk's gradients while its logits exist. To the graph it is one node, so `weight` gets
/// its gradient once.
pub fn linear_cross_entropy(hidden_states: &Tensor, weight: &Tensor, targets: &Tensor) -> Result<Tensor> {
    biased_linear_cross_entropy(hidden_states, weight, None, targets)
}

/// As [`linear_cross_entropy`], with a `bias` that is added to each token's logits and gets no gradient.
pub fn biased_linear_cross_entropy(
    hidden_states: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    targets: &Tensor,
) -> Result<Tensor> {
    chunked_cross_entropy(hidden_states, weight, targets, &HeadOptions { bias, ..HeadOptions::default() }, None)
}

/// What a head does to its logits before the softmax, in this order.
#[derive(Clone, Copy, Default)]
pub struct HeadOptions<'a> {
    /// `[vocab_size]`, added to each token's logits. It gets no gradient.
    pub bias: Option<&'a Tensor>,
    /// Added to the logits of a few classes.
    pub offsets: Option<&'a LogitOffsets>,
    /// Turns each logit into `softcap * tanh(logit / softcap)`, as in Gemma 2.
    pub softcap: Option<f64>,
}

/// As [`linear_cross_entropy`], for a head with these options.
///
/// With the recording of graphs off and no offsets, it works as
/// [`linear_cross_entropy_value`](super::linear_cross_entropy_value) does.
pub fn head_cross_entropy(
    hidden_states: &Tensor,
    weight: &Tensor,
    targets: &Tensor,
    options: &HeadOptions,
) -> Result<Tensor> {
    if !grad_enabled()? && options.offsets.is_none() {
        check_softcap(options.softcap)?;
        return capped_cross_entropy_value(hidden_states, weight, options.bias, options.softcap, targets);
    }
    chunked_cross_entropy(hidden_states, weight, targets, options, None)
}

/// `cap * tanh(logits / cap)` in place.
pub(crate) fn softcap_(logits: &Tensor, cap: f64) -> Result<()> {
    logits.scale_(cap.recip())?;
    operator!("aten::tanh_", logits)?;
    logits.scale_(cap)
}

/// What is added to each token's logits of a few classes, as when some rows of a frozen head are trained.
#[derive(Clone)]
pub struct LogitOffsets {
    pub(crate) classes: Tensor,
    pub(crate) values: Tensor,
}

impl LogitOffsets {
    /// `values` is `[tokens, classes]`, and may need a gradient.
    pub fn new(classes: Tensor, values: Tensor) -> Self {
        Self { classes, values }
    }

    /// Changes the logits of the tokens from `start` on, in place.
    pub fn add_to(&self, logits: &Tensor, start: usize) -> Result<()> {
        let values = self.values.narrow(0, start, logits.shape()[0])?.to_dtype(logits.dtype())?;
        operator!("aten::index_add_", logits, 1_i64, self.classes, values)?;
        Ok(())
    }

    /// As [`biased_linear_cross_entropy`], with these offsets.
    pub fn cross_entropy(
        &self,
        hidden_states: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        targets: &Tensor,
    ) -> Result<Tensor> {
        let options = HeadOptions { bias, offsets: Some(self), softcap: None };
        chunked_cross_entropy(hidden_states, weight, targets, &options, None)
    }
}

/// The arguments of the head's loss, for a fast form or the plain definition. Both run outside autocast and autograd.
pub(crate) struct HeadLoss<'a> {
    pub(crate) hidden_states: &'a Tensor,
    pub(crate) weight: &'a Tensor,
    pub(crate) bias: Option<&'a Tensor>,
    pub(crate) targets: &'a Tensor,
    pub(crate) softcap: Option<f64>,
    offsets: Option<&'a LogitOffsets>,
    /// The gradient of the offsets in each chunk so far.
    grad_offsets: RefCell<Vec<Tensor>>,
    pub(crate) compute_dtype: DType,
    /// The gradients are computed before backward brings this factor, and in fp16 they need it as any others do.
    pub(crate) loss_scale: Option<f64>,
    pub(crate) wants_hidden_gradient: bool,
    pub(crate) wants_weight_gradient: bool,
    pub(super) wants_offsets_gradient: bool,
    /// `[tokens, 1]`: what each token's loss is multiplied by in the weight's gradient, if not 1.
    pub(super) token_weights: Option<&'a Tensor>,
    /// For tests and trials: the most rows in a chunk, in place of the form's own choice.
    pub(super) max_rows: Option<usize>,
}

/// A chunk's logits after their soft cap.
pub(crate) struct CappedLogits {
    logits: Tensor,
    cap: f64,
}

impl CappedLogits {
    pub(crate) fn new(logits: Tensor, cap: f64) -> Self {
        Self { logits, cap }
    }

    /// Turns their gradient into that of the logits before the cap, in place. It overwrites the capped logits.
    pub(crate) fn backward_(self, gradient: &Tensor) -> Result<()> {
        self.logits.scale_(self.cap.recip())?;
        operator!("aten::tanh_backward.grad_input", gradient, self.logits, gradient)?;
        Ok(())
    }
}

pub(crate) struct LossAndGradients {
    /// One for each token, in any shape. An ignored token's is 0.
    pub(crate) losses: Tensor,
    pub(crate) grad_hidden: Option<Tensor>,
    /// Summed over the chunks in 32 bits.
    pub(crate) grad_weight: Option<Tensor>,
}

pub(crate) fn chunked_cross_entropy(
    hidden_states: &Tensor,
    weight: &Tensor,
    targets: &Tensor,
    options: &HeadOptions,
    max_rows: Option<usize>,
) -> Result<Tensor> {
    let head = HeadLoss { max_rows, ..HeadLoss::new(hidden_states, weight, targets, options)? };
    head.attach_sum(head.compute()?)
}

impl<'a> HeadLoss<'a> {
    /// It wants the gradients that autograd would.
    pub(super) fn new(
        hidden_states: &'a Tensor,
        weight: &'a Tensor,
        targets: &'a Tensor,
        options: &HeadOptions<'a>,
    ) -> Result<Self> {
        let HeadOptions { bias, offsets, softcap } = *options;
        check_softcap(softcap)?;
        let [tokens, _] = hidden_states.dims()?;
        let [_vocab_size, _hidden_size] = weight.dims()?;
        let [target_count] = targets.dims()?;
        if tokens != target_count {
            bug!("the head got {tokens} tokens and {target_count} targets");
        }
        Ok(Self {
            hidden_states,
            weight,
            bias,
            targets,
            softcap,
            offsets,
            grad_offsets: RefCell::default(),
            compute_dtype: autocast_dtype(hidden_states.device())?.unwrap_or(hidden_states.dtype()),
            loss_scale: loss_scale::current(),
            wants_hidden_gradient: grad_enabled()? && hidden_states.requires_grad(),
            wants_weight_gradient: grad_enabled()? && weight.requires_grad(),
            wants_offsets_gradient: grad_enabled()? && offsets.is_some_and(|offsets| offsets.values.requires_grad()),
            token_weights: None,
            max_rows: None,
        })
    }

    /// Runs the device's fast form, or else the plain definition.
    pub(super) fn compute(&self) -> Result<LossAndGradients> {
        let device = self.hidden_states.device();
        let compute = || match kernels::of(device).head_loss(self)? {
            Some(computed) => Ok(computed),
            None => self.plain(),
        };
        with_grad(false, || without_autocast(device, compute))
    }

    /// The tensors that the head's node of the graph gives gradients to: the hidden states, the weight and any offsets.
    pub(super) fn inputs(&self) -> Vec<Tensor> {
        let offsets = self.offsets.map(|offsets| offsets.values.clone());
        [self.hidden_states.clone(), self.weight.clone()].into_iter().chain(offsets).collect()
    }

    /// The gradient of each of [`Self::inputs`], in that one's type.
    pub(super) fn gradients(&self, computed: LossAndGradients) -> Result<Vec<Option<Tensor>>> {
        let grad_weight = computed.grad_weight.map(|sum| sum.to_dtype(self.weight.dtype())).transpose()?;
        let mut gradients = vec![computed.grad_hidden, grad_weight];
        if let Some(offsets) = self.offsets {
            gradients.push(self.offsets_gradient(offsets)?);
        }
        Ok(gradients)
    }

    /// The sum of the losses, as a node of the graph whose gradients are already computed.
    pub(super) fn attach_sum(&self, computed: LossAndGradients) -> Result<Tensor> {
        let loss = computed.losses.sum()?;
        let gradients = self.gradients(computed)?;
        let scale = self.loss_scale;
        let mut outputs = attach_backward(&self.inputs(), &[loss], move |grad_outputs| {
            let Some(Some(factor)) = grad_outputs.first() else { return Ok(vec![None; gradients.len()]) };
            let factor = &factor.scale(scale.map_or(1.0, f64::recip))?;
            // The host can look without a wait, and save a pass over the weight's gradient.
            if factor.device() != Device::CPU || factor.item()?.to_bits() != 1_f64.to_bits() {
                for gradient in gradients.iter().flatten() {
                    gradient.mul_(factor)?;
                }
            }
            Ok(gradients)
        })?;
        Ok(outputs.remove(0))
    }

    /// Each form calls this on a chunk's hidden states, before it multiplies them into the weight's gradient.
    pub(crate) fn weigh_tokens(&self, hidden_states: &Tensor, start: usize) -> Result<Tensor> {
        let Some(weights) = self.token_weights else { return Ok(hidden_states.clone()) };
        hidden_states.mul(&weights.narrow(0, start, hidden_states.shape()[0])?)?.to_dtype(hidden_states.dtype())
    }

    pub(crate) fn wants_gradients(&self) -> bool {
        self.wants_hidden_gradient || self.wants_weight_gradient || self.wants_offsets_gradient
    }

    /// Each form calls this on the logits of each chunk, which has the tokens from `start` on.
    pub(crate) fn add_offsets(&self, logits: &Tensor, start: usize) -> Result<()> {
        if let Some(offsets) = self.offsets {
            offsets.add_to(logits, start)?;
        }
        Ok(())
    }

    /// Each form calls this on the gradient of each chunk's logits, in order.
    pub(crate) fn keep_offsets_gradient(&self, grad_logits: &Tensor) -> Result<()> {
        if let Some(offsets) = self.offsets
            && self.wants_offsets_gradient
        {
            self.grad_offsets.borrow_mut().push(grad_logits.index_select(1, &offsets.classes)?);
        }
        Ok(())
    }

    fn offsets_gradient(&self, offsets: &LogitOffsets) -> Result<Option<Tensor>> {
        let chunks = self.grad_offsets.take();
        if chunks.is_empty() {
            return Ok(None);
        }
        let (is_counted, _) = self.mask_and_targets()?;
        Tensor::cat(&chunks, 0)?.mul(&is_counted)?.to_dtype(offsets.values.dtype()).map(Some)
    }

    /// The most rows in a chunk of the plain definition.
    pub(crate) fn default_rows(&self) -> usize {
        (LOGITS_PER_CHUNK / self.weight.shape()[0].max(1)).max(1)
    }

    /// The rows of the fewest even chunks that have at most `max_rows` each.
    pub(crate) fn rows_per_chunk(&self, max_rows: usize) -> usize {
        let tokens = self.targets.numel();
        let chunks = tokens.div_ceil(self.max_rows.unwrap_or(max_rows));
        tokens.div_ceil(chunks.max(1)).max(1)
    }

    /// Whether each token counts, and its target or else class 0. Both are `[tokens, 1]`.
    pub(crate) fn mask_and_targets(&self) -> Result<(Tensor, Tensor)> {
        let is_counted = operator!("aten::ne.Scalar", self.targets, IGNORED)?.remove(0).unsqueeze(1)?;
        let targets = self.targets.unsqueeze(1)?.mul(&is_counted)?;
        Ok((is_counted, targets))
    }

    /// The logits with the bias and the soft cap, in 32 bits. Logits that are in 32 bits already change in place.
    fn final_logits(&self, logits: &Tensor) -> Result<Tensor> {
        let logits = logits.to_dtype(DType::F32)?;
        if let Some(bias) = self.bias {
            logits.add_(bias)?;
        }
        if let Some(cap) = self.softcap {
            softcap_(&logits, cap)?;
        }
        Ok(logits)
    }

    /// The log-softmax of [`Self::final_logits`], and what backward needs of any soft cap.
    pub(crate) fn log_probabilities(&self, logits: &Tensor) -> Result<(Tensor, Option<CappedLogits>)> {
        let logits = self.final_logits(logits)?;
        let log_probs = logits.log_softmax(1)?;
        Ok((log_probs, self.softcap.map(|cap| CappedLogits { logits, cap })))
    }

    fn plain(&self) -> Result<LossAndGradients> {
        self.in_chunks(|chunk| {
            let (log_probs, capped) = self.log_probabilities(&chunk.logits)?;
            drop(chunk.logits);
            let target_log_probs = log_probs.gather(1, &chunk.targets)?;
            let losses = target_log_probs.scale(-1.0)?;
            if !self.wants_gradients() {
                return Ok(ChunkLoss { losses, grad_logits: None, capped });
            }
            // The logits' gradient is the probabilities, less one at each target. It is computed in place.
            operator!("aten::clamp_min_", log_probs, MIN_LOG_PROBABILITY)?;
            log_probs.exp_()?;
            log_probs.scatter_add_(1, &chunk.targets, &target_log_probs.ones_like()?.scale(-1.0)?)?;
            Ok(ChunkLoss { losses, grad_logits: Some(log_probs), capped })
        })
    }

    /// The head's matmuls in ordinary operators, around a loss that is given a chunk of logits at a time.
    pub(super) fn in_chunks(&self, mut loss_of: impl FnMut(Chunk) -> Result<ChunkLoss>) -> Result<LossAndGradients> {
        let tokens = self.targets.numel();
        let rows_per_chunk = self.rows_per_chunk(self.default_rows());
        let weight = self.weight.to_dtype(self.compute_dtype)?;
        let (is_counted, targets) = self.mask_and_targets()?;
        let losses = Tensor::empty(&[tokens, 1], DType::F32, self.hidden_states.device())?;
        let grad_hidden = if self.wants_hidden_gradient { Some(self.hidden_states.zeros_like()?) } else { None };
        let mut grad_weight = None;
        for start in (0..tokens).step_by(rows_per_chunk) {
            let chunk = |tensor: &Tensor| tensor.narrow(0, start, rows_per_chunk.min(tokens - start));
            let is_counted = chunk(&is_counted)?;
            let hidden_states = chunk(self.hidden_states)?.to_dtype(self.compute_dtype)?.mul(&is_counted)?;
            let logits = hidden_states.linear(&weight, None)?;
            self.add_offsets(&logits, start)?;
            let computed = loss_of(Chunk { start, logits, targets: chunk(&targets)? })?;
            chunk(&losses)?.copy_(&computed.losses.mul(&is_counted)?)?;

            let Some(grad_logits) = computed.grad_logits else { continue };
            if let Some(scale) = self.loss_scale {
                grad_logits.scale_(scale)?;
            }
            if let Some(capped) = computed.capped {
                capped.backward_(&grad_logits)?;
            }
            let grad_logits = grad_logits.to_dtype(self.compute_dtype)?;
            self.keep_offsets_gradient(&grad_logits)?;
            if let Some(gradient) = &grad_hidden {
                chunk(gradient)?.copy_(&grad_logits.matmul(&weight)?.mul(&is_counted)?)?;
            }
            if self.wants_weight_gradient {
                let weighted = self.weigh_tokens(&hidden_states, start)?;
                grad_weight = Some(add_matmul(grad_weight, &grad_logits.transpose(0, 1)?, &weighted)?);
            }
        }
        Ok(LossAndGradients { losses, grad_hidden, grad_weight })
    }
}

/// The tokens from `start` on.
pub(super) struct Chunk {
    pub(super) start: usize,
    /// Before the bias and the soft cap.
    pub(super) logits: Tensor,
    /// `[rows, 1]`.
    pub(super) targets: Tensor,
}

pub(super) struct ChunkLoss {
    /// `[rows, 1]`.
    pub(super) losses: Tensor,
    /// The gradient of the logits after any soft cap, in 32 bits, if it is wanted.
    pub(super) grad_logits: Option<Tensor>,
    pub(super) capped: Option<CappedLogits>,
}

/// Each target's class, or `None` if it is ignored.
pub(crate) fn classes_of(targets: &Tensor, vocab_size: usize) -> Result<Vec<Option<usize>>> {
    let class = |target: i64| match usize::try_from(target) {
        Ok(class) if class < vocab_size => Ok(Some(class)),
        _ if target == IGNORED => Ok(None),
        _ => refuse!("the target {target} is out of bounds for a vocabulary of {vocab_size}"),
    };
    targets.to_vec::<i64>()?.into_iter().map(class).collect()
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::Rc;

    use super::*;
    use crate::{Accelerator, Device, DeviceKind, Init, Settings};

    #[test]
    fn any_chunk_size_agrees_with_the_plain_definition_and_fires_a_hook_once() {
        let builder =
            Accelerator::new(Settings { device: Some(DeviceKind::Cpu), ..Settings::default() }).unwrap().builder();
        let hidden_states = builder.parameter("hidden", &[7, 5], Init::Normal(3.0)).unwrap().tensor();
        let weight = builder.parameter("weight", &[11, 5], Init::Normal(3.0)).unwrap().tensor();
        let targets = Tensor::from_slice(&[0_i64, 10, 3, 3, IGNORED, 1, 2], &[7], Device::CPU).unwrap();
        let fired = Rc::new(Cell::new(0));
        let counter = Rc::clone(&fired);
        let count = move |_: &Tensor| {
            counter.set(counter.get() + 1);
            Ok(())
        };
        weight.on_grad_ready(count).unwrap();
        let outcome = |loss: Tensor| {
            loss.scale(0.25).unwrap().backward().unwrap();
            assert_eq!(fired.take(), 1);
            let mut values = loss.to_vec::<f32>().unwrap();
            for leaf in [&hidden_states, &weight] {
                values.extend(leaf.grad().unwrap().unwrap().to_vec::<f32>().unwrap());
                leaf.clear_grad().unwrap();
            }
            values
        };
        let plain = outcome(hidden_states.linear(&weight, None).unwrap().cross_entropy_sum(&targets).unwrap());
        for rows in [1, 3, 7, 100] {
            let chunked = || {
                outcome(
                    chunked_cross_entropy(&hidden_states, &weight, &targets, &HeadOptions::default(), Some(rows))
                        .unwrap(),
                )
            };
            for found in [chunked(), kernels::without_kernels(chunked)] {
                assert!(found.iter().zip(&plain).all(|(a, b)| (a - b).abs() <= 1e-5 * b.abs().max(1.0)), "{rows} rows");
            }
        }
    }

    #[test]
    fn offsets_give_the_loss_and_gradients_of_a_head_with_those_rows_changed() {
        let builder =
            Accelerator::new(Settings { device: Some(DeviceKind::Cpu), ..Settings::default() }).unwrap().builder();
        let draw = |name, shape: &[usize]| builder.parameter(name, shape, Init::Normal(1.0)).unwrap().tensor();
        let hidden_states = draw("hidden", &[7, 5]);
        let change = draw("change", &[2, 5]);
        let weight = draw("weight", &[11, 5]).detach().unwrap();
        let classes = Tensor::from_slice(&[10_i64, 3], &[2], Device::CPU).unwrap();
        let targets = Tensor::from_slice(&[0_i64, 10, 3, 3, IGNORED, 1, 2], &[7], Device::CPU).unwrap();
        let outcome = |loss: Result<Tensor>| {
            let loss = loss.unwrap();
            loss.backward().unwrap();
            let mut values = loss.to_vec::<f32>().unwrap();
            for leaf in [&hidden_states, &change] {
                values.extend(leaf.grad().unwrap().unwrap().to_vec::<f32>().unwrap());
                leaf.clear_grad().unwrap();
            }
            values
        };
        let changed = operator!("aten::index_add", weight, 0_i64, classes, change).unwrap().remove(0);
        let plain = outcome(hidden_states.linear(&changed, None).unwrap().cross_entropy_sum(&targets));
        let chunked = || {
            let offsets = LogitOffsets::new(classes.clone(), hidden_states.linear(&change, None).unwrap());
            let options = HeadOptions { offsets: Some(&offsets), ..HeadOptions::default() };
            outcome(chunked_cross_entropy(&hidden_states, &weight, &targets, &options, Some(3)))
        };
        for found in [kernels::with_only(kernels::Form::HeadLoss, chunked).0, kernels::without_kernels(chunked)] {
            assert!(found.iter().zip(&plain).all(|(a, b)| (a - b).abs() <= 1e-5 * b.abs().max(1.0)));
        }
    }

    /// In bf16, a sum of equal terms stops growing at 256 of them.
    #[test]
    fn a_bf16_weights_gradient_is_summed_in_32_bits() {
        const TOKENS: usize = 600;
        let hidden_states = Tensor::full(&[TOKENS, 1], 1.0, DType::BF16, Device::CPU).unwrap();
        let targets = Tensor::from_slice(&[0_i64; TOKENS], &[TOKENS], Device::CPU).unwrap();
        let gradient = || {
            let weight = Tensor::full(&[2, 1], 0.0, DType::BF16, Device::CPU).unwrap();
            weight.set_requires_grad(true).unwrap();
            chunked_cross_entropy(&hidden_states, &weight, &targets, &HeadOptions::default(), Some(1))
                .unwrap()
                .backward()
                .unwrap();
            weight.grad().unwrap().unwrap().to_vec::<f32>().unwrap()
        };
        assert_eq!(kernels::with_only(kernels::Form::HeadLoss, gradient), (vec![-300.0, 300.0], true));
        assert_eq!(kernels::without_kernels(gradient), [-300.0, 300.0]);
    }
}
