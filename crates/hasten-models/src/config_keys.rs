//! Reading the kinds of config keys that several architectures have.

use hasten::Result;
use hasten::ops::Activation;

use crate::json_config::JsonConfig;

/// Refuses a config that was saved with another head, such as a classifier's.
pub(crate) fn require_class(config: &JsonConfig, endings: &[&str]) -> Result<()> {
    let classes = config.strings("architectures")?.unwrap_or_default();
    if classes.is_empty() || classes.iter().any(|class| endings.iter().any(|ending| class.ends_with(ending))) {
        return Ok(());
    }
    Err(config.unsupported("architectures", &format!("the classes of this model type that end in {}", endings[0])))
}

pub(crate) fn read_activation(config: &JsonConfig, key: &str, default: &str) -> Result<Activation> {
    let name = config.string(key)?;
    activation_named(name.as_deref().unwrap_or(default), config, key)
}

/// transformers' `ACT2FN`. A name that it lacks is blamed on `key`.
pub(crate) fn activation_named(name: &str, config: &JsonConfig, key: &str) -> Result<Activation> {
    match name {
        "relu" => Ok(Activation::Relu),
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_new" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
        _ => Err(config.unsupported(key, "relu, silu, swish, gelu, gelu_new and gelu_pytorch_tanh")),
    }
}

pub(crate) fn read_num_heads(config: &JsonConfig, key: &str, hidden_size: usize) -> Result<usize> {
    let num_heads = config.required(key, JsonConfig::size)?;
    if !hidden_size.is_multiple_of(num_heads) {
        return Err(config.error(format_args!("{key} ({num_heads}) does not divide the model's width ({hidden_size})")));
    }
    Ok(num_heads)
}

pub(crate) fn read_token_id(config: &JsonConfig, key: &str, vocab_size: usize) -> Result<Option<usize>> {
    let Some(id) = config.integer(key)? else { return Ok(None) };
    if !(0..vocab_size as i64).contains(&id) {
        return Err(config.error(format_args!("{key} ({id}) is outside vocab_size ({vocab_size})")));
    }
    Ok(Some(id as usize))
}
