//! Which attention a model will train with on a device, for the run's plan and its estimate of memory.

use std::fmt;

use hasten_hardware::internal::Support;

use super::AttentionShape;
use super::sdpa::{Backend, backend_for};
use crate::kernels::{self, Case, Form, Verdict};
use crate::precision::has_fast_bf16_dot;
use crate::{DType, Device, DeviceHandle, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Implementation {
    HostKernel,
    VarlenFlash,
    FusedBuckets,
    /// Buckets in ordinary operators.
    Math,
    /// Buckets in ordinary operators, which backward runs again.
    Recomputed,
}

impl Implementation {
    /// For terms that no fused kernel takes.
    fn eager(shape: AttentionShape) -> Self {
        if shape.has_dropout { Self::Math } else { Self::Recomputed }
    }
}

/// The attention that a model gets on a device. It displays as that attention and the reason for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AttentionChoice {
    implementation: Implementation,
    shape: AttentionShape,
    reason: String,
}

impl AttentionChoice {
    /// On an accelerator this runs the trials that decide. On the CPU it takes them as passed, and loads no PyTorch.
    pub fn of(shape: AttentionShape, dtype: DType, handle: &DeviceHandle) -> Result<Self> {
        let (implementation, reason) = if handle.device() == Device::CPU {
            on_host(shape, dtype, handle)?
        } else {
            on_accelerator(shape, dtype, handle.device())?
        };
        Ok(Self { implementation, shape, reason })
    }

    /// The floats that a head keeps for backward, for each pair of tokens in an example.
    pub fn floats_per_score(&self) -> u64 {
        match self.implementation {
            Implementation::HostKernel | Implementation::VarlenFlash => 0,
            // The bias, with each example's mask added.
            Implementation::FusedBuckets | Implementation::Recomputed => u64::from(self.shape.has_bias),
            // The weights, their dropout mask, the product of the two, and a soft cap's tanh.
            Implementation::Math if self.shape.has_dropout => 3 + u64::from(self.shape.has_softcap),
            // The weights, which are in 32 bits in any precision.
            Implementation::Math => 2,
        }
    }
}

fn on_host(shape: AttentionShape, dtype: DType, handle: &DeviceHandle) -> Result<(Implementation, String)> {
    let is_simple = !shape.has_dropout && !shape.has_bias;
    let case = Case { form: Form::VarlenAttention, dtype, attention: Some(shape) };
    if let Some(obstacle) = kernels::obstacle(case, Device::CPU)? {
        let implementation = if shape.is_beyond_sdpa() {
            Implementation::eager(shape)
        } else if is_simple {
            Implementation::FusedBuckets
        } else {
            Implementation::Math
        };
        return Ok((implementation, obstacle.to_owned()));
    }
    let torch_has_faster_instructions = match dtype {
        DType::BF16 => handle.card().bf16 == Support::Native && !has_fast_bf16_dot(),
        DType::F16 => handle.card().fp16 == Support::Native,
        _ => false,
    };
    if torch_has_faster_instructions && shape.suits_host_sdpa() {
        return Ok((
            Implementation::FusedBuckets,
            format!("PyTorch's uses this processor's instructions for {dtype:?}"),
        ));
    }
    Ok((Implementation::HostKernel, "it needs no padding and keeps no scores".to_owned()))
}

fn on_accelerator(shape: AttentionShape, dtype: DType, device: Device) -> Result<(Implementation, String)> {
    let verdict = |form| kernels::verdict(Case { form, dtype, attention: Some(shape) }, device);
    let not_varlen = match verdict(Form::VarlenAttention)? {
        Verdict::Passed(_) => {
            return Ok((Implementation::VarlenFlash, "it passed its trial on this device".to_owned()));
        }
        Verdict::Unavailable(obstacle) => obstacle,
        Verdict::Failed(_) => "variable-length flash attention failed its trial",
    };
    if shape.is_beyond_sdpa() {
        return Ok((Implementation::eager(shape), not_varlen.to_owned()));
    }
    if backend_for(shape, dtype, device)? == Backend::Math {
        return Ok((
            Implementation::Math,
            format!("{not_varlen}; PyTorch has no fused kernel here that can train this attention"),
        ));
    }
    if shape.has_dropout {
        match verdict(Form::AttentionDropout)? {
            Verdict::Passed(_) => {}
            Verdict::Unavailable(obstacle) => return Ok((Implementation::Math, obstacle.to_owned())),
            Verdict::Failed(_) => {
                return Ok((Implementation::Math, format!("{not_varlen}; the fused kernel failed its trial")));
            }
        }
    }
    Ok((Implementation::FusedBuckets, not_varlen.to_owned()))
}

impl fmt::Display for AttentionChoice {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.implementation {
            Implementation::HostKernel => "hasten's CPU kernel on the packed examples",
            Implementation::VarlenFlash => "variable-length flash attention, one call for each layer",
            Implementation::FusedBuckets => "PyTorch's fused attention on buckets of similar lengths",
            Implementation::Math => "ordinary operators on buckets of similar lengths, which keep the scores",
            Implementation::Recomputed => {
                "ordinary operators on buckets of similar lengths, whose scores backward computes again"
            }
        };
        write!(formatter, "{name} ({})", self.reason)?;
        if self.shape.has_dropout
            && matches!(self.implementation, Implementation::VarlenFlash | Implementation::FusedBuckets)
        {
            formatter.write_str(". It draws its own dropout masks, which change with the split")?;
        }
        Ok(())
    }
}
