//! `hasten merge-weights`: from a checkpoint or an adapter to plain weights.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use clap::{Args, ValueEnum};
use hasten::torch::note;
use hasten::{Checkpoint, Checkpoints, DType, Error, Group, Result, refuse};
use hasten_models::{Hub, Pretrained, Trained, hub_error, is_model_file, write_checkpoint_weights};
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::finetune::identity::{CHAT_TEMPLATE, LORA_SCALE, MODEL, MODEL_NAME, QUANTIZATION, TRAINED_TOKENS, USAGE};
use crate::finetune::output::{CHECKPOINTS, Leave, Output};
use crate::placing::{Rounding, choose_quantization};

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub struct Merge {
    /// A checkpoint, a folder of them, or an adapter's folder or Hub id
    source: String,
    /// The folder for the plain model
    #[arg(value_name = "OUTPUT", required_unless_present = "output", conflicts_with = "output")]
    destination: Option<PathBuf>,
    /// The same, as a flag
    #[arg(long, value_name = "FOLDER")]
    output: Option<PathBuf>,
    /// For a checkpoint, the model that its run began from [default: where it was then]
    #[arg(long)]
    model: Option<String>,
    /// The type to store. 16 bits round away the smallest changes
    #[arg(long, default_value = "fp32")]
    dtype: Stored,
    /// How the frozen weights were rounded in training: int8, nf4 or none [default: as the adapter says]
    #[arg(long, value_name = "TYPE", value_parser = Rounding::from_str)]
    quantize: Option<Rounding>,
    /// Replace a model that is in the output folder
    #[arg(long)]
    overwrite: bool,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Stored {
    Fp32,
    Bf16,
    Fp16,
}

impl Merge {
    /// Gives what to print.
    pub fn run(&self) -> Result<String> {
        let Some(folder) = self.destination.as_ref().or(self.output.as_ref()) else { refuse!("name an output folder") };
        if holds_model(folder) && !self.overwrite {
            refuse!("{} already holds a model. Choose another folder, or pass --overwrite.", folder.display());
        }
        let dtype = match self.dtype {
            Stored::Fp32 => DType::F32,
            Stored::Bf16 => DType::BF16,
            Stored::Fp16 => DType::F16,
        };
        let (hub, checkpoint) = (Hub::from_env().map_err(hub_error)?, self.checkpoint()?);
        let mut pretrained = match &checkpoint {
            Some(checkpoint) => self.base_of(checkpoint, &hub)?,
            None if self.model.is_some() => {
                refuse!("--model is for a checkpoint. An adapter names its model in its own config.")
            }
            None => Some(Pretrained::open(&hub, &self.source)?),
        };
        self.protect_inputs(folder, pretrained.as_ref().and_then(Pretrained::base_folder))?;
        let mut usage = pretrained.as_ref().map(|model| model.usage().clone()).unwrap_or_default();
        let mut trained = Trained::SavedAdapter;
        if let Some(checkpoint) = &checkpoint {
            usage = noted(checkpoint, USAGE).unwrap_or(usage);
            usage.quantization = checkpoint.note(QUANTIZATION).and_then(|kind| kind.parse().ok());
            let trained_tokens = noted(checkpoint, TRAINED_TOKENS).unwrap_or_default();
            trained = Trained::Checkpoint(checkpoint, noted(checkpoint, LORA_SCALE), trained_tokens);
            if let Some((model, templates)) = pretrained.as_mut().zip(noted(checkpoint, CHAT_TEMPLATE)) {
                model.set_chat_template(checkpoint.path(), templates)?;
            }
        }
        usage.quantization = choose_quantization(self.quantize, usage.quantization);
        // It was checked above, and a run's checkpoints there are in no danger.
        let leave = Leave { to_overwrite: true, to_resume: false };
        Output::claim(folder, leave, 0, &Group::default())?.replace_model(|staging| {
            match (&pretrained, &checkpoint) {
                (Some(pretrained), _) => pretrained.merge(&trained, usage, staging, dtype),
                (None, checkpoint) => checkpoint.iter().try_for_each(|it| write_checkpoint_weights(it, staging, dtype)),
            }
        })?;

        let (output, step) = (folder.display().to_string(), checkpoint.as_ref().map(Checkpoint::step));
        Ok(match step {
            _ if self.json => json!({ "output": output, "step": step }).to_string(),
            Some(step) => format!("Wrote the weights of step {step} to {output}"),
            None => format!("Wrote the model with its adapter merged to {output}"),
        })
    }

    fn protect_inputs(&self, folder: &Path, base: Option<&Path>) -> Result<()> {
        let is_folder = |other: &Path| {
            folder.canonicalize().is_ok_and(|folder| other.canonicalize().is_ok_and(|other| other == folder))
        };
        let source = Path::new(&self.source);
        if base.is_some_and(is_folder) || (is_folder(source) && holds_model(source)) {
            refuse!(
                "{} holds a model that the merge reads, and that others may need. Choose another folder.",
                folder.display()
            );
        }
        if std::path::absolute(folder)?.ancestors().any(|above| above.join("rank-00000.safetensors").exists()) {
            refuse!("{} is in a checkpoint, which its run may remove. Choose another folder.", folder.display());
        }
        Ok(())
    }

    /// `None` if the source is a model or an adapter. An unfinished run's folder stands for its checkpoints.
    fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        let source = Path::new(&self.source);
        let inner = source.join(CHECKPOINTS);
        if !source.is_dir() || holds_model(source) {
            if let Some(step) = Checkpoints::new(&inner).steps()?.last() {
                note(format_args!(
                    "Notice: this takes what was saved when a run ended. For the checkpoint of step {step}, name {}.",
                    inner.display()
                ));
            }
            return Ok(None);
        }
        Checkpoint::open(if inner.is_dir() { &inner } else { source }).map(Some)
    }

    fn base_of(&self, checkpoint: &Checkpoint, hub: &Hub) -> Result<Option<Pretrained>> {
        let Some(name) = self.model.as_deref().or(checkpoint.note(MODEL_NAME)) else {
            note("Notice: the checkpoint names no Hugging Face model, so only its weights are written");
            return Ok(None);
        };
        let pretrained = Pretrained::open(hub, name).map_err(|error| match error {
            Error::Refused(cause) => Error::refused(format!(
                "{cause}\nThe checkpoint needs the model that its run began from. Pass --model."
            )),
            other => other,
        })?;
        // A full checkpoint takes only the config and the tokenizer, and its run may have replaced the weights.
        let must_compare = checkpoint.note(LORA_SCALE).is_some() || self.model.is_some();
        if must_compare
            && let Some(saved) = checkpoint.note(MODEL)
            && saved != pretrained.fingerprint()?
        {
            refuse!("{name} is not the model that the checkpoint's run began from. Pass that one as --model.");
        }
        Ok(Some(pretrained))
    }
}

fn noted<T: DeserializeOwned>(checkpoint: &Checkpoint, name: &str) -> Option<T> {
    serde_json::from_str(checkpoint.note(name)?).ok()
}

fn holds_model(folder: &Path) -> bool {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name()).any(|name| is_model_file(&name.to_string_lossy()))
}
