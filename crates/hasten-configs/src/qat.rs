//! Quantisation-aware training, which both tools leave to torchao, each with its own quantisers.

use crate::keys::Keys;
use crate::torchtune::component;

pub(crate) fn torchtune(keys: &mut Keys) {
    const CLASS: &str = "quantizer._component_";
    const DELAY: &str = "fake_quant_after_n_steps";
    match component(keys, "quantizer").as_deref() {
        _ if keys.user_gave("qat") => return keys.replaced_by("qat", "quantizer fake_quant_after_n_steps"),
        None => return keys.of_something_off(DELAY),
        Some("Int8DynActInt4WeightQATQuantizer" | "Int8DynActInt4WeightQATQuantizerModuleSwap") => {}
        Some(_) => {
            let reason = "hasten has only Int8DynActInt4WeightQATQuantizer";
            return keys.refuse_with(CLASS, reason, "quantizer fake_quant_after_n_steps");
        }
    }
    keys.set(CLASS, "qat", "int8-int4");
    keys.copy_or("quantizer.groupsize", "qat_group_size", 256);
    keys.lacks("quantizer.padding_allowed", "padding of groups");
    if keys.option("lora_rank").is_some() {
        keys.notice(DELAY, "left out, as torchtune's recipe for LoRA never reads it");
    } else {
        keys.copy(DELAY, "qat_after");
        if keys.has(DELAY) {
            keys.remark(DELAY, "as torchtune documents it");
        }
    }
}

pub(crate) fn axolotl(keys: &mut Keys) {
    const WEIGHTS: &str = "qat.weight_dtype";
    const DELAY: &str = "qat.fake_quant_after_n_steps";
    if keys.user_gave("qat") {
        keys.replaced_by("qat", "qat");
    }
    if keys.user_gave("qat") || !keys.has("qat") {
        return;
    }
    let scheme = match axolotl_scheme(keys) {
        Ok(scheme) => scheme,
        Err(reason) => return keys.refuse_with(WEIGHTS, reason, "qat"),
    };
    keys.set(WEIGHTS, "qat", scheme);
    keys.unused("qat.activation_dtype", "part of `qat`");
    keys.copy_or("qat.group_size", "qat_group_size", 32);
    keys.lacks("qat.quantize_embedding", "rounding of the embedding table");
    if scheme == "mxfp4" {
        keys.notice(DELAY, "left out, as Axolotl's switch does not reach MXFP4's layers");
    } else {
        keys.copy(DELAY, "qat_after");
    }

    // A fused loss reads the head's weight, and never calls the layer that would round it.
    let plugins = keys.list("plugins");
    let has_plugin = |name: &str| plugins.iter().any(|plugin| plugin.ends_with(name));
    let has_liger = has_plugin("LigerPlugin") && keys.switch("liger_fused_linear_cross_entropy") == Some(true);
    let has_cut = has_plugin("CutCrossEntropyPlugin") && keys.switch("cut_cross_entropy") != Some(false);
    keys.set("qat", "qat_head", !has_liger && !has_cut);
    if has_liger || has_cut {
        keys.remark("qat", "the fused loss of Axolotl's plugin goes around the head's rounding");
    }
}

fn axolotl_scheme(keys: &mut Keys) -> Result<&'static str, &'static str> {
    if keys.has("adapter") {
        return Err("with an adapter, hasten rounds only the adapted layers, as torchtune does. For that, pass --qat");
    }
    match (keys.text("qat.activation_dtype").as_deref(), keys.text("qat.weight_dtype").as_deref()) {
        (Some("int8"), Some("int4")) => Ok("int8-int4-asym"),
        // Axolotl then rounds the inputs to MXFP4 too, whatever their key says.
        (_, Some("mxfp4")) => Ok("mxfp4"),
        (None, Some("int4")) => Err("Axolotl rounds these weights to fp8 first. For plain int4, pass qat=int4"),
        (_, Some("nvfp4")) => Err(
            "NVFP4 scales a micro-batch's inputs as a whole, so the result would depend on the split. Try qat=mxfp4",
        ),
        _ => Err("hasten has only int4 with int8 activations, and mxfp4"),
    }
}
