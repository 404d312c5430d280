//! PyTorch's `scaled_dot_product_attention`, and asking which of its kernels would run.

use std::sync::OnceLock;

use hasten_torch::{Generator, Operator, operator, with_grad, without_autocast};

use super::{AttentionShape, MaskType};
use crate::{DType, Device, Result, Tensor};

/// The kinds of kernel in `at::SDPBackend`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Backend {
    /// Ordinary operators, which keep the scores for backward.
    Math,
    Flash,
    OtherFused,
}

/// A call on `[batch, heads, length, head_dim]`.
#[derive(Clone, Copy)]
pub(crate) struct Sdpa<'a> {
    pub(crate) queries: &'a Tensor,
    pub(crate) keys: &'a Tensor,
    pub(crate) values: &'a Tensor,
    pub(crate) mask: Option<&'a Tensor>,
    pub(crate) dropout: f64,
    pub(crate) is_causal: bool,
    pub(crate) scale: f64,
}

impl Sdpa<'_> {
    pub(crate) fn run(self, generator: &Generator) -> Result<Tensor> {
        let Self { queries, keys, values, mask, dropout, is_causal, scale } = self;
        let call = || {
            operator!(
                "aten::scaled_dot_product_attention",
                queries,
                keys,
                values,
                mask,
                dropout,
                is_causal,
                scale,
                self.is_grouped()
            )
        };
        let mut results = if dropout == 0.0 { call() } else { generator.lend(queries.device(), call) }?;
        Ok(results.remove(0))
    }

    /// The kernel that [`Self::run`] would use. Asking looks at shapes and types, and launches nothing.
    pub(crate) fn backend(self) -> Result<Backend> {
        static CHOOSE: OnceLock<Operator> = OnceLock::new();
        let Self { queries, keys, values, mask, dropout, is_causal, scale } = self;
        let choose = if let Some(choose) = CHOOSE.get() {
            choose
        } else {
            let found = Operator::find("aten::_fused_sdp_choice")?;
            CHOOSE.get_or_init(|| found)
        };
        // A fallback would give the host's answer.
        if !choose.has_kernel(queries.device())? {
            return Ok(Backend::Math);
        }
        let choice = choose.call(&[queries, keys, values, &mask, &dropout, &is_causal, &scale, &self.is_grouped()])?;
        Ok(match choice[0].item()? as i64 {
            1 => Backend::Flash,
            2.. => Backend::OtherFused,
            _ => Backend::Math,
        })
    }

    fn is_grouped(self) -> bool {
        self.queries.shape().get(1) != self.keys.shape().get(1)
    }
}

/// The kernel that would train a bucket of this shape, once its KV heads are repeated for each query head.
pub(crate) fn backend_for(shape: AttentionShape, dtype: DType, device: Device) -> Result<Backend> {
    const LENGTH: usize = 16;
    let heads = Tensor::empty(&[1, 2, LENGTH, shape.head_dim], dtype, device)?;
    heads.set_requires_grad(true)?;
    let is_causal = shape.mask_type == MaskType::Causal && !shape.has_bias;
    let mask = if is_causal {
        None
    } else {
        let mask = Tensor::empty(&[1, 2, LENGTH, LENGTH], dtype, device)?;
        mask.set_requires_grad(shape.has_bias)?;
        Some(mask)
    };
    let dropout = if shape.has_dropout { 0.1 } else { 0.0 };
    let call =
        Sdpa { queries: &heads, keys: &heads, values: &heads, mask: mask.as_ref(), dropout, is_causal, scale: 1.0 };
    with_grad(true, || without_autocast(device, || call.backend()))
}
