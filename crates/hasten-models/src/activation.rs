//! Activation functions, by the names that configs use.

use hasten::{Result, Tensor};

pub(crate) type Activation = fn(&Tensor) -> Result<Tensor>;

pub(crate) const NAMES: &str = "relu, silu, swish, gelu, gelu_new and gelu_pytorch_tanh";

pub(crate) fn by_name(name: &str) -> Option<Activation> {
    Some(match name {
        "relu" => Tensor::relu,
        "silu" | "swish" => Tensor::silu,
        "gelu" => Tensor::gelu,
        "gelu_new" | "gelu_pytorch_tanh" => Tensor::gelu_tanh,
        _ => return None,
    })
}
