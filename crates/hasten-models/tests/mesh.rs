//! Every axis of the mesh, alone and in pairs, gives one process's losses, gradient norms, weights and predictions.

mod families;
#[path = "../../../tests/jobs/mod.rs"]
mod jobs;
#[path = "../../../tests/ports/mod.rs"]
mod ports;

use std::path::{Path, PathBuf};

use hasten::torch::operator;
use hasten::{
    Accelerator, AdamW, Checkpoints, DeviceKind, Loader, Loss, Optimizer, Pass, Precision, Ranks, Result, Run,
    Settings, Sgd, Sharding, Tensor, save_parameters,
};
use hasten_models::{Example, Hub, LoadOptions, Lora, Model, Pretrained};
use serde_json::{Value, json};

use self::jobs::in_jobs;

const TOLERANCE: f64 = 1e-4;
const BATCH_SIZE: usize = 5;
/// An epoch's last batch is one example, which leaves replicas with none.
const EXAMPLES: usize = 2 * BATCH_SIZE + 1;

/// Each axis alone on four processes.
const ALONE: [&str; 5] = ["", "shard=full", "context=4", "pipeline=4", "tensor=4"];
const PAIRS: [&str; 12] = [
    "shard=full group=2",
    "shard=optimizer group=2",
    "shard=gradients group=2",
    "context=2",
    "context=2 shard=full",
    "context=2 shard=full group=2",
    "context=2 tensor=2",
    "pipeline=2",
    "pipeline=2 shard=full",
    "pipeline=2 context=2",
    "pipeline=2 tensor=2",
    "tensor=2 shard=full",
];

/// `mesh` is words such as `pipeline=2`.
fn on_mesh(settings: &Settings, mesh: &str) -> Accelerator {
    let mut settings = settings.clone();
    for (key, value) in mesh.split(' ').filter_map(|word| word.split_once('=')) {
        match key {
            "shard" => settings.sharding = value.parse::<Sharding>().unwrap(),
            "offload" => settings.offload = value.parse().unwrap(),
            "group" => settings.shard_group_size = Some(value.parse().unwrap()),
            "context" => settings.context_parallel = value.parse().unwrap(),
            "pipeline" => settings.pipeline_parallel = value.parse().unwrap(),
            "tensor" => settings.tensor_parallel = value.parse().unwrap(),
            "recompute" => settings.activation_checkpointing = true,
            "precision" => settings.precision = Some(value.parse::<Precision>().unwrap()),
            _ => panic!("{key} is no setting"),
        }
    }
    Accelerator::new(settings).unwrap()
}

fn one_cpu_process(settings: &Settings) -> Accelerator {
    let mut alone = settings.clone();
    alone.ranks = Ranks::default();
    alone.device = Some(DeviceKind::Cpu);
    alone.simulation = None;
    Accelerator::new(alone).unwrap()
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

fn scratch(name: &str) -> PathBuf {
    Path::new(&std::env::var_os("SCRATCH").unwrap()).join(name)
}

/// A random Mistral of five layers, with a window, grouped heads, and a vocabulary that no number of ranks divides.
fn awkward_model(settings: &Settings, changes: &Value) -> PathBuf {
    let folder = scratch(&format!("model-{}", settings.ranks.rank));
    std::fs::create_dir_all(&folder).unwrap();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        std::fs::copy(fixture("mistral").join(name), folder.join(name)).unwrap();
    }
    let mut config = json!({
        "model_type": "mistral", "num_hidden_layers": 5, "hidden_size": 16, "intermediate_size": 32, "head_dim": 4,
        "num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 9, "vocab_size": 131,
        "max_position_embeddings": 256, "tie_word_embeddings": true,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    std::fs::write(folder.join("config.json"), config.to_string()).unwrap();

    let model = Model::random(&one_cpu_process(settings), &config, &LoadOptions::default()).unwrap();
    let mut named: Vec<_> =
        model.parameters().all().map(|parameter| (parameter.name().to_owned(), parameter)).collect();
    named.retain(|(name, _)| name != "lm_head.weight" || config["tie_word_embeddings"] == false);
    save_parameters(folder.join("model.safetensors"), named).unwrap();
    folder
}

/// Of many lengths, and with ids from all of the vocabulary. One has a single token, which is fewer than there are ranks.
fn examples(vocab_size: usize) -> Vec<Example> {
    let ids = |first: usize, length: usize| -> Vec<u32> {
        (0..length).map(|at| (vocab_size - 1 - (first + at * at * 7919) % (vocab_size - 4)) as u32).collect()
    };
    (0..EXAMPLES).map(|row| Example::new(ids(row * 11, 1 + row * 17 % 31), ids(row * 5, 1 + row * 7 % 13))).collect()
}

#[derive(Clone, Copy)]
struct Job {
    options: fn(&mut LoadOptions),
    loss: fn(&Model, &Pass, &[Example]) -> Result<Loss>,
    optimizer: fn() -> Optimizer,
    steps: usize,
}

const FULL: Job = Job { options: |_| {}, loss: Model::loss, optimizer: || Sgd::new(0.05).into(), steps: 20 };
const LORA: Job =
    Job { options: |options| options.lora = Some(Lora::new(2)), optimizer: || Sgd::new(0.3).into(), ..FULL };
const PREFERENCES: Job = Job { loss: preference_loss, ..FULL };

/// DPO's loss with no reference: each example's target is preferred to its reverse, after the one prompt.
fn preference_loss(model: &Model, pass: &Pass, examples: &[Example]) -> Result<Loss> {
    let reversed = |it: &Example| Example::new(it.source.clone(), it.target.iter().rev().copied().collect());
    let sequences: Vec<_> = examples.iter().flat_map(|example| [example.clone(), reversed(example)]).collect();
    let lengths: Vec<_> = sequences.iter().map(Example::trained).collect();
    let predictions = model.predict_sharing_prompts(pass, &sequences)?;
    let by_sequence = predictions.log_probs(1.0)?.narrow(0, 0, predictions.count())?.split(&lengths, 0)?;
    let margins = by_sequence.chunks(2).map(|pair| pair[0].sum()?.sub(&pair[1].sum()?)).collect::<Result<Vec<_>>>()?;
    let log_likelihoods = operator!("aten::log_sigmoid", Tensor::stack(&margins, 0)?.scale(0.1)?)?.remove(0);
    Ok(Loss::new(log_likelihoods.sum()?.scale(-1.0)?, examples.len()))
}

struct Training {
    accelerator: Accelerator,
    pretrained: Pretrained,
    model: Model,
    run: Run<Vec<Example>>,
    job: Job,
}

impl Training {
    fn new(accelerator: &Accelerator, folder: &Path, job: Job) -> Self {
        let pretrained = Pretrained::open(&Hub::from_env().unwrap(), folder.to_str().unwrap()).unwrap();
        let mut options = LoadOptions::default();
        (job.options)(&mut options);
        let model = pretrained.load(accelerator, &options).unwrap();
        let loader = Loader::new(examples(pretrained.vocab_size()), BATCH_SIZE).token_budget(60, Example::tokens);
        let mut run =
            accelerator.prepare(model.parameters().clone(), (job.optimizer)(), loader.max_steps(job.steps)).unwrap();
        run.set_max_grad_norm(Some(1.0)).unwrap();
        Self { accelerator: accelerator.clone(), pretrained, model, run, job }
    }

    /// Each step's loss and gradient norm.
    fn steps(&mut self, count: usize) -> Vec<f64> {
        let mut curve = Vec::new();
        for _ in 0..count {
            let batch = self.run.next_batch().unwrap().unwrap();
            let step = self.run.step(&batch, |pass, examples| (self.job.loss)(&self.model, pass, examples)).unwrap();
            curve.extend([step.loss, step.grad_norm]);
        }
        curve
    }

    /// What every rank is told of the model as it stands: held-out losses, logits, generated tokens and weights.
    fn outcome(&self) -> Vec<f64> {
        let Self { accelerator, model, .. } = self;
        let examples = examples(self.pretrained.vocab_size());
        let loss_of = |pass: &Pass, examples: &[Example]| Ok(vec![model.loss(pass, examples)?.sum.item()?]);
        let mut figures = accelerator.evaluate_all(&examples, 1, loss_of).unwrap();
        figures.extend(accelerator.evaluate(|pass| loss_of(pass, &examples[..3])).unwrap());
        let logits = accelerator.evaluate(|pass| model.logits(pass, &examples[1..3])).unwrap();
        figures.extend(logits.to_vec::<f32>().unwrap().into_iter().step_by(37).map(f64::from));

        let mut generation = self.pretrained.generation().unwrap().unfiltered(0.0);
        generation.max_new_tokens = 3;
        let prompts = [examples[1].source.clone(), examples[2].source.clone()];
        let outputs = accelerator.evaluate(|pass| model.generate(pass, &prompts, &generation, |_, _| Ok(()))).unwrap();
        figures.extend(outputs.concat().into_iter().map(f64::from));
        for parameter in model.parameters().trainable() {
            let values = parameter.gather().unwrap().to_vec::<f32>().unwrap();
            figures.extend(values.into_iter().step_by(11).map(f64::from));
        }
        figures
    }
}

#[track_caller]
fn assert_close(found: &[f64], expected: &[f64], what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(
            (found - expected).abs() <= TOLERANCE * expected.abs().max(1.0),
            "{what}: figure {index} is {found}, not {expected}"
        );
    }
}

/// Every rank compares, since any of them may read a result.
fn check(settings: &Settings, folders: &[PathBuf], jobs: &[Job], meshes: &[&str]) {
    let accelerators: Vec<_> = meshes.iter().map(|mesh| on_mesh(settings, mesh)).collect();
    let alone = one_cpu_process(settings);
    for folder in folders {
        for (number, &job) in jobs.iter().enumerate() {
            let figures = |accelerator: &Accelerator| {
                let mut training = Training::new(accelerator, folder, job);
                [training.steps(job.steps), training.outcome()].concat()
            };
            let name = folder.display();
            let expected = figures(&alone);
            assert!(expected[1] > 1e-3, "{name} has no gradient in job {number}");
            for (accelerator, mesh) in accelerators.iter().zip(meshes) {
                assert_close(&figures(accelerator), &expected, &format!("{name}, job {number}, on `{mesh}`"));
            }
        }
    }
}

fn briefly(jobs: &[Job]) -> Vec<Job> {
    jobs.iter().map(|job| Job { steps: 3, ..*job }).collect()
}

#[test]
fn each_axis_alone_and_in_pairs() {
    in_jobs(&["4"], |settings| {
        check(&settings, &[awkward_model(&settings, &json!({}))], &briefly(&[FULL]), &[&ALONE[..], &PAIRS].concat());
    });
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn twenty_steps_in_full_with_lora_and_on_preferences() {
    in_jobs(&["4"], |settings| {
        let meshes = [&ALONE[..], &PAIRS].concat();
        check(&settings, &[awkward_model(&settings, &json!({}))], &[FULL, LORA, PREFERENCES], &meshes);
    });
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn three_axes_at_once() {
    in_jobs(&["8"], |settings| {
        let meshes =
            ["pipeline=2 context=2 tensor=2", "pipeline=2 shard=full group=2", "tensor=2 context=2 shard=full group=2"];
        check(&settings, &[awkward_model(&settings, &json!({}))], &briefly(&[FULL, LORA, PREFERENCES]), &meshes);
    });
}

#[test]
fn a_head_of_its_own_with_dropout_and_recomputation() {
    let with_dropout = |options: &mut LoadOptions| {
        options.dropout = Some(0.2);
        let mut lora = Lora::new(2);
        lora.trained_tokens = vec![130, 9];
        options.lora = Some(lora);
    };
    in_jobs(&["4"], |settings| {
        let model = awkward_model(&settings, &json!({ "tie_word_embeddings": false }));
        let jobs = briefly(&[PREFERENCES, Job { options: with_dropout, ..LORA }]);
        let meshes =
            ["pipeline=2 context=2 shard=full recompute=1", "context=2 tensor=2", "pipeline=2 shard=gradients"];
        check(&settings, &[model], &jobs, &meshes);
    });
}

/// Nine heads in three groups, as SmolLM2-135M has, are shared unequally. One key-value head is repeated.
#[test]
fn heads_that_the_context_does_not_divide() {
    let with_dropout = Job { options: |options| options.dropout = Some(0.2), ..FULL };
    in_jobs(&["2", "4"], |settings| {
        for (heads, kv_heads) in [(9, 3), (4, 1)] {
            let changes =
                json!({ "num_attention_heads": heads, "num_key_value_heads": kv_heads, "num_hidden_layers": 2 });
            let mesh = format!("context={}", settings.ranks.size);
            check(&settings, &[awkward_model(&settings, &changes)], &briefly(&[with_dropout]), &[&mesh]);
        }
    });
}

#[test]
fn a_vocabulary_of_several_pieces() {
    in_jobs(&["4"], |settings| {
        let model = awkward_model(&settings, &json!({ "vocab_size": 140_003, "num_hidden_layers": 1 }));
        check(&settings, &[model], &[Job { steps: 2, ..FULL }], &["shard=full", "tensor=2 shard=full"]);
    });
}

#[test]
fn each_family_in_stages() {
    in_jobs(&["2"], |settings| {
        let decoders = families::all().into_iter().filter(|name| *name != "modernbert");
        let folders: Vec<_> = decoders.map(fixture).collect();
        check(&settings, &folders, &[Job { steps: 2, ..FULL }], &["pipeline=2"]);
    });
}

/// Its last layers use the keys and values of earlier ones, and each layer has an embedding of its own.
#[test]
fn gemma_4_sends_what_later_stages_share() {
    in_jobs(&["4"], |settings| {
        let meshes = ["pipeline=4", "pipeline=2 tensor=2", "pipeline=2 context=2 shard=full recompute=1"];
        check(&settings, &[fixture("gemma4")], &[Job { steps: 2, ..FULL }], &meshes);
    });
}

#[test]
fn each_family_that_only_attends_with_its_tokens_shared() {
    in_jobs(&["2"], |settings| {
        let names = [&families::DENSE[..], &families::MIXTURES[..4]].concat();
        let folders: Vec<_> = names.into_iter().map(fixture).collect();
        check(&settings, &folders, &[Job { steps: 2, ..FULL }], &["context=2"]);
    });
}

#[test]
fn simulated_xpu_and_hpu_ranks_give_the_cpu_s_result() {
    in_jobs(&["4 HASTEN_DEVICE=xpu HASTEN_SIMULATE=1", "4 HASTEN_DEVICE=hpu HASTEN_SIMULATE=1"], |mut settings| {
        // A simulated machine has two cards.
        settings.ranks.local_rank %= 2;
        let meshes = ["shard=full group=2", "pipeline=2 context=2", "tensor=2 shard=full offload=all"];
        let model = awkward_model(&settings, &json!({ "num_hidden_layers": 2 }));
        check(&settings, &[model], &briefly(&[FULL, PREFERENCES]), &meshes);
    });
}

#[test]
fn a_run_goes_on_from_mesh_to_mesh_along_one_curve() {
    // With the usual epsilon, AdamW would magnify the rounding of a gradient near zero.
    const JOB: Job = Job { optimizer: || AdamW::new(3e-3).epsilon(1e-3).into(), steps: 12, ..FULL };
    in_jobs(&["4"], |settings| {
        let model = awkward_model(&settings, &json!({}));
        let alone = one_cpu_process(&settings);
        let expected = Training::new(&alone, &model, JOB).steps(JOB.steps);

        let mut found = Vec::new();
        let meshes =
            ["pipeline=2 tensor=2", "shard=full group=2", "tensor=2 shard=full", "pipeline=4", "context=2 shard=full"];
        for mesh in meshes {
            let mut training = Training::new(&on_mesh(&settings, mesh), &model, JOB);
            let mut checkpoints = Checkpoints::new(scratch("checkpoints"));
            checkpoints.resume(&mut training.run).unwrap();
            found.extend(training.steps(2));
            checkpoints.save(&training.run).unwrap();
        }
        let mut training = Training::new(&alone, &model, JOB);
        Checkpoints::new(scratch("checkpoints")).resume(&mut training.run).unwrap();
        found.extend(training.steps(2));
        assert_close(&found, &expected, "the resumed run");
    });
}

/// The last stage's copy of a tied table is not saved, so it must not drift from the first's.
#[test]
fn a_tied_table_that_is_rounded_stochastically_stays_one() {
    const JOB: Job = Job { optimizer: || AdamW::new(3e-3).into(), steps: 4, ..FULL };
    in_jobs(&["2"], |settings| {
        let model = awkward_model(&settings, &json!({}));
        let mut training = Training::new(&on_mesh(&settings, "pipeline=2 precision=pure-bf16"), &model, JOB);
        training.steps(JOB.steps);
        let table = training.model.parameters().all().next().unwrap();
        let copies = training.accelerator.group().gather_values(&table.tensor().to_vec::<f32>().unwrap()).unwrap();
        assert_eq!((table.name(), &copies[0]), ("model.embed_tokens.weight", &copies[1]));
    });
}

#[test]
fn a_stage_holds_only_its_own_weights() {
    in_jobs(&["2"], |settings| {
        let model = awkward_model(&settings, &json!({ "tie_word_embeddings": false }));
        let training = Training::new(&on_mesh(&settings, "pipeline=2"), &model, FULL);
        let held =
            training.model.parameters().all().filter(|parameter| parameter.tensor().device() == hasten::Device::CPU);
        let mut modules: Vec<_> =
            held.map(|parameter| parameter.name().split('.').take(3).collect::<Vec<_>>().join(".")).collect();
        modules.dedup();
        let expected: &[&str] = match settings.ranks.rank {
            0 => &["model.embed_tokens.weight", "model.layers.0", "model.layers.1"],
            _ => &["model.norm.weight", "lm_head.weight", "model.layers.2", "model.layers.3", "model.layers.4"],
        };
        assert_eq!(modules, expected);
    });
}
