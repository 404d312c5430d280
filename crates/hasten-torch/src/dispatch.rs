//! Calling any operator by name.

use std::ffi::{CStr, CString, c_void};
use std::ptr::{from_ref, null, null_mut};

use crate::ffi::{Handle, bridge, loaded};
use crate::{DType, Device, Generator, Result, Tensor, bug};

/// An entry of PyTorch's dispatcher, for what [`Tensor`] has no method for.
///
/// As from Python, the operator is trusted to check its arguments. PyTorch's private ones, whose names start with `_`,
/// often do not, and can crash the process.
///
/// ```
/// use hasten_torch::{Device, Operator, Tensor};
///
/// let values = Tensor::from_slice(&[1.0_f32, 2.0, 3.0], &[3], Device::CPU)?;
/// let sums = Operator::find("aten::cumsum")?.call(&[&values, &0_i64])?;
/// assert_eq!(sums[0].to_vec::<f32>()?, [1.0, 3.0, 6.0]);
/// # Ok::<(), hasten_torch::Error>(())
/// ```
#[derive(Debug)]
pub struct Operator {
    name: String,
    handle: Handle,
}

// SAFETY: the handle is never changed or freed, and the dispatcher may be called from any thread.
unsafe impl Send for Operator {}
// SAFETY: as above.
unsafe impl Sync for Operator {}

impl Operator {
    /// Looks up a name as its schema spells it, with any overload: `aten::add.Tensor`. Keep the result for reuse.
    pub fn find(name: &str) -> Result<Self> {
        let (base, overload) = name.split_once('.').unwrap_or((name, ""));
        let (Ok(base), Ok(overload)) = (CString::new(base), CString::new(overload)) else {
            bug!("{name:?} is not an operator's name");
        };
        let mut handle = null_mut();
        // SAFETY: both strings end in a zero, and the bridge writes one handle through the pointer.
        unsafe { (bridge()?.operator_find)(base.as_ptr(), overload.as_ptr(), &raw mut handle) }.check(name)?;
        Ok(Self { name: name.to_owned(), handle })
    }

    /// Its arguments and results, as this PyTorch declares them.
    pub fn schema(&self) -> String {
        // SAFETY: the handle is live, and the text ends in a zero and is copied before this thread's next call.
        unsafe { CStr::from_ptr((loaded().operator_schema)(self.handle)) }.to_string_lossy().into_owned()
    }

    /// Whether the device has a kernel of its own for it. Without one it may still run, even on the host.
    pub fn has_kernel(&self, device: Device) -> Result<bool> {
        let mut has_kernel = false;
        // SAFETY: the handle is live, and the bridge writes one flag through the pointer.
        unsafe { (loaded().operator_has_kernel)(self.handle, device.0, &raw mut has_kernel) }.check(&self.name)?;
        Ok(has_kernel)
    }

    /// Calls it with arguments in the schema's order, and returns the tensors of its result.
    ///
    /// Inputs left off the end take their defaults, and `&()` is `None`. Any `out` tensors come last. An integer
    /// in the result is a host tensor.
    pub fn call(&self, arguments: &[&dyn Argument]) -> Result<Vec<Tensor>> {
        unsafe extern "C" fn receive(results: Handle, tensor: Handle) {
            // SAFETY: `results` is the vector below, and the bridge gives the tensor up.
            unsafe { (*results.cast::<Vec<Tensor>>()).extend(Tensor::adopt(tensor)) }
        }
        let values: Vec<Value> = arguments.iter().map(Encode::value).collect();
        let mut results: Vec<Tensor> = Vec::new();
        // SAFETY: the values point into `arguments`, which outlive the call.
        unsafe {
            (loaded().operator_call)(self.handle, values.as_ptr(), values.len(), receive, (&raw mut results).cast())
        }
        .check(&self.name)?;
        Ok(results)
    }
}

pub(crate) use sealed::Value;
use sealed::{Encode, Tag};

mod sealed {
    #[repr(i32)]
    pub(super) enum Tag {
        None,
        Tensor,
        Int,
        Float,
        Bool,
        String,
        IntList,
        TensorList,
        Device,
        Generator,
    }

    #[repr(C)]
    pub struct Value {
        pub(super) tag: Tag,
        pub(super) integer: i64,
        pub(super) real: f64,
        pub(super) pointer: *const super::c_void,
    }

    pub trait Encode {
        fn value(&self) -> Value;
    }
}

/// What an operator takes: a tensor, number, flag, string, type, device or generator, a list, or an option of one.
pub trait Argument: Encode {}

impl<T: Encode> Argument for T {}

impl Value {
    fn integer(tag: Tag, integer: i64) -> Self {
        Self { tag, integer, real: 0.0, pointer: null() }
    }

    fn pointer<T>(tag: Tag, pointer: *const T, length: usize) -> Self {
        Self { pointer: pointer.cast(), ..Self::integer(tag, length as i64) }
    }
}

macro_rules! encodings {
    ($($type:ty: |$value:pat_param| $encoding:expr;)*) => {
        $(impl Encode for $type {
            fn value(&self) -> Value {
                let $value = self;
                $encoding
            }
        })*
    };
}

encodings! {
    (): |()| Value::integer(Tag::None, 0);
    i64: |number| Value::integer(Tag::Int, *number);
    usize: |number| Value::integer(Tag::Int, *number as i64);
    f64: |number| Value { real: *number, ..Value::integer(Tag::Float, 0) };
    bool: |flag| Value::integer(Tag::Bool, i64::from(*flag));
    DType: |dtype| Value::integer(Tag::Int, i64::from(dtype.0));
    Device: |device| Value::pointer(Tag::Device, from_ref(&device.0), 1);
    Generator: |generator| Value::pointer(Tag::Generator, generator.0, 1);
    Tensor: |tensor| Value::pointer(Tag::Tensor, tensor.handle(), 1);
    str: |text| Value::pointer(Tag::String, text.as_ptr(), text.len());
    [i64]: |list| Value::pointer(Tag::IntList, list.as_ptr(), list.len());
    [usize]: |list| Value::pointer(Tag::IntList, list.as_ptr(), list.len());
    [Tensor]: |list| Value::pointer(Tag::TensorList, list.as_ptr(), list.len());
}

impl<T: Encode + ?Sized> Encode for &T {
    fn value(&self) -> Value {
        (**self).value()
    }
}

impl<T: Encode> Encode for Option<T> {
    fn value(&self) -> Value {
        self.as_ref().map_or_else(|| ().value(), Encode::value)
    }
}

impl<T, const N: usize> Encode for [T; N]
where
    [T]: Encode,
{
    fn value(&self) -> Value {
        self.as_slice().value()
    }
}

impl<T> Encode for Vec<T>
where
    [T]: Encode,
{
    fn value(&self) -> Value {
        self.as_slice().value()
    }
}
