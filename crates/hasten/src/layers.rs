//! The usual layers, with PyTorch's parameter names and starting values. A clone shares its parameters.
//!
//! Dropout has no parameters, and is [`Pass::dropout`](crate::Pass::dropout).

use hasten_torch::{autocast_dtype, operator, without_autocast};

use crate::model::builder::{LinearWeight, Role};
use crate::model::storage::StorageFormat;
use crate::ops::fp8::Fp8Input;
use crate::ops::frozen::FrozenWeight;
use crate::ops::grouped_matmul::ExpertWeights;
use crate::ops::norm::{NormArgs, Normed, add_rms_norm};
use crate::ops::{ExpertInput, GatedInput, LowRank, Projection, Routing};
use crate::parallel::split_table::SplitTable;
use crate::precision::fp8::Fp8;
use crate::precision::quantization::Codebook;
use crate::{Builder, DType, Device, Init, Parameter, Result, Tensor, bug, kernels, ops};

/// `y = x Wᵀ + b`, with `W` of shape `[out_features, in_features]`.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Parameter,
    weight_init: Init,
    bias: Option<Parameter>,
    fp8: Option<Fp8>,
    /// How many tensor-parallel ranks add the bias to their partial output. Each adds that fraction of it.
    rowwise_ranks: usize,
    is_transposed: bool,
    codebook: Option<Codebook>,
}

impl Linear {
    /// Makes `weight`, and `bias` if asked.
    pub fn new(builder: &Builder, in_features: usize, out_features: usize, bias: bool) -> Result<Self> {
        let init = Init::Uniform((in_features as f64).sqrt().recip());
        Self::make(builder, in_features, out_features, init, bias.then_some(init), false)
    }

    /// Makes `weight` and `bias`, with these starting values.
    pub fn starting_from(
        builder: &Builder,
        in_features: usize,
        out_features: usize,
        weight: Init,
        bias: Init,
    ) -> Result<Self> {
        Self::make(builder, in_features, out_features, weight, Some(bias), false)
    }

    /// As [`Self::new`], but stores `Wᵀ`, as GPT-2's `Conv1D` does.
    pub fn transposed(builder: &Builder, in_features: usize, out_features: usize, bias: bool) -> Result<Self> {
        let init = Init::Uniform((in_features as f64).sqrt().recip());
        Self::make(&builder.split(None), in_features, out_features, init, bias.then_some(init), true)
    }

    fn make(
        builder: &Builder,
        in_features: usize,
        out_features: usize,
        weight_init: Init,
        bias_init: Option<Init>,
        is_transposed: bool,
    ) -> Result<Self> {
        let policy = builder.policy;
        // The graph would otherwise keep autocast's copy of each weight, which is the whole model.
        let read_as = policy.fp8.is_none().then(|| policy.precision.compute_dtype());
        let shape = if is_transposed { [in_features, out_features] } else { [out_features, in_features] };
        let weight =
            builder.make("weight", &shape, weight_init, Role::Linear(LinearWeight { read_as, is_transposed }))?;
        let codebook = match weight.format() {
            StorageFormat::Quantized { kind, .. } => {
                Some(Codebook::new(kind, in_features / builder.rowwise_ranks(), weight.tensor().device())?)
            }
            StorageFormat::Floats(_) => None,
        };
        let is_transposed = is_transposed && codebook.is_none();
        let bias = match bias_init {
            Some(init) => Some(builder.parameter("bias", &[out_features], init)?),
            None => None,
        };
        Ok(Self {
            weight,
            weight_init,
            bias,
            fp8: policy.fp8,
            rowwise_ranks: builder.rowwise_ranks(),
            is_transposed,
            codebook,
        })
    }

    /// `W`.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }

    /// `b`.
    pub fn bias(&self) -> Option<&Parameter> {
        self.bias.as_ref()
    }

    /// The weight in the shape that it was loaded with, and no longer quantised.
    #[doc(hidden)]
    pub fn weight_as_floats(&self) -> Result<Tensor> {
        let stored = self.weight.fetch()?;
        let StorageFormat::Quantized { is_transposed, .. } = self.weight.format() else { return Ok(stored) };
        let weight = FrozenWeight { stored, codebook: self.codebook.clone() }.upcast(DType::F32)?;
        if is_transposed { weight.transpose(0, 1) } else { Ok(weight) }
    }

    /// The same layer without its bias.
    #[must_use]
    pub fn without_bias(&self) -> Self {
        Self { bias: None, ..self.clone() }
    }

    /// What the layer adds to each output: its bias, or this rank's share of it.
    #[doc(hidden)]
    pub fn added_bias(&self) -> Result<Option<Tensor>> {
        Ok(self.projection(None)?.bias)
    }

    /// The norm of each row of the whole `W` as it was first stored, on the host. `builder` is the one that made the layer.
    ///
    /// `None` if that builder makes no weights.
    #[doc(hidden)]
    pub fn row_norms(&self, builder: &Builder) -> Result<Option<Tensor>> {
        let Some(mut weight) = builder.whole_value(&self.weight, self.weight_init)? else { return Ok(None) };
        if let Some(codebook) = &self.codebook {
            weight = Codebook::new(codebook.kind, codebook.in_features * self.rowwise_ranks, weight.device())?
                .decode(&weight)?;
        }
        let inputs_dim = i64::from(!self.is_transposed);
        Ok(Some(weight.to_dtype(DType::F32)?.square()?.sum_over(&[inputs_dim], false)?.sqrt()?))
    }

    /// From `[.., in_features]` to `[.., out_features]`.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        Ok(Self::forward_together(input, &[(self, None)])?.remove(0))
    }

    /// The outputs of several layers for one input, each with any LoRA added. This is faster than one call for each.
    pub fn forward_together(input: &Tensor, layers: &[(&Self, Option<LowRank>)]) -> Result<Vec<Tensor>> {
        let mut projections = Vec::new();
        for (layer, low_rank) in layers {
            projections.push(layer.projection(low_rank.clone())?);
        }
        // The layers of a model are all in fp8, or none is.
        if let Some(fp8) = layers.iter().find_map(|(layer, _)| layer.fp8) {
            return Self::forward_in_fp8(fp8, input, &projections);
        }
        ops::matmul::projections(&ops::matmul::cast_for_matmuls(input)?, &projections)
    }

    /// The output for a gated input, with any LoRA added. Where the device has a kernel, backward keeps no copy of that input.
    #[doc(hidden)]
    pub fn forward_gated(&self, input: GatedInput, low_rank: Option<LowRank>) -> Result<Tensor> {
        if self.fp8.is_some() {
            return Ok(Self::forward_together(&input.compute()?, &[(self, low_rank)])?.remove(0));
        }
        ops::matmul::gated_projection(input, &self.projection(low_rank)?)
    }

    fn forward_in_fp8(fp8: Fp8, input: &Tensor, projections: &[Projection]) -> Result<Vec<Tensor>> {
        let device = input.device();
        let has_trained_weights = projections.iter().any(|projection| projection.weight.requires_grad());
        let quantized = without_autocast(device, || Fp8Input::new(fp8, input, has_trained_weights))?;
        let mut outputs = Vec::new();
        for projection in projections {
            let output = without_autocast(device, || quantized.linear(&projection.weight, projection.bias.as_ref()))?;
            outputs.push(projection.add_low_rank(output, input)?);
        }
        Ok(outputs)
    }

    /// The layer as a [whole sublayer](ops::sublayer) takes it. `None` in fp8.
    #[doc(hidden)]
    pub fn for_sublayer(&self, low_rank: Option<LowRank>) -> Result<Option<Projection>> {
        if self.fp8.is_some() { Ok(None) } else { self.projection(low_rank).map(Some) }
    }

    fn projection(&self, low_rank: Option<LowRank>) -> Result<Projection> {
        let weight = self.weight.fetch()?;
        let weight = if self.is_transposed { weight.transpose(0, 1)? } else { weight };
        let bias = match &self.bias {
            Some(bias) if self.rowwise_ranks > 1 => Some(bias.fetch()?.scale((self.rowwise_ranks as f64).recip())?),
            Some(bias) => Some(bias.fetch()?),
            None => None,
        };
        Ok(Projection { weight, codebook: self.codebook.clone(), bias, low_rank })
    }
}

/// A linear layer for each expert of a mixture, with their weights in one parameter. It has no bias, and no fp8.
#[derive(Clone, Debug)]
pub struct GroupedLinear {
    weight: Parameter,
    is_transposed: bool,
    codebook: Option<Codebook>,
}

impl GroupedLinear {
    /// Makes the parameter `name`, of `[num_experts, out_features, in_features]`. If it `is_transposed`, the last two
    /// change places.
    pub fn new(
        builder: &Builder,
        name: &str,
        [num_experts, out_features, in_features]: [usize; 3],
        is_transposed: bool,
    ) -> Result<Self> {
        let init = Init::Uniform((in_features as f64).sqrt().recip());
        let read_as = Some(builder.policy.precision.compute_dtype());
        let shape = if is_transposed {
            [num_experts, in_features, out_features]
        } else {
            [num_experts, out_features, in_features]
        };
        let weight = builder.make(name, &shape, init, Role::Linear(LinearWeight { read_as, is_transposed }))?;
        let codebook = match weight.format() {
            StorageFormat::Quantized { kind, .. } => Some(Codebook::new(kind, in_features, weight.tensor().device())?),
            StorageFormat::Floats(_) => None,
        };
        Ok(Self { weight, is_transposed: is_transposed && codebook.is_none(), codebook })
    }

    /// The stack of weights.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }

    /// As [`ops::grouped_linear`].
    pub fn forward(&self, input: ExpertInput, routing: &Routing) -> Result<Tensor> {
        let weight = self.weight.fetch()?;
        let stored = if self.is_transposed { weight.transpose(1, 2)? } else { weight };
        ExpertWeights { stored, codebook: self.codebook.clone() }.linear(input, routing)
    }
}

/// A table with a row for each id.
#[derive(Clone, Debug)]
pub struct Embedding {
    weight: Parameter,
    padding_idx: Option<usize>,
    /// The type of the hidden states, though a frozen table may be stored in fewer bits.
    dtype: DType,
}

impl Embedding {
    /// Makes `weight`, of shape `[num_embeddings, embedding_dim]`.
    pub fn new(builder: &Builder, num_embeddings: usize, embedding_dim: usize) -> Result<Self> {
        let weight = builder.parameter("weight", &[num_embeddings, embedding_dim], Init::Normal(1.0))?;
        Ok(Self { weight, padding_idx: None, dtype: builder.policy.precision.param_dtype() })
    }

    /// As [`Self::new`], with a [token table](Builder::token_table). It is looked up with [`Self::forward_split`].
    #[doc(hidden)]
    pub fn for_tokens(builder: &Builder, vocab_size: usize, embedding_dim: usize) -> Result<Self> {
        let weight = builder.token_table("weight", [vocab_size, embedding_dim], Init::Normal(1.0))?;
        Ok(Self { weight, padding_idx: None, dtype: builder.policy.precision.param_dtype() })
    }

    /// Sets `padding_idx`: a row that looking up gives no gradient.
    #[must_use]
    pub fn with_padding(self, padding_idx: Option<usize>) -> Self {
        Self { padding_idx, ..self }
    }

    /// The table.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }

    /// From ids `[..]` to `[.., embedding_dim]`.
    pub fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.look_up(ids, false)
    }

    /// As [`Self::forward`], for a table that the same pass also uses whole, as a tied head does.
    ///
    /// On the CPU, the rows' gradients are then added to that use's, and need no table of their own.
    #[doc(hidden)]
    pub fn forward_tied(&self, ids: &Tensor) -> Result<Tensor> {
        // In a pipeline that other use is on another stage.
        let is_head_here = self.weight.mesh().stages() == 1;
        self.look_up(ids, is_head_here && kernels::of(ids.device()).has_sparse_gradients())
    }

    /// `[ids, embedding_dim]` if the table's rows are divided among ranks, which must know the ids on the host.
    #[doc(hidden)]
    pub fn forward_split(&self, ids: &[i64], device: Device) -> Result<Option<Tensor>> {
        let Some(table) = SplitTable::of(&self.weight) else { return Ok(None) };
        without_autocast(device, || table.look_up(ids, self.padding_idx, device)?.to_dtype(self.dtype)).map(Some)
    }

    fn look_up(&self, ids: &Tensor, is_sparse: bool) -> Result<Tensor> {
        if SplitTable::of(&self.weight).is_some() {
            bug!("{} is divided among ranks, and needs its ids on the host", self.weight.name());
        }
        // The rows travel, and an offloaded table does not.
        let table = self.weight.where_kept(false)?;
        let padding_idx = self.padding_idx.map_or(-1, |row| row as i64);
        let scale_grad_by_freq = false;
        without_autocast(ids.device(), || {
            let ids_near_table = ids.to(table.device(), ids.dtype())?;
            operator!("aten::embedding", table, ids_near_table, padding_idx, scale_grad_by_freq, is_sparse)?[0]
                .to(ids.device(), self.dtype)
        })
    }
}

/// `y = w x / sqrt(mean(x²) + ε)` over the last dimension.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    weight: Parameter,
    epsilon: f64,
    is_zero_centered: bool,
}

impl RmsNorm {
    /// Makes `weight`.
    pub fn new(builder: &Builder, hidden_size: usize, epsilon: f64) -> Result<Self> {
        Ok(Self {
            weight: builder.parameter("weight", &[hidden_size], Init::Constant(1.0))?,
            epsilon,
            is_zero_centered: false,
        })
    }

    /// As [`Self::new`], but multiplies by `1 + w`, as Gemma's norms do.
    pub fn zero_centered(builder: &Builder, hidden_size: usize, epsilon: f64) -> Result<Self> {
        let weight = builder.parameter("weight", &[hidden_size], Init::Constant(0.0))?;
        Ok(Self { weight, epsilon, is_zero_centered: true })
    }

    /// Keeps the shape `[.., hidden_size]`.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        Ok(self.add_and_norm(input, None, None)?.output)
    }

    /// Adds any `branch` to the residual stream, and normalises the sum, in one pass where the device has a kernel.
    pub fn forward_residual(&self, residual: &Tensor, branch: Option<&Tensor>) -> Result<Normed> {
        self.add_and_norm(residual, branch, None)
    }

    /// As [`Self::forward_residual`], for an output that only matmuls read. It has the type that they compute in.
    pub fn forward_for_matmuls(&self, residual: &Tensor, branch: Option<&Tensor>) -> Result<Normed> {
        self.add_and_norm(residual, branch, autocast_dtype(residual.device())?)
    }

    /// The norm as a [whole sublayer](ops::sublayer) takes it.
    #[doc(hidden)]
    pub fn for_sublayer(&self) -> Result<NormArgs> {
        self.args(None)
    }

    fn add_and_norm(&self, input: &Tensor, branch: Option<&Tensor>, output_dtype: Option<DType>) -> Result<Normed> {
        let args = self.args(output_dtype)?;
        without_autocast(input.device(), || add_rms_norm(input, branch, &args))
    }

    /// Without an `output_dtype`, the output has the weight's.
    fn args(&self, output_dtype: Option<DType>) -> Result<NormArgs> {
        let weight = self.weight.fetch()?;
        let output_dtype = output_dtype.unwrap_or(weight.dtype());
        Ok(NormArgs { weight, epsilon: self.epsilon, is_zero_centered: self.is_zero_centered, output_dtype })
    }
}

/// `y = w (x - mean(x)) / sqrt(variance(x) + ε) + b` over the last dimension.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    weight: Parameter,
    bias: Option<Parameter>,
    epsilon: f64,
}

impl LayerNorm {
    /// Makes `weight` and `bias`.
    pub fn new(builder: &Builder, hidden_size: usize, epsilon: f64) -> Result<Self> {
        let norm = Self::without_bias(builder, hidden_size, epsilon)?;
        Ok(Self { bias: Some(builder.parameter("bias", &[hidden_size], Init::Constant(0.0))?), ..norm })
    }

    /// Makes `weight` alone.
    pub fn without_bias(builder: &Builder, hidden_size: usize, epsilon: f64) -> Result<Self> {
        Ok(Self { weight: builder.parameter("weight", &[hidden_size], Init::Constant(1.0))?, bias: None, epsilon })
    }

    /// Keeps the shape `[.., hidden_size]`.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let weight = self.weight.fetch()?;
        let bias = self.bias.as_ref().map(Parameter::fetch).transpose()?;
        without_autocast(input.device(), || {
            let input = input.to_dtype(weight.dtype())?;
            Ok(operator!("aten::layer_norm", input, weight.shape(), weight, bias.as_ref(), self.epsilon)?.remove(0))
        })
    }
}
