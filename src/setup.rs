//! `hasten setup`: everything slow that a first run would do.

use hasten::internal::{Install, Inventory};
use hasten::torch::{Setup, installation, note};
use hasten::{DType, DeviceKind, Result, Settings, Tensor};
use serde_json::json;

pub(crate) fn setup(settings: &Settings, as_json: bool) -> Result<String> {
    // Naming a device is the user's consent to a second PyTorch beside their own.
    let install = if settings.device.is_some() { Install::IfNeeded } else { Install::IfThereIsNone };
    let device = settings.open_device(install)?;
    let torch = installation()?;
    let setup = Setup::from_env()?;
    // Loading is not enough to show that the operators work.
    let one = Tensor::full(&[1, 1], 1.0, DType::F32, device.device())?;
    one.matmul(&one)?.item()?;

    let groups = setup.prepare_groups(torch).map_err(|error| error.to_string());
    let needs_python = device.kind() != DeviceKind::Cpu && !device.is_simulated();
    if let Err(cause) = groups.and_then(|()| if needs_python { Inventory::take(&setup).embedding } else { Ok(()) }) {
        note(format_args!("Warning: one process will work, but several will not: {cause}"));
    }

    let (folder, bridge) = (torch.torch.display().to_string(), torch.bridge.display().to_string());
    Ok(if as_json {
        json!({ "torch_version": torch.version, "torch": folder, "bridge": bridge, "device": device.kind().to_string() }).to_string()
    } else {
        format!(
            "PyTorch: {} in {folder} ({})\nBridge: {bridge}\nDevice: {} ({})",
            torch.version,
            torch.origin,
            device.kind(),
            device.reason()
        )
    })
}
