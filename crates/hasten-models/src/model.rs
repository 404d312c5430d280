//! A model with its weights: its loss, its logits, and its files.

use std::path::Path;
use std::rc::Rc;

use hasten::ops::{IGNORED, linear_cross_entropy};
use hasten::{Group, Loss, Parameter, Parameters, Pass, Result, Tensor, refuse, save_parameters};
use hasten_hub::Tokenizer;
use serde_json::Value;

use crate::architectures::Network;
use crate::example::{pack, vector};
use crate::lora::peft;
use crate::weights::WEIGHTS_FILE;
use crate::{Example, hub_error};

pub(crate) const CONFIG_FILE: &str = "config.json";
pub(crate) const GENERATION_FILE: &str = "generation_config.json";
const WEIGHT_NAMES: [(&str, &str); 4] = [
    ("model", ".safetensors"),
    ("pytorch_model", ".bin"),
    ("adapter_model", ".safetensors"),
    ("adapter_model", ".bin"),
];

/// What is saved beside the weights.
pub(crate) enum SavedForm {
    Full { config: Value, generation: Option<Vec<u8>> },
    Adapter { config: Value },
}

impl SavedForm {
    /// Makes the folder, and writes all but the weights.
    pub(crate) fn write(&self, folder: &Path, tokenizer: Option<&Tokenizer>) -> Result<()> {
        fs_err::create_dir_all(folder)?;
        tokenizer.iter().try_for_each(|tokenizer| tokenizer.save(folder)).map_err(hub_error)?;
        let write_json = |file, value: &Value| fs_err::write(folder.join(file), format!("{value:#}\n"));
        match self {
            Self::Full { config, generation } => {
                generation.iter().try_for_each(|content| fs_err::write(folder.join(GENERATION_FILE), content))?;
                Ok(write_json(CONFIG_FILE, config)?)
            }
            Self::Adapter { config } => Ok(write_json(peft::CONFIG_FILE, config)?),
        }
    }
}

/// A language model on a device.
pub struct Model {
    pub(crate) network: Box<dyn Network>,
    pub(crate) head: Parameter,
    pub(crate) parameters: Parameters,
    pub(crate) tokenizer: Option<Rc<Tokenizer>>,
    pub(crate) saved_form: SavedForm,
    pub(crate) group: Group,
}

impl Model {
    /// Its parameters, under transformers' names.
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// The cross-entropy of the examples' target tokens.
    pub fn loss(&self, pass: &Pass, examples: &[Example]) -> Result<Loss> {
        let states = self.target_states(pass, examples)?;
        let targets = pack(examples.iter().flat_map(|example| &example.target), IGNORED, pass.device());
        let sum = linear_cross_entropy(&states, &self.head.tensor(), &vector(&targets, pass.device())?)?;
        Ok(Loss::new(sum, target_tokens(examples)))
    }

    /// The logits that predict each target token: `[target tokens, vocabulary]`, in the examples' order.
    pub fn logits(&self, pass: &Pass, examples: &[Example]) -> Result<Tensor> {
        self.target_states(pass, examples)?.narrow(0, 0, target_tokens(examples))?.linear(&self.head.tensor(), None)
    }

    fn target_states(&self, pass: &Pass, examples: &[Example]) -> Result<Tensor> {
        if examples.is_empty() || examples.iter().any(|example| example.source.is_empty() || example.target.is_empty())
        {
            refuse!("a batch needs at least one example, and each example a source token and a target token");
        }
        self.network.target_states(pass, examples)
    }

    /// Writes a folder that transformers loads, or for LoRA one that PEFT loads. Other files in it stay.
    ///
    /// In a job of several processes, each must call it, and rank 0 writes.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        const NAME: &str = "saving the model";
        let (folder, group) = (folder.as_ref(), &self.group);
        group.agree(
            NAME,
            if group.is_main() { self.saved_form.write(folder, self.tokenizer.as_deref()) } else { Ok(()) },
        )?;
        let named = |parameter: Parameter| (format!("{}{}", peft::PREFIX, parameter.name()), parameter);
        let saved = match &self.saved_form {
            SavedForm::Full { .. } => self.parameters.save(folder.join(WEIGHTS_FILE)),
            SavedForm::Adapter { .. } => {
                save_parameters(folder.join(peft::WEIGHTS_FILE), self.parameters.trainable().map(named))
            }
        };
        group.agree(NAME, saved)
    }
}

fn target_tokens(examples: &[Example]) -> usize {
    examples.iter().map(|example| example.target.len()).sum()
}

/// Whether a file of this name is part of a saved model or adapter, whichever tool wrote it.
pub fn is_model_file(name: &str) -> bool {
    let is_weights = |(stem, extension): (&str, &str)| {
        let Some(rest) = name.strip_prefix(stem) else { return false };
        rest.strip_suffix(".index.json") == Some(extension)
            || rest.strip_suffix(extension).is_some_and(|middle| middle.is_empty() || is_shard_number(middle))
    };
    WEIGHT_NAMES.into_iter().any(is_weights)
        || [CONFIG_FILE, GENERATION_FILE, peft::CONFIG_FILE].contains(&name)
        || Tokenizer::FILES.contains(&name)
}

/// As in `-00001-of-00004`. A user's `model-1000.safetensors` is no shard.
fn is_shard_number(text: &str) -> bool {
    let numbers = text.strip_prefix('-').and_then(|numbers| numbers.split_once("-of-"));
    numbers.is_some_and(|(index, count)| index.parse::<u32>().is_ok() && count.parse::<u32>().is_ok())
}
