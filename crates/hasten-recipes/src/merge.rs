//! `hasten merge-weights`: from a checkpoint or an adapter to plain weights.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use clap::{Args, ValueEnum};
use hasten::internal::{DEFAULT_MAX_SHARD_SIZE, parse_bytes};
use hasten::torch::note;
use hasten::{Checkpoint, Checkpoints, DType, Error, Group, Problem, Result, refuse};
use hasten_models::{
    Hub, ModelImpl, Pretrained, SaveFormat, Trained, TrainedAdapter, Usage, hub_error, is_model_file,
    write_checkpoint_weights,
};
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::describe_with_flags;
use crate::finetune::identity::{
    ADDED_TOKENS, CHAT_TEMPLATE, LAYER_SCALES, LORA_SCALE, MODEL, MODEL_IMPL, MODEL_NAME, PARTLY_FROZEN, QUANTIZATION,
    TRAINED_TOKENS, UNTIED_TABLES, USAGE,
};
use crate::finetune::output::{CHECKPOINTS, Output, OverwritePolicy};
use crate::implementation_flags::ImplementationFlags;
use crate::placing::{QuantizationChoice, choose_quantization};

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
    #[command(flatten)]
    implementation: ImplementationFlags,
    /// The type to store. 16 bits round away the smallest changes
    #[arg(long, default_value = "fp32")]
    dtype: StoredDType,
    /// Write larger weights in shards of this size, with an index [default: 5GB]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    max_shard_size: Option<u64>,
    /// How the frozen weights were rounded in training: int8, nf4 or none [default: as the adapter says]
    #[arg(long, value_name = "TYPE", value_parser = QuantizationChoice::from_str)]
    quantize: Option<QuantizationChoice>,
    /// Replace a model that is in the output folder
    #[arg(long)]
    overwrite: bool,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum StoredDType {
    Fp32,
    Bf16,
    Fp16,
}

/// What the merge reads.
#[expect(clippy::large_enum_variant, reason = "a command makes only one")]
enum MergeSource {
    /// An adapter that a run has saved.
    Adapter(Pretrained),
    /// A checkpoint, and the model that its run began from.
    Checkpoint { checkpoint: Checkpoint, base: Pretrained },
    /// A checkpoint that names no Hugging Face model.
    BareCheckpoint(Checkpoint),
}

impl Merge {
    /// Gives what to print.
    pub fn run(&self) -> Result<String> {
        let Some(folder) = self.destination.as_ref().or(self.output.as_ref()) else { refuse!("name an output folder") };
        if holds_model(folder) && !self.overwrite {
            refuse!("{} already holds a model. Choose another folder, or pass --overwrite.", folder.display());
        }
        let dtype = match self.dtype {
            StoredDType::Fp32 => DType::F32,
            StoredDType::Bf16 => DType::BF16,
            StoredDType::Fp16 => DType::F16,
        };
        let format = SaveFormat { dtype, max_shard_size: self.max_shard_size.unwrap_or(DEFAULT_MAX_SHARD_SIZE) };
        let source = self.open_source()?;
        let base_folder = match &source {
            MergeSource::Adapter(model) | MergeSource::Checkpoint { base: model, .. } => model.base_folder(),
            MergeSource::BareCheckpoint(_) => None,
        };
        self.protect_inputs(folder, base_folder)?;

        let step = match source {
            MergeSource::Adapter(model) => {
                let mut usage = model.usage().clone();
                usage.quantization = choose_quantization(self.quantize, usage.quantization);
                claim(folder)?.replace_model(|staging| model.merge(&Trained::SavedAdapter, usage, staging, format))?;
                None
            }
            MergeSource::Checkpoint { checkpoint, mut base } => {
                let mut usage: Usage = json_note(&checkpoint, USAGE).unwrap_or_else(|| base.usage().clone());
                if let Some(templates) = json_note(&checkpoint, CHAT_TEMPLATE) {
                    base.set_chat_template(checkpoint.path(), templates)?;
                }
                let trained_with = checkpoint.note(QUANTIZATION).and_then(|kind| kind.parse().ok());
                usage.quantization = choose_quantization(self.quantize, trained_with);
                if let Some(tokens) = json_note::<Vec<String>>(&checkpoint, ADDED_TOKENS) {
                    base.add_tokens(&tokens)?;
                }
                let trained = Trained::Checkpoint(&checkpoint, adapter_of(&checkpoint));
                claim(folder)?.replace_model(|staging| base.merge(&trained, usage, staging, format))?;
                Some(checkpoint.step())
            }
            MergeSource::BareCheckpoint(checkpoint) => {
                claim(folder)?.replace_model(|staging| write_checkpoint_weights(&checkpoint, staging, format))?;
                Some(checkpoint.step())
            }
        };

        let output = folder.display().to_string();
        if self.json {
            return Ok(json!({ "output": output, "step": step }).to_string());
        }
        Ok(match step {
            Some(step) => format!("Wrote the weights of step {step} to {output}"),
            None => format!("Wrote the model with its adapter merged to {output}"),
        })
    }

    fn open_source(&self) -> Result<MergeSource> {
        let hub = Hub::from_env().map_err(hub_error)?;
        let Some(checkpoint) = self.checkpoint()? else {
            if self.model.is_some() {
                refuse!("--model is for a checkpoint. An adapter names its model in its own config.");
            }
            self.implementation.revision.check(&self.source)?;
            return Ok(MergeSource::Adapter(Pretrained::open_with(
                &hub,
                &self.implementation.revision.name_of(&self.source),
                self.implementation.open_options(),
            )?));
        };
        match self.base_of(&checkpoint, &hub)? {
            Some(base) => Ok(MergeSource::Checkpoint { checkpoint, base }),
            None => Ok(MergeSource::BareCheckpoint(checkpoint)),
        }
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
        self.implementation.revision.check(name)?;
        let name = &self.implementation.revision.name_of(name);
        let mut options = self.implementation.open_options();
        if checkpoint.note(MODEL_IMPL).is_some() {
            options.model_impl = Some(ModelImpl::Transformers);
        }
        let pretrained = Pretrained::open_with(hub, name, options).map_err(|error| match error {
            Error::Refused(Problem { remedy: None, .. }) => Error::refused(format!(
                "{}\nThe checkpoint needs the model that its run began from. Pass --model.",
                describe_with_flags(&error)
            )),
            other => other,
        })?;
        // A full checkpoint takes only the config and the tokenizer, and its run may have replaced the weights.
        let lacks_weights = checkpoint.note(LORA_SCALE).is_some() || checkpoint.note(PARTLY_FROZEN).is_some();
        let must_compare = lacks_weights || self.model.is_some();
        if must_compare
            && let Some(saved) = checkpoint.note(MODEL)
            && saved != pretrained.fingerprint()?
        {
            refuse!("{name} is not the model that the checkpoint's run began from. Pass that one as --model.");
        }
        Ok(Some(pretrained))
    }
}

/// The caller has checked for a model in the folder, and a run's checkpoints there are in no danger.
fn claim(folder: &Path) -> Result<Output> {
    let policy = OverwritePolicy { may_overwrite: true, may_resume: false };
    Output::claim(folder, policy, 0, &Group::default())
}

/// `None` for a checkpoint of a whole model.
fn adapter_of(checkpoint: &Checkpoint) -> Option<TrainedAdapter> {
    Some(TrainedAdapter {
        scale: json_note(checkpoint, LORA_SCALE)?,
        layer_scales: json_note(checkpoint, LAYER_SCALES).unwrap_or_default(),
        trained_tokens: json_note(checkpoint, TRAINED_TOKENS).unwrap_or_default(),
        unties: checkpoint.note(UNTIED_TABLES).is_some(),
    })
}

fn json_note<T: DeserializeOwned>(checkpoint: &Checkpoint, name: &str) -> Option<T> {
    serde_json::from_str(checkpoint.note(name)?).ok()
}

fn holds_model(folder: &Path) -> bool {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name()).any(|name| is_model_file(&name.to_string_lossy()))
}
