//! Checkpoints that are stored quantised, which `tests/python/make_quantized.py` writes.

use hasten::{DType, Device, Quantization};
use hasten_models::Lora;

use super::refusals::assert_refused;
use super::*;

const FORMATS: [&str; 10] = [
    "nf4-double",
    "nf4-narrow",
    "nf4-gpt2",
    "fp4",
    "fp8-blocks",
    "fp8-short-blocks",
    "fp8-tensor",
    "fbgemm-fp8",
    "compressed-tensors",
    "mxfp4",
];
const UP_PROJ: &str = "model.layers.0.mlp.up_proj.weight";

fn quantized(name: &str) -> Folder {
    Folder::of(&format!("../quantized/{name}"))
}

#[track_caller]
fn assert_has_its_librarys_logits(model: &Model, name: &str) {
    let ours = accelerator().evaluate(|pass| model.logits(pass, &examples()[..2])).unwrap();
    let expected = WeightFiles::open([quantized(name).file("expected.safetensors")]).unwrap();
    assert_close(&values(&ours), &values(&expected.get("logits").unwrap()), 1e-4, name);
}

fn with_lora() -> LoadOptions {
    let mut options = LoadOptions::default();
    options.lora = Some(Lora::new(2));
    options
}

#[test]
fn each_format_gives_its_librarys_logits_and_is_saved_plain() {
    for name in FORMATS {
        let folder = quantized(name);
        assert_has_its_librarys_logits(&folder.load_with(&with_lora()).unwrap(), name);

        let saved = Folder(tempfile::tempdir().unwrap());
        folder.load().unwrap().save(&saved.0).unwrap();
        assert_eq!(saved.json("config.json").get("quantization_config"), None, "{name}");
        assert_has_its_librarys_logits(&saved.load().unwrap(), name);
    }
}

#[test]
fn nf4_stays_in_four_bits_under_lora_but_for_the_layers_that_were_left_out() {
    let layers_in_floats = |name: &str, options: &LoadOptions| {
        let model = quantized(name).load_with(options).unwrap();
        assert_has_its_librarys_logits(&model, name);
        let frozen = model.parameters().units()[1].parameters().into_iter().filter(|each| !each.is_trainable());
        let floats = frozen.filter(|each| each.shape().len() == 2 && each.tensor().dtype() != DType::U8);
        floats.map(|each| each.name().to_owned()).collect::<Vec<_>>()
    };
    let mut asked_for = with_lora();
    asked_for.quantization = Some(Quantization::Nf4);
    for options in [with_lora(), asked_for] {
        assert_eq!(layers_in_floats("nf4-double", &options), ["model.layers.0.self_attn.k_proj.weight"]);
        // Its rows of 24 share blocks with their neighbours.
        assert_eq!(layers_in_floats("nf4-narrow", &options), ["model.layers.0.mlp.down_proj.weight"]);
        assert_eq!(layers_in_floats("nf4-gpt2", &options), [""; 0]);
    }
}

#[test]
fn the_format_may_be_stated_in_text_config() {
    let folder = quantized("fp8-blocks");
    let options = folder.json("config.json")["quantization_config"].take();
    let changes = json!({ "quantization_config": null, "text_config": { "quantization_config": options } });
    let model = folder.edit("config.json", &changes).load().unwrap();
    assert_has_its_librarys_logits(&model, "fp8-blocks");

    let saved = Folder(tempfile::tempdir().unwrap());
    model.save(&saved.0).unwrap();
    assert_eq!(saved.json("config.json")["text_config"], json!({}));
}

#[test]
fn another_format_is_refused_by_name_from_the_config_alone() {
    let int8_weights = json!({ "group_0": { "weights": { "type": "int", "num_bits": 8 } } });
    for (options, name) in [
        (json!({ "quant_method": "gptq", "bits": 4 }), "GPTQ"),
        (json!({ "quant_method": "awq" }), "AWQ"),
        (json!({ "quant_method": "modelopt", "quant_algo": "NVFP4" }), "NVFP4"),
        (json!({ "quant_method": "bitsandbytes", "load_in_4bit": false, "load_in_8bit": true }), "int8"),
        (json!({ "quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized" }), "nvfp4-pack-quantized"),
        (
            json!({ "quant_method": "compressed-tensors", "format": "naive-quantized", "config_groups": int8_weights }),
            "int8",
        ),
        (json!({ "group_size": 64, "bits": 4 }), "MLX"),
    ] {
        let folder = Folder::of("qwen3").edit("config.json", &json!({ "quantization_config": options }));
        std::fs::remove_file(folder.file("model.safetensors")).unwrap();
        assert_refused(folder.load(), &["config.json", name, "Use the model that this one was made from"]);
    }
}

#[test]
fn a_damaged_group_of_tensors_is_named() {
    let filled = |shape: &[usize], value, dtype| Some(Tensor::full(shape, value, dtype, Device::CPU).unwrap());
    for (name, suffix, replacement, problem) in [
        ("nf4-double", ".nested_absmax", None, "nested_absmax is missing"),
        ("nf4-double", ".quant_state.bitsandbytes__nf4", None, "quant_state is missing"),
        ("nf4-double", ".quant_state.bitsandbytes__nf4", filled(&[9], 1.0, DType::U8), "malformed"),
        ("nf4-double", "", filled(&[100, 1], 1.0, DType::U8), "100 bytes, where its quant_state calls for 4096"),
        ("nf4-narrow", ".absmax", filled(&[6], 1.0, DType::U8), "of type uint8"),
        ("nf4-narrow", ".absmax", filled(&[6], f64::NAN, DType::F32), "not a finite number"),
        ("fp8-blocks", "_scale_inv", None, "scale is missing"),
        ("fp8-blocks", "_scale_inv", filled(&[2, 6], 1.0, DType::F32), "[2, 6] does not fit"),
        ("fp8-blocks", "", filled(&[24, 16], 1.0, DType::F32), "no place"),
    ] {
        let part = format!("{UP_PROJ}{suffix}");
        let folder = quantized(name).edit_weights(|tensors| {
            tensors.remove(&part).unwrap();
            tensors.extend(replacement.map(|tensor| (part, tensor)));
        });
        assert_refused(folder.load_with(&with_lora()), &[UP_PROJ, problem]);
    }
}

#[test]
fn a_config_that_does_not_belong_to_the_weights_is_refused() {
    let edited = |name, changes| quantized(name).edit("config.json", &changes).load();
    assert_refused(edited("nf4-narrow", json!({ "intermediate_size": 32 })), &["gate_proj", "[24, 16]", "[32, 16]"]);
    assert_refused(
        edited("fp8-blocks", json!({ "quantization_config": null })),
        &["F8_E4M3", "no quantization_config"],
    );
    let as_mxfp4 = json!({ "quantization_config": { "quant_method": "mxfp4" } });
    assert_refused(edited("fp8-blocks", as_mxfp4), &["MXFP4, but no tensor is"]);
}

#[test]
fn damaged_mxfp4_scales_are_named() {
    const EXPERTS: &str = "model.layers.0.mlp.experts.down_proj";
    for (shape, exponent, problem) in [([3, 64, 2], 127.0, "[3, 64, 2]"), ([3, 64, 1], 255.0, "not a finite number")] {
        let scales = Tensor::full(&shape, exponent, DType::U8, Device::CPU).unwrap();
        let folder =
            quantized("mxfp4").edit_weights(|tensors| drop(tensors.insert(format!("{EXPERTS}_scales"), scales)));
        assert_refused(folder.load(), &[EXPERTS, problem]);
    }
}
