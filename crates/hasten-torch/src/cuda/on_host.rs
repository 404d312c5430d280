//! A kernel on a simulated card: the same source, compiled for the host.

use std::ffi::CString;

use libloading::os::unix::Library;

use super::launch::Parameter;
use super::{Grid, Kernel};
use crate::ffi::{self, symbols};
use crate::{Result, Setup, Tensor, bug, installation, simulator};

/// `Entry`, in `bridge/simulator/parameter.h`.
pub(crate) type Entry = unsafe extern "C" fn(u32, u32, *const Parameter, u32) -> bool;

symbols! {
    struct Exports = "hasten_" {
        fn kernel(u32, u32, *const Parameter, u32) -> bool;
    }
}

#[derive(Clone, Copy)]
pub(super) struct Function(Entry);

impl Function {
    pub(super) fn load(kernel: &Kernel) -> Result<Self> {
        let library = Setup::from_env()?.compile_kernel_for_host(kernel.source, &kernel.name)?;
        let bind: fn(Library) -> _ = Exports::bind;
        Ok(Self(ffi::load(&library, installation()?, bind)?.kernel))
    }

    /// The simulator counts the tensors' bytes, and keeps them for a graph.
    ///
    /// # Safety
    /// The parameters' addresses are those of these tensors.
    pub(super) unsafe fn launch(
        self,
        name: &str,
        Grid { blocks, threads }: Grid,
        parameters: &[Parameter],
        [written, read]: [&[Tensor]; 2],
    ) -> Result<()> {
        let simulator = simulator::loaded()?;
        let Ok(c_name) = CString::new(name) else { bug!("a kernel's name holds a zero byte") };
        let tensors = [written, read].concat();
        // SAFETY: the lists have these lengths, and the caller promises the rest.
        let status = unsafe {
            (simulator.launch)(
                c_name.as_ptr(),
                self.0,
                blocks,
                threads,
                parameters.as_ptr(),
                parameters.len() as u32,
                tensors.as_ptr(),
                tensors.len(),
                written.len(),
            )
        };
        status.check_with(simulator.last_error, name)
    }
}
