//! What a model's config becomes in a GGUF file: the architecture's keys, and where each tensor comes from.

use hasten::{DType, Device, Error, Result, Tensor};

use super::families::Arch;
use super::file::Metadata;
use crate::merge::MergedWeights;

/// A model as llama.cpp knows it. It lacks the head, since only the weights tell whether that is tied.
pub(super) struct Layout {
    pub(super) arch: Arch,
    model_name: String,
    /// Without the architecture's name before each.
    pub(super) keys: Metadata,
    pub(super) tensors: Vec<GgufTensor>,
    /// The longest context with which llama.cpp computes short texts as hasten does, if a longer one changes them.
    pub(super) exact_context: Option<usize>,
    pub(super) notices: Vec<String>,
}

#[derive(Clone)]
pub(super) struct GgufTensor {
    pub(super) name: String,
    pub(super) source: Source,
}

#[derive(Clone)]
pub(super) enum Source {
    Parameter { name: String, shape: Vec<usize>, transform: Transform },
    Values(Vec<f32>),
}

/// From one of transformers' parameters to llama.cpp's tensor.
#[derive(Clone, Copy)]
pub(super) enum Transform {
    Keep,
    /// For a norm whose weight is stored less one.
    AddOne,
    /// Puts the two features of each rotary pair side by side, in every head.
    Interleave {
        head_dim: usize,
    },
    /// The first or the second half of the rows of each matrix.
    Half(usize),
    Transpose,
    /// From `[channels, 1, kernel_size]` to a matrix.
    Squeeze,
}

impl Layout {
    pub(super) fn new(arch: Arch, model_name: &str) -> Self {
        Self {
            arch,
            model_name: model_name.to_owned(),
            keys: Metadata::default(),
            tensors: Vec::new(),
            exact_context: None,
            notices: Vec::new(),
        }
    }

    pub(super) fn add_parameter(&mut self, gguf_name: String, name: &str, shape: &[usize], transform: Transform) {
        let source = Source::Parameter { name: name.to_owned(), shape: shape.to_vec(), transform };
        self.tensors.push(GgufTensor { name: gguf_name, source });
    }

    pub(super) fn add_values(&mut self, gguf_name: &str, values: impl Iterator<Item = f64>) {
        let source = Source::Values(values.map(|value| value as f32).collect());
        self.tensors.push(GgufTensor { name: gguf_name.to_owned(), source });
    }

    /// Refuses a config's option unless llama.cpp `has` it.
    pub(super) fn require(&self, has: bool, option: &str) -> Result<()> {
        if has { Ok(()) } else { Err(self.lacks(option)) }
    }

    pub(super) fn lacks(&self, option: &str) -> Error {
        let arch = self.arch.name();
        super::cannot_export(&self.model_name, &format!("llama.cpp's {arch} has no equal for its {option}"))
    }
}

impl GgufTensor {
    pub(super) fn shape(&self) -> Vec<usize> {
        let (mut shape, transform) = match &self.source {
            Source::Parameter { shape, transform, .. } => (shape.clone(), *transform),
            Source::Values(values) => return vec![values.len()],
        };
        let num_dims = shape.len();
        match transform {
            Transform::Keep | Transform::AddOne | Transform::Interleave { .. } => {}
            Transform::Half(_) => shape[num_dims - 2] /= 2,
            Transform::Transpose => shape.reverse(),
            Transform::Squeeze => shape = vec![shape[0], shape[2]],
        }
        shape
    }

    /// Whether the file's type applies to it. llama.cpp needs the others in fp32, and they are small.
    pub(super) fn is_large_matrix(&self) -> bool {
        let is_small = |part| self.name.contains(part);
        self.shape().len() > 1 && !["ffn_gate_inp", "position_embd", "shortconv.conv"].into_iter().any(is_small)
    }

    pub(super) fn load(&self, weights: &MergedWeights) -> Result<Tensor> {
        let (name, shape, transform) = match &self.source {
            Source::Parameter { name, shape, transform } => (name, shape, *transform),
            Source::Values(values) => return Tensor::from_slice(values, &[values.len()], Device::CPU),
        };
        let tensor = weights.load(name, shape)?;
        match transform {
            Transform::Keep | Transform::Squeeze => Ok(tensor),
            Transform::AddOne => tensor.to_dtype(DType::F32)?.add_scalar(1.0),
            Transform::Interleave { head_dim } => {
                let row_size = tensor.numel() / shape[0];
                tensor.reshape(&[shape[0] / head_dim, 2, head_dim / 2, row_size])?.transpose(1, 2)
            }
            Transform::Half(half) => {
                let num_rows = shape[shape.len() - 2] / 2;
                tensor.narrow(shape.len() as i64 - 2, half * num_rows, num_rows)
            }
            Transform::Transpose => tensor.transpose(0, 1),
        }
    }
}
