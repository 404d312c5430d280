//! The weights that a model starts from: its own files', under any tensors that an adapter has in their place, and with
//! rows for any added tokens.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use hasten::{DType, Device, Quantization, Result, Tensor, WeightSource, refuse};

use crate::architectures::ModelSpec;
use crate::lm_head::FINAL_LOGITS_BIAS;
use crate::lora::trainable_tokens;
use crate::vocabulary::Vocabulary;
use crate::weights::Weights;
use crate::{Lora, Pretrained};

const ROWS_PER_SUM: usize = 1024;

/// The weight files of a model, and of any saved adapter on it.
pub(crate) struct StoredWeights {
    pub(crate) base: Rc<Weights>,
    pub(crate) adapter: Option<Rc<Weights>>,
    /// Whether the head is the embedding table.
    pub(crate) is_tied: bool,
    /// Whether the base model's head is, which an adapter may have changed.
    is_base_tied: bool,
    /// The parameters that come from the adapter's file.
    replaced: BTreeSet<String>,
    spec: Rc<ModelSpec>,
    vocabulary: Vocabulary,
    /// Each table's mean row. A table that stays on disk is resized again for each use.
    means: RefCell<HashMap<String, Tensor>>,
}

impl StoredWeights {
    /// Downloads the weights if need be.
    pub(crate) fn open(model: &Pretrained) -> Result<Self> {
        let (base, is_base_tied) = Weights::of_model(&model.base, &model.spec)?;
        let mut stored = Self {
            base: Rc::new(base),
            adapter: None,
            is_tied: is_base_tied,
            is_base_tied,
            replaced: BTreeSet::new(),
            spec: Rc::clone(&model.spec),
            vocabulary: model.vocabulary.clone(),
            means: RefCell::default(),
        };
        if let Some(saved) = &model.adapter {
            stored
                .add_adapter(Weights::of_adapter(&saved.files, &model.spec)?, &saved.config.resolved(&model.spec)?)?;
        }
        Ok(stored)
    }

    /// Gives a tied model's head a copy of the embedding table, for an adapter that trains them apart.
    pub(crate) fn untie(&mut self) {
        self.is_tied = false;
    }

    fn add_adapter(&mut self, adapter: Weights, lora: &Lora) -> Result<()> {
        let spec = &self.spec;
        self.is_tied = self.is_base_tied && !lora.unties(spec);
        if self.is_base_tied && !self.is_tied && !lora.tables_with_trained_rows(spec).is_empty() {
            refuse!(
                "the adapter trains one of a tied model's two tables whole, and some rows of the other, which hasten \
                 does not implement. Merge it with PEFT, and use the merged model."
            );
        }
        self.replaced.extend(spec.parameter_shapes.keys().filter(|name| lora.saves(name)).cloned());
        self.replaced.retain(|name| !spec.classifier_layers.iter().any(|layer| name.starts_with(layer)));
        // PEFT also saves tables that it has not trained, if they were resized.
        let own_tables = spec.tables().filter(|table| lora.saves(table) || adapter.shape(table).is_some());
        self.replaced.extend(own_tables.map(str::to_owned));

        for (copy, table) in spec.tied_weights(self.is_tied) {
            let is_needed = lora.saves(table) || adapter.shape(copy).is_some();
            if is_needed && adapter.checksum(copy)? != adapter.checksum(table)? {
                refuse!(
                    "the adapter's {copy} differs from its {table}, and in hasten they are one parameter. Merge the \
                     adapter with PEFT, and use the merged model."
                );
            }
            self.replaced.remove(copy);
            adapter.mark_read(copy);
            adapter.mark_read(&trainable_tokens::parameter_name(copy));
        }
        for name in &self.replaced {
            self.base.mark_read(name);
        }
        self.adapter = Some(Rc::new(adapter));
        Ok(())
    }

    /// The adapter's come first, since they override the base model's.
    pub(crate) fn all(&self) -> impl Iterator<Item = &Rc<Weights>> {
        self.adapter.iter().chain([&self.base])
    }

    /// Whether a parameter comes from the adapter's file.
    pub(crate) fn is_replaced(&self, name: &str) -> bool {
        self.replaced.contains(name)
    }

    /// The names of the model's parameters, with none of LoRA's own.
    pub(crate) fn names(&self) -> BTreeSet<&str> {
        let mut names: BTreeSet<&str> = self.base.names().map(String::as_str).collect();
        if self.is_base_tied && !self.is_tied {
            names.insert(self.spec.head_name());
        }
        names
    }

    /// The shape that a parameter is loaded with.
    pub(crate) fn shape(&self, name: &str) -> Option<Vec<usize>> {
        let (files, stored_name) = self.locate(name);
        let mut shape = files.shape(stored_name)?.to_vec();
        if let Some(dim) = self.vocabulary_dim(name)
            && let Some(size) = shape.get_mut(dim)
            // A table that does not fit the base model's own config is an error, and not a reason to resize it.
            && (self.is_replaced(name) || *size == self.vocabulary.base_size)
        {
            *size = self.spec.vocab_size;
        }
        Some(shape)
    }

    /// The files that hold a parameter, and its name in them.
    fn locate<'a>(&'a self, name: &'a str) -> (&'a Weights, &'a str) {
        if let Some(adapter) = &self.adapter
            && self.is_replaced(name)
        {
            return (adapter, name);
        }
        if name == self.spec.head_name() && self.is_base_tied {
            return (&self.base, self.spec.embedding_name());
        }
        (&self.base, name)
    }

    /// The dimension of a parameter that has an entry for each token.
    fn vocabulary_dim(&self, name: &str) -> Option<usize> {
        if name == FINAL_LOGITS_BIAS {
            return Some(1);
        }
        let is_head_bias =
            name.strip_suffix("bias").is_some_and(|layer| Some(layer) == self.spec.head_name().strip_suffix("weight"));
        (is_head_bias || self.spec.tables().any(|table| table == name)).then_some(0)
    }

    /// The shape that the files have, for a parameter that must be resized or given new rows to come out as `shape`.
    fn shape_before_resizing(&self, name: &str, shape: &[usize]) -> Option<Vec<usize>> {
        self.vocabulary_dim(name)?;
        let (files, stored_name) = self.locate(name);
        let stored_shape = files.shape(stored_name)?;
        let is_changed = stored_shape != shape || !self.vocabulary.new_rows.is_empty();
        (is_changed && self.shape(name)? == shape).then(|| stored_shape.to_vec())
    }

    /// New rows start at the mean of the old ones, so that the model's predictions hardly change (Hewitt, 2021,
    /// "Initializing New Word Embeddings for Pretrained Language Models").
    fn resize(&self, name: &str, stored_shape: &[usize], shape: &[usize]) -> Result<Tensor> {
        let (files, stored_name) = self.locate(name);
        let stored = files.lend(stored_name, stored_shape, false)?;
        let resized = Tensor::full(shape, 0.0, stored.dtype(), Device::CPU)?;
        let dim = usize::from(name == FINAL_LOGITS_BIAS);
        let num_kept = stored_shape[dim].min(shape[dim]);
        resized.narrow(dim as i64, 0, num_kept)?.copy_(&stored.narrow(dim as i64, 0, num_kept)?)?;
        // transformers pads this bias with zeros, and an adapter does not save it.
        if name == FINAL_LOGITS_BIAS {
            return Ok(resized);
        }

        let new_rows = &self.vocabulary.new_rows;
        let num_old = if new_rows.is_empty() { num_kept } else { num_kept.min(new_rows.start) };
        let mean = self.mean_row(name, &stored.narrow(0, 0, num_old)?)?;
        for rows in [num_kept..shape[0], new_rows.clone()] {
            resized.narrow(0, rows.start, rows.len())?.copy_(&mean)?;
        }
        Ok(resized)
    }

    fn mean_row(&self, name: &str, rows: &Tensor) -> Result<Tensor> {
        if let Some(mean) = self.means.borrow().get(name) {
            return Ok(mean.clone());
        }
        let shape = rows.shape();
        let sum = Tensor::full(&shape[1..], 0.0, DType::F32, Device::CPU)?;
        for start in (0..shape[0]).step_by(ROWS_PER_SUM) {
            let chunk = rows.narrow(0, start, ROWS_PER_SUM.min(shape[0] - start))?;
            sum.add_(&chunk.to_dtype(DType::F32)?.sum_over(&[0], false)?)?;
        }
        let mean = sum.scale((shape[0].max(1) as f64).recip())?;
        self.means.borrow_mut().insert(name.to_owned(), mean.clone());
        Ok(mean)
    }
}

impl WeightSource for StoredWeights {
    fn load(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let (files, stored_name) = self.locate(name);
        match self.shape_before_resizing(name, shape) {
            Some(stored_shape) => self.resize(name, &stored_shape, shape),
            None => files.load(stored_name, shape),
        }
    }

    fn lend(&self, name: &str, shape: &[usize], reads_ahead: bool) -> Result<Tensor> {
        let (files, stored_name) = self.locate(name);
        match self.shape_before_resizing(name, shape) {
            Some(stored_shape) => self.resize(name, &stored_shape, shape),
            None => files.lend(stored_name, shape, reads_ahead),
        }
    }

    fn stored_type(&self, name: &str, shape: &[usize]) -> Result<Option<DType>> {
        let (files, stored_name) = self.locate(name);
        let stored_shape = self.shape_before_resizing(name, shape);
        files.stored_type(stored_name, stored_shape.as_deref().unwrap_or(shape))
    }

    fn may_quantize(&self, name: &str, kind: Quantization) -> bool {
        let (files, stored_name) = self.locate(name);
        files.may_quantize(stored_name, kind)
    }

    fn load_quantized(&self, name: &str, kind: Quantization) -> Result<Option<Tensor>> {
        let (files, stored_name) = self.locate(name);
        files.load_quantized(stored_name, kind)
    }
}
