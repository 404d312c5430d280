//! `HASTEN_PROFILE=FILE`: a Chrome trace of one step.

use std::path::PathBuf;

use hasten::torch::internal::Profiler;
use hasten::torch::note;
use hasten::{Device, DeviceHandle, Result, refuse};

use crate::describe_with_flags;

pub(super) struct StepProfile {
    profiler: Profiler,
    path: PathBuf,
    /// The second step that this process runs. The first also makes the optimizer's state and loads the kernels.
    pub(super) step: usize,
}

impl StepProfile {
    /// The profile that the environment asks for, if any.
    pub(super) fn from_env(device: &DeviceHandle, steps_done: usize, total_steps: usize) -> Result<Option<Self>> {
        let Some(path) = std::env::var_os("HASTEN_PROFILE").filter(|path| !path.is_empty()).map(PathBuf::from) else {
            return Ok(None);
        };
        let step = steps_done + 2;
        if step > total_steps {
            note("Warning: HASTEN_PROFILE traces the second step, and this run has none");
            return Ok(None);
        }
        // Kineto renames a file of its own over the path, which would replace a pipe or a device.
        if path.exists() && !path.is_file() {
            refuse!("HASTEN_PROFILE is {}, which is not a regular file. Name one for the trace.", path.display());
        }
        if let Err(error) = fs_err::write(&path, "") {
            refuse!("HASTEN_PROFILE must name a file that can be written: {error}");
        }
        // A simulated device has no kernels of its own.
        let profiler = Profiler::load(if device.is_simulated() { Device::CPU } else { device.device() })?;
        Ok(Some(Self { profiler, path, step }))
    }

    /// Runs the step under the profiler. A trace that fails is no reason to lose a run.
    pub(super) fn trace<T>(&self, run_step: impl FnOnce() -> T) -> T {
        let started = self.profiler.start();
        let outcome = run_step();
        match started.and_then(|()| self.profiler.stop(&self.path)) {
            Ok(()) => note(format_args!("Profile: the trace of step {} is in {}", self.step, self.path.display())),
            Err(error) => {
                note(format_args!("Warning: step {} could not be traced: {}", self.step, describe_with_flags(&error)));
            }
        }
        outcome
    }
}
