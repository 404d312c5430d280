//! Continuous batching, shared prompts, the cache and graphs change what decoding costs, and never its tokens.

#[path = "../../../tests/simulations/mod.rs"]
mod simulations;

use std::path::Path;

use hasten::internal::{Form, kernel_runs, without_kernels};
use hasten::{Accelerator, DeviceKind, Settings, SimulationCounts};
use hasten_models::{Generation, GenerationEvent, Hub, LoadOptions, Model, Pretrained};

use self::simulations::on;

/// One of each kind of state: whole keys, a window, shared keys, switching angles, scaled queries, a convolution, the
/// delta rule, experts with sinks, learnt positions, and encoders with and without a position bias.
const KINDS: [&str; 11] =
    ["smollm2", "gemma3-text", "gemma4", "phi3", "ministral3", "lfm2", "qwen3.5", "gpt-oss", "gpt2", "t5", "bart"];

fn on_cpu() -> Accelerator {
    let mut settings = Settings::default();
    settings.device = Some(DeviceKind::Cpu);
    Accelerator::new(settings).unwrap()
}

struct Generator<'a> {
    accelerator: &'a Accelerator,
    model: Model,
    options: Generation,
}

impl<'a> Generator<'a> {
    /// It samples, so that sequences end at different steps.
    fn new(accelerator: &'a Accelerator, name: &str) -> Self {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
        let pretrained = Pretrained::open(&Hub::from_env().unwrap(), fixtures.join(name).to_str().unwrap()).unwrap();
        let mut options = pretrained.generation().unwrap();
        options.max_new_tokens = 24;
        options.num_beams = 1;
        options.temperature = 1.0;
        options.top_k = 0;
        Self { accelerator, model: pretrained.load(accelerator, &LoadOptions::default()).unwrap(), options }
    }

    fn generate(&self, prompts: &[Vec<u32>], change: impl FnOnce(&mut Generation)) -> Vec<Vec<u32>> {
        let mut options = self.options.clone();
        change(&mut options);
        self.accelerator.evaluate(|pass| self.model.generate(pass, prompts, &options, |_, _| Ok(()))).unwrap()
    }

    /// Each prompt by itself, with no fast forms.
    fn one_by_one(&self, prompts: &[Vec<u32>]) -> Vec<Vec<u32>> {
        let alone = |(position, prompt): (usize, &Vec<u32>)| {
            self.generate(std::slice::from_ref(prompt), |options| options.first_prompt = position).remove(0)
        };
        without_kernels(|| prompts.iter().enumerate().map(alone).collect())
    }

    /// A seed with which one of the first three sequences ends early, so that another starts while two are running.
    fn with_ragged_ends(mut self, prompts: &[Vec<u32>]) -> Self {
        let is_ragged = |seed: &u64| {
            let outputs = self.generate(&prompts[..3], |options| options.seed = *seed);
            outputs.iter().any(|output| output.len() < 16) && outputs.iter().any(|output| output.len() > 20)
        };
        self.options.seed = (0..200).find(is_ragged).unwrap();
        self
    }

    fn counts(&self) -> SimulationCounts {
        self.accelerator.device().simulation_counts().unwrap()
    }
}

fn prompts() -> Vec<Vec<u32>> {
    [5, 19, 2, 11, 1, 26].map(|length| (0..length).map(|at| 5 + (at * 7 + length) % 60).collect()).into()
}

fn check_batching(accelerator: &Accelerator, name: &str) {
    let prompts = prompts();
    let generator = Generator::new(accelerator, name).with_ragged_ends(&prompts);
    let alone = generator.one_by_one(&prompts);
    assert_eq!(generator.generate(&prompts, |options| options.batch_size = Some(3)), alone, "{name}");

    let samples = |batch_size| {
        generator.generate(&prompts, |options| {
            options.num_return_sequences = 3;
            options.batch_size = batch_size;
        })
    };
    let in_turn = samples(Some(2));
    assert_eq!(in_turn, samples(None), "{name}");
    for (own, first) in in_turn.chunks(3).zip(&alone) {
        assert!(own[0] == *first && own[1] != own[0] && own[2] != own[1], "{name}: {own:?}");
    }
}

#[test]
fn a_sequence_that_takes_a_finished_ones_row_gets_the_tokens_that_it_would_alone() {
    for name in KINDS {
        check_batching(&on_cpu(), name);
    }
}

#[test]
fn so_it_does_where_steps_are_replayed_as_graphs() {
    on(&["cuda"], |accelerator| {
        for name in KINDS {
            let before = kernel_runs(Form::Graph);
            check_batching(&accelerator, name);
            let is_replayed = ["smollm2", "gemma3-text", "ministral3", "lfm2", "qwen3.5"].contains(&name);
            assert_eq!(kernel_runs(Form::Graph) > before, is_replayed, "{name}");
        }
    });
}

#[test]
fn so_it_does_where_shapes_are_padded() {
    on(&["hpu"], |accelerator| {
        for name in ["gemma3-text", "lfm2", "t5"] {
            check_batching(&accelerator, name);
        }
    });
}

#[test]
fn a_later_samples_tokens_are_those_that_its_own_prefix_leads_to() {
    let accelerator = on_cpu();
    for name in ["llama3", "qwen3.5"] {
        let generator = Generator::new(&accelerator, name);
        // With one candidate, every sample is the greedy text, which it can be only if its row got the prompt's state.
        let greedy = generator.generate(&prompts(), |options| options.temperature = 0.0);
        let samples = generator.generate(&prompts(), |options| {
            options.top_k = 1;
            options.num_return_sequences = 2;
        });
        assert!(samples.chunks(2).zip(&greedy).all(|(own, greedy)| own[0] == *greedy && own[1] == *greedy), "{name}");
    }
}

#[test]
fn a_prompt_starts_as_soon_as_a_row_is_free() {
    let accelerator = on_cpu();
    let prompts = prompts();
    let mut generator = Generator::new(&accelerator, "llama3").with_ragged_ends(&prompts);
    generator.options.batch_size = Some(3);
    let mut events = Vec::new();
    let record = |event| {
        events.push(event);
        Ok(())
    };
    accelerator.evaluate(|pass| generator.model.generate_each(pass, &prompts, &generator.options, record)).unwrap();
    let first_end = events.iter().position(|event| matches!(event, GenerationEvent::Finished { .. })).unwrap();
    let next_token = events[first_end..].iter().find(|event| matches!(event, GenerationEvent::Token { .. }));
    assert!(matches!(next_token, Some(GenerationEvent::Token { sequence: 3, .. })), "{next_token:?}");
}

/// Past the tokens that the cache has room for at first, and past several sizes of graph.
fn check_long_text(accelerator: &Accelerator) {
    let mut generator = Generator::new(accelerator, "llama3");
    generator.options.temperature = 0.0;
    generator.options.repetition_penalty = 1.5;
    generator.options.max_new_tokens = usize::MAX;
    generator.options.min_new_tokens = Some(2100);
    let mut output = Vec::new();
    let stop_in_time = |_, token| {
        output.push(token);
        if output.len() < 2100 { Ok(()) } else { hasten::refuse!("enough") }
    };
    let prompt = vec![3, 40, 41];
    let prompts = [prompt.clone()];
    accelerator
        .evaluate(|pass| generator.model.generate(pass, &prompts, &generator.options, stop_in_time))
        .unwrap_err();
    // Read at once, the first tokens must lead to the same rest.
    let rest = generator.generate(&[[&prompt, &output[..2040]].concat()], |options| {
        options.max_new_tokens = 60;
        options.min_new_tokens = Some(60);
    });
    assert_eq!(rest[0], output[2040..]);
}

#[test]
fn a_text_with_no_limit_outgrows_the_cache() {
    check_long_text(&on_cpu());
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn and_outgrows_its_graphs() {
    on(&["cuda"], |accelerator| check_long_text(&accelerator));
}

#[test]
fn on_an_h100_a_token_costs_a_few_calls_and_one_wait_and_a_prompt_is_read_once() {
    on(&["cuda HASTEN_PRECISION=bf16"], |accelerator| {
        let generator = Generator::new(&accelerator, "llama3");
        let cost = |tokens: usize, samples: usize, temperature: f64| {
            let before = generator.counts();
            generator.generate(&[vec![5, 6, 7, 8]], |options| {
                options.max_new_tokens = tokens;
                options.min_new_tokens = Some(tokens);
                options.num_return_sequences = samples;
                options.temperature = temperature;
                options.top_k = 50;
                options.top_p = 0.9;
            });
            let after = generator.counts();
            assert_eq!(after.blocking_uploads - before.blocking_uploads, 0);
            [after.calls - before.calls, after.waits - before.waits]
        };
        // The trials send and read.
        generator.generate(&prompts(), |_| {});
        for (samples, temperature, most_calls) in [(1, 0.0, 12), (16, 1.0, 36)] {
            let [shorter, longer] = [10, 20].map(|tokens| cost(tokens, samples, temperature));
            let calls = (longer[0] - shorter[0]) / 10;
            assert!(calls <= most_calls && longer[1] - shorter[1] == 10, "{calls} calls: {shorter:?} {longer:?}");
        }
        let prompt: Vec<u32> = (0..200).map(|at| at % 60).collect();
        let bytes = |prompts: usize, samples: usize| {
            let before = generator.counts().bytes;
            generator.generate(&vec![prompt.clone(); prompts], |options| {
                options.max_new_tokens = 1;
                options.num_return_sequences = samples;
            });
            generator.counts().bytes - before
        };
        let [shared, repeated] = [bytes(1, 8), bytes(8, 1)];
        assert!(2 * shared < repeated, "{shared} bytes for eight samples, and {repeated} for eight prompts");
    });
}
