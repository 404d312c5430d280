//! Quantisation-aware training, frozen layers, LoRA+ and DFT, against what `tests/python/make_qat.py` recorded.

use hasten::{DType, Tensor, WeightFiles};
use hasten_models::{Qat, QatScheme};

use super::*;

const JOB: &str = "--data qat/texts.jsonl --optimizer sgd --lr 0.05 --lr-schedule constant --warmup-steps 0 \
    --max-grad-norm 0 --weight-decay 0 --batch-size 2 --max-steps 2";
const TORCHTUNES: &str = "qat/llama --qat int8-int4 --qat-group-size 16";
const SOME_LAYERS: &str = "qat/llama --train-layers 1 --train-only lm_head";

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    std::os::unix::fs::symlink(project("tests/qat"), scratch.path("qat")).unwrap();
    scratch
}

fn recorded(scratch: &Scratch) -> BTreeMap<String, Vec<f64>> {
    serde_json::from_str(&scratch.read("qat/curves.json")).unwrap()
}

fn curve(scratch: &Scratch, options: &str) -> Vec<f64> {
    scratch.finetune(&format!("{JOB} --output out --overwrite --model {options}")).ends(0, &[]);
    scratch.curve("out")
}

#[test]
fn rounded_values_and_their_gradients_are_torchaos_to_the_bit() {
    let files = WeightFiles::open([project("tests/qat/rounded.safetensors")]).unwrap();
    for scheme in [QatScheme::Int8Int4, QatScheme::Int8Int4Asymmetric, QatScheme::Mxfp4] {
        let mut qat = Qat::new(scheme);
        qat.group_size = if scheme == QatScheme::Mxfp4 { 32 } else { 16 };
        for (dtype, dtype_name) in [(DType::F32, "fp32"), (DType::BF16, "bf16")] {
            for side in ["input", "weight"] {
                let read = |name| files.get(name).unwrap().to_dtype(dtype).unwrap().copy().unwrap();
                let leaf = read("matrix");
                leaf.set_requires_grad(true).unwrap();
                let rounded = if side == "input" { qat.round_input(&leaf) } else { qat.round_weight(&leaf) }.unwrap();
                rounded.mul(&read("gradient")).unwrap().sum().unwrap().backward().unwrap();
                let ours = Tensor::stack(&[rounded.detach().unwrap(), leaf.grad().unwrap().unwrap()], 0).unwrap();
                let name = format!("{}.{side}.{dtype_name}", scheme.name());
                let expected = files.get(&name).unwrap();
                assert_eq!(ours.to_vec::<f32>().unwrap(), expected.to_vec::<f32>().unwrap(), "{name}");
            }
        }
    }
}

#[test]
fn losses_and_gradient_norms_are_those_of_torchao_and_peft() {
    let scratch = scratch();
    for (options, expected) in recorded(&scratch) {
        assert_rounded_alike(&curve(&scratch, &options), &expected, &options);
    }
}

/// A last bit can decide which way a number is rounded, and after an update the weights differ in theirs.
#[track_caller]
fn assert_rounded_alike(ours: &[f64], expected: &[f64], options: &str) {
    let first_step = |curve: &[f64]| [curve[0], curve[2]];
    assert_close(&first_step(ours), &first_step(expected), 1e-3);
    assert_close(ours, expected, if options.contains("--qat") { 1e-2 } else { 1e-4 });
}

#[test]
fn the_split_does_not_change_a_rounded_or_partly_frozen_run() {
    let scratch = scratch();
    let expected = recorded(&scratch);
    for (options, split) in [
        (TORCHTUNES, "--micro-batch-size 1 --activation-checkpointing"),
        (TORCHTUNES, "--num-processes 2 --shard full"),
        (SOME_LAYERS, "--num-processes 2 --shard full --activation-checkpointing"),
    ] {
        assert_rounded_alike(&curve(&scratch, &format!("{options} {split}")), &expected[options], options);
    }
}

#[test]
fn a_resume_notices_another_rounding() {
    let scratch = scratch();
    let job = format!("{JOB} --output out --save-every 1 --resume --model qat/llama");
    scratch.finetune(&format!("{job} --qat int4")).ends(0, &["int4 in groups of 32, from step 1"]);
    for other in ["", "--qat mxfp4", "--qat int4 --qat-group-size 16"] {
        scratch.finetune(&format!("{job} max_steps=3 {other}")).refused(&["quantisation-aware training"]);
    }
    scratch.finetune(&format!("{job} max_steps=3 --qat int4 --qat-after 2")).ends(0, &["first rounded step was `1`"]);
}

#[test]
fn frozen_weights_are_saved_unchanged_also_from_a_checkpoint() {
    let scratch = scratch();
    scratch.finetune(&format!("{JOB} --model qat/llama --output base")).ends(0, &[]);
    // Mixed precision computes with frozen matrices in 16 bits, which these are not.
    let options = "--model base --train-layers -1 --precision bf16 --save-every 2 --output out";
    scratch.finetune(&format!("{JOB} {options}")).ends(0, &[]);
    let open = |folder: &str| WeightFiles::open([scratch.path(folder).join("model.safetensors")]).unwrap();
    let (base, trained) = (open("base"), open("out"));
    for name in base.names() {
        let values = |files: &WeightFiles| files.get(name).unwrap().to_vec::<f32>().unwrap();
        assert_eq!(values(&base) != values(&trained), name.contains("layers.0."), "{name}");
    }
    scratch.run("merge-weights out/checkpoints merged").ends(0, &[]);
    assert_eq!(scratch.weights("merged"), scratch.weights("out"));

    scratch.finetune(&format!("{JOB} --model qat/llama --lr 0.1 --output base --overwrite")).ends(0, &[]);
    scratch.run("merge-weights out/checkpoints other").refused(&["is not the model"]);
}

#[test]
fn what_cannot_be_rounded_or_trained_is_refused() {
    let scratch = scratch();
    for (options, words) in [
        ("qat/llama --qat int4 --qat-group-size 64", "A group size of 32 suits"),
        ("qat/llama --qat mxfp4 --qat-group-size 16", "MXFP4 has groups of 32"),
        ("qat/llama --qat-after 3", "need --qat"),
        ("qat/llama --qat int4 --num-processes 2 --tensor-parallel 2", "tensor parallelism would split"),
        ("qat/llama --qat int4 --lora-rank 2 --quantize nf4", "unquantised"),
        ("qat/llama --qat int4 --lora-rank 2 --lora-dora", "DoRA"),
        ("qat/llama --qat int4 --objective dft", "supervised training"),
        ("mixtral --qat int4 --qat-group-size 8", "dense decoders"),
        ("qat/tied --train-only lm_head", "which is also the head"),
        ("qat/llama --train-layers 0", "nothing to train"),
        ("qat/llama --train-layers 1 --lora-rank 2", "an adapter freezes"),
        ("qat/llama --loraplus-lr-ratio 4", "without --lora-rank"),
        ("qat/llama --lora-rank 2 --loraplus-lr-ratio 0", "above 0"),
    ] {
        scratch.finetune(&format!("{JOB} --dry-run --model {options}")).refused(&[words]);
    }
}
