//! A checkpoint's files under the names and shapes of the model's parameters, and the way back.
//!
//! A model is saved as it was published, because that is what vLLM, llama.cpp and older transformers read.

use std::collections::BTreeMap;
use std::rc::Rc;

use hasten::internal::Entry;
use hasten::{DType, Device, Quantization, Result, Tensor, WeightSource, bug, refuse};

use crate::checkpoint_layout::{CheckpointLayout, Role};
use crate::quantized::LogicalFiles;
use crate::transformers::{Conversion, ConvertedTensor, TransformersArchitecture};

pub(crate) struct PublishedFiles {
    files: Rc<LogicalFiles>,
    parameters: BTreeMap<String, Stored>,
    carried: Vec<String>,
    /// For a model that transformers runs, whose own rules then take the place of a layout.
    pub(crate) conversion: Option<Conversion>,
}

/// How the files hold one parameter.
enum Stored {
    Whole(String),
    Experts(StoredExperts),
    /// In tensors that transformers computes it from.
    Converted(ConvertedTensor),
}

struct StoredExperts {
    /// Matrices of one shape. One below the other, they are the parameter's rows.
    parts: Vec<String>,
    /// The parameter's.
    shape: [usize; 3],
}

impl StoredExperts {
    /// `parts` has each matrix by its expert and its place in that expert.
    fn new(files: &LogicalFiles, parameter: &str, parts: BTreeMap<(usize, usize), String>) -> Result<Self> {
        let parts_per_expert = if parameter.ends_with("gate_up_proj") { 2 } else { 1 };
        let num_experts = parts.len().div_ceil(parts_per_expert);
        let mut places = (0..num_experts).flat_map(|expert| (0..parts_per_expert).map(move |part| (expert, part)));
        if let Some((expert, _)) = places.find(|place| !parts.contains_key(place)) {
            refuse!(
                "a tensor of expert {expert} is missing from the weights of {parameter}. Download or save them again."
            );
        }
        let parts: Vec<String> = parts.into_values().collect();
        let Some(&[rows, columns]) = files.shape(&parts[0]) else {
            refuse!("the tensor {} is no matrix. Check that the config belongs to these weights.", parts[0]);
        };
        Ok(Self { parts, shape: [num_experts, parts_per_expert * rows, columns] })
    }

    fn part_shape(&self) -> [usize; 2] {
        let [num_experts, rows, columns] = self.shape;
        [num_experts * rows / self.parts.len(), columns]
    }

    /// Views of a value of the parameter, one for each part.
    fn split(&self, value: &Tensor) -> Result<Vec<Tensor>> {
        value.flatten(0, 1)?.split(&vec![self.part_shape()[0]; self.parts.len()], 0)
    }

    /// Checks every part. Parts of different types are stacked in 32 bits.
    fn dtype(&self, files: &LogicalFiles, name: &str, shape: &[usize]) -> Result<DType> {
        if shape != self.shape {
            refuse!(
                "the experts' tensors, such as {}, come to the shape {:?}, but the model needs {shape:?} for {name}. \
                 Check that the config belongs to these weights.",
                self.parts[0],
                self.shape
            );
        }
        let dtypes =
            self.parts.iter().map(|part| files.stored_type(part, &self.part_shape())).collect::<Result<Vec<_>>>()?;
        if dtypes.iter().any(|dtype| *dtype != dtypes[0]) {
            return Ok(DType::F32);
        }
        Ok(dtypes[0].unwrap_or(DType::F32))
    }
}

impl PublishedFiles {
    pub(crate) fn new(files: LogicalFiles, layout: &CheckpointLayout) -> Result<Self> {
        let mut whole = Vec::new();
        let mut expert_parts: BTreeMap<String, BTreeMap<_, _>> = BTreeMap::new();
        let mut carried = Vec::new();
        for stored_name in files.names().map(str::to_owned) {
            match layout.role_of(&stored_name) {
                Role::Parameter(name) => whole.push((name, Stored::Whole(stored_name))),
                Role::ExpertPart { parameter, expert, part } => {
                    expert_parts.entry(parameter).or_default().insert((expert, part), stored_name);
                }
                Role::Carried => carried.push(stored_name),
            }
        }
        let mut parameters = BTreeMap::new();
        for (name, parts) in expert_parts {
            let experts = StoredExperts::new(&files, &name, parts)?;
            parameters.insert(name, Stored::Experts(experts));
        }
        for (name, stored) in whole {
            if parameters.insert(name.clone(), stored).is_some() {
                refuse!("the weights hold {name} twice, under different names. Download or save them again.");
            }
        }
        Ok(Self { files: Rc::new(files), parameters, carried, conversion: None })
    }

    pub(crate) fn converted_by(
        architecture: &TransformersArchitecture,
        files: LogicalFiles,
        model_name: &str,
    ) -> Result<Self> {
        let files = Rc::new(files);
        let (conversion, plan) = Conversion::new(architecture, Rc::clone(&files), model_name)?;
        let renamed = plan.renamed.into_iter().map(|(name, stored_name)| (name, Stored::Whole(stored_name)));
        let converted = plan.converted.into_iter().map(|(name, tensor)| (name, Stored::Converted(tensor)));
        Ok(Self {
            files,
            parameters: renamed.chain(converted).collect(),
            carried: plan.carried,
            conversion: Some(conversion),
        })
    }

    fn converted(&self, name: &str) -> Option<(&Conversion, &ConvertedTensor)> {
        let Stored::Converted(tensor) = self.parameters.get(name)? else { return None };
        Some((self.conversion.as_ref()?, tensor))
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.parameters.keys().map(String::as_str)
    }

    /// The name of a parameter that is stored whole, and any other name as it is.
    pub(crate) fn stored_name<'a>(&'a self, name: &'a str) -> &'a str {
        match self.parameters.get(name) {
            Some(Stored::Whole(stored_name)) => stored_name,
            _ => name,
        }
    }

    fn experts(&self, name: &str) -> Option<&StoredExperts> {
        match self.parameters.get(name)? {
            Stored::Experts(experts) => Some(experts),
            Stored::Whole(_) | Stored::Converted(_) => None,
        }
    }

    pub(crate) fn shape(&self, name: &str) -> Option<&[usize]> {
        if let Some((_, tensor)) = self.converted(name) {
            return Some(&tensor.shape);
        }
        match self.experts(name) {
            Some(experts) => Some(&experts.shape),
            None => self.files.shape(self.stored_name(name)),
        }
    }

    pub(crate) fn are_equal(&self, first: &str, second: &str) -> bool {
        self.files.are_equal(self.stored_name(first), self.stored_name(second))
    }

    pub(crate) fn checksum(&self, name: &str) -> Result<u32> {
        if let Some((conversion, tensor)) = self.converted(name) {
            return conversion.checksum(tensor);
        }
        let Some(experts) = self.experts(name) else { return self.files.checksum(self.stored_name(name)) };
        experts.parts.iter().try_fold(0_u32, |sum, part| Ok(sum.rotate_left(1) ^ self.files.checksum(part)?))
    }

    /// Whether a model's own parameters, under their own names, would be all of these files.
    pub(crate) fn are_plain(&self) -> bool {
        self.carried.is_empty()
            && self.conversion.is_none()
            && self.names().all(|name| self.experts(name).is_none() && self.stored_name(name) == name)
    }

    /// Gives `write` the parameters as these files hold them, and then the tensors that were never loaded.
    pub(crate) fn write_like(
        &self,
        parameters: &[Entry],
        values: &mut dyn Iterator<Item = Result<Tensor>>,
        write: impl FnOnce(&[Entry], &mut dyn Iterator<Item = Result<Tensor>>) -> Result<()>,
    ) -> Result<()> {
        if let Some(conversion) = &self.conversion {
            return conversion.write(parameters, values, &self.carried, write);
        }
        let mut entries = Vec::new();
        for parameter in parameters {
            let entry = |name: &str, shape: &[usize]| Entry {
                name: name.to_owned(),
                dtype: parameter.dtype,
                shape: shape.to_vec(),
            };
            match self.experts(&parameter.name) {
                Some(experts) => entries.extend(experts.parts.iter().map(|part| entry(part, &experts.part_shape()))),
                None => entries.push(entry(self.stored_name(&parameter.name), &parameter.shape)),
            }
        }
        for name in &self.carried {
            let Some(shape) = self.files.shape(name) else { bug!("{name} has left its file") };
            entries.push(Entry { name: name.clone(), dtype: self.files.dtype(name)?, shape: shape.to_vec() });
        }

        let parts = parameters.iter().zip(values).flat_map(|(parameter, value)| {
            let parts = value.and_then(|value| match self.experts(&parameter.name) {
                Some(experts) => experts.split(&value),
                None => Ok(vec![value]),
            });
            match parts {
                Ok(parts) => parts.into_iter().map(Ok).collect(),
                Err(error) => vec![Err(error)],
            }
        });
        write(&entries, &mut parts.chain(self.carried.iter().map(|name| self.files.get(name))))
    }
}

impl WeightSource for PublishedFiles {
    fn load(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        if let Some((conversion, tensor)) = self.converted(name) {
            return conversion.load(tensor, shape);
        }
        let Some(experts) = self.experts(name) else { return self.files.load(self.stored_name(name), shape) };
        let stacked = Tensor::empty(shape, experts.dtype(&self.files, name, shape)?, Device::CPU)?;
        for (rows, part) in experts.split(&stacked)?.iter().zip(&experts.parts) {
            rows.copy_(&self.files.lend(part, &experts.part_shape(), false)?)?;
        }
        Ok(stacked)
    }

    fn lend(&self, name: &str, shape: &[usize], reads_ahead: bool) -> Result<Tensor> {
        if let Some((conversion, tensor)) = self.converted(name) {
            return conversion.load(tensor, shape);
        }
        match self.experts(name) {
            Some(_) => self.load(name, shape),
            None => self.files.lend(self.stored_name(name), shape, reads_ahead),
        }
    }

    fn stored_type(&self, name: &str, shape: &[usize]) -> Result<Option<DType>> {
        if let Some((conversion, tensor)) = self.converted(name) {
            return conversion.stored_type(tensor, shape);
        }
        match self.experts(name) {
            Some(experts) => experts.dtype(&self.files, name, shape).map(Some),
            None => self.files.stored_type(self.stored_name(name), shape),
        }
    }

    fn may_quantize(&self, name: &str, kind: Quantization) -> bool {
        match self.experts(name) {
            Some(experts) => experts.parts.iter().all(|part| self.files.may_quantize(part, kind)),
            None => self.files.may_quantize(self.stored_name(name), kind),
        }
    }

    fn load_quantized(&self, name: &str, kind: Quantization) -> Result<Option<Tensor>> {
        if self.converted(name).is_some() {
            return Ok(None);
        }
        let Some(experts) = self.experts(name) else { return self.files.load_quantized(self.stored_name(name), kind) };
        let mut parts = Vec::new();
        for part in &experts.parts {
            let Some(stored) = self.files.load_quantized(part, kind)? else { return Ok(None) };
            parts.push(stored);
        }
        Tensor::cat(&parts, 0)?.unflatten(0, &experts.shape[..2]).map(Some)
    }
}
