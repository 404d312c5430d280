//! Matching a model's stored tensors to its parameters, so that none is missing and none is left over.

use std::cell::RefCell;
use std::collections::BTreeSet;

use hasten::{Result, Tensor, WeightFiles, WeightSource, refuse};
use hasten_hub::ModelFiles;

use crate::architectures::{HEAD, Outline};
use crate::fields::Fields;
use crate::hub_error;
use crate::lora::peft;

pub(crate) const WEIGHTS_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";

pub(crate) struct Weights {
    files: WeightFiles,
    model: String,
    prefix: &'static str,
    /// A parameter's name, and the other name that the files have it under.
    alias: Option<(&'static str, &'static str)>,
    unread: RefCell<BTreeSet<String>>,
}

impl Weights {
    pub(crate) fn of_adapter(adapter: &ModelFiles) -> Result<Self> {
        let files = WeightFiles::open([adapter.require(peft::WEIGHTS_FILE).map_err(hub_error)?])?;
        Ok(Self::new(files, adapter, peft::PREFIX))
    }

    /// The weights, and whether the head is the embedding table.
    pub(crate) fn of_model(model: &ModelFiles, outline: &Outline) -> Result<(Self, bool)> {
        let paths = file_names(model)?.into_iter().map(|name| model.require(&name).map_err(hub_error));
        let mut weights = Self::new(WeightFiles::open(paths.collect::<Result<Vec<_>>>()?)?, model, "");
        let Self { files, alias, unread, .. } = &mut weights;
        unread.get_mut().retain(|name| !outline.unused_tensors.iter().any(|ending| name.ends_with(ending)));

        // A tied table is stored under any one of its names, or under several. A name with other values is no copy.
        let own_name = outline.embedding_names[0];
        let names: Vec<&'static str> =
            outline.embedding_names.iter().copied().chain(outline.may_tie_head.then_some(HEAD)).collect();
        let stored_name = names.iter().copied().find(|name| files.shape(name).is_some()).unwrap_or(own_name);
        *alias = Some((own_name, stored_name));
        let copies: Vec<&str> = names.into_iter().filter(|name| files.are_equal(name, stored_name)).collect();
        unread.get_mut().retain(|name| !copies.contains(&name.as_str()));
        let is_tied = outline.may_tie_head && (files.shape(HEAD).is_none() || copies.contains(&HEAD));
        Ok((weights, is_tied))
    }

    fn new(files: WeightFiles, model: &ModelFiles, prefix: &'static str) -> Self {
        let unread = RefCell::new(files.names().map(str::to_owned).collect());
        Self { files, model: model.name().to_owned(), prefix, alias: None, unread }
    }

    /// The parameters that it holds and that have not been loaded, by the model's names for them.
    pub(crate) fn names(&self) -> BTreeSet<String> {
        let unread = self.unread.borrow();
        let own = unread.iter().map(|name| name.strip_prefix(self.prefix).unwrap_or(name));
        own.chain(self.alias.map(|(own, _)| own)).map(str::to_owned).collect()
    }

    pub(crate) fn shape(&self, name: &str) -> Option<&[usize]> {
        self.files.shape(&self.stored_name(name))
    }

    pub(crate) fn checksum(&self, name: &str) -> Result<u32> {
        self.files.checksum(&self.stored_name(name))
    }

    fn stored_name(&self, name: &str) -> String {
        format!("{}{}", self.prefix, self.alias.filter(|(own, _)| *own == name).map_or(name, |(_, stored)| stored))
    }

    /// A tensor that nothing read means that the config describes another model.
    pub(crate) fn check_all_read(&self) -> Result<()> {
        let unread = self.unread.borrow();
        if unread.is_empty() {
            return Ok(());
        }
        let some: Vec<&str> = unread.iter().take(3).map(String::as_str).collect();
        refuse!(
            "the weights of {} hold tensors that its config has no place for ({} in all): {}. Check that the config \
             belongs to these weights.",
            self.model,
            unread.len(),
            some.join(", ")
        )
    }
}

impl WeightSource for Weights {
    fn load(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let name = self.stored_name(name);
        self.unread.borrow_mut().remove(&name);
        self.files.load(&name, shape)
    }
}

fn file_names(model: &ModelFiles) -> Result<BTreeSet<String>> {
    let has = |name| model.contains(name).map_err(hub_error);
    if !has(WEIGHTS_FILE)? {
        if let Some(index) = model.json(INDEX_FILE).map_err(hub_error)? {
            let index = Fields::new(format!("{INDEX_FILE} of {}", model.name()), index);
            let shards = index.required("weight_map", Fields::object)?;
            return shards.map.keys().map(|tensor| shards.required(tensor, Fields::text)).collect();
        }
        if has("pytorch_model.bin")? || has("pytorch_model.bin.index.json")? {
            refuse!(
                "{} has its weights in pytorch_model.bin, and hasten reads safetensors only. Load it with transformers \
                 and call save_pretrained, then pass that folder.",
                model.name()
            );
        }
    }
    Ok(BTreeSet::from([WEIGHTS_FILE.to_owned()]))
}
