//! What `quantization_config` says of a model's files. It is read before any weights are downloaded.

use std::fmt;

use hasten::{Error, Result};
use serde_json::{Map, Value};

use crate::json_config::JsonConfig;

const KEY: &str = "quantization_config";

/// How a model's files store the weights of its linear layers, where that is not as plain floats.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum StoredQuantization {
    Nf4,
    /// bitsandbytes' other 4-bit type, which differs from NF4 only in its levels.
    Fp4,
    /// With each `[rows, columns]` that the config says a scale may stand for.
    Fp8 {
        block_sizes: Vec<[usize; 2]>,
    },
    Mxfp4,
}

impl StoredQuantization {
    /// `None` for plain weights. A format that hasten does not read is refused.
    pub(crate) fn of(config: &JsonConfig) -> Result<Option<Self>> {
        let Some(options) = find_options(config)? else { return Ok(None) };
        let method = match options.string("quant_method")? {
            Some(method) => method.to_lowercase(),
            // The first configs for bitsandbytes named no method.
            None if options.get("load_in_4bit").or(options.get("load_in_8bit")).is_some() => "bitsandbytes".to_owned(),
            None => return Err(unreadable(&options, "a format with no quant_method, such as MLX's")),
        };
        let format = match method.as_str() {
            "bitsandbytes" => read_bitsandbytes(&options)?,
            "fp8" => Self::Fp8 { block_sizes: block_size(&options, "weight_block_size")?.into_iter().collect() },
            "fbgemm_fp8" => Self::Fp8 { block_sizes: Vec::new() },
            "compressed-tensors" => read_compressed_tensors(&options)?,
            "mxfp4" => Self::Mxfp4,
            _ => {
                let name = match options.get("quant_algo").and_then(Value::as_str) {
                    Some(algorithm) => format!("{algorithm} (quant_method {method})"),
                    None => format!("{} (quant_method {method})", method.to_uppercase()),
                };
                return Err(unreadable(&options, &name));
            }
        };
        Ok(Some(format))
    }
}

impl fmt::Display for StoredQuantization {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Nf4 => "bitsandbytes' NF4",
            Self::Fp4 => "bitsandbytes' FP4",
            Self::Fp8 { .. } => "FP8",
            Self::Mxfp4 => "MXFP4",
        })
    }
}

/// Makes a config describe plain weights, as hasten saves them.
pub(crate) fn remove_quantization_config(config: &mut Map<String, Value>) {
    config.shift_remove(KEY);
    config.shift_remove("_pre_quantization_dtype");
    if let Some(Value::Object(text_config)) = config.get_mut("text_config") {
        remove_quantization_config(text_config);
    }
}

fn find_options(config: &JsonConfig) -> Result<Option<JsonConfig>> {
    if let Some(options) = config.object(KEY)?
        && !options.map.is_empty()
    {
        return Ok(Some(options));
    }
    match config.object("text_config")? {
        Some(text_config) => find_options(&text_config),
        None => Ok(None),
    }
}

fn unreadable(options: &JsonConfig, format: &str) -> Error {
    options.error(format_args!(
        "the weights are stored in {format}, which hasten does not read. It reads plain weights, bitsandbytes' NF4 \
         and FP4, FP8, and gpt-oss's MXFP4. Use the model that this one was made from, which hasten can quantise to \
         NF4 as it loads."
    ))
}

fn read_bitsandbytes(options: &JsonConfig) -> Result<StoredQuantization> {
    if options.flag("load_in_4bit")?.or(options.flag("_load_in_4bit")?) != Some(true) {
        return Err(unreadable(options, "bitsandbytes' int8 (load_in_8bit)"));
    }
    match options.string("bnb_4bit_quant_type")?.as_deref() {
        Some("nf4") => Ok(StoredQuantization::Nf4),
        Some("fp4") | None => Ok(StoredQuantization::Fp4),
        Some(other) => Err(unreadable(options, &format!("bitsandbytes' {other}"))),
    }
}

fn read_compressed_tensors(options: &JsonConfig) -> Result<StoredQuantization> {
    let format = options.required("format", JsonConfig::string)?;
    if format != "float-quantized" && format != "naive-quantized" {
        return Err(unreadable(options, &format!("compressed-tensors' {format} format")));
    }
    if let Some(sparsity) = options.object("sparsity_config")?
        && let Some(format) = sparsity.string("format")?
        && format != "dense"
    {
        return Err(unreadable(options, &format!("compressed-tensors' {format} format")));
    }
    // Rotated weights would need their inputs rotated too.
    options.forbid(&["transform_config"])?;

    let groups = options.required("config_groups", JsonConfig::object)?;
    let mut block_sizes = Vec::new();
    for name in groups.map.keys() {
        let group = groups.required(name, JsonConfig::object)?;
        let Some(weights) = group.object("weights")? else { continue };
        let kind = weights.required("type", JsonConfig::string)?;
        let bits = weights.required("num_bits", JsonConfig::size)?;
        if kind != "float" || bits != 8 {
            return Err(unreadable(options, &format!("compressed-tensors' {kind}{bits}")));
        }
        if weights.flag("symmetric")? == Some(false) {
            return Err(unreadable(options, "compressed-tensors' FP8 with zero points"));
        }
        block_sizes.extend(block_size(&weights, "block_structure")?);
        if weights.string("strategy")?.as_deref() == Some("group") {
            block_sizes.push([1, weights.required("group_size", JsonConfig::size)?]);
        }
    }
    Ok(StoredQuantization::Fp8 { block_sizes })
}

fn block_size(options: &JsonConfig, key: &str) -> Result<Option<[usize; 2]>> {
    let size: Option<[usize; 2]> = options.parse(key)?;
    if size.is_some_and(|size| size.contains(&0)) {
        return Err(options.error(format_args!("{key} must be two whole numbers above 0")));
    }
    Ok(size)
}
