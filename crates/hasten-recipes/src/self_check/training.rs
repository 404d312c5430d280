//! Short runs of tiny random models.

use hasten::torch::operator;
use hasten::{Accelerator, AdamW, DType, DeviceHandle, DeviceKind, Loader, Precision, Ranks, Result, Settings};
use hasten_models::{Example, LoadOptions, Lora, Model};
use serde_json::{Value, json};

use super::{distance, mismatch};

const VOCAB_SIZE: u32 = 64;
const BATCH_SIZE: usize = 6;

#[derive(Clone, Copy)]
pub(super) struct TinyModel {
    pub(super) name: &'static str,
    config: fn() -> Value,
    lora_rank: Option<usize>,
}

const LLAMA: TinyModel = TinyModel { name: "Llama", config: llama, lora_rank: None };
const LLAMA_WITH_LORA: TinyModel = TinyModel { name: "Llama with LoRA", config: llama, lora_rank: Some(4) };
const T5: TinyModel = TinyModel { name: "T5", config: t5, lora_rank: None };
pub(super) const TINY_MODELS: [TinyModel; 3] = [LLAMA, LLAMA_WITH_LORA, T5];

/// How a tiny model is trained.
#[derive(Clone, Copy)]
struct Trial {
    steps: usize,
    precision: Precision,
    dropout: f64,
    micro_batch_size: usize,
    activation_checkpointing: bool,
}

impl Trial {
    fn plain(steps: usize) -> Self {
        Self {
            steps,
            precision: Precision::Fp32,
            dropout: 0.0,
            micro_batch_size: BATCH_SIZE,
            activation_checkpointing: false,
        }
    }
}

fn llama() -> Value {
    json!({
        "model_type": "llama", "vocab_size": VOCAB_SIZE, "hidden_size": 32, "intermediate_size": 48,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": false,
    })
}

fn t5() -> Value {
    json!({
        "model_type": "t5", "vocab_size": VOCAB_SIZE, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2,
        "num_heads": 4, "feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0,
    })
}

/// Examples of many lengths. Each target counts on from where its source ends.
fn examples() -> Vec<Example> {
    let counting = |from: u32, length: u32| (from..from + length).map(|id| id % VOCAB_SIZE).collect();
    let example = |index: u32| {
        let start = index * 7;
        let source_length = 2 + index * 5 % 13;
        let target_length = 1 + index * 3 % 11;
        Example::new(counting(start, source_length), counting(start + source_length, target_length))
    };
    (0..24).map(example).collect()
}

impl TinyModel {
    fn losses(self, device: &DeviceHandle, trial: Trial) -> Result<Vec<f64>> {
        let mut settings = Settings::default();
        settings.precision = Some(trial.precision);
        settings.activation_checkpointing = trial.activation_checkpointing;
        // Each process trains by itself.
        settings.ranks = Ranks::default();
        let accelerator = Accelerator::on(device.clone(), settings)?;

        let mut options = LoadOptions::default();
        options.dropout = Some(trial.dropout);
        options.lora = self.lora_rank.map(Lora::new);
        let model = Model::random(&accelerator, &(self.config)(), &options)?;
        let loader =
            Loader::new(examples(), BATCH_SIZE).max_steps(trial.steps).micro_batch_size(trial.micro_batch_size);
        let mut run = accelerator.prepare(model.parameters().clone(), AdamW::new(3e-3), loader)?;
        let mut losses = Vec::new();
        while let Some(batch) = run.next_batch()? {
            losses.push(run.step(&batch, |pass, examples| model.loss(pass, examples))?.loss);
        }
        run.check_weights()?;
        Ok(losses)
    }

    /// The device's run is also split and recomputed, so that on the CPU the two are not the same computation.
    pub(super) fn check_against_host(self, device: &DeviceHandle) -> Result<String> {
        let host = DeviceHandle::choose(Some(DeviceKind::Cpu))?;
        let plain = Trial::plain(12);
        let found = self.losses(device, Trial { micro_batch_size: 4, activation_checkpointing: true, ..plain })?;
        let expected = self.losses(&host, plain)?;
        compare(&found, &expected, 1e-3, "the CPU's")
    }
}

pub(super) fn check_precision(device: &DeviceHandle, precision: Precision) -> Result<String> {
    // Dropout takes other operators, and fused attention's masks may depend on the type, so this only has to run.
    T5.losses(device, Trial { precision, dropout: 0.1, ..Trial::plain(2) })?;

    let in_fp32 = Trial::plain(20);
    let in_precision = Trial { precision, ..in_fp32 };
    let found = [LLAMA.losses(device, in_precision)?, T5.losses(device, in_precision)?].concat();
    let expected = [LLAMA.losses(device, in_fp32)?, T5.losses(device, in_fp32)?].concat();
    let tolerance = if precision == Precision::Fp8 { 0.05 } else { 0.02 };
    compare(&found, &expected, tolerance, "fp32's")
}

fn compare(found: &[f64], expected: &[f64], tolerance: f64, whose: &str) -> Result<String> {
    let farthest = distance(found, expected);
    if farthest > tolerance {
        return Err(mismatch(format!(
            "the losses are {farthest:.1e} from {whose}, and should be within {tolerance}: {found:.4?} against \
             {expected:.4?}"
        )));
    }
    Ok(format!("{} losses are within {farthest:.0e} of {whose}", found.len()))
}

pub(super) fn check_random_state(device: &DeviceHandle) -> Result<String> {
    let draw = || operator!("aten::rand", [64_usize], DType::F32, (), device.device())?[0].to_vec::<f32>();
    device.seed(1)?;
    let first = draw()?;
    let state = device.random_state()?;
    let second = draw()?;
    device.set_random_state(&state)?;
    if first == second || draw()? != second {
        return Err(mismatch("the generator did not return to a state that was saved"));
    }
    device.seed(1)?;
    if draw()? != first {
        return Err(mismatch("the generator did not repeat itself from a seed"));
    }

    let plain = Trial::plain(4);
    let with_dropout = T5.losses(device, Trial { dropout: 0.3, ..plain })?;
    if distance(&with_dropout, &T5.losses(device, plain)?) < 1e-3 {
        return Err(mismatch("dropout changed nothing"));
    }
    let recomputed = T5.losses(device, Trial { dropout: 0.3, activation_checkpointing: true, ..plain })?;
    compare(&recomputed, &with_dropout, 1e-4, "the first run's")?;
    Ok("a seed and a saved state repeat the draws, and recomputed blocks repeat their dropout".to_owned())
}
