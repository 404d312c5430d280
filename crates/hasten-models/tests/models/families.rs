//! What every newer family must show, on the checkpoints that `tests/python/make_families.py` writes.

use super::parity::agrees_with_transformers;
use super::*;

fn sgd_follows_transformers(name: &str) {
    let model = Folder::of(name).load().unwrap();
    let examples = examples_for(&model);
    let their_losses = values(&expected(name).get("sgd_losses").unwrap());
    let loader = Loader::new(examples, 8).shuffle(false).max_steps(their_losses.len()).micro_batch_size(3);
    let mut run = accelerator().prepare(model.parameters().clone(), Sgd::new(0.02), loader).unwrap();
    run.set_max_grad_norm(None).unwrap();
    let mut losses = Vec::new();
    while let Some(batch) = run.next_batch().unwrap() {
        losses.push(run.step(&batch, |pass, part| model.loss(pass, part)).unwrap().loss as f32);
    }
    assert_close(&losses, &their_losses, 1e-4, "losses");
}

fn examples_do_not_leak(name: &str) {
    let model = Folder::of(name).load().unwrap();
    let logits = |examples: &[Example]| values(&accelerator().evaluate(|pass| model.logits(pass, examples)).unwrap());
    let mut examples = examples_for(&model);
    let before = logits(&examples);
    let changed = &mut examples[3];
    for token in changed.source.iter_mut().chain(&mut changed.target) {
        *token = (*token + 1) % 128;
    }
    let after = logits(&examples);

    let trained = |examples: &[Example]| examples.iter().map(Example::trained).sum::<usize>();
    let width = before.len() / trained(&examples);
    let own = trained(&examples[..3]) * width..trained(&examples[..4]) * width;
    assert!(before[own.clone()].iter().zip(&after[own.clone()]).any(|(old, new)| (old - new).abs() > 0.01));
    // Experts get other tokens beside these, so their matmuls may round otherwise.
    assert_close(&after[..own.start], &before[..own.start], 5e-6, "earlier examples");
    assert_close(&after[own.end..], &before[own.end..], 5e-6, "later examples");
}

fn generation_follows_transformers(name: &str) {
    // An end token that is never written, so that every text goes past the window.
    let folder = Folder::of(name).edit("generation_config.json", &json!({ "eos_token_id": 128 }));
    let model = folder.load().unwrap();
    let prompts: Vec<_> = examples().into_iter().map(|example| example.source).collect();
    for (search, num_beams) in [("greedy", 1), ("beams", 2)] {
        let theirs = expected(name).get(search).unwrap();
        let mut options = folder.open().generation().unwrap();
        options.num_beams = num_beams;
        options.max_new_tokens = theirs.shape()[1];
        let ours = accelerator().evaluate(|pass| model.generate(pass, &prompts, &options, |_, _| Ok(()))).unwrap();
        let ours: Vec<i64> = ours.concat().into_iter().map(i64::from).collect();
        assert_eq!(ours, theirs.to_vec::<i64>().unwrap(), "{search}");
    }
}

/// Towers, spare tensors and each expert's own matrices are all written back, under the names that they had.
fn saving_gives_back_the_same_tensors(name: &str) {
    let folder = Folder::of(name);
    let saved = tempfile::tempdir().unwrap();
    folder.load().unwrap().save(saved.path()).unwrap();
    let theirs = WeightFiles::open([folder.file("model.safetensors")]).unwrap();
    let ours = WeightFiles::open([saved.path().join("model.safetensors")]).unwrap();
    assert_eq!(ours.names().collect::<Vec<_>>(), theirs.names().collect::<Vec<_>>());
    for name in theirs.names() {
        assert_eq!(ours.shape(name), theirs.shape(name), "{name}");
        assert_eq!(ours.checksum(name).unwrap(), theirs.checksum(name).unwrap(), "{name}");
    }
    let processor = "preprocessor_config.json";
    assert_eq!(saved.path().join(processor).exists(), folder.file(processor).exists());
}

macro_rules! families {
    ($($family:ident: $fixture:literal,)*) => {
        $(mod $family {
            #[test]
            fn agrees_with_transformers() {
                super::agrees_with_transformers($fixture);
                super::sgd_follows_transformers($fixture);
            }

            #[test]
            fn examples_do_not_leak() {
                super::examples_do_not_leak($fixture);
            }

            #[test]
            fn saving_gives_back_the_same_tensors() {
                super::saving_gives_back_the_same_tensors($fixture);
            }
        })*
    };
}

macro_rules! decoders {
    ($($family:ident: $fixture:literal,)*) => {
        families! { $($family: $fixture,)* }

        mod generation_follows_transformers {
            $(#[test]
            fn $family() {
                super::generation_follows_transformers($fixture);
            })*
        }
    };
}

decoders! {
    gemma: "gemma",
    gemma2: "gemma2",
    gemma3_text: "gemma3-text",
    gemma3: "gemma3",
    gemma4_text: "gemma4-text",
    gemma4: "gemma4",
    phi3: "phi3",
    granite: "granite",
    granite4: "granite4",
    smollm3: "smollm3",
    olmo3: "olmo3",
    ministral: "ministral",
    ministral3: "ministral3",
    mistral3: "mistral3",
    mixtral: "mixtral",
    qwen3_moe: "qwen3-moe",
    gpt_oss: "gpt-oss",
    qwen3_5_text: "qwen3.5-text",
    qwen3_5: "qwen3.5",
    qwen3_5_moe_text: "qwen3.5-moe-text",
    qwen3_5_moe: "qwen3.5-moe",
    lfm2: "lfm2",
}

families! {
    modernbert: "modernbert",
    modernbert_biased: "modernbert-biased",
}
