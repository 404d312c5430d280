//! `hasten setup`: everything slow that a first run would do.

use hasten::internal::{Install, Inventory};
use hasten::torch::python::start_with_transformers;
use hasten::torch::{Setup, installation, note};
use hasten::{DType, DeviceKind, Result, Settings, Tensor};
use hasten_recipes::describe_with_flags;
use serde_json::json;

pub(crate) fn setup(settings: &Settings, with_transformers: bool, as_json: bool) -> Result<String> {
    // Naming a device is the user's consent to a second PyTorch beside their own.
    let install = if settings.device.is_some() { Install::IfNeeded } else { Install::IfThereIsNone };
    let device = settings.open_device(install)?;
    let torch = installation()?;
    let setup = Setup::from_env()?;
    // Loading is not enough to show that the operators work.
    let one = Tensor::full(&[1, 1], 1.0, DType::F32, device.device())?;
    one.matmul(&one)?.item()?;

    let needs_python = device.kind() != DeviceKind::Cpu && !device.is_simulated();
    let obstacle = match setup.prepare_groups(torch) {
        Err(error) => Some(describe_with_flags(&error)),
        Ok(()) if needs_python => Inventory::take(&setup).embedding.err(),
        Ok(()) => None,
    };
    if let Some(cause) = obstacle {
        note(format_args!("Warning: one process will work, but several will not: {cause}"));
    }

    if with_transformers {
        start_with_transformers()?;
    }

    let folder = torch.torch.display().to_string();
    let bridge = torch.bridge.display().to_string();
    if as_json {
        let kind = device.kind().to_string();
        let result = json!({ "torch_version": torch.version, "torch": folder, "bridge": bridge, "device": kind });
        return Ok(result.to_string());
    }
    Ok(format!(
        "PyTorch: {} in {folder} ({})\nBridge: {bridge}\nDevice: {} ({})",
        torch.version,
        torch.origin,
        device.kind(),
        device.reason()
    ))
}
