//! A config's `layer_types`: which layers see everything, which a window, and which are recurrent.

use hasten::Result;
use hasten::ops::MaskType;

use crate::json_config::JsonConfig;

pub(super) const FULL: &str = "full_attention";
pub(super) const SLIDING: &str = "sliding_attention";

pub(super) fn read_num_layers(config: &JsonConfig) -> Result<usize> {
    config.required("num_hidden_layers", JsonConfig::layer_count)
}

/// For each layer, whether its type is `other` and not full attention. `by_default` decides without `layer_types`.
pub(super) fn read_layer_types(
    config: &JsonConfig,
    other: &str,
    by_default: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    let num_layers = read_num_layers(config)?;
    let Some(names) = config.strings("layer_types")? else { return Ok((0..num_layers).map(by_default).collect()) };
    if names.len() != num_layers {
        return Err(config.error(format_args!("layer_types has {} entries for {num_layers} layers", names.len())));
    }
    if names.iter().any(|name| name != FULL && name != other) {
        return Err(config.unsupported("layer_types", &format!("{FULL} and {other}")));
    }
    Ok(names.iter().map(|name| name == other).collect())
}

/// Each layer's mask. `is_sliding` decides without `layer_types`.
pub(super) fn read_masks(config: &JsonConfig, is_sliding: impl Fn(usize) -> bool) -> Result<Vec<MaskType>> {
    let mask = |is_sliding| {
        if is_sliding {
            config.required("sliding_window", JsonConfig::size).map(MaskType::SlidingWindow)
        } else {
            Ok(MaskType::Causal)
        }
    };
    read_layer_types(config, SLIDING, is_sliding)?.into_iter().map(mask).collect()
}

/// For a family in which every layer has the `sliding_window`, if there is one.
pub(super) fn read_mask_of_all_layers(config: &JsonConfig) -> Result<MaskType> {
    Ok(config.size("sliding_window")?.map_or(MaskType::Causal, MaskType::SlidingWindow))
}

/// The default of a family in which the last of every `period` layers has full attention.
pub(super) fn all_but_every(period: usize) -> impl Fn(usize) -> bool {
    move |layer_idx| !(layer_idx + 1).is_multiple_of(period)
}
