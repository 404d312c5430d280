//! From a model without weights to a plan for this machine.

use hasten_plan::placement::{Module, Weight};

use super::{Budgets, Place, Plan, Strategy};
use crate::ops::frozen::max_upcast_elements;
use crate::ops::head_loss_value::max_logits_per_chunk;
use crate::{Accelerator, Device, DeviceHandle, DeviceKind, Error, Parameter, Parameters, Remedy, Result, refuse};

/// The share of a place's memory that a plan takes if it has no budget.
const DEFAULT_SHARE: f64 = 0.9;
/// The code and buffers of PyTorch's host kernels, which become resident as they run. A tiny model uses less.
const LIBRARY_BYTES: u64 = 24_000_000;

/// The bytes that a model needs beside its weights.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Room {
    /// The activations, on each device that runs a part of the model.
    pub activations: u64,
    /// The KV cache of each unit, where that unit runs.
    pub cache: u64,
}

impl Room {
    /// The bytes that hasten's operations take to upcast a frozen matrix of so many elements, and to score the logits.
    pub fn for_operations(device: Device, matrix_elements: u64, is_quantized: bool, logits: u64) -> u64 {
        const BYTES_PER_LOGIT: u64 = 12;
        let bytes_per_element = if is_quantized { 12 } else { 4 };
        let upcast_bytes = matrix_elements.min(max_upcast_elements(device) as u64) * bytes_per_element;
        let logit_bytes = logits.min(max_logits_per_chunk(device) as u64) * BYTES_PER_LOGIT;
        upcast_bytes + logit_bytes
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
                let free = handle.free_memory_of(device)?.or(handle.capabilities().memory);
                budgets.insert(Place::Device(number), share(free));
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
        if number < devices {
            return Ok(());
        }
        if devices == 0 {
            refuse!(
                remedy: Remedy::ChooseAccelerator,
                "device {number} is named, and this run is on the CPU, where the only places are cpu and disk."
            );
        }
        let kind = self.device().kind();
        if kind.vendor().quirks.one_device_per_process {
            refuse!("device {number} is named, and on {kind} a process has only device 0");
        }
        refuse!("device {number} is named, and this process sees only devices 0 to {}", devices - 1)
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
        let names: Vec<_> = model.all().map(|parameter| parameter.name().to_owned()).collect();
        let weight = |parameter: &Parameter| Weight {
            name: parameter.name().to_owned(),
            storage: names.iter().position(|name| name == parameter.name()).unwrap_or_default(),
            bytes: parameter.bytes(),
        };
        let mut tree = Module::new("");
        let mut activations = room.activations;
        for unit in model.units() {
            let (trained, frozen): (Vec<_>, Vec<_>) = unit.parameters().into_iter().partition(Parameter::is_trainable);
            let trained_bytes = trained.iter().map(Parameter::bytes).sum::<u64>();
            let mut module = Module::new(unit.name());
            module.weights = frozen.iter().map(weight).collect();
            if unit.is_root() {
                activations = activations.saturating_add(trained_bytes);
                tree.weights = module.weights;
                tree.weights.sort_by_key(|weight| std::cmp::Reverse(weight.bytes));
            } else {
                module.kept = trained_bytes.saturating_add(room.cache);
                tree.children.push(module);
            }
        }
        if self.device().kind() == DeviceKind::Cpu {
            activations = activations
                .saturating_add(LIBRARY_BYTES.min(model.all().map(|parameter| parameter.bytes() / 10).sum()));
        }
        for (alias, name) in ties {
            if let Some(shared) = tree.weights.iter().find(|weight| weight.name == *name).cloned() {
                tree.weights.push(Weight { name: (*alias).to_owned(), ..shared });
            }
        }
        Plan::new(&tree, budgets, activations, strategy).map_err(Error::refused)
    }
}
