//! Frozen weights that are packed for the CPU's bf16 matmuls once, and not in every call.
//!
//! Operations take tensors and no handle, so a matmul finds its weight's copy by the address of the weight's memory.

use std::cell::RefCell;
use std::collections::HashMap;
use std::marker::PhantomData;

use hasten_hardware::internal::{Support, has_matrix_unit};
use hasten_kernels::{Matmul, pack, packed_bytes};
use hasten_torch::internal::with_memory;

use super::operand::{Operand, allows_bf16_dot, run};
use crate::kernels::are_on;
use crate::precision::has_fast_bf16_dot;
use crate::{DType, Device, DeviceHandle, Parameter, Result, Tensor};

struct Kept {
    /// It keeps the address from being used again.
    weight: Tensor,
    /// For `W` and for `Wᵀ`. Their pages are first touched when a matmul needs them.
    copies: [PackedCopy; 2],
}

struct PackedCopy {
    panels: Tensor,
    /// The weight's version when it was packed.
    version: Option<u32>,
}

thread_local! {
    static KEPT: RefCell<HashMap<usize, Kept>> = RefCell::default();
}

/// While this lives, the matmuls of some frozen weights read packed copies of them. No result changes.
pub struct PrepackedWeights {
    addresses: Vec<usize>,
    /// The copies belong to this thread.
    _tensors: PhantomData<Tensor>,
}

impl PrepackedWeights {
    /// Forward and backward each need a copy of their own.
    pub const COPIES: u64 = 2;

    /// A matmul of fewer rows reads its weight where it lies.
    pub const MIN_ROWS: usize = Matmul::FEW_ROWS + 1;

    /// Why a device's bf16 matmuls would not read such copies. It does not load PyTorch.
    pub fn obstacle(handle: &DeviceHandle) -> Option<&'static str> {
        if handle.device() != Device::CPU {
            Some("the device is not the CPU")
        } else if !are_on() {
            Some("the fast kernels are off")
        } else if has_matrix_unit() {
            Some("PyTorch's matmul runs on this processor, for its matrix unit")
        } else if !has_fast_bf16_dot() || handle.card().bf16 != Support::Native {
            Some("this processor lacks AVX512-BF16, or a variable holds it to older instructions")
        } else {
            None
        }
    }

    /// Takes those of the parameters that are frozen bf16 matrices, and always in the host's memory.
    pub fn keep(parameters: impl IntoIterator<Item = Parameter>) -> Result<Self> {
        let mut kept = Self { addresses: Vec::new(), _tensors: PhantomData };
        for parameter in parameters {
            let weight = parameter.tensor();
            let is_fixed = parameter.is_resident() && !parameter.is_trainable();
            if is_fixed
                && weight.device() == Device::CPU
                && weight.dtype() == DType::BF16
                && let [rows, columns] = weight.shape()[..]
            {
                let address = address_of(&weight)?;
                let copies = [PackedCopy::new([rows, columns])?, PackedCopy::new([columns, rows])?];
                KEPT.with_borrow_mut(|all| all.insert(address, Kept { weight, copies }));
                kept.addresses.push(address);
            }
        }
        Ok(kept)
    }

    /// The bytes of the copies that matmuls have made so far.
    pub fn bytes(&self) -> u64 {
        KEPT.with_borrow(|all| {
            let copies = self.addresses.iter().filter_map(|address| all.get(address)).flat_map(|kept| &kept.copies);
            copies.filter(|copy| copy.version.is_some()).map(|copy| copy.panels.numel() as u64).sum()
        })
    }
}

impl Drop for PrepackedWeights {
    fn drop(&mut self) {
        KEPT.with_borrow_mut(|all| all.retain(|address, _| !self.addresses.contains(address)));
    }
}

impl PackedCopy {
    fn new(shape: [usize; 2]) -> Result<Self> {
        Ok(Self { panels: Tensor::empty(&[packed_bytes(shape)], DType::U8, Device::CPU)?, version: None })
    }
}

fn address_of(tensor: &Tensor) -> Result<usize> {
    with_memory([Some(tensor)], [], |[bytes], []| bytes.as_ptr().addr())
}

/// The packed copy of a matmul's right operand, if one is kept and the matmul can read it.
pub(super) fn packed_copy(left: &Operand, right: &Operand) -> Result<Option<Operand>> {
    if KEPT.with_borrow(HashMap::is_empty) || left.shape()[0] < PrepackedWeights::MIN_ROWS {
        return Ok(None);
    }
    let (Some(_), Some(stored)) = (left.bf16_tensor(), right.bf16_tensor()) else { return Ok(None) };
    if !allows_bf16_dot()? {
        return Ok(None);
    }
    let address = address_of(stored)?;
    KEPT.with_borrow_mut(|all| {
        // A view may start where its weight does, and yet be only a part of it.
        let Some(Kept { weight, copies }) = all.get_mut(&address).filter(|kept| kept.weight.shape() == stored.shape())
        else {
            return Ok(None);
        };
        let copy = &mut copies[usize::from(right.is_transposed())];
        if copy.version != Some(weight.version()) {
            let words = Operand::rows(&copy.panels.reinterpret(DType::F32)?)?;
            run([right], [&words], |threads, [right], [words]| pack(threads, right, words.into_floats()))?;
            copy.version = Some(weight.version());
        }
        Ok(Some(Operand::packed(copy.panels.clone(), right.shape())))
    })
}
