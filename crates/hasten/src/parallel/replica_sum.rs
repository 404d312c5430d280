//! Summing gradients between replicas, once at the end of a step.
//!
//! Under hybrid sharding each backward pass reduces within a shard group, which is usually a machine. Only this sum crosses
//! to the others, and each rank sends just its own shards.

use std::collections::VecDeque;

use hasten_plan::plan_comm_buckets;

use crate::distributed::Work;
use crate::distributed::shards::{BUCKET_ELEMENTS, BUCKETS_IN_FLIGHT};
use crate::{Compression, DType, Group, Result, Tensor};

/// The form in which a buffer of gradients travels.
#[derive(Clone, Copy)]
pub(super) struct Narrowing {
    pub(super) compression: Compression,
    /// What the gradients are multiplied by before they are narrowed to fp16.
    pub(super) fp16_prescale: f64,
}

impl Narrowing {
    pub(super) const NONE: Self = Self { compression: Compression::None, fp16_prescale: 1.0 };

    pub(super) fn changes_type(self) -> bool {
        matches!(self.compression, Compression::Fp16 | Compression::Bf16)
    }

    pub(super) fn apply(self, buffer: Tensor) -> Result<Tensor> {
        match self.compression {
            Compression::Fp16 => buffer.scale(self.fp16_prescale)?.to_dtype(DType::F16),
            Compression::Bf16 => buffer.to_dtype(DType::BF16),
            _ => Ok(buffer),
        }
    }

    /// For a sum that has its own type again.
    pub(super) fn undo_(self, sum: &Tensor) -> Result<()> {
        if self.compression == Compression::Fp16 { sum.scale_(self.fp16_prescale.recip()) } else { Ok(()) }
    }
}

/// Replaces each contiguous tensor with its sum over the group. Small ones travel together.
pub(super) fn all_reduce_in_place(group: &Group, tensors: &[Tensor], narrowing: Narrowing, of: &str) -> Result<()> {
    let mut parts = Vec::new();
    for tensor in tensors {
        let flat = tensor.flatten(0, -1)?;
        for start in (0..flat.numel()).step_by(BUCKET_ELEMENTS) {
            parts.push(flat.narrow(0, start, BUCKET_ELEMENTS.min(flat.numel() - start))?);
        }
    }
    let sizes: Vec<_> = parts.iter().map(|part| (part.numel(), part.dtype())).collect();

    let mut in_flight = VecDeque::new();
    for bucket in plan_comm_buckets(&sizes, 1, BUCKET_ELEMENTS) {
        if in_flight.len() == BUCKETS_IN_FLIGHT
            && let Some(oldest) = in_flight.pop_front()
        {
            receive(oldest, narrowing)?;
        }
        let members: Vec<_> = bucket.iter().map(|segment| parts[segment.tensor].clone()).collect();
        let work = group.all_reduce_async(&narrowing.apply(Tensor::cat(&members, 0)?)?, of)?;
        in_flight.push_back((members, work));
    }
    in_flight.into_iter().try_for_each(|sent| receive(sent, narrowing))
}

fn receive((members, work): (Vec<Tensor>, Work), narrowing: Narrowing) -> Result<()> {
    let sizes: Vec<_> = members.iter().map(Tensor::numel).collect();
    for (member, sum) in members.iter().zip(work.wait()?.split(&sizes, 0)?) {
        member.copy_(&sum)?;
        narrowing.undo_(member)?;
    }
    Ok(())
}
