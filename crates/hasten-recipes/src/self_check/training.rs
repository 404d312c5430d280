//! Short runs of tiny random models.

use hasten::torch::operator;
use hasten::{Accelerator, AdamW, DType, DeviceHandle, DeviceKind, Loader, Precision, Result, refuse};
use hasten_models::{Example, LoadOptions, Lora, Model};
use serde_json::{Value, json};

use super::{accelerator, distance};

const VOCABULARY: u32 = 64;
const BATCH_SIZE: usize = 6;

#[derive(Clone, Copy)]
pub(super) struct Job {
    pub(super) name: &'static str,
    config: fn() -> Value,
    lora_rank: Option<usize>,
}

pub(super) const JOBS: [Job; 3] = [
    Job { name: "Llama", config: llama, lora_rank: None },
    Job { name: "Llama with LoRA", config: llama, lora_rank: Some(4) },
    Job { name: "T5", config: t5, lora_rank: None },
];

fn llama() -> Value {
    json!({
        "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": false,
    })
}

fn t5() -> Value {
    json!({
        "model_type": "t5", "vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2,
        "num_heads": 4, "feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0,
    })
}

/// Of many lengths. Each counts on from where its source ends.
fn examples() -> Vec<Example> {
    let counting = |from: u32, length: u32| (from..from + length).map(|id| id % VOCABULARY).collect();
    let example = |at: u32| {
        let (start, length) = (at * 7, 2 + at * 5 % 13);
        Example::new(counting(start, length), counting(start + length, 1 + at * 3 % 11))
    };
    (0..24).map(example).collect()
}

impl Job {
    fn losses(
        self,
        accelerator: &Accelerator,
        dropout: f64,
        steps: usize,
        micro_batch_size: usize,
    ) -> Result<Vec<f64>> {
        let mut options = LoadOptions::default();
        (options.dropout, options.lora) = (Some(dropout), self.lora_rank.map(Lora::new));
        let model = Model::random(accelerator, &(self.config)(), &options)?;
        let loader = Loader::new(examples(), BATCH_SIZE).max_steps(steps).micro_batch_size(micro_batch_size);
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
        const STEPS: usize = 12;
        let host = accelerator(&DeviceHandle::choose(Some(DeviceKind::Cpu))?, Precision::Fp32, |_| {})?;
        let recomputing = accelerator(device, Precision::Fp32, |settings| settings.activation_checkpointing = true)?;
        compare(
            &self.losses(&recomputing, 0.0, STEPS, 4)?,
            &self.losses(&host, 0.0, STEPS, BATCH_SIZE)?,
            1e-3,
            "the CPU's",
        )
    }
}

pub(super) fn check_precision(device: &DeviceHandle, precision: Precision) -> Result<String> {
    const STEPS: usize = 20;
    // Dropout takes other operators, and fused attention's masks may depend on the type, so this only has to run.
    JOBS[2].losses(&accelerator(device, precision, |_| {})?, 0.1, 2, BATCH_SIZE)?;
    let losses = |precision| -> Result<Vec<f64>> {
        let accelerator = accelerator(device, precision, |_| {})?;
        Ok([
            JOBS[0].losses(&accelerator, 0.0, STEPS, BATCH_SIZE)?,
            JOBS[2].losses(&accelerator, 0.0, STEPS, BATCH_SIZE)?,
        ]
        .concat())
    };
    compare(
        &losses(precision)?,
        &losses(Precision::Fp32)?,
        if precision == Precision::Fp8 { 0.05 } else { 0.02 },
        "fp32's",
    )
}

fn compare(found: &[f64], expected: &[f64], tolerance: f64, whose: &str) -> Result<String> {
    let farthest = distance(found, expected);
    if farthest > tolerance {
        refuse!(
            "the losses are {farthest:.1e} from {whose}, and should be within {tolerance}: {found:.4?} against {expected:.4?}"
        );
    }
    Ok(format!("{} losses are within {farthest:.0e} of {whose}", found.len()))
}

pub(super) fn check_random_state(device: &DeviceHandle) -> Result<String> {
    let draw = || operator!("aten::rand", [64_usize], DType::F32, (), device.device())?[0].to_vec::<f32>();
    device.seed(1)?;
    let (first, state, second) = (draw()?, device.random_state()?, draw()?);
    device.set_random_state(&state)?;
    if first == second || draw()? != second {
        refuse!("the generator did not return to a state that was saved");
    }
    device.seed(1)?;
    if draw()? != first {
        refuse!("the generator did not repeat itself from a seed");
    }
    let losses =
        |dropout, change| JOBS[2].losses(&accelerator(device, Precision::Fp32, change)?, dropout, 4, BATCH_SIZE);
    let with_dropout = losses(0.3, |_| {})?;
    if distance(&with_dropout, &losses(0.0, |_| {})?) < 1e-3 {
        refuse!("dropout changed nothing");
    }
    compare(
        &losses(0.3, |settings| settings.activation_checkpointing = true)?,
        &with_dropout,
        1e-4,
        "the first run's",
    )?;
    Ok("a seed and a saved state repeat the draws, and recomputed blocks repeat their dropout".to_owned())
}
