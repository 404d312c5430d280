//! Each kind of adapter goes from PEFT to hasten and back. Python is slow to start, so one run of it takes many folders.

use std::path::{Path, PathBuf};

use hasten::{Loader, Sgd};

use super::*;

const JOB: &str = "finetune --batch-size 4 --max-steps 2 --save-every 2 --lr 0.03 --warmup-steps 0";
const TEXT: &str = "a <t0>b<t19> <t1>";

/// The examples of `tests/python/peft_adapters.py`.
fn examples_for(model: &Pretrained) -> Vec<Example> {
    let vocab_size = model.vocab_size() as u32;
    let within = |ids: &[u32]| ids.iter().map(|id| id % vocab_size).collect();
    let rows: Vec<BTreeMap<String, Vec<u32>>> = serde_json::from_slice(&std::fs::read(EXAMPLES).unwrap()).unwrap();
    let mut examples: Vec<_> =
        rows.iter().map(|row| example(model, within(&row["source"]), within(&row["target"]))).collect();
    let last: Vec<u32> = (vocab_size - 3..vocab_size).collect();
    examples.push(example(model, last.clone(), last));
    examples
}

fn open_folder(folder: &Path) -> Pretrained {
    open(folder.to_str().unwrap())
}

fn our_logits(folder: &Path) -> Vec<f32> {
    let pretrained = open_folder(folder);
    let accelerator = accelerator();
    let model = pretrained.load(&accelerator, &LoadOptions::default()).unwrap();
    accelerator.evaluate(|pass| model.logits(pass, &examples_for(&pretrained))?.to_vec()).unwrap()
}

fn peers(folder: &Path) -> WeightFiles {
    WeightFiles::open([folder.join("peer.safetensors")]).unwrap()
}

#[track_caller]
fn assert_near(ours: &[f32], theirs: &[f32], what: impl std::fmt::Debug) {
    let apart = distance(ours, theirs);
    assert!(apart < 1e-4, "{what:?}: {apart} apart");
}

fn assert_has_pefts_gradients(folder: &Path) {
    let pretrained = open_folder(folder);
    let examples = examples_for(&pretrained);
    let accelerator = accelerator();
    let mut options = LoadOptions::default();
    options.dropout = Some(0.0);
    let model = pretrained.load(&accelerator, &options).unwrap();
    let mut run = accelerator.prepare(model.parameters().clone(), Sgd::new(0.0), Loader::new(vec![()], 1)).unwrap();
    run.backward(|pass| model.loss(pass, &examples)).unwrap();

    let count: usize = examples.iter().map(Example::trained).sum();
    let peers = peers(folder);
    assert_eq!(model.parameters().trainable().count(), peers.names().count() - 1, "{}", folder.display());
    for parameter in model.parameters().trainable() {
        let ours = parameter.tensor().grad().unwrap().unwrap().scale((count as f64).recip()).unwrap();
        let theirs = peers.get(&format!("gradient.{}", parameter.name())).unwrap();
        assert_near(&ours.to_vec().unwrap(), &theirs.to_vec().unwrap(), (folder, parameter.name()));
    }
}

/// Trains in `output`, and merges both what that saves and its checkpoint. Gives the folders for the peer to open.
fn train_and_merge(model: &Path, options: &str, output: &Path) -> Vec<PathBuf> {
    run(hasten(&format!("{JOB} {options} --model")).arg(model).arg("--output").arg(output));
    let logits = our_logits(output);
    let of_checkpoint = output.with_extension("of-checkpoint");
    run(hasten("merge-weights").arg(output.join("checkpoints")).arg(&of_checkpoint));
    assert_near(&our_logits(&of_checkpoint), &logits, &of_checkpoint);
    if open_folder(output).adapter().is_none() {
        return vec![output.to_owned()];
    }
    let merged = output.with_extension("merged");
    run(hasten("merge-weights").args([output, &merged]));
    assert_near(&our_logits(&merged), &logits, &merged);
    vec![output.to_owned(), merged]
}

fn assert_peer_agrees(folders: &[PathBuf]) {
    for folder in folders {
        let request = serde_json::json!({ "text": TEXT, "vocab_size": open_folder(folder).vocab_size() });
        std::fs::write(folder.join("request.json"), request.to_string()).unwrap();
    }
    run(python("peft_adapters.py").arg("open").args(folders));
    for folder in folders {
        let peers = peers(folder);
        assert_near(&our_logits(folder), &peers.get("logits").unwrap().to_vec().unwrap(), folder);
    }
}

/// After [`assert_peer_agrees`].
fn assert_peer_has_added_tokens(folder: &Path) {
    let ids = open_folder(folder).tokenizer().encode(TEXT, false).unwrap();
    let their_ids = peers(folder).get("ids").unwrap().to_vec::<i64>().unwrap();
    assert_eq!(ids.into_iter().map(i64::from).collect::<Vec<_>>(), their_ids, "{}", folder.display());
}

#[test]
fn pefts_adapters_are_run_continued_and_merged() {
    let scratch = tempfile::tempdir().unwrap();
    run(python("peft_adapters.py").arg("make").arg(scratch.path()));
    let adapters: Vec<_> = std::fs::read_dir(&scratch).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(adapters.len(), 14);

    let mut saved = Vec::new();
    for adapter in adapters {
        let logits = peers(&adapter).get("logits").unwrap().to_vec().unwrap();
        assert_near(&our_logits(&adapter), &logits, &adapter);
        assert_has_pefts_gradients(&adapter);
        let merged = adapter.with_extension("plain");
        run(hasten("merge-weights").args([&adapter, &merged]));
        assert_near(&our_logits(&merged), &logits, &merged);

        let continued = PathBuf::from(format!("{}-continued", adapter.display()));
        saved.extend(train_and_merge(&adapter, "--data samples/chat.jsonl", &continued));
        assert!(distance(&our_logits(&continued), &logits) > 1e-3, "{} has not learnt", continued.display());
    }
    assert_peer_agrees(&saved);
}

/// Each job is a model and options. `GROW` stands for adding more tokens than the tiny models have spare rows.
fn assert_peer_opens(jobs: &[(&str, &str)]) {
    let scratch = tempfile::tempdir().unwrap();
    let tokens = (0..20).map(|index| format!("<t{index}>")).collect::<Vec<_>>().join(",");
    let data = scratch.path().join("data.jsonl");
    let rows = ["<t1>", "<t19>", "c <t0>"].map(|text| format!(r#"{{"x": "{text} <t18>", "y": "{text}"}}"#));
    std::fs::write(&data, (rows.join("\n") + "\n").repeat(2)).unwrap();

    let mut saved = Vec::new();
    let mut with_added_tokens = Vec::new();
    for (index, (model, options)) in jobs.iter().enumerate() {
        let options = options.replace("GROW", &format!("--add-tokens {tokens}"));
        let options = format!("{options} --source x --target y --data {}", data.display());
        let model = if model.contains('/') { PathBuf::from(model) } else { Path::new("tests/fixtures").join(model) };
        let folders = train_and_merge(&model, &options, &scratch.path().join(format!("job-{index}")));
        if options.contains("--add-tokens") {
            with_added_tokens.extend(folders.clone());
        }
        saved.extend(folders);
    }
    assert_peer_agrees(&saved);
    for folder in with_added_tokens {
        assert_peer_has_added_tokens(&folder);
    }
}

#[test]
fn peft_and_transformers_open_what_each_option_saves() {
    assert_peer_opens(&[
        ("qwen3", r"--lora-rank 2 --lora-rslora --lora-targets o_proj,.*\.\d{1,2}\.mlp.*"),
        ("llama2", "--lora-rank 2 --lora-dora --lora-dropout 0.2 --lora-modules-to-save lm_head,input_layernorm GROW"),
        ("smollm2", "--lora-rank 2 --lora-modules-to-save lm_head"),
        ("smollm2", "--lora-rank 2 GROW"),
        ("llama3", "--lora-rank 2 --add-tokens <t0>,<t1>"),
        ("qwen3", "GROW"),
        ("t5", "--lora-rank 2 --lora-dora GROW"),
    ]);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn peft_and_transformers_open_them_for_other_models_and_topologies() {
    assert_peer_opens(&[
        ("llama3", "--lora-rank 2 GROW"),
        ("llama3", "--lora-rank 2 --lora-modules-to-save embed_tokens GROW"),
        ("qwen3", "--lora-rank 2 --lora-dora --lora-modules-to-save mlp,q_norm --num-processes 2 --tensor-parallel 2"),
        ("qwen3", "--lora-rank 2 --lora-dora --lora-modules-to-save embed_tokens --num-processes 2 --shard full GROW"),
        ("gpt2", "--lora-rank 2 --lora-dora --lora-modules-to-save wte,wpe,ln_f GROW"),
        ("gpt2", "--lora-rank 2 GROW"),
        ("flan-t5", "--lora-rank 2 --lora-modules-to-save shared"),
        ("flan-t5", "GROW"),
        ("bart", "--lora-rank 2 GROW"),
        ("bart", "GROW"),
        ("bert", "--lora-rank 2 --lora-dora --lora-modules-to-save LayerNorm GROW"),
        ("distilbert", "GROW"),
        ("gemma2", "--lora-rank 2 --lora-dora GROW"),
        ("gemma3-text", "--lora-rank 2 --lora-modules-to-save embed_tokens,q_norm"),
        ("gemma3", "GROW"),
        ("gemma3", "--lora-rank 2 --lora-targets .*q_proj --lora-modules-to-save mlp GROW"),
        ("mistral", "--lora-rank 2 --lora-dora --num-processes 2 --tensor-parallel 2"),
        ("phi3", "--lora-rank 2 --lora-dora --num-processes 2 --tensor-parallel 2"),
        ("lfm2", "--lora-rank 2 --lora-dora --lora-targets q_proj,w1 --lora-modules-to-save conv GROW"),
    ]);
}

#[test]
fn peft_and_transformers_open_a_mixture_and_a_wrapped_model() {
    assert_peer_opens(&[
        ("qwen3-moe", "--lora-rank 2 --lora-rslora"),
        ("gemma4", "--lora-rank 2"),
        ("qwen3.5-moe", ""),
    ]);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn peft_and_transformers_open_every_family() {
    let families = "gemma gemma2 gemma3-text gemma3 gemma4-text gemma4 phi3 granite granite4 smollm3 olmo3 ministral ministral3 \
        mistral3 mixtral qwen3-moe gpt-oss qwen3.5-text qwen3.5 qwen3.5-moe-text qwen3.5-moe lfm2 modernbert";
    let mut jobs: Vec<_> =
        families.split_whitespace().flat_map(|family| [(family, ""), (family, "--lora-rank 2")]).collect();
    jobs.extend([
        ("qwen3-moe", "--lora-rank 2 --lora-targets gate,gate_proj,up_proj"),
        ("qwen3-moe", "--lora-rank 2 --lora-targets mlp.gate_proj,mlp.down_proj --lora-dropout 0.1"),
        ("mixtral", "--lora-rank 2 --lora-targets w2 --num-processes 2 --shard full"),
        ("gpt-oss", "--lora-rank 2 --lora-targets gate_up_proj,router"),
    ]);
    assert_peer_opens(&jobs);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn published_tokenizers_keep_added_tokens() {
    assert_peer_opens(&[
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "--lora-rank 2 --lora-dora lr=1e-3 GROW"),
        ("google-t5/t5-small", "lr=1e-4 GROW"),
        ("distilbert/distilgpt2", "--lora-rank 2 lr=1e-3 GROW"),
        ("distilbert/distilbert-base-uncased", "--lora-rank 2 lr=1e-3 GROW"),
    ]);
}
