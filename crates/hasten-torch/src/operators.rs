//! The typed methods of [`Tensor`], from one table. A name that ends in `_` works in place.

use crate::{DType, Device, Generator, Result, Tensor, bug};

/// Calls a dispatcher entry, which is looked up once for each place that this is written.
///
/// `operator!("aten::cumsum", values, 0_i64)` gives a `Result<Vec<Tensor>>`; see [`Operator`](crate::Operator).
#[macro_export]
macro_rules! operator {
    ($name:literal $(, $argument:expr)* $(,)?) => {{
        static FOUND: std::sync::OnceLock<$crate::Operator> = std::sync::OnceLock::new();
        FOUND
            .get()
            .map_or_else(|| $crate::Operator::find($name).map(|found| FOUND.get_or_init(|| found)), Ok)
            .and_then(|found| found.call(&[$(&$argument),*]))
    }};
}

trait FromResults: Sized {
    fn from_results(results: Vec<Tensor>) -> Result<Self>;
}

impl FromResults for () {
    fn from_results(_: Vec<Tensor>) -> Result<Self> {
        Ok(())
    }
}

impl FromResults for Vec<Tensor> {
    fn from_results(results: Vec<Tensor>) -> Result<Self> {
        Ok(results)
    }
}

impl FromResults for Tensor {
    fn from_results(results: Vec<Tensor>) -> Result<Self> {
        results.into_iter().next().map_or_else(|| bug!("an operator returned no tensor"), Ok)
    }
}

macro_rules! table {
    ($($(#[$doc:meta])* $visibility:vis fn $method:ident $parameters:tt -> $result:ty = $name:literal($($argument:expr),*);)*) => {
        impl Tensor {
            $($(#[$doc])* #[doc = concat!("\n\nCalls `", $name, "`.")]
            $visibility fn $method $parameters -> Result<$result> {
                FromResults::from_results(operator!($name $(, $argument)*)?)
            })*
        }
    };
}

// These are called so often that their usual cases go around the dispatcher.
impl Tensor {
    /// A tensor of arbitrary values.
    pub fn empty(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        if device == Device::CPU {
            Self::empty_on_host(shape, dtype)
        } else {
            Self::empty_anywhere(shape, dtype, device)
        }
    }

    /// The same tensor, unless the device or type differs.
    pub fn to(&self, device: Device, dtype: DType) -> Result<Self> {
        if device == Device::CPU && self.is_on_host_in(dtype) {
            return Ok(self.clone());
        }
        if device != self.device() {
            crate::tensor::count_transfer();
        }
        self.moved(device, dtype)
    }

    /// The same tensor, unless the type differs.
    pub fn to_dtype(&self, dtype: DType) -> Result<Self> {
        if self.is_on_host_in(dtype) { Ok(self.clone()) } else { self.converted(dtype) }
    }

    fn is_on_host_in(&self, dtype: DType) -> bool {
        self.device() == Device::CPU && self.dtype() == dtype
    }
}

table! {
    fn empty_anywhere(shape: &[usize], dtype: DType, device: Device) -> Tensor = "aten::empty.memory_format"(shape, dtype, (), device);
    pub fn full(shape: &[usize], value: f64, dtype: DType, device: Device) -> Tensor = "aten::full"(shape, value, dtype, (), device);
    pub fn zeros_like(&self) -> Tensor = "aten::zeros_like"(self);
    pub fn ones_like(&self) -> Tensor = "aten::ones_like"(self);
    pub fn arange(end: usize, device: Device) -> Tensor = "aten::arange"(end, DType::I64, (), device);
    pub fn normal_(&self, mean: f64, std: f64, generator: &Generator) -> () = "aten::normal_"(self, mean, std, generator);
    pub fn uniform_(&self, low: f64, high: f64, generator: &Generator) -> () = "aten::uniform_"(self, low, high, generator);
    pub fn bernoulli_(&self, probability: f64, generator: &Generator) -> () = "aten::bernoulli_.float"(self, probability, generator);

    fn moved(&self, device: Device, dtype: DType) -> Tensor = "aten::to.device"(self, device, dtype);
    fn converted(&self, dtype: DType) -> Tensor = "aten::to.dtype"(self, dtype);
    /// The same bytes, as another type.
    pub fn reinterpret(&self, dtype: DType) -> Tensor = "aten::view.dtype"(self, dtype);
    /// A tensor with its own copy of the data.
    pub fn copy(&self) -> Tensor = "aten::clone"(self);
    pub fn copy_(&self, source: &Tensor) -> () = "aten::copy_"(self, source);
    pub fn contiguous(&self) -> Tensor = "aten::contiguous"(self);
    pub fn detach(&self) -> Tensor = "aten::detach"(self);

    pub fn reshape(&self, shape: &[usize]) -> Tensor = "aten::reshape"(self, shape);
    pub fn flatten(&self, first: i64, last: i64) -> Tensor = "aten::flatten.using_ints"(self, first, last);
    pub fn unflatten(&self, dim: i64, sizes: &[usize]) -> Tensor = "aten::unflatten.int"(self, dim, sizes);
    pub fn unsqueeze(&self, dim: i64) -> Tensor = "aten::unsqueeze"(self, dim);
    pub fn transpose(&self, first: i64, second: i64) -> Tensor = "aten::transpose.int"(self, first, second);
    pub fn permute(&self, dims: &[i64]) -> Tensor = "aten::permute"(self, dims);
    pub fn narrow(&self, dim: i64, start: usize, length: usize) -> Tensor = "aten::narrow"(self, dim, start, length);
    pub fn split(&self, sizes: &[usize], dim: i64) -> Vec<Tensor> = "aten::split_with_sizes"(self, sizes, dim);
    pub fn cat(tensors: &[Tensor], dim: i64) -> Tensor = "aten::cat"(tensors, dim);
    pub fn stack(tensors: &[Tensor], dim: i64) -> Tensor = "aten::stack"(tensors, dim);
    /// Rotates the elements along a dimension.
    pub fn roll(&self, shift: i64, dim: i64) -> Tensor = "aten::roll"(self, [shift], [dim]);
    pub fn repeat_interleave(&self, repeats: usize, dim: i64) -> Tensor = "aten::repeat_interleave.self_int"(self, repeats, dim);
    pub fn index_select(&self, dim: i64, indices: &Tensor) -> Tensor = "aten::index_select"(self, dim, indices);
    pub fn gather(&self, dim: i64, indices: &Tensor) -> Tensor = "aten::gather"(self, dim, indices);
    pub fn scatter_add_(&self, dim: i64, indices: &Tensor, values: &Tensor) -> () = "aten::scatter_add_"(self, dim, indices, values);
    pub fn masked_fill(&self, mask: &Tensor, value: f64) -> Tensor = "aten::masked_fill.Scalar"(self, mask, value);

    pub fn add(&self, other: &Tensor) -> Tensor = "aten::add.Tensor"(self, other);
    pub fn add_(&self, other: &Tensor) -> () = "aten::add_.Tensor"(self, other);
    pub fn sub(&self, other: &Tensor) -> Tensor = "aten::sub.Tensor"(self, other);
    pub fn mul(&self, other: &Tensor) -> Tensor = "aten::mul.Tensor"(self, other);
    pub fn mul_(&self, other: &Tensor) -> () = "aten::mul_.Tensor"(self, other);
    pub fn div(&self, other: &Tensor) -> Tensor = "aten::div.Tensor"(self, other);
    pub fn add_scalar(&self, value: f64) -> Tensor = "aten::add.Scalar"(self, value);
    pub fn scale(&self, factor: f64) -> Tensor = "aten::mul.Scalar"(self, factor);
    pub fn scale_(&self, factor: f64) -> () = "aten::mul_.Scalar"(self, factor);
    /// `self + factor * first * second`.
    pub fn addcmul(&self, first: &Tensor, second: &Tensor, factor: f64) -> Tensor = "aten::addcmul"(self, first, second, factor);
    pub fn abs(&self) -> Tensor = "aten::abs"(self);
    pub fn square(&self) -> Tensor = "aten::square"(self);
    pub fn sqrt(&self) -> Tensor = "aten::sqrt"(self);
    pub fn exp(&self) -> Tensor = "aten::exp"(self);
    pub fn exp_(&self) -> () = "aten::exp_"(self);
    pub fn log(&self) -> Tensor = "aten::log"(self);
    pub fn sin(&self) -> Tensor = "aten::sin"(self);
    pub fn cos(&self) -> Tensor = "aten::cos"(self);
    pub fn greater_equal(&self, other: &Tensor) -> Tensor = "aten::ge.Tensor"(self, other);
    pub fn equal_to(&self, other: &Tensor) -> Tensor = "aten::eq.Tensor"(self, other);

    pub fn sum(&self) -> Tensor = "aten::sum"(self);
    pub fn sum_over(&self, dims: &[i64], keep_dims: bool) -> Tensor = "aten::sum.dim_IntList"(self, dims, keep_dims);
    pub fn mean(&self) -> Tensor = "aten::mean"(self);
    pub fn max(&self) -> Tensor = "aten::max"(self);
    pub fn argmax(&self, dim: i64) -> Tensor = "aten::argmax"(self, dim);
    /// The Euclidean norm of all elements.
    pub fn norm(&self) -> Tensor = "aten::linalg_vector_norm"(self);

    pub fn matmul(&self, other: &Tensor) -> Tensor = "aten::matmul"(self, other);
    /// Adds `factor * left @ right`.
    pub fn addmm_(&self, left: &Tensor, right: &Tensor, factor: f64) -> () = "aten::addmm_"(self, left, right, 1_i64, factor);
    pub fn linear(&self, weight: &Tensor, bias: Option<&Tensor>) -> Tensor = "aten::linear"(self, weight, bias);
    /// The rows of this table at `indices`. The row `padding` gets no gradient.
    pub fn embedding(&self, indices: &Tensor, padding: Option<usize>) -> Tensor = "aten::embedding"(self, indices, padding.map_or(-1, |row| row as i64));
    pub fn relu(&self) -> Tensor = "aten::relu"(self);
    pub fn tanh(&self) -> Tensor = "aten::tanh"(self);
    pub fn sigmoid(&self) -> Tensor = "aten::sigmoid"(self);
    pub fn silu(&self) -> Tensor = "aten::silu"(self);
    pub fn gelu(&self) -> Tensor = "aten::gelu"(self);
    /// GELU, approximated with tanh.
    pub fn gelu_tanh(&self) -> Tensor = "aten::gelu"(self, "tanh");
    pub fn softmax(&self, dim: i64) -> Tensor = "aten::softmax.int"(self, dim);
    pub fn log_softmax(&self, dim: i64) -> Tensor = "aten::log_softmax.int"(self, dim);
    pub fn rms_norm(&self, weight: &Tensor, epsilon: f64) -> Tensor = "aten::rms_norm"(self, weight.shape(), weight, epsilon);
    pub fn layer_norm(&self, weight: &Tensor, bias: &Tensor, epsilon: f64) -> Tensor = "aten::layer_norm"(self, weight.shape(), weight, bias, epsilon);
    /// The sum over rows of logits of each one's cross-entropy with its class.
    pub fn cross_entropy_sum(&self, classes: &Tensor) -> Tensor = "aten::cross_entropy_loss"(self, classes, (), 2_i64);
    /// Attention of these queries over `[batch, heads, length, width]`. Keys and values may have fewer heads.
    pub fn attention(&self, keys: &Tensor, values: &Tensor, bias: Option<&Tensor>, causal: bool, scale: f64) -> Tensor = "aten::scaled_dot_product_attention"(self, keys, values, bias, 0.0, causal, scale, self.shape().get(1) != keys.shape().get(1));
}
