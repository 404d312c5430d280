//! What the engine asks of an optimizer, and what it gives one.
//!
//! A rule works element by element on 32-bit tensors, which may be any flat piece of a weight. So sharding, offload,
//! stochastic rounding and checkpoints serve every rule alike.

use crate::{DType, Result, Tensor, refuse};

pub(crate) trait UpdateRule {
    /// The rule's name in checkpoints. A resume refuses another.
    fn name(&self) -> &'static str;

    /// The names, in checkpoints, of the tensors that it keeps for each parameter. They start at zero.
    fn state_names(&self) -> &'static [&'static str];

    /// The types in which those are stored.
    fn state_dtypes(&self, param_dtype: DType) -> Vec<DType> {
        vec![param_dtype; self.state_names().len()]
    }

    /// Its settings, for the notice when a resumed run has others.
    fn describe(&self) -> String;

    /// Refuses settings that make no sense.
    fn check(&self) -> Result<()>;

    /// The learning rate before the schedule's factor.
    fn base_lr(&self) -> f64;

    /// Updates one parameter and its state in ordinary operators. It is the definition that the fast steps are held to.
    ///
    /// `grad` is a temporary, and is already divided by [`UpdateArgs::grad_scale`].
    fn single_tensor_step(&self, param: &Tensor, grad: &Tensor, state: &[Tensor], args: &UpdateArgs) -> Result<()>;

    /// The same for many parameters in PyTorch's `_foreach` operators, on gradients that are already divided.
    fn foreach_step(&self, lists: &TensorLists, args: &UpdateArgs) -> Result<()> {
        for (index, param) in lists.params.iter().enumerate() {
            let state: Vec<_> = lists.state.iter().map(|list| list[index].clone()).collect();
            self.single_tensor_step(param, &lists.grads[index], &state, args)?;
        }
        Ok(())
    }

    /// The rule as one fused operator, if PyTorch has one for it.
    fn as_fused(&self) -> Option<&dyn FusedRule> {
        None
    }
}

pub(crate) trait FusedRule {
    /// Updates many parameters in one call, which divides each gradient by `grad_scale` if there is one.
    fn fused_step(&self, lists: &TensorLists, args: &UpdateArgs, grad_scale: Option<&Tensor>) -> Result<()>;
}

/// What the parameters of one update share.
#[derive(Clone, Copy)]
pub(crate) struct UpdateArgs<'a> {
    pub(crate) lr: f64,
    /// How many updates these parameters have had, this one too.
    pub(crate) step: usize,
    /// Whether weight decay applies to these parameters.
    pub(crate) decays: bool,
    /// Each gradient is divided by this on the way, which saves a pass. It holds the count, the loss scale and clipping.
    pub(crate) grad_scale: &'a Tensor,
}

impl UpdateArgs<'_> {
    /// The rule's own weight decay, or none for parameters that are spared.
    pub(crate) fn weight_decay(&self, rate: f64) -> f64 {
        if self.decays { rate } else { 0.0 }
    }
}

/// A parameter, its gradient and its state, or the same piece of each.
pub(crate) struct ParamTensors {
    pub(crate) param: Tensor,
    pub(crate) grad: Tensor,
    pub(crate) state: Vec<Tensor>,
}

impl ParamTensors {
    pub(crate) fn map(&self, change: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let state = self.state.iter().map(&change).collect::<Result<_>>()?;
        Ok(Self { param: change(&self.param)?, grad: change(&self.grad)?, state })
    }
}

/// Several parameters' tensors, as PyTorch's operators on many tensors take them.
pub(crate) struct TensorLists {
    pub(crate) params: Vec<Tensor>,
    pub(crate) grads: Vec<Tensor>,
    /// A list for each of the rule's kinds of state.
    pub(crate) state: Vec<Vec<Tensor>>,
}

impl TensorLists {
    pub(crate) fn of(tensors: &[ParamTensors]) -> Self {
        let kinds = tensors.first().map_or(0, |first| first.state.len());
        Self {
            params: tensors.iter().map(|each| each.param.clone()).collect(),
            grads: tensors.iter().map(|each| each.grad.clone()).collect(),
            state: (0..kinds).map(|kind| tensors.iter().map(|each| each.state[kind].clone()).collect()).collect(),
        }
    }
}

/// Refuses a setting that is negative, not a number, or not below `limit`.
pub(super) fn check_below(name: &str, value: f64, limit: f64) -> Result<()> {
    if !(0.0..limit).contains(&value) {
        refuse!("{name} must be at least 0 and below {limit}, not {value}");
    }
    Ok(())
}
