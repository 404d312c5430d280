//! Each architecture follows transformers' own losses and greedy text, and what is saved of it loads there.

#![expect(clippy::print_stderr, reason = "the manual's counts come from here")]

use std::error::Error;

use hasten::dispatch::{DeviceMap, Place};
use hasten::{Accelerator, Checkpoints, DType, DeviceKind, Loader, Precision, Quantization, Run, Settings, Sgd};
use hasten_models::{
    Example, Hub, Label, LoadOptions, Lora, Model, ModelImpl, OpenOptions, Pretrained, SaveFormat, Trained,
};
use serde::Deserialize;

use super::*;

/// A head with a bias, a recurrent model, stacked experts, shared keys and a soft cap, a tower, an encoder, a classifier.
pub(super) const UNLIKE: &[&str] = &["gptj", "mamba", "deepseek_v3", "gemma3n_text", "qwen2_5_vl", "mt5", "deberta-v2"];

/// Types that cannot pass every check, for a reason of their own.
const EXCEPTIONS: &[(&str, &str)] = &[
    ("bert-generation", "its default config lets a token see later ones"),
    ("cpmant", "a token sees later ones"),
    ("deberta", "transformers' own code overflows under autocast to bf16"),
    ("dbrx", "transformers' own code mixes types under autocast to bf16"),
    ("diffllama", "transformers refuses it dropout in attention"),
    ("encoder-decoder", "its default decoder lets a token see later ones"),
    ("fnet", "transformers' own code mixes types in pure bf16"),
    ("ibert", "it has no linear layer to adapt"),
    ("laguna", "PEFT cannot load even its own adapter of the shared experts"),
    ("marian", "transformers trains its sinusoidal positions if the files happen to hold them"),
    ("mistral_large4", "PEFT cannot load even its own adapter of the experts"),
    ("modernvbert", "PEFT takes the tower's `head` for the classifier's"),
    ("moshi", "past its window, transformers' cache and its whole forward pass disagree"),
    ("paligemma", "without token types, a token sees later ones"),
    ("prophetnet", "a token sees later ones"),
    ("squeezebert", "it has no linear layer to adapt"),
    ("unlimited_ocr", "past its window, transformers' own cache changes with padding"),
];

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

#[derive(Deserialize)]
struct Expected {
    examples: Vec<Pair>,
    learning_rate: f64,
    /// Of three steps of SGD, each on all the examples.
    losses: Vec<f64>,
    greedy: Option<Vec<Vec<u32>>>,
}

#[derive(Deserialize)]
struct Pair {
    source: Vec<u32>,
    target: Vec<u32>,
}

struct Case {
    pretrained: Pretrained,
    expected: Expected,
    examples: Vec<Example>,
    scratch: PathBuf,
}

fn open(folder: &Path) -> Outcome<Pretrained> {
    let mut options = OpenOptions::default();
    options.model_impl = Some(ModelImpl::Transformers);
    Ok(Pretrained::open_with(&Hub::from_env()?, folder.to_str().unwrap(), options)?)
}

fn accelerator(change: impl FnOnce(&mut Settings)) -> Accelerator {
    let mut settings = Settings::default();
    settings.device = Some(DeviceKind::Cpu);
    change(&mut settings);
    Accelerator::new(settings).unwrap()
}

fn plain() -> Accelerator {
    accelerator(|_| {})
}

fn options(dropout: f64, lora: Option<Lora>) -> LoadOptions {
    let mut options = LoadOptions::default();
    options.dropout = Some(dropout);
    options.lora = lora;
    options
}

fn compare(what: &str, ours: &[f64], theirs: &[f64], tolerance: f64) -> Outcome {
    let is_close = |(ours, theirs): (&f64, &f64)| (ours - theirs).abs() <= tolerance * theirs.abs().max(1.0);
    if ours.len() == theirs.len() && ours.iter().zip(theirs).all(is_close) {
        return Ok(());
    }
    Err(format!("{what}: {ours:?} is not {theirs:?}").into())
}

fn steps(model: &Model, run: &mut Run<Vec<Example>>, count: usize) -> Outcome<Vec<f64>> {
    let mut losses = Vec::new();
    for _ in 0..count {
        let batch = run.next_batch()?.unwrap();
        losses.push(run.step(&batch, |pass, part| model.loss(pass, part))?.loss);
    }
    Ok(losses)
}

impl Case {
    fn open(folder: &Path, scratch: PathBuf) -> Outcome<Self> {
        let pretrained = open(folder)?;
        let expected: Expected = serde_json::from_slice(&std::fs::read(folder.join("expected.json"))?)?;
        let example = |Pair { source, target }: &Pair| {
            if pretrained.task() == hasten_models::Task::Classify {
                return Example::labelled(source.clone(), target.clone(), Label::Class(source.len() as u32 % 3));
            }
            Example::new(source.clone(), target.clone())
        };
        let examples = expected.examples.iter().map(example).collect();
        Ok(Self { pretrained, expected, examples, scratch })
    }

    fn prepare(
        &self,
        accelerator: &Accelerator,
        options: &LoadOptions,
        micro_batch_size: usize,
    ) -> Outcome<(Model, Run<Vec<Example>>)> {
        let model = self.pretrained.load(accelerator, options)?;
        let loader = Loader::new(self.examples.clone(), self.examples.len()).max_steps(3);
        let loader = loader.micro_batch_size(micro_batch_size).padded(usize::MAX, Example::tokens);
        let run = accelerator.prepare(model.parameters().clone(), Sgd::new(self.expected.learning_rate), loader)?;
        Ok((model, run))
    }

    fn train(
        &self,
        accelerator: &Accelerator,
        options: &LoadOptions,
        micro_batch_size: usize,
    ) -> Outcome<(Model, Vec<f64>)> {
        let (model, mut run) = self.prepare(accelerator, options, micro_batch_size)?;
        let losses = steps(&model, &mut run, 3)?;
        Ok((model, losses))
    }

    fn loss(&self, accelerator: &Accelerator, model: &Model) -> Outcome<f64> {
        let loss = accelerator.evaluate(|pass| model.loss(pass, &self.examples))?;
        Ok(loss.sum.item()? / loss.count as f64)
    }

    /// Gives the folder, and the loss that the peer must find for it.
    fn save(&self, model: &Model, name: &str) -> Outcome<(PathBuf, f64)> {
        let folder = self.scratch.join(name);
        model.save(&folder)?;
        Ok((folder, self.loss(&plain(), model)?))
    }

    /// The peer ran each example alone, so this also shows that none leaks into another.
    fn follows_the_losses(&self) -> Outcome<Vec<(PathBuf, f64)>> {
        let (model, losses) = self.train(&plain(), &options(0.0, None), 4)?;
        compare("losses", &losses, &self.expected.losses, 1e-4)?;
        Ok(vec![self.save(&model, "full")?])
    }

    fn generates_the_greedy_text(&self) -> Outcome {
        let Some(expected) = &self.expected.greedy else { return Ok(()) };
        let model = self.pretrained.load(&plain(), &LoadOptions::default())?;
        let mut generation = self.pretrained.generation()?;
        generation.max_new_tokens = expected.iter().map(Vec::len).max().unwrap();
        let prompts: Vec<_> = self.examples.iter().map(|example| example.source.clone()).collect();
        let generate =
            |prompts, generation: &_| plain().evaluate(|pass| model.generate(pass, prompts, generation, |_, _| Ok(())));
        let together = generate(&prompts, &generation)?;
        let alone = generate(&prompts[2..3], &generation)?;
        if together != *expected || alone[0] != expected[2] {
            return Err(format!("greedy text: {together:?} and {alone:?} are not {expected:?}").into());
        }
        // Beams reorder the cache.
        generation.num_beams = 2;
        if generate(&prompts, &generation)?[2] != generate(&prompts[2..3], &generation)?[0] {
            return Err("a beam search depends on its batch".into());
        }
        Ok(())
    }

    fn repeats_its_dropout(&self) -> Outcome {
        let options = options(0.1, None);
        let (model, mut run) = self.prepare(&plain(), &options, 3)?;
        let mut losses = steps(&model, &mut run, 1)?;
        let mut checkpoints = Checkpoints::new(self.scratch.join("checkpoints"));
        checkpoints.save(&run)?;
        losses.extend(steps(&model, &mut run, 2)?);

        let (model, mut run) = self.prepare(&plain(), &options, 3)?;
        checkpoints.resume(&mut run)?;
        compare("resumed", &steps(&model, &mut run, 2)?, &losses[1..], 0.0)?;
        let recomputing = accelerator(|settings| settings.activation_checkpointing = true);
        compare("recomputed", &self.train(&recomputing, &options, 3)?.1, &losses, 1e-5)
    }

    fn trains_an_adapter(&self) -> Outcome<Vec<(PathBuf, f64)>> {
        let mut options = options(0.0, Some(Lora::new(4)));
        let (model, losses) = self.train(&plain(), &options, 4)?;
        compare("an adapter's first loss", &losses[..1], &self.expected.losses[..1], 1e-4)?;
        if losses[1].to_bits() == losses[0].to_bits() {
            return Err("the adapter has learnt nothing".into());
        }
        let (adapter, loss) = self.save(&model, "adapter")?;
        let merged = self.scratch.join("merged");
        std::fs::create_dir(&merged)?;
        let saved = open(&adapter)?;
        let format = SaveFormat { dtype: DType::F32, max_shard_size: 100_000 };
        saved.merge(&Trained::SavedAdapter, saved.usage().clone(), &merged, format)?;

        // As with full sharding, a block's weights then exist only while it runs.
        options.places = Some(DeviceMap(vec![(String::new(), Place::Disk)]));
        compare("offloaded", &self.train(&plain(), &options, 4)?.1, &losses, 1e-5)?;
        Ok(vec![(adapter, loss), (merged, loss)])
    }

    fn trains_in_fewer_bits(&self) -> Outcome {
        let mut quantized = options(0.0, Some(Lora::new(4)));
        quantized.quantization = Some(Quantization::Int8);
        for (precision, options) in [
            (Precision::Bf16, options(0.0, None)),
            (Precision::PureBf16, options(0.0, None)),
            (Precision::Bf16, quantized),
        ] {
            let accelerator = accelerator(|settings| settings.precision = Some(precision));
            let (model, mut run) = self.prepare(&accelerator, &options, 4)?;
            let losses = steps(&model, &mut run, 1).map_err(|error| format!("in {precision}: {error}"))?;
            compare(&format!("in {precision}"), &losses, &self.expected.losses[..1], 0.05)?;
        }
        Ok(())
    }

    /// Gives what it saved.
    fn check(&self) -> Outcome<Vec<(PathBuf, f64)>> {
        let mut saved = self.follows_the_losses()?;
        self.generates_the_greedy_text()?;
        self.repeats_its_dropout()?;
        saved.extend(self.trains_an_adapter()?);
        self.trains_in_fewer_bits()?;
        Ok(saved)
    }
}

/// What went wrong with each model, if anything.
fn failures(models: &BTreeMap<String, PathBuf>) -> BTreeMap<String, String> {
    let scratch = tempfile::tempdir().unwrap();
    let mut failures = BTreeMap::new();
    let mut saved = Vec::new();
    for (name, folder) in models {
        match Case::open(folder, scratch.path().join(name)).and_then(|case| case.check()) {
            Ok(folders) => saved.extend(folders.into_iter().map(|(folder, loss)| (name, folder, loss))),
            Err(error) => drop(failures.insert(name.clone(), error.to_string())),
        }
        eprintln!("{name}: {}", failures.get(name).map_or("trained", String::as_str));
    }
    let scores = json_of(peer("score").args(saved.iter().map(|(_, folder, _)| folder)));
    for (index, (name, folder, loss)) in saved.into_iter().enumerate() {
        if scores[index].as_f64().is_none_or(|theirs| compare("", &[loss], &[theirs], 1e-4).is_err()) {
            failures
                .insert(name.clone(), format!("{} gives {} there, and {loss} here", folder.display(), scores[index]));
        }
    }
    failures
}

#[test]
fn unlike_architectures_follow_transformers() {
    let models = UNLIKE.iter().map(|&name| (name.to_owned(), tiny_model(name))).collect();
    assert_eq!(failures(&models), BTreeMap::new());
}

#[test]
fn dropout_is_the_same_for_any_micro_batches() {
    for name in ["gptj", "mt5"] {
        let case = Case::open(&tiny_model(name), PathBuf::new()).unwrap();
        let losses = |size| case.train(&plain(), &options(0.2, None), size).unwrap().1;
        let whole = losses(4);
        assert!((whole[0] - case.expected.losses[0]).abs() > 1e-3, "{name} dropped nothing");
        compare(name, &losses(1), &whole, 1e-5).unwrap();
    }
}

#[test]
fn threads_load_models_at_the_same_time() {
    let folder = tiny_model("deberta-v2");
    let count_parameters = || {
        let model = open(&folder).unwrap().load(&plain(), &LoadOptions::default()).unwrap();
        model.parameters().all().count()
    };
    let alone = count_parameters();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..10 {
                    assert_eq!(count_parameters(), alone);
                }
            });
        }
    });
}

/// `MODEL_TYPES` may name some, with spaces between them.
#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn every_architecture_follows_transformers() {
    let names: Vec<String> = match std::env::var("MODEL_TYPES") {
        Ok(names) => names.split_whitespace().map(str::to_owned).collect(),
        Err(_) => serde_json::from_value(json_of(&mut peer("types"))).unwrap(),
    };
    let mut models = BTreeMap::new();
    for (name, outcome) in tiny_models(&names.iter().map(String::as_str).collect::<Vec<_>>()) {
        match outcome {
            Ok(folder) => drop(models.insert(name, folder)),
            Err(cause) => eprintln!("{name}: transformers has no tiny model to compare with: {cause}"),
        }
    }
    let mut failures = failures(&models);
    eprintln!("{} of {} models passed", models.len() - failures.len(), models.len());
    failures.retain(|name, _| !EXCEPTIONS.iter().any(|(excepted, _)| excepted == name));
    assert!(failures.is_empty(), "{failures:#?}");
}
