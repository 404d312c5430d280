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
    Parameter { name: String, shape: Vec<usize>, transforms: Vec<Transform> },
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
    /// Drops this dimension, whose size is one.
    Squeeze(usize),
    /// From a decay's logarithm to its negative.
    NegativeExp,
    /// Along `dim` from `start` on, takes the first head of every group, then the second, and so on. ggml broadcasts by
    /// tiling, where transformers repeats each group's key.
    TileHeads {
        dim: usize,
        start: usize,
        num_groups: usize,
        head_dim: usize,
    },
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

    pub(super) fn add_parameter(&mut self, gguf_name: String, name: &str, shape: &[usize], transforms: &[Transform]) {
        let source =
            Source::Parameter { name: name.to_owned(), shape: shape.to_vec(), transforms: transforms.to_vec() };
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
        match &self.source {
            Source::Parameter { shape, transforms, .. } => {
                transforms.iter().fold(shape.clone(), |shape, transform| transform.output_shape(shape))
            }
            Source::Values(values) => vec![values.len()],
        }
    }

    /// Whether the file's type applies to it. llama.cpp needs the others in fp32, and they are small.
    pub(super) fn is_large_matrix(&self) -> bool {
        let is_small = |part| self.name.contains(part);
        let small = ["ffn_gate_inp", "position_embd", "shortconv.conv", "ssm_conv1d"];
        self.shape().len() > 1 && !small.into_iter().any(is_small)
    }

    pub(super) fn load(&self, weights: &MergedWeights) -> Result<Tensor> {
        match &self.source {
            Source::Parameter { name, shape, transforms } => {
                transforms.iter().try_fold(weights.load(name, shape)?, |tensor, transform| transform.apply(tensor))
            }
            Source::Values(values) => Tensor::from_slice(values, &[values.len()], Device::CPU),
        }
    }
}

impl Transform {
    fn output_shape(self, mut shape: Vec<usize>) -> Vec<usize> {
        let num_dims = shape.len();
        match self {
            Self::Keep | Self::AddOne | Self::Interleave { .. } | Self::NegativeExp | Self::TileHeads { .. } => {}
            Self::Half(_) => shape[num_dims - 2] /= 2,
            Self::Transpose => shape.reverse(),
            Self::Squeeze(dim) => _ = shape.remove(dim),
        }
        shape
    }

    fn apply(self, tensor: Tensor) -> Result<Tensor> {
        let shape = tensor.shape();
        match self {
            Self::Keep => Ok(tensor),
            Self::AddOne => tensor.to_dtype(DType::F32)?.add_scalar(1.0),
            Self::Interleave { head_dim } => {
                let by_halves = [shape[0] / head_dim, 2, head_dim / 2, tensor.numel() / shape[0]];
                tensor.reshape(&by_halves)?.transpose(1, 2)?.reshape(&shape)
            }
            Self::Half(half) => {
                let num_rows = shape[shape.len() - 2] / 2;
                tensor.narrow(shape.len() as i64 - 2, half * num_rows, num_rows)
            }
            // A bias has one dimension, and stays as it is.
            Self::Transpose => tensor.transpose(0, shape.len() as i64 - 1),
            Self::Squeeze(_) => tensor.reshape(&self.output_shape(shape)),
            Self::NegativeExp => tensor.to_dtype(DType::F32)?.exp()?.scale(-1.0),
            Self::TileHeads { dim, start, num_groups, head_dim } => {
                let group_size = (shape[dim] - start) / head_dim / num_groups;
                let mut order: Vec<i64> = (0..start as i64).collect();
                for head in 0..num_groups * group_size {
                    let first = start + (head % num_groups * group_size + head / num_groups) * head_dim;
                    order.extend(first as i64..(first + head_dim) as i64);
                }
                tensor.index_select(dim as i64, &Tensor::from_slice(&order, &[order.len()], Device::CPU)?)
            }
        }
    }
}
