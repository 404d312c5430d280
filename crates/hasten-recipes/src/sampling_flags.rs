//! The flags that say how a model's next token is drawn.

use clap::Args;
use hasten_models::Generation;

use crate::finetune::flags::{not_negative, whole};

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub(crate) struct SamplingFlags {
    /// Sample at this temperature; 0 takes the likeliest token [default: the model's]
    #[arg(long, value_name = "T", value_parser = not_negative, help_heading = "Generating")]
    temperature: Option<f64>,
    /// Sample among the fewest tokens that have this much probability [default: the model's, or 1]
    #[arg(long, value_name = "P", value_parser = not_negative, help_heading = "Generating")]
    top_p: Option<f64>,
    /// Sample among this many tokens; 0 is all [default: the model's, or 50]
    #[arg(long, value_name = "K", value_parser = whole::<0>, help_heading = "Generating")]
    top_k: Option<usize>,
    /// Above 1, it makes tokens that the text already has less likely [default: the model's]
    #[arg(long, value_name = "FACTOR", value_parser = not_negative, help_heading = "Generating")]
    repetition_penalty: Option<f64>,
    /// Decides what is sampled
    #[arg(long, value_name = "N", default_value = "42", help_heading = "Generating")]
    seed: u64,
}

impl SamplingFlags {
    /// `None` if these flags leave that to the model.
    pub(crate) fn ask_to_sample(&self) -> Option<bool> {
        match self.temperature {
            Some(temperature) => Some(temperature > 0.0),
            None if self.top_p.is_some() || self.top_k.is_some() => Some(true),
            None => None,
        }
    }

    /// Puts these flags over the model's generation config. `--top-p` or `--top-k` makes a greedy model sample.
    pub(crate) fn apply(&self, generation: &mut Generation) {
        if let Some(temperature) = self.temperature {
            generation.temperature = temperature;
        } else if generation.temperature == 0.0 && self.ask_to_sample() == Some(true) {
            generation.temperature = 1.0;
        }
        generation.top_p = self.top_p.unwrap_or(generation.top_p);
        generation.top_k = self.top_k.unwrap_or(generation.top_k);
        generation.repetition_penalty = self.repetition_penalty.unwrap_or(generation.repetition_penalty);
        generation.seed = self.seed;
    }
}
