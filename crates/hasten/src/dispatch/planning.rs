//! From a model without weights to a plan for this machine.

use hasten_plan::placement::{Module, Weight};

use super::{Budgets, Place, Plan, Strategy};
use crate::ops::frozen::WIDENED_AT_ONCE;
use crate::ops::head_score::LOGITS_AT_ONCE;
use crate::{Accelerator, Device, DeviceHandle, DeviceKind, Error, Parameter, Parameters, Remedy, Result, refuse};

/// The share of a place's memory that a plan takes if it has no budget.
const DEFAULT_SHARE: f64 = 0.9;
/// The code and buffers of PyTorch's host kernels, which become resident as they run. A tiny model uses less.
const LIBRARY_BYTES: u64 = 24_000_000;

/// The bytes that a model needs beside its weights.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Room {
    /// On each device that runs a part of it.
    pub activations: u64,
    /// For each unit, where that runs.
    pub cache: u64,
}

impl Room {
    /// What hasten's own operations take to widen a frozen matrix of these elements, and to score these logits.
    pub fn for_operations(device: Device, widened: u64, is_quantized: bool, logits: u64) -> u64 {
        let [most_widened, most_logits] =
            [WIDENED_AT_ONCE, LOGITS_AT_ONCE].map(|most| most[usize::from(device != Device::CPU)] as u64);
        widened.min(most_widened) * if is_quantized { 12 } else { 4 } + logits.min(most_logits) * 12
    }
}

impl Accelerator {
    /// The budgets that are stated, and nine tenths of what is free in other places. Naming a device leaves out the rest.
    pub fn budgets(&self, stated: &Budgets) -> Result<Budgets> {
        let handle = self.device();
        let devices = handle.all()?;
        for place in stated.keys() {
            self.check_place(*place, devices.len())?;
        }
        let share = |bytes: Option<u64>| bytes.map_or(u64::MAX, |bytes| (bytes as f64 * DEFAULT_SHARE) as u64);
        let host = DeviceHandle::choose(Some(DeviceKind::Cpu))?.capabilities().memory;
        let mut budgets = Budgets::from([(Place::Cpu, share(host)), (Place::Disk, u64::MAX)]);
        if !stated.keys().any(|place| matches!(place, Place::Device(_))) {
            for (number, device) in devices.into_iter().enumerate() {
                budgets.insert(
                    Place::Device(number),
                    share(handle.free_memory_of(device)?.or(handle.capabilities().memory)),
                );
            }
        } else if !stated.contains_key(&Place::Device(0)) {
            refuse!(
                "device 0 runs what lies between the blocks, so it needs a budget. To spare it, use balanced_low_0."
            );
        }
        budgets.extend(stated);
        Ok(budgets)
    }

    fn check_place(&self, place: Place, devices: usize) -> Result<()> {
        let Place::Device(number) = place else { return Ok(()) };
        let kind = self.device().kind();
        match devices {
            _ if number < devices => Ok(()),
            0 => refuse!(
                remedy: Remedy::ChooseAccelerator,
                "device {number} is named, and this run is on the CPU, where the only places are cpu and disk."
            ),
            _ if kind.vendor().quirks.one_device_per_process => {
                refuse!("device {number} is named, and on {kind} a process has only device 0")
            }
            _ => refuse!("device {number} is named, and this process sees only devices 0 to {}", devices - 1),
        }
    }

    /// Places the frozen parameters of a model that was built [without weights](crate::Builder::without_weights).
    ///
    /// `ties` are further names, each with the parameter that it stands for. Give the plan's map to
    /// [`Builder::with_places`](crate::Builder::with_places).
    pub fn place(
        &self,
        model: &Parameters,
        ties: &[(&str, &str)],
        budgets: &Budgets,
        room: Room,
        strategy: &Strategy,
    ) -> Result<Plan> {
        if self.settings().ranks.size > 1 || self.offload() != crate::Offload::None {
            refuse!("a device map is for one process without offload, and that process may use several devices");
        }
        if let Strategy::Explicit(map) = strategy {
            let devices = self.device().all()?.len();
            for (_, place) in &map.0 {
                self.check_place(*place, devices)?;
            }
        }
        let names: Vec<_> = model.all().map(|each| each.name().to_owned()).collect();
        let weight = |each: &Parameter| Weight {
            name: each.name().to_owned(),
            storage: names.iter().position(|name| name == each.name()).unwrap_or_default(),
            bytes: each.bytes(),
        };
        let mut tree = Module::new("");
        let mut activations = room.activations;
        for unit in model.units() {
            let (trained, frozen): (Vec<_>, Vec<_>) = unit.parameters().into_iter().partition(Parameter::is_trainable);
            let kept = trained.iter().map(Parameter::bytes).sum::<u64>();
            let mut module = Module::new(unit.name());
            module.weights = frozen.iter().map(weight).collect();
            if unit.is_root() {
                activations = activations.saturating_add(kept);
                tree.weights = module.weights;
                tree.weights.sort_by_key(|weight| std::cmp::Reverse(weight.bytes));
            } else {
                module.kept = kept.saturating_add(room.cache);
                tree.children.push(module);
            }
        }
        if self.device().kind() == DeviceKind::Cpu {
            activations =
                activations.saturating_add(LIBRARY_BYTES.min(model.all().map(|each| each.bytes() / 10).sum()));
        }
        for (alias, name) in ties {
            let shared = tree.weights.iter().find(|weight| weight.name == *name).cloned();
            tree.weights.extend(shared.map(|shared| Weight { name: (*alias).to_owned(), ..shared }));
        }
        Plan::new(&tree, budgets, activations, strategy).map_err(Error::refused)
    }
}
