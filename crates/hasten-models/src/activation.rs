//! Activation functions, by the names that configs use.

pub(crate) use hasten::ops::Activation;

pub(crate) const NAMES: &str = "relu, silu, swish, gelu, gelu_new and gelu_pytorch_tanh";

pub(crate) fn by_name(name: &str) -> Option<Activation> {
    Some(match name {
        "relu" => Activation::Relu,
        "silu" | "swish" => Activation::Silu,
        "gelu" => Activation::Gelu,
        "gelu_new" | "gelu_pytorch_tanh" => Activation::GeluTanh,
        _ => return None,
    })
}
