//! Making the replicas alike before training, as DDP's constructor does. Rust's and Python's models both start here.

use crate::{DType, Group, Result, Tensor};

/// How a parameter is named in the check that all ranks have the same model. `dtype` is given if it must agree too.
pub(crate) fn parameter_fact(name: &str, dtype: Option<DType>, shape: &[usize], is_trainable: bool) -> String {
    let dtype = dtype.map(|dtype| format!("{dtype:?} ")).unwrap_or_default();
    let state = if is_trainable { "trained" } else { "frozen" };
    format!("{name} ({dtype}{shape:?}, {state})")
}

/// Gives the tensors rank 0's values. They travel as bytes, so that all those of one device share a broadcast.
pub(crate) fn broadcast_coalesced(group: &Group, tensors: &[Tensor], of: &str) -> Result<()> {
    if group.size() == 1 {
        return Ok(());
    }
    let mut remaining: Vec<_> = tensors.iter().filter(|tensor| tensor.numel() > 0).collect();
    while let Some(device) = remaining.first().map(|first| first.device()) {
        let on_device: Vec<_> = remaining.extract_if(.., |tensor| tensor.device() == device).collect();
        let mut bytes = Vec::new();
        for tensor in &on_device {
            bytes.push(tensor.flatten(0, -1)?.contiguous()?.reinterpret(DType::U8)?);
        }
        let buffer = Tensor::cat(&bytes, 0)?;
        group.broadcast_from_main(&buffer, of)?;
        if group.is_main() {
            continue;
        }
        let sizes: Vec<_> = bytes.iter().map(Tensor::numel).collect();
        for (tensor, received) in on_device.into_iter().zip(buffer.split(&sizes, 0)?) {
            // A copy is aligned for its type.
            tensor.copy_(&received.copy()?.reinterpret(tensor.dtype())?.reshape(&tensor.shape())?)?;
        }
    }
    Ok(())
}
