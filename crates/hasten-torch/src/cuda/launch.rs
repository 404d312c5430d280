//! Launching a kernel of hasten's own. It is compiled and loaded at its first launch.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ptr::null_mut;

use super::{driver, is_available, is_simulated, on_host};
use crate::ffi::loaded;
use crate::{Device, Result, Tensor, bug};

/// One instance of a function template in CUDA C++.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// The text that defines it. It includes no headers.
    pub source: &'static str,
    /// With its template arguments, as in `rotate<float>`. No other source has a kernel of this name.
    pub name: String,
}

/// A launch has one dimension.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub blocks: u32,
    /// The threads in each block.
    pub threads: u32,
}

/// What a kernel is given for one of its parameters.
#[derive(Clone, Copy)]
pub enum Argument<'a> {
    /// For a `long long`.
    Integer(i64),
    Float(f32),
    /// For a pointer to `const`.
    Read(&'a Tensor),
    /// For any other pointer.
    Written(&'a Tensor),
    /// A null pointer.
    Absent,
    /// For a `const long long*`: the addresses of tensors that the kernel may read and write.
    Addresses(&'a [Tensor]),
}

/// `Parameter`, in `bridge/simulator/parameter.h`.
#[repr(C)]
pub(crate) struct Parameter {
    value: [u8; 8],
    kind: Kind,
    element_size: i32,
}

#[repr(i32)]
enum Kind {
    Integer,
    Float,
    Read,
    Written,
    Absent,
}

#[derive(Clone, Copy)]
enum Function {
    Real(driver::Function),
    Simulated(on_host::Function),
}

thread_local! {
    /// By name and card.
    static FUNCTIONS: RefCell<HashMap<(String, i8), Function>> = RefCell::default();
}

/// The names of the kernels that this thread has launched.
pub fn launched_kernels() -> Vec<String> {
    FUNCTIONS.with_borrow(|functions| functions.keys().map(|(name, _)| name.clone()).collect())
}

impl Kernel {
    /// Queues the kernel behind the device's other work. Autograd does not see what it writes.
    ///
    /// As with one of PyTorch's private operators, nothing checks the sizes that it is given, and wrong ones can crash
    /// the process.
    pub fn launch(&self, device: Device, grid: Grid, arguments: &[Argument]) -> Result<()> {
        if !is_available(device) {
            bug!("{device:?} cannot launch {}", self.name);
        }
        let mut operands = Operands { device, read: Vec::new(), written: Vec::new() };
        let mut parameters = Vec::with_capacity(arguments.len());
        for argument in arguments {
            parameters.push(operands.parameter(*argument)?);
        }
        // SAFETY: each address is that of a live tensor on this device, whose memory is reused only behind this work.
        unsafe {
            match self.function(device)? {
                Function::Real(function) => function.launch(&self.name, grid, &parameters),
                Function::Simulated(function) => {
                    function.launch(&self.name, grid, &parameters, [&operands.written, &operands.read])
                }
            }
        }
    }

    fn function(&self, device: Device) -> Result<Function> {
        let key = (self.name.clone(), device.0.index);
        if let Some(function) = FUNCTIONS.with_borrow(|functions| functions.get(&key).copied()) {
            return Ok(function);
        }
        let function = if is_simulated() {
            Function::Simulated(on_host::Function::load(self)?)
        } else {
            Function::Real(driver::Function::load(self, device)?)
        };
        FUNCTIONS.with_borrow_mut(|functions| functions.insert(key, function));
        Ok(function)
    }
}

/// The tensors of one launch.
struct Operands {
    device: Device,
    read: Vec<Tensor>,
    written: Vec<Tensor>,
}

impl Operands {
    fn parameter(&mut self, argument: Argument) -> Result<Parameter> {
        let number = |value, kind| Parameter { value, kind, element_size: 0 };
        let pointer = |address: i64, kind, tensor: &Tensor| Parameter {
            value: address.to_ne_bytes(),
            kind,
            element_size: tensor.dtype().size() as i32,
        };
        Ok(match argument {
            Argument::Integer(integer) => number(integer.to_ne_bytes(), Kind::Integer),
            Argument::Float(float) => number(bytemuck::cast([float, 0.0]), Kind::Float),
            Argument::Absent => number([0; 8], Kind::Absent),
            Argument::Read(tensor) => pointer(self.address(tensor, false)?, Kind::Read, tensor),
            Argument::Written(tensor) => pointer(self.address(tensor, true)?, Kind::Written, tensor),
            Argument::Addresses(tensors) => {
                let addresses = tensors.iter().map(|tensor| self.address(tensor, true)).collect::<Result<Vec<_>>>()?;
                let table = Tensor::from_slice(&addresses, &[addresses.len()], self.device)?;
                pointer(self.address(&table, false)?, Kind::Read, &table)
            }
        })
    }

    fn address(&mut self, tensor: &Tensor, is_written: bool) -> Result<i64> {
        if tensor.device() != self.device {
            bug!("a kernel on {:?} got {tensor:?}", self.device);
        }
        let mut address = null_mut();
        // SAFETY: the handle is live, and the bridge writes one pointer.
        unsafe { (loaded().tensor_memory)(tensor.handle(), is_written, &raw mut address) }.check("a GPU kernel")?;
        if is_written { &mut self.written } else { &mut self.read }.push(tensor.clone());
        Ok(address.addr() as i64)
    }
}
