//! Matching a model's stored tensors to its parameters, so that none is missing and none is left over.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use hasten::{DType, Result, Tensor, WeightFiles, WeightSource, refuse};
use hasten_hub::ModelFiles;

use crate::architectures::{HEAD, LOGITS_BIAS, Outline};
use crate::fields::Fields;
use crate::hub_error;
use crate::lora::peft;

pub(crate) const WEIGHTS_FILE: &str = "model.safetensors";
const PICKLED_FILE: &str = "pytorch_model.bin";

pub(crate) struct Weights {
    files: WeightFiles,
    model: String,
    /// What an adapter's file puts before each name.
    prefix: &'static str,
    /// Each parameter's name, and the one that the files have it under.
    stored: BTreeMap<String, String>,
    read: RefCell<BTreeSet<String>>,
}

impl Weights {
    pub(crate) fn of_adapter(adapter: &ModelFiles) -> Result<Self> {
        let has = |name| adapter.contains(name).map_err(hub_error);
        let name =
            if !has(peft::WEIGHTS_FILE)? && has(peft::PICKLED_FILE)? { peft::PICKLED_FILE } else { peft::WEIGHTS_FILE };
        let files = WeightFiles::open([adapter.require(name).map_err(hub_error)?])?;
        Ok(Self::new(files, adapter, peft::PREFIX, |name| {
            Some(name.strip_prefix(peft::PREFIX).unwrap_or(name).to_owned())
        }))
    }

    /// The weights, and whether the head is the embedding table.
    pub(crate) fn of_model(model: &ModelFiles, outline: &Outline) -> Result<(Self, bool)> {
        let paths = file_names(model)?.into_iter().map(|name| model.require(&name).map_err(hub_error));
        let mut weights = Self::new(WeightFiles::open(paths.collect::<Result<Vec<_>>>()?)?, model, "", |name| {
            own_name(name, outline)
        });
        let Self { files, stored, .. } = &mut weights;

        // A tied table is stored under any one of its names, or under several. A name with other values is no copy.
        let names = || outline.embedding_names.iter().copied().chain(outline.may_tie_head.then_some(HEAD));
        if let Some(table) = names().find_map(|name| stored.get(name)).cloned() {
            stored.retain(|name, theirs| !(names().any(|copy| copy == name) && files.are_equal(theirs, &table)));
            stored.insert(outline.embedding_names[0].to_owned(), table);
        }
        let is_tied = outline.may_tie_head && !stored.contains_key(HEAD);
        Ok((weights, is_tied))
    }

    fn new(
        files: WeightFiles,
        model: &ModelFiles,
        prefix: &'static str,
        rename: impl Fn(&str) -> Option<String>,
    ) -> Self {
        let stored = files.names().filter_map(|name| Some((rename(name)?, name.to_owned()))).collect();
        Self { files, model: model.name().to_owned(), prefix, stored, read: RefCell::default() }
    }

    /// The parameters that it holds, by the model's names for them.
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

    /// For a linear layer that is replaced.
    pub(crate) fn pass_over(&self, layer: &str) {
        self.read.borrow_mut().extend(["weight", "bias"].map(|name| format!("{layer}.{name}")));
    }

    /// A tensor that nothing read means that the config describes another model.
    pub(crate) fn check_all_read(&self) -> Result<()> {
        let read = self.read.borrow();
        let unread: Vec<&str> =
            self.stored.iter().filter(|(name, _)| !read.contains(*name)).map(|(_, theirs)| theirs.as_str()).collect();
        if unread.is_empty() {
            return Ok(());
        }
        refuse!(
            "the weights of {} hold tensors that its config has no place for ({} in all): {}. Check that the config \
             belongs to these weights.",
            self.model,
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
}

/// The name that transformers now gives a stored tensor, unless the model does not use it.
fn own_name(stored: &str, outline: &Outline) -> Option<String> {
    if outline.unused_tensors.iter().any(|ending| stored.ends_with(ending))
        || outline.other_heads.iter().any(|start| stored.starts_with(start))
    {
        return None;
    }
    let mut whole_names = [outline.prefix, HEAD, LOGITS_BIAS].into_iter().chain(outline.label_layers.iter().copied());
    let prefix = if whole_names.any(|start| stored.starts_with(start)) { "" } else { outline.prefix };
    Some(
        format!("{prefix}{stored}")
            .replace("LayerNorm.gamma", "LayerNorm.weight")
            .replace("LayerNorm.beta", "LayerNorm.bias"),
    )
}

fn file_names(model: &ModelFiles) -> Result<BTreeSet<String>> {
    for single in [WEIGHTS_FILE, PICKLED_FILE] {
        if model.contains(single).map_err(hub_error)? {
            return Ok(BTreeSet::from([single.to_owned()]));
        }
        let name = format!("{single}.index.json");
        if let Some(index) = model.json(&name).map_err(hub_error)? {
            let shards =
                Fields::new(format!("{name} of {}", model.name()), index).required("weight_map", Fields::object)?;
            return shards.map.keys().map(|tensor| shards.required(tensor, Fields::text)).collect();
        }
    }
    Ok(BTreeSet::from([WEIGHTS_FILE.to_owned()]))
}
