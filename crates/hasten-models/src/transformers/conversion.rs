//! Between a model's stored tensors and its parameters, by the conversions that transformers has for its class.

use std::collections::BTreeMap;
use std::rc::Rc;

use hasten::internal::Entry;
use hasten::torch::note;
use hasten::torch::python::{Argument, Object, answering};
use hasten::{DType, Device, Error, Result, Tensor, WeightSource, bug, refuse};
use serde::Deserialize;
use serde_json::json;

use super::{TransformersArchitecture, python_module};
use crate::quantized::LogicalFiles;

pub(crate) struct Conversion {
    /// `Checkpoint`, of `checkpoint.py`.
    pub(super) python: Object,
    files: Rc<LogicalFiles>,
    unused: Vec<String>,
    /// The blocks' paths, each with a dot after it.
    block_prefixes: Vec<String>,
}

/// What `Checkpoint.plan` says.
#[derive(Deserialize)]
pub(crate) struct Plan {
    /// The stored name of each parameter that is stored as it is.
    pub(crate) renamed: BTreeMap<String, String>,
    pub(crate) converted: BTreeMap<String, ConvertedTensor>,
    /// The stored tensors that training never changes, such as buffers and a vision tower. Saving copies them.
    pub(crate) carried: Vec<String>,
    /// Those of `carried` that the model has no place for, and that transformers does not expect either.
    unused: Vec<String>,
}

/// A parameter that is computed from stored tensors, such as a stack of experts.
#[derive(Deserialize)]
pub(crate) struct ConvertedTensor {
    /// What Python calls it.
    target: String,
    pub(crate) shape: Vec<usize>,
    sources: Vec<String>,
}

impl Conversion {
    pub(crate) fn new(
        architecture: &TransformersArchitecture,
        files: Rc<LogicalFiles>,
        model_name: &str,
    ) -> Result<(Self, Plan)> {
        let shapes: BTreeMap<_, _> = files.names().map(|name| (name, files.shape(name))).collect();
        let arguments = [Argument::Object(&architecture.python), Argument::Json(json!(shapes))];
        let python = match python_module("checkpoint")?.call_method("Checkpoint", &arguments) {
            Err(Error::Torch { message, .. }) => refuse!(
                "transformers cannot convert the weights of {model_name}: {message}. Check that the config belongs to \
                 these weights."
            ),
            python => python?,
        };
        let plan: Plan = python.call_method("plan", &[])?.parse()?;
        let block_prefixes = architecture.description.blocks.iter().map(|block| format!("{block}.")).collect();
        Ok((Self { python, files, unused: plan.unused.clone(), block_prefixes }, plan))
    }

    /// Reads the buffers, which stay in Python, and names what the model will never read.
    pub(crate) fn read_constants(&self, is_main: bool) -> Result<()> {
        let unused = &self.unused;
        if is_main && !unused.is_empty() {
            note(format_args!(
                "Warning: the weights hold tensors that the model has no place for ({} in all): {}. They are not \
                 trained, and a full model is saved with them as they are.",
                unused.len(),
                unused[..unused.len().min(3)].join(", ")
            ));
        }
        self.reading(|| self.python.call_method("read_constants", &[])).map(drop)
    }

    pub(crate) fn load(&self, tensor: &ConvertedTensor, shape: &[usize]) -> Result<Tensor> {
        self.stored_type(tensor, shape)?;
        self.reading(|| self.python.call_method("convert", &[Argument::Json(json!(tensor.target))])?.tensor())
    }

    /// The type that [`Self::load`] gives. Another shape than the model's is an error.
    pub(crate) fn stored_type(&self, tensor: &ConvertedTensor, shape: &[usize]) -> Result<Option<DType>> {
        let source = &tensor.sources[0];
        if tensor.shape != shape {
            refuse!(
                "{source} and its like make {} with shape {:?}, but the model needs {shape:?}. Check that the config \
                 belongs to these weights.",
                tensor.target,
                tensor.shape
            );
        }
        self.files.stored_type(source, self.files.shape(source).unwrap_or_default())
    }

    pub(crate) fn checksum(&self, tensor: &ConvertedTensor) -> Result<u32> {
        let mut checksum = 0_u32;
        for source in &tensor.sources {
            checksum = checksum.rotate_left(1) ^ self.files.checksum(source)?;
        }
        Ok(checksum)
    }

    /// Runs `body`, in which Python may read stored tensors.
    fn reading<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let answer = |request: &str, arguments: &[Object]| {
            let ("read", [name]) = (request, arguments) else { bug!("Python asked for `{request}` in a conversion") };
            Object::new(&Argument::Tensor(&self.files.get(&name.text()?)?))
        };
        answering(&answer, body)
    }

    /// Gives `write` the parameters as the files had them, and then the `carried` tensors. They come sorted by name.
    ///
    /// A block is converted at once, because one stored tensor may be made of several parameters.
    pub(crate) fn write(
        &self,
        entries: &[Entry],
        tensors: &mut dyn Iterator<Item = Result<Tensor>>,
        carried: &[String],
        write: impl FnOnce(&[Entry], &mut dyn Iterator<Item = Result<Tensor>>) -> Result<()>,
    ) -> Result<()> {
        let block_of = |entry: &Entry| self.block_prefixes.iter().position(|prefix| entry.name.starts_with(prefix));
        let groups: Vec<&[Entry]> = entries.chunk_by(|first, second| block_of(first) == block_of(second)).collect();

        // The header comes first, so the conversion is run once without values.
        let mut stored_entries = Vec::new();
        for group in &groups {
            let empty = |entry: &Entry| Tensor::empty(&entry.shape, entry.dtype, Device::META);
            let placeholders = group.iter().map(empty).collect::<Result<Vec<_>>>()?;
            for (name, tensor) in self.to_stored(group, &placeholders)? {
                stored_entries.push(Entry { name, dtype: tensor.dtype(), shape: tensor.shape() });
            }
        }
        for name in carried {
            let shape = self.files.shape(name).unwrap_or_default().to_vec();
            stored_entries.push(Entry { name: name.clone(), dtype: self.files.dtype(name)?, shape });
        }

        let converted = groups.iter().flat_map(|group| {
            let values: Result<Vec<Tensor>> = (&mut *tensors).take(group.len()).collect();
            match values.and_then(|values| self.to_stored(group, &values)) {
                Ok(stored) => stored.into_iter().map(|(_, tensor)| Ok(tensor)).collect(),
                Err(error) => vec![Err(error)],
            }
        });
        let carried = carried.iter().map(|name| self.files.get(name));
        write(&stored_entries, &mut converted.chain(carried))
    }

    fn to_stored(&self, entries: &[Entry], tensors: &[Tensor]) -> Result<Vec<(String, Tensor)>> {
        let names: Vec<&str> = entries.iter().map(|entry| entry.name.as_str()).collect();
        let stored =
            self.python.call_method("to_stored", &[Argument::Json(json!(names)), Argument::Tensors(tensors)])?;
        let [names, tensors] = &stored.items()?[..] else { bug!("a conversion gives names and tensors") };
        Ok(names.parse::<Vec<String>>()?.into_iter().zip(tensors.tensors()?).collect())
    }
}
