//! How a device's fast forms change what training holds, for estimates that are made before it starts.

use super::aten::{BYTES_PER_LOGIT, ROWS_PER_CHUNK};
use super::{Case, Form, obstacle};
use crate::ops::head_loss::LOGITS_PER_CHUNK;
use crate::{DType, Device, Result};

/// What the fast forms hold in memory. Attention's part is [`AttentionChoice`](crate::ops::AttentionChoice).
#[derive(Clone, Copy, Debug)]
pub struct KernelMemory {
    /// Whether hasten's own kernels run the norms, gates and dropout, and so keep less for backward.
    pub has_own_kernels: bool,
    /// Whether those are the CPU's, which also read a 16-bit table as it is.
    pub has_cpu_kernels: bool,
    /// Whether backward keeps a 16-bit copy of each trained weight in mixed precision.
    pub keeps_weight_copies: bool,
    /// The logits in a chunk of the head's loss when memory is short.
    pub least_logits: u64,
    /// The logits in a chunk when memory is ample.
    pub most_logits: u64,
    /// The bytes that a chunk needs for each logit.
    pub bytes_per_logit: u64,
}

impl KernelMemory {
    /// Takes the forms' trials as passed, and for the CPU does not load PyTorch.
    pub fn of(device: Device, vocab_size: u64, compute_dtype: DType) -> Result<Self> {
        let least_logits = LOGITS_PER_CHUNK as u64;
        let mut memory = Self {
            has_own_kernels: false,
            has_cpu_kernels: false,
            keeps_weight_copies: true,
            least_logits,
            most_logits: least_logits,
            bytes_per_logit: 12,
        };
        if obstacle(Case { form: Form::HeadLoss, dtype: compute_dtype, attention: None }, device)?.is_some() {
            return Ok(memory);
        }
        let gate = Case { form: Form::Gate, dtype: compute_dtype, attention: None };
        memory.has_own_kernels = obstacle(gate, device)?.is_none();
        if device == Device::CPU {
            memory.has_cpu_kernels = true;
            if compute_dtype == DType::F32 {
                memory.bytes_per_logit = 4;
            }
        } else {
            memory.keeps_weight_copies = false;
            memory.most_logits = vocab_size.saturating_mul(ROWS_PER_CHUNK as u64).max(least_logits);
            let in_place = Case { form: Form::CrossEntropy, dtype: compute_dtype, attention: None };
            let is_in_place = obstacle(in_place, device)?.is_none();
            memory.bytes_per_logit = if is_in_place { compute_dtype.size() } else { BYTES_PER_LOGIT } as u64;
        }
        Ok(memory)
    }
}
