//! Choosing the `torch.distributed` backend that carries the device's tensors.

use std::time::Duration;

use hasten_hardware::{DeviceKind, Host};
use hasten_torch::internal::{ProcessGroup, Rendezvous, Store};
use hasten_torch::note;

use crate::{Device, DeviceHandle, Result, refuse};

const HOST_BACKEND: &str = "gloo";
/// A vendor's backend waits this much longer than the timeout, so that the late rank is named before it gives up.
const TIME_TO_BLAME: Duration = Duration::from_secs(5);

pub(super) struct Backend {
    pub(super) name: String,
    /// The vendor's group for each of the mesh's groups that this rank is in. There are none with Gloo or a simulation.
    pub(super) device_groups: Vec<ProcessGroup>,
    pub(super) is_simulated: bool,
}

impl Backend {
    /// `HASTEN_BACKEND` replaces the vendor's backends with others of `torch.distributed`, with spaces between.
    pub(super) fn choose(
        host: &Host,
        device: &DeviceHandle,
        store: &'static Store,
        rendezvous: &Rendezvous,
        key_prefix: &str,
        all_groups: &[Vec<usize>],
    ) -> Result<Self> {
        let asked: Vec<&str> = host.variable("HASTEN_BACKEND").unwrap_or_default().split_whitespace().collect();
        let of_vendor = device.kind().vendor().backends.iter().map(|backend| backend.name);
        let names = if asked.is_empty() { of_vendor.collect() } else { asked.clone() };
        if let Some(&first) = names.first()
            && first != HOST_BACKEND
        {
            if device.is_simulated() {
                return Ok(Self { name: format!("simulated {first}"), device_groups: Vec::new(), is_simulated: true });
            }
            let known = || DeviceKind::ALL.iter().flat_map(|kind| kind.vendor().backends);
            let backends: Vec<_> = names.iter().map(|&name| (name, known().find(|it| it.name == name))).collect();
            let patient = Rendezvous { timeout: rendezvous.timeout + TIME_TO_BLAME, ..rendezvous.clone() };
            device.select()?;
            let made = ProcessGroup::adopt(store, &patient, (key_prefix, all_groups), &backends, device.variables())?;
            if let Some((name, device_groups)) = made {
                return Ok(Self { name, device_groups, is_simulated: false });
            }
            if !asked.is_empty() {
                refuse!("HASTEN_BACKEND names {}, which this PyTorch does not have. Unset it.", asked.join(" and "));
            }
        }
        if device.device() != Device::CPU && rendezvous.rank == 0 {
            let why =
                if asked.is_empty() { "PyTorch has no backend for this device" } else { "HASTEN_BACKEND says so" };
            note(format_args!("Warning: collectives go through host memory, which is slow, because {why}"));
        }
        Ok(Self { name: HOST_BACKEND.to_owned(), device_groups: Vec::new(), is_simulated: false })
    }
}
