//! A program's device and its place among the processes.

use std::time::Duration;

use hasten_hardware::Host;
use hasten_plan::configs::Imported;
use hasten_torch::internal::Install;

use crate::launch_config::import_configs_on;
use crate::parallel_config::ParallelConfig;
use crate::precision::PrecisionPolicy;
use crate::{Accelerator, DeviceKind, Error, Offload, Precision, Result, Settings, refuse};

/// What a program asks for beyond what its launcher has.
#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    /// Whether to use the CPU whatever else there is.
    pub cpu: bool,
    /// How long to wait for the other processes.
    pub timeout: Option<Duration>,
}

/// A process that has chosen its device and met the others.
pub struct Process {
    accelerator: Accelerator,
    launched_precision: Option<Precision>,
    step_marker: Option<&'static str>,
}

impl Process {
    /// Waits for the other processes.
    pub fn join(request: Request) -> Result<Self> {
        let host = Host::current();
        let mut settings = Settings::from_own_variables()?;
        settings.apply(&import_for_program(&host)?);
        let is_on = |value: &str| ["1", "true", "yes"].contains(&value.to_lowercase().as_str());
        if request.cpu || host.variable("ACCELERATE_USE_CPU").is_some_and(is_on) {
            settings.device = Some(DeviceKind::Cpu);
        }
        settings.timeout = request.timeout.unwrap_or(settings.timeout);
        let of_accelerate = match host.variable("ACCELERATE_MIXED_PRECISION") {
            None | Some("") => None,
            Some(name) => Some(parse_precision(name)?),
        };
        let launched_precision = settings.precision.take().or(of_accelerate);

        // The program has imported its own PyTorch, and marks its steps.
        let device = settings.open_device_on(&host.clone().marking_steps(), Install::Never)?;
        let step_marker = step_marker(&host, device.kind(), settings.offload)?;
        let accelerator = Accelerator::on(device, settings)?;
        Ok(Self { accelerator, launched_precision, step_marker })
    }

    /// The same process for the models that it prepares from now on, as if its launcher had also set `variables`.
    ///
    /// It makes no collective. It also gives what the configs ask for, of which the training is the program's to honour.
    pub fn configure(&self, variables: &[(String, String)]) -> Result<(Self, Imported)> {
        // The program compiles its own model.
        let mut host = Host::current().with_variable("ACCELERATE_DYNAMO_BACKEND", "no");
        for (name, value) in variables {
            host = host.with_variable(name, value);
        }
        let imported = import_for_program(&host)?;
        let Settings { sharding, offload, compression, activation_checkpointing, .. } = Settings::default();
        let joined = self.accelerator.settings().clone();
        let mut settings = Settings { activation_checkpointing, sharding, offload, compression, ..joined };
        settings.apply(&imported);
        let launched_precision = settings.precision.take().or(self.launched_precision);

        let device = self.accelerator.device().clone();
        let step_marker = step_marker(&host, device.kind(), settings.offload)?;
        let mut accelerator = Accelerator::plan(device, settings)?;
        accelerator.parallel.mesh = self.parallel().mesh.clone();
        Ok((Self { accelerator, launched_precision, step_marker }, imported))
    }

    /// Its device, group and sharding. Its precision is not the program's.
    pub fn accelerator(&self) -> &Accelerator {
        &self.accelerator
    }

    pub(super) fn parallel(&self) -> &ParallelConfig {
        &self.accelerator.parallel
    }

    /// The Python function to call after backward and after an update, if the device runs nothing until then.
    pub fn step_marker(&self) -> Option<&'static str> {
        self.step_marker
    }

    /// Readies the device for the precision that is named, or else the launcher's, or else fp32.
    pub fn choose_precision(&self, named: Option<&str>) -> Result<Precision> {
        let precision = match named {
            Some(name) => parse_precision(name)?,
            None => self.launched_precision.unwrap_or(Precision::Fp32),
        };
        if ![Precision::Fp32, Precision::Bf16, Precision::Fp16].contains(&precision) {
            refuse!(
                "mixed_precision is {precision}, which is for `hasten finetune`. A Python model takes no, bf16 or fp16."
            );
        }
        PrecisionPolicy::new(self.accelerator.device(), Some(precision))?.upcast_emulated_matmuls()?;
        Ok(precision)
    }
}

/// What the configs ask for, less what needs a model of hasten's own.
fn import_for_program(host: &Host) -> Result<Imported> {
    let mut imported = import_configs_on(host, None)?;
    let splits = [
        ("tensor", imported.tensor_parallel),
        ("context", imported.context_parallel),
        ("pipeline", imported.pipeline_parallel),
    ];
    if let Some((kind, _)) = splits.into_iter().find(|(_, size)| size.is_some_and(|size| size > 1)) {
        refuse!("{kind} parallelism is for `hasten finetune`. For a Python model set it to 1, and shard instead.");
    }
    if imported.is_for_megatron {
        refuse!("a config for Megatron-LM is for `hasten finetune`. For a Python model use FSDP's.");
    }
    if imported.shard_group.take().is_some() {
        let notice =
            "hybrid sharding has no effect: a Python model is sharded over all the processes, with the same result";
        imported.notices.push(notice.to_owned());
    }
    Ok(imported)
}

fn parse_precision(name: &str) -> Result<Precision> {
    let refusal = |_| Error::refused(format!("mixed_precision is `{name}`, and must be no, bf16 or fp16"));
    if name == "no" { Ok(Precision::Fp32) } else { name.parse().map_err(refusal) }
}

fn step_marker(host: &Host, kind: DeviceKind, offload: Offload) -> Result<Option<&'static str>> {
    let marker = (kind.vendor().step_marker)(host);
    if marker.is_some() && offload != Offload::None {
        refuse!(
            "the optimizer cannot be offloaded while the {} is in lazy mode. Use eager mode, or take the offload out of \
             the launch config.",
            kind.hardware()
        );
    }
    Ok(marker)
}

#[cfg(test)]
mod tests {
    use hasten_hardware::internal::{simulated_cards, simulated_kinds};

    use super::*;

    #[test]
    fn a_lazy_mode_is_allowed_with_marks_and_without_offload() {
        let mut lazy_settings = 0;
        for kind in simulated_kinds() {
            assert_eq!(step_marker(&Host::at("/none"), kind, Offload::Optimizer).unwrap(), None);
            for (variable, _) in kind.vendor().own_environment {
                let host = Host::at("/none").with_variable(variable, "1");
                let Some(marker) = step_marker(&host, kind, Offload::None).unwrap() else { continue };
                lazy_settings += 1;
                assert!(marker.ends_with(".mark_step"));
                assert!(simulated_cards(&host, kind, None, None).is_err());
                assert!(simulated_cards(&host.clone().marking_steps(), kind, None, None).is_ok());
                let refusal = step_marker(&host, kind, Offload::Optimizer).unwrap_err().to_string();
                assert!(refusal.contains("lazy mode"), "{refusal}");
            }
        }
        assert_eq!(lazy_settings, 1);
    }
}
