//! What a step asks of an accelerator, in the simulator's counts of calls, shapes, waits and bytes.

#![expect(clippy::print_stdout, reason = "the manual's figures come from here")]

#[path = "../../../tests/simulations/mod.rs"]
mod simulations;

use hasten::internal::{Form, kernel_runs, without_kernels};
use hasten::torch::installation;
use hasten::{Accelerator, AdamW, Loader, Precision, Quantization, Run, SimulationCounts};
use hasten_models::{Example, LoadOptions, Lora, Model};
use serde_json::{Value, json};

use self::simulations::on;

const H100: &str = "cuda HASTEN_PRECISION=bf16";

/// PyTorch has had the grouped matmul since 2.9, and the matmul into fp32 since 2.10.
fn torch_is_at_least(release: [u32; 2]) -> bool {
    let numbers = installation().unwrap().version.split('.').take(2).map(|number| number.parse::<u32>().unwrap());
    numbers.ge(release)
}

fn llama() -> Value {
    json!({
        "model_type": "llama", "vocab_size": 128, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2,
    })
}

fn mistral() -> Value {
    let mut config = llama();
    config["model_type"] = "mistral".into();
    config["sliding_window"] = 20.into();
    config
}

fn mixture(model_type: &str, num_experts: usize) -> Value {
    let mut config = llama();
    config["model_type"] = model_type.into();
    config["head_dim"] = 8.into();
    config["num_local_experts"] = num_experts.into();
    config["num_experts_per_tok"] = 2.into();
    config
}

/// With its dropout, as is T5.
fn gpt2() -> Value {
    json!({ "model_type": "gpt2", "vocab_size": 128, "n_embd": 32, "n_layer": 2, "n_head": 4 })
}

fn t5() -> Value {
    json!({
        "model_type": "t5", "vocab_size": 128, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4,
        "decoder_start_token_id": 0,
    })
}

fn batch(lengths: impl IntoIterator<Item = usize>) -> Vec<Example> {
    let ids = |length: usize| (0..length).map(|at| (at * 7 + length) as u32 % 128).collect();
    lengths.into_iter().map(|length| Example::new(ids(length - length / 2), ids(length / 2))).collect()
}

struct Training<'a> {
    accelerator: &'a Accelerator,
    model: Model,
    run: Run<Vec<Example>>,
}

impl<'a> Training<'a> {
    fn new(accelerator: &'a Accelerator, config: &Value, lora_rank: Option<usize>) -> Self {
        let mut options = LoadOptions::default();
        options.lora = lora_rank.map(Lora::new);
        Self::with_options(accelerator, config, &options)
    }

    fn with_options(accelerator: &'a Accelerator, config: &Value, options: &LoadOptions) -> Self {
        let model = Model::random(accelerator, config, options).unwrap();
        let loader = Loader::new(batch([2]), 16).max_steps(2000);
        let run = accelerator.prepare(model.parameters().clone(), AdamW::new(1e-3), loader).unwrap();
        Self { accelerator, model, run }
    }

    fn counts(&self) -> SimulationCounts {
        self.accelerator.device().simulation_counts().unwrap()
    }

    fn step(&mut self, batch: &[Example]) -> f64 {
        self.run.step(batch, |pass, examples| self.model.loss(pass, examples)).unwrap().loss
    }

    /// The calls of a step, which must wait for the device once. A step before it holds the trials.
    fn calls(&mut self, batch: &[Example]) -> u64 {
        self.calls_with_waits(batch, 1)
    }

    fn calls_with_waits(&mut self, batch: &[Example], waits: u64) -> u64 {
        self.step(batch);
        let before = self.counts();
        self.step(batch);
        let after = self.counts();
        assert_eq!([after.waits - before.waits, after.blocking_uploads - before.blocking_uploads], [waits, 0]);
        after.calls - before.calls
    }
}

#[test]
fn on_an_h100_the_calls_of_a_step_do_not_grow_with_its_lengths() {
    on(&[H100], |accelerator| {
        let alike = batch([100; 16]);
        let ragged = batch((0..16).map(|row| 10 + 12 * row));
        let models = [
            ("Llama", llama(), None),
            ("Llama with LoRA", llama(), Some(4)),
            ("Mistral", mistral(), None),
            ("GPT-2", gpt2(), None),
            // T5's bias rules flash out, and short examples all share one bucket.
            ("T5", t5(), None),
        ];
        for (name, config, lora_rank) in models {
            let mut training = Training::new(&accelerator, &config, lora_rank);
            let one_length = training.calls(&alike);
            let many_lengths = training.calls(&ragged);
            let plain = without_kernels(|| training.calls(&ragged));
            println!("{name}: {one_length} calls for one length, {many_lengths} for 16, {plain} with no fast forms");
            assert_eq!(one_length, many_lengths, "{name}");
            assert!(many_lengths * 3 < plain * 2, "{name}");
        }
    });
}

#[test]
fn a_layer_makes_one_attention_call_and_one_node_for_each_input_of_its_projections() {
    on(&[H100], |accelerator| {
        let mut training = Training::new(&accelerator, &llama(), Some(4));
        training.step(&batch([9, 30]));
        let forms = [
            Form::VarlenAttention,
            Form::Projections,
            Form::GatedProjection,
            Form::CrossEntropy,
            Form::ForeachNorm,
            Form::AdamWUpdate,
        ];
        let before = forms.map(kernel_runs);
        training.step(&batch([9, 30, 4]));
        let runs: Vec<_> = forms.into_iter().zip(before).map(|(form, before)| kernel_runs(form) - before).collect();
        assert_eq!(runs, [2, 2 * 3, 2, 1, 1, 1]);
    });
}

/// The calls of one block in a step, and the bytes that they move for each token and each feature of the hidden state.
fn block_costs(accelerator: &Accelerator, options: &LoadOptions) -> [u64; 2] {
    const HIDDEN_SIZE: usize = 64;
    let examples = batch([128; 8]);
    let [one_block, two_blocks] = [1, 2].map(|blocks| {
        // With the proportions of Llama 3.2 1B. One block more has no embedding before it.
        let mut config = llama();
        config["hidden_size"] = HIDDEN_SIZE.into();
        config["intermediate_size"] = (4 * HIDDEN_SIZE).into();
        config["num_key_value_heads"] = 1.into();
        config["num_hidden_layers"] = blocks.into();
        let mut training = Training::with_options(accelerator, &config, options);
        training.step(&examples);
        let before = training.counts();
        training.step(&examples);
        [training.counts().calls - before.calls, training.counts().bytes - before.bytes]
    });
    [two_blocks[0] - one_block[0], (two_blocks[1] - one_block[1]) / (8 * 128 * HIDDEN_SIZE as u64)]
}

#[test]
fn on_an_h100_a_block_keeps_to_its_budget_of_calls_and_bytes() {
    on(&[H100], |accelerator| {
        let budgets = [
            ("Full", Precision::Bf16, None, None, [53, 405]),
            ("LoRA", Precision::Bf16, Some(4), None, [86, 515]),
            ("QLoRA", Precision::Bf16, Some(4), Some(Quantization::Nf4), [100, 520]),
            ("Full in pure-bf16", Precision::PureBf16, None, None, [40, 355]),
        ];
        for (name, precision, lora_rank, quantization, budget) in budgets {
            let mut settings = accelerator.settings().clone();
            settings.precision = Some(precision);
            let accelerator = Accelerator::new(settings).unwrap();
            let mut options = LoadOptions::default();
            options.lora = lora_rank.map(Lora::new);
            options.quantization = quantization;
            let costs = block_costs(&accelerator, &options);
            let plain = without_kernels(|| block_costs(&accelerator, &options));
            println!("{name}: a block's calls and bytes are {costs:?}, and {plain:?} with no fast forms");
            // Without the matmul into fp32, up to two gradients of each of seven layers are cast.
            let more_calls = if torch_is_at_least([2, 10]) { 0 } else { 14 };
            assert!(costs[0] <= budget[0] + more_calls && costs[1] <= budget[1], "{name}: {costs:?}");
        }
    });
}

#[test]
fn on_an_h100_the_calls_of_a_mixture_do_not_grow_with_its_experts() {
    on(&[H100], |accelerator| {
        let ragged = batch([9, 30, 4]);
        let is_grouped = torch_is_at_least([2, 9]);
        for (model_type, lora_rank) in
            [("mixtral", None), ("mixtral", Some(8)), ("gpt_oss", None), ("gpt_oss", Some(8))]
        {
            let calls = |num_experts| {
                let mut training = Training::new(&accelerator, &mixture(model_type, num_experts), lora_rank);
                // The loop over the experts waits for their counts in each layer.
                training.calls_with_waits(&ragged, if is_grouped { 1 } else { 3 })
            };
            assert_eq!(calls(4) == calls(16), is_grouped, "{model_type}");
        }
    });
}

#[test]
fn the_grouped_matmul_trains_as_a_loop_over_the_experts_does() {
    on(&[H100], |accelerator| {
        // gpt-oss has its experts transposed.
        for (model_type, lora_rank) in [("mixtral", None), ("mixtral", Some(8)), ("gpt_oss", None)] {
            let losses = || {
                let mut training = Training::new(&accelerator, &mixture(model_type, 8), lora_rank);
                [(); 6].map(|()| training.step(&batch([5, 70, 2])))
            };
            let runs_before = kernel_runs(Form::GroupedMatmul);
            let found = losses();
            assert_eq!(kernel_runs(Form::GroupedMatmul) > runs_before, torch_is_at_least([2, 9]));
            let expected = without_kernels(losses);
            assert!(expected[5] < expected[0] - 0.01, "{expected:?}");
            let is_close = |(found, expected): (&f64, f64)| (found - expected).abs() < 5e-3;
            assert!(found.iter().zip(expected).all(is_close), "{model_type}: {found:?} {expected:?}");
        }
    });
}

#[test]
fn an_update_that_cannot_be_fused_makes_as_many_calls_for_any_number_of_weights() {
    on(&["xpu", "cuda HASTEN_PRECISION=pure-bf16"], |accelerator| {
        let calls = |layers: usize| {
            let mut config = llama();
            config["num_hidden_layers"] = layers.into();
            let mut training = Training::new(&accelerator, &config, None);
            training.step(&batch([9]));
            training.run.backward(|pass| training.model.loss(pass, &batch([9]))).unwrap();
            let before = training.counts().calls;
            training.run.update().unwrap();
            training.counts().calls - before
        };
        assert_eq!(calls(1), calls(4));
    });
}

#[test]
fn the_fast_forms_train_as_the_plain_definitions_do() {
    let cards = [
        H100,
        "cuda",
        "cuda HASTEN_SIMULATE_CARD=t4 HASTEN_PRECISION=fp16",
        "xpu HASTEN_SIMULATE_CARD=b580 HASTEN_PRECISION=bf16",
        "mps HASTEN_PRECISION=bf16",
    ];
    on(&cards, |accelerator| {
        let ragged = batch([5, 70, 2, 33]);
        for (config, lora_rank) in [(llama(), Some(4)), (mistral(), None)] {
            let losses = || {
                let mut training = Training::new(&accelerator, &config, lora_rank);
                [(); 8].map(|()| training.step(&ragged))
            };
            let found = losses();
            let expected = without_kernels(losses);
            assert!(expected[7] < expected[0] - 0.01, "{expected:?}");
            let tolerance = if accelerator.precision() == Precision::Fp32 { 1e-5 } else { 3e-3 };
            assert!(
                found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < tolerance),
                "{found:?} {expected:?}"
            );
        }
    });
}

#[test]
fn fused_dropout_repeats_in_a_recomputed_block_and_leaves_the_global_generator_alone() {
    on(&[H100, "cuda"], |accelerator| {
        let global_state = accelerator.device().random_state().unwrap();
        for config in [gpt2(), t5()] {
            let losses = |recomputes: bool, seed: u64| {
                let mut settings = accelerator.settings().clone();
                settings.activation_checkpointing = recomputes;
                settings.seed = seed;
                let accelerator = Accelerator::new(settings).unwrap();
                let mut training = Training::new(&accelerator, &config, None);
                [(); 3].map(|()| training.step(&batch([5, 40, 17])).to_bits())
            };
            assert_eq!(losses(true, 1), losses(false, 1));
        }
        assert!(kernel_runs(Form::AttentionDropout) > 20 && kernel_runs(Form::KeyedDropout) > 20);
        assert_eq!(accelerator.device().random_state().unwrap(), global_state);
    });
}

#[test]
fn grouped_heads_with_a_window_keep_no_scores_where_flash_cannot_run() {
    on(&["cuda", "cuda HASTEN_SIMULATE_CARD=t4 HASTEN_PRECISION=fp16"], |accelerator| {
        const LENGTH: usize = 1500;
        let mut training = Training::new(&accelerator, &mistral(), None);
        training.step(&batch([LENGTH]));
        let scores_of_two_layers = 2 * 4 * LENGTH * LENGTH * size_of::<f32>();
        assert!(training.counts().peak_memory < scores_of_two_layers as u64 / 2, "{:?}", training.counts());
    });
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn the_heads_chunks_shrink_with_the_free_memory() {
    const VOCABULARY: usize = 1 << 16;
    on(&[H100, "cuda HASTEN_PRECISION=bf16 HASTEN_SIMULATE_MEMORY=250MB"], |accelerator| {
        let mut config = llama();
        config["vocab_size"] = VOCABULARY.into();
        let mut training = Training::new(&accelerator, &config, None);
        let in_one_chunk = training.calls(&batch([4]));
        let is_short = accelerator.device().capabilities().memory < Some(1 << 30);
        assert_eq!(training.calls(&batch([128; 10])) > in_one_chunk, is_short);
    });
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_thousand_ragged_steps_make_few_shapes_where_each_is_compiled() {
    on(&["hpu HASTEN_PRECISION=bf16"], |accelerator| {
        let mut config = llama();
        config["num_hidden_layers"] = 1.into();
        let mut training = Training::new(&accelerator, &config, None);
        training.step(&batch([2]));
        let mut shapes = vec![training.counts().shapes];
        for step in 0..1000 {
            // From 8 to 200 tokens, and more often short.
            let length = |row: u64| {
                let draw = hasten::internal::derive_seed(step, row) % 1000;
                (8.0 * 25_f64.powf(draw as f64 / 1000.0)) as usize
            };
            training.step(&batch((0..8).map(length)));
            shapes.push(training.counts().shapes);
        }
        for steps in [100, 500, 1000] {
            println!("{steps} ragged steps make {} shapes", shapes[steps] - shapes[0]);
        }
        assert!(shapes[1000] - shapes[0] < 1200, "{}", shapes[1000] - shapes[0]);
        assert!(shapes[1000] - shapes[500] < 100, "the last 500 steps made {}", shapes[1000] - shapes[500]);
    });
}
