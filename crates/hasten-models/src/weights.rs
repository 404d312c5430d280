//! Matching a model's stored tensors to its parameters, so that none is missing and none is left over.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use hasten::{DType, Quantization, Result, Tensor, WeightFiles, WeightSource, refuse};
use hasten_hub::ModelFiles;

use crate::architectures::ModelSpec;
use crate::checkpoint_layout::CheckpointLayout;
use crate::hub_error;
use crate::json_config::JsonConfig;
use crate::lm_head::{FINAL_LOGITS_BIAS, LM_HEAD_WEIGHT};
use crate::lora::peft;
use crate::published::PublishedFiles;
use crate::quantized::LogicalFiles;

const WEIGHTS_FILE: &str = "model.safetensors";
const PICKLED_FILE: &str = "pytorch_model.bin";

/// The tensors in the files of a model or an adapter, by the names of the model's parameters.
pub(crate) struct Weights {
    pub(crate) files: PublishedFiles,
    model_name: String,
    /// What an adapter's file puts before each name.
    prefix: &'static str,
    /// Each parameter's name, and the one that the files have it under.
    stored: BTreeMap<String, String>,
    read: RefCell<BTreeSet<String>>,
}

impl Weights {
    pub(crate) fn of_adapter(adapter: &ModelFiles, spec: &ModelSpec) -> Result<Self> {
        let has = |name| adapter.contains(name).map_err(hub_error);
        let name =
            if !has(peft::WEIGHTS_FILE)? && has(peft::PICKLED_FILE)? { peft::PICKLED_FILE } else { peft::WEIGHTS_FILE };
        let files = WeightFiles::open([adapter.require(name).map_err(hub_error)?])?;
        let files = PublishedFiles::new(LogicalFiles::plain(files), &CheckpointLayout::default())?;
        Ok(Self::new(files, adapter, peft::PREFIX, |name| peft::parameter_name(name, &spec.layout)))
    }

    /// The weights, and whether the head is the embedding table.
    pub(crate) fn of_model(model: &ModelFiles, spec: &ModelSpec) -> Result<(Self, bool)> {
        let names: Vec<_> = file_names(model)?.into_iter().collect();
        let paths = model.require_all(&names).map_err(hub_error)?;
        let files = LogicalFiles::open(model, paths, spec.fan_in_fan_out)?;
        let mut weights = if let Some(architecture) = &spec.transformers {
            let files = PublishedFiles::converted_by(architecture, files, model.name())?;
            Self::new(files, model, "", |name| Some(name.to_owned()))
        } else {
            Self::new(PublishedFiles::new(files, &spec.layout)?, model, "", |name| parameter_name(name, spec))
        };
        let Self { files, stored, .. } = &mut weights;

        // A tied table is stored under any one of its names, or under several. A name with other values is no copy.
        let mut table_names = spec.embedding_names.to_vec();
        if spec.tie_word_embeddings {
            table_names.push(spec.head_name());
        }
        if let Some(table) = table_names.iter().find_map(|name| stored.get(*name)).cloned() {
            stored.retain(|name, stored_name| {
                let is_copy = table_names.contains(&name.as_str()) && files.are_equal(stored_name, &table);
                !is_copy
            });
            stored.insert(spec.embedding_name().to_owned(), table);
        }
        let is_tied = spec.tie_word_embeddings && !stored.contains_key(spec.head_name());
        Ok((weights, is_tied))
    }

    fn new(
        files: PublishedFiles,
        model: &ModelFiles,
        prefix: &'static str,
        rename: impl Fn(&str) -> Option<String>,
    ) -> Self {
        let stored = files.names().filter_map(|name| Some((rename(name)?, name.to_owned()))).collect();
        Self { files, model_name: model.name().to_owned(), prefix, stored, read: RefCell::default() }
    }

    /// The parameters that the files hold, by the model's names for them.
    pub(crate) fn names(&self) -> impl Iterator<Item = &String> {
        self.stored.keys()
    }

    pub(crate) fn shape(&self, name: &str) -> Option<&[usize]> {
        self.files.shape(self.stored.get(name)?)
    }

    pub(crate) fn checksum(&self, name: &str) -> Result<u32> {
        self.files.checksum(&self.stored_name(name))
    }

    fn stored_name(&self, name: &str) -> String {
        self.stored.get(name).cloned().unwrap_or_else(|| format!("{}{name}", self.prefix))
    }

    /// Excuses a linear layer that may be replaced from [`Self::check_all_read`].
    pub(crate) fn mark_layer_read(&self, layer: &str) {
        self.read.borrow_mut().extend(["weight", "bias"].map(|name| format!("{layer}.{name}")));
    }

    /// Excuses a tensor that is replaced, or is a copy of another, from [`Self::check_all_read`].
    pub(crate) fn mark_read(&self, name: &str) {
        self.read.borrow_mut().insert(name.to_owned());
    }

    /// A tensor that nothing read means that the config describes another model.
    pub(crate) fn check_all_read(&self) -> Result<()> {
        let read = self.read.borrow();
        let unread: Vec<&str> = self
            .stored
            .iter()
            .filter(|(name, _)| !read.contains(*name))
            .map(|(_, stored_name)| self.files.stored_name(stored_name))
            .collect();
        if unread.is_empty() {
            return Ok(());
        }
        let adapts_single_experts = unread.iter().all(|name| name.contains(".experts.") && name.contains(".lora_"));
        let remedy = if adapts_single_experts {
            "They adapt each expert by itself, as PEFT did with transformers 4. To convert the adapter, load it in \
             PEFT with transformers 5, and save it again."
        } else {
            "Check that the config belongs to these weights."
        };
        refuse!(
            "the weights of {} hold tensors that its config has no place for ({} in all): {}. {remedy}",
            self.model_name,
            unread.len(),
            unread[..unread.len().min(3)].join(", ")
        )
    }
}

impl WeightSource for Weights {
    fn load(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.read.borrow_mut().insert(name.to_owned());
        self.files.load(&self.stored_name(name), shape)
    }

    fn lend(&self, name: &str, shape: &[usize], reads_ahead: bool) -> Result<Tensor> {
        self.files.lend(&self.stored_name(name), shape, reads_ahead)
    }

    /// Every parameter is asked about, also one that stays in its file.
    fn stored_type(&self, name: &str, shape: &[usize]) -> Result<Option<DType>> {
        self.read.borrow_mut().insert(name.to_owned());
        self.files.stored_type(&self.stored_name(name), shape)
    }

    fn may_quantize(&self, name: &str, kind: Quantization) -> bool {
        self.files.may_quantize(&self.stored_name(name), kind)
    }

    fn load_quantized(&self, name: &str, kind: Quantization) -> Result<Option<Tensor>> {
        self.files.load_quantized(&self.stored_name(name), kind)
    }
}

/// The name that transformers now gives a stored tensor, unless the model does not use it.
fn parameter_name(stored: &str, spec: &ModelSpec) -> Option<String> {
    if spec.unused_suffixes.iter().any(|ending| stored.ends_with(ending))
        || spec.other_head_prefixes.iter().any(|start| stored.starts_with(start))
    {
        return None;
    }
    // The files of a base model with no head lack the prefix, and a head's names never have it.
    let full_starts = [spec.base_model_prefix, LM_HEAD_WEIGHT, FINAL_LOGITS_BIAS];
    let is_full_name = full_starts.iter().chain(spec.classifier_layers).any(|start| stored.starts_with(start));
    let prefix = if is_full_name { "" } else { spec.base_model_prefix };
    let name = format!("{prefix}{stored}");
    Some(name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias"))
}

fn file_names(model: &ModelFiles) -> Result<BTreeSet<String>> {
    for single in [WEIGHTS_FILE, PICKLED_FILE] {
        if model.contains(single).map_err(hub_error)? {
            return Ok(BTreeSet::from([single.to_owned()]));
        }
        let name = format!("{single}.index.json");
        if let Some(index) = model.json(&name).map_err(hub_error)? {
            let index = JsonConfig::new(format!("{name} of {}", model.name()), index);
            let weight_map = index.required("weight_map", JsonConfig::object)?;
            return weight_map.map.keys().map(|tensor| weight_map.required(tensor, JsonConfig::string)).collect();
        }
    }
    Ok(BTreeSet::from([WEIGHTS_FILE.to_owned()]))
}
