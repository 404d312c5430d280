//! The output head and its loss, without ever holding all the logits.

use hasten_torch::{attach_backward, autocast_dtype, grad_enabled, operator, with_grad, without_autocast};

use super::host::{Operand, empty_like, takes};
use super::host_head_loss::Head;
use super::product::kernel_type;
use crate::precision::loss_scale;
use crate::{DType, Device, Result, Tensor, refuse};

/// A target that adds nothing to the loss, as in PyTorch.
pub const IGNORED: i64 = -100;

/// 64 MiB of logits: enough rows for the products to run at full speed.
const LOGITS_PER_CHUNK: usize = 16 << 20;
/// Smaller probabilities change no sum, and subnormal ones make a CPU's products many times slower.
const LEAST_LOG_PROBABILITY: f64 = -60.0;

/// The summed cross-entropy of the logits `hidden @ weightᵀ` with `targets`.
///
/// It equals `hidden.linear(weight, None)?.cross_entropy_sum(targets)` for `hidden` of `[tokens, width]`, `weight` of
/// `[vocabulary, width]` and a class for each token. It works in chunks of tokens, and computes each chunk's
/// gradients while its logits exist. To the graph it is one node, so `weight` gets its gradient once.
pub fn linear_cross_entropy(hidden: &Tensor, weight: &Tensor, targets: &Tensor) -> Result<Tensor> {
    biased_linear_cross_entropy(hidden, weight, None, targets)
}

/// As [`linear_cross_entropy`], with a `bias` that is added to each token's logits and gets no gradient.
pub fn biased_linear_cross_entropy(
    hidden: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    targets: &Tensor,
) -> Result<Tensor> {
    let [vocabulary, _] = weight.dims()?;
    in_chunks(hidden, (weight, bias), targets, (LOGITS_PER_CHUNK / vocabulary.max(1)).max(1))
}

fn in_chunks(
    hidden: &Tensor,
    (weight, bias): (&Tensor, Option<&Tensor>),
    targets: &Tensor,
    most_rows: usize,
) -> Result<Tensor> {
    let ([tokens, _], [target_count]) = (hidden.dims()?, targets.dims()?);
    if tokens != target_count {
        refuse!("linear_cross_entropy got {tokens} tokens and {target_count} targets");
    }
    let recording = grad_enabled()?;
    let fits_kernel =
        takes(bias) && targets.dtype() == DType::I64 && bias.is_none_or(|it| it.numel() == weight.shape()[0]);
    // The kernel would add up the weight's gradient in 32 bits, where fp16 is to overflow as on any other device.
    let on_host =
        kernel_type(hidden, weight)?.is_some_and(|dtype| dtype != DType::F16 || !weight.requires_grad()) && fits_kernel;
    let room_for_gradient = |input: &Tensor| {
        (recording && input.requires_grad())
            .then(|| if on_host { empty_like(input) } else { input.zeros_like() })
            .transpose()
    };
    let (hidden_gradient, weight_gradient) = (room_for_gradient(hidden)?, room_for_gradient(weight)?);

    let loss = Tensor::full(&[], 0.0, DType::F32, hidden.device())?;
    let rows_per_chunk = tokens.div_ceil(tokens.div_ceil(most_rows).max(1)).max(1);
    let product_type = autocast_dtype(hidden.device())?.unwrap_or(hidden.dtype());
    // The gradients are computed before backward brings the loss scale, and in fp16 they need it as any others do.
    let scale = loss_scale::current();
    let compute = || {
        if on_host {
            let weight = Operand::factor(weight)?.rounded(product_type);
            let head = Head { weight, bias, product_type, loss_scale: scale.unwrap_or(1.0) };
            let gradients = [hidden_gradient.as_ref(), weight_gradient.as_ref()];
            return loss.copy_(&head.loss([hidden, targets], rows_per_chunk, gradients)?);
        }
        let weight = &weight.to_dtype(product_type)?;
        let counts = operator!("aten::ne.Scalar", targets, IGNORED)?.remove(0).unsqueeze(1)?;
        let targets = &targets.unsqueeze(1)?.mul(&counts)?;
        for start in (0..tokens).step_by(rows_per_chunk) {
            let chunk = |tensor: &Tensor| tensor.narrow(0, start, rows_per_chunk.min(tokens - start));
            let (targets, counts) = (chunk(targets)?, chunk(&counts)?);
            let hidden = chunk(hidden)?.to_dtype(product_type)?.mul(&counts)?;
            let scores = {
                let logits = hidden.linear(weight, None)?.to_dtype(DType::F32)?;
                bias.iter().try_for_each(|bias| logits.add_(bias))?;
                logits.log_softmax(1)?
            };
            let hits = scores.gather(1, &targets)?;
            loss.add_(&hits.mul(&counts)?.sum()?.scale(-1.0)?)?;
            if hidden_gradient.is_none() && weight_gradient.is_none() {
                continue;
            }
            // The logits' gradient is the probabilities, less one at each target.
            operator!("aten::clamp_min_", scores, LEAST_LOG_PROBABILITY)?;
            scores.exp_()?;
            scores.scatter_add_(1, &targets, &hits.ones_like()?.scale(-1.0)?)?;
            scale.iter().try_for_each(|scale| scores.scale_(*scale))?;
            let scores = scores.to_dtype(product_type)?;
            if let Some(gradient) = &hidden_gradient {
                chunk(gradient)?.copy_(&scores.matmul(weight)?.mul(&counts)?)?;
            }
            match &weight_gradient {
                Some(gradient) if gradient.dtype() == product_type => {
                    gradient.addmm_(&scores.transpose(0, 1)?, &hidden, 1.0)?;
                }
                Some(gradient) => gradient.add_(&scores.transpose(0, 1)?.matmul(&hidden)?)?,
                None => {}
            }
        }
        Ok(())
    };
    with_grad(false, || without_autocast(hidden.device(), compute))?;

    let mut outputs = attach_backward(&[hidden.clone(), weight.clone()], &[loss], move |upstream| {
        let Some(Some(factor)) = upstream.first() else { return Ok(vec![None, None]) };
        let factor = &factor.scale(scale.map_or(1.0, f64::recip))?;
        let gradients = vec![hidden_gradient, weight_gradient];
        // The host can look without a wait, and save a pass over the table.
        if factor.device() != Device::CPU || factor.item()?.to_bits() != 1_f64.to_bits() {
            gradients.iter().flatten().try_for_each(|gradient| gradient.mul_(factor))?;
        }
        Ok(gradients)
    })?;
    Ok(outputs.remove(0))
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
        let hidden = builder.parameter("hidden", &[7, 5], Init::Normal(3.0)).unwrap().tensor();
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
            for leaf in [&hidden, &weight] {
                values.extend(leaf.grad().unwrap().unwrap().to_vec::<f32>().unwrap());
                leaf.clear_grad().unwrap();
            }
            values
        };
        let plain = outcome(hidden.linear(&weight, None).unwrap().cross_entropy_sum(&targets).unwrap());
        for rows in [1, 3, 7, 100] {
            let chunked = || outcome(in_chunks(&hidden, (&weight, None), &targets, rows).unwrap());
            for found in [chunked(), crate::ops::host::without_kernels(chunked)] {
                assert!(found.iter().zip(&plain).all(|(a, b)| (a - b).abs() <= 1e-5 * b.abs().max(1.0)), "{rows} rows");
            }
        }
    }
}
