//! One step of AdamW. Memory bounds it, so it writes only what changes.

use crate::Threads;
use crate::simd::with_simd;

const ELEMENTS_PER_TASK: usize = 32 << 10;
/// The elements that are skipped together if they have never had a gradient, as most of an embedding table has not.
const STRETCH: usize = 128;

/// The numbers of one update.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    /// What each gradient is divided by.
    pub grad_scale: f32,
    /// What weight decay multiplies a parameter by.
    pub decay: f32,
    /// `1 - β₁`, which would lose digits if it were computed in 32 bits.
    pub one_minus_beta1: f32,
    /// `β₂`.
    pub beta2: f32,
    /// `1 - β₂`.
    pub one_minus_beta2: f32,
    /// `1 / sqrt(1 - β₂ᵗ)`.
    pub bias_correction2_rsqrt: f32,
    /// `ε`.
    pub epsilon: f32,
    /// `lr / (1 - β₁ᵗ)`.
    pub step_size: f32,
}

impl AdamW {
    /// Updates a parameter, `exp_avg` and `exp_avg_sq`. No element's result depends on where it lies.
    pub fn step(&self, threads: Threads, grad: &[f32], updated: [&mut [f32]; 3]) {
        assert!(updated.iter().all(|tensor| tensor.len() == grad.len()), "the lengths of an update");
        // A single task wakes no other thread.
        let threads = threads.for_cycles(grad.len().saturating_sub(ELEMENTS_PER_TASK));
        threads.for_each(pieces(grad, updated, ELEMENTS_PER_TASK), |(grad, updated), (): &mut ()| {
            with_simd!(|_simd| for (grad, updated) in pieces(grad, updated, STRETCH) {
                self.step_stretch(grad, updated);
            });
        });
    }

    #[inline(always)]
    #[allow(clippy::float_cmp, reason = "only a factor of exactly one changes nothing")]
    fn step_stretch(&self, grad: &[f32], [param, exp_avg, exp_avg_sq]: [&mut [f32]; 3]) {
        let zeros_become_nan = self.epsilon == 0.0 || self.grad_scale == 0.0 || self.grad_scale.is_nan();
        if !zeros_become_nan && is_zero(grad) && is_zero(exp_avg) && is_zero(exp_avg_sq) {
            if self.decay != 1.0 {
                for value in param {
                    *value *= self.decay;
                }
            }
            return;
        }
        for (((param, exp_avg), exp_avg_sq), grad) in param.iter_mut().zip(exp_avg).zip(exp_avg_sq).zip(grad) {
            let grad = grad / self.grad_scale;
            *exp_avg += self.one_minus_beta1 * (grad - *exp_avg);
            *exp_avg_sq = self.beta2 * *exp_avg_sq + self.one_minus_beta2 * grad * grad;
            let denom = exp_avg_sq.sqrt() * self.bias_correction2_rsqrt + self.epsilon;
            *param = *param * self.decay - self.step_size * *exp_avg / denom;
        }
    }
}

/// The same piece of each tensor.
#[inline(always)]
fn pieces<'a>(
    grad: &'a [f32],
    updated: [&'a mut [f32]; 3],
    length: usize,
) -> impl Iterator<Item = (&'a [f32], [&'a mut [f32]; 3])> {
    let [params, exp_avgs, exp_avg_sqs] = updated;
    let updated = params.chunks_mut(length).zip(exp_avgs.chunks_mut(length)).zip(exp_avg_sqs.chunks_mut(length));
    grad.chunks(length).zip(updated.map(|((param, exp_avg), exp_avg_sq)| [param, exp_avg, exp_avg_sq]))
}

/// It reads on past the first value that is not zero, so that it is vectorised.
#[inline(always)]
fn is_zero(values: &[f32]) -> bool {
    values.iter().fold(0, |bits, value| bits | value.to_bits()) == 0
}
