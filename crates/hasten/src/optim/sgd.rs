//! Stochastic gradient descent, with optional momentum.

use hasten_torch::operator;

use super::rule::{FusedRule, TensorLists, UpdateArgs, UpdateRule, check_below};
use crate::{Result, Tensor};

/// Stochastic gradient descent, as `torch.optim.SGD`.
#[derive(Clone, Copy, Debug)]
pub struct Sgd {
    lr: f64,
    momentum: f64,
    weight_decay: f64,
}

impl Sgd {
    /// With no momentum and no weight decay.
    pub fn new(lr: f64) -> Self {
        Self { lr, momentum: 0.0, weight_decay: 0.0 }
    }

    /// The share of the last update that carries into the next.
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Adds this times each trained parameter to its gradient.
    #[must_use]
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }
}

impl UpdateRule for Sgd {
    fn name(&self) -> &'static str {
        if self.momentum == 0.0 { "sgd" } else { "sgd with momentum" }
    }

    /// It is `momentum_buffer`, under the name that the checkpoint format gives it.
    fn state_names(&self) -> &'static [&'static str] {
        if self.momentum == 0.0 { &[] } else { &["velocity"] }
    }

    fn describe(&self) -> String {
        let Self { lr, momentum, weight_decay } = self;
        format!("lr {lr:e}, momentum {momentum}, weight decay {weight_decay}")
    }

    fn check(&self) -> Result<()> {
        check_below("the learning rate", self.lr, f64::INFINITY)?;
        check_below("weight decay", self.weight_decay, f64::INFINITY)?;
        check_below("momentum", self.momentum, 1.0)
    }

    fn base_lr(&self) -> f64 {
        self.lr
    }

    fn single_tensor_step(&self, param: &Tensor, grad: &Tensor, state: &[Tensor], args: &UpdateArgs) -> Result<()> {
        operator!("aten::add_.Tensor", grad, param, args.weight_decay(self.weight_decay))?;
        let mut direction = grad;
        if let Some(momentum_buffer) = state.first() {
            momentum_buffer.scale_(self.momentum)?;
            momentum_buffer.add_(grad)?;
            direction = momentum_buffer;
        }
        operator!("aten::add_.Tensor", param, direction, -args.lr)?;
        Ok(())
    }

    fn foreach_step(&self, TensorLists { params, grads, state }: &TensorLists, args: &UpdateArgs) -> Result<()> {
        operator!("aten::_foreach_add_.List", grads, params, args.weight_decay(self.weight_decay))?;
        let mut directions = grads;
        if let Some(momentum_buffers) = state.first() {
            operator!("aten::_foreach_mul_.Scalar", momentum_buffers, self.momentum)?;
            operator!("aten::_foreach_add_.List", momentum_buffers, grads)?;
            directions = momentum_buffers;
        }
        operator!("aten::_foreach_add_.List", params, directions, -args.lr)?;
        Ok(())
    }

    fn as_fused(&self) -> Option<&dyn FusedRule> {
        Some(self)
    }
}

impl FusedRule for Sgd {
    fn fused_step(&self, lists: &TensorLists, args: &UpdateArgs, grad_scale: Option<&Tensor>) -> Result<()> {
        let momentum_buffers = lists.state.first().map_or(&[][..], Vec::as_slice);
        let dampening = 0.0;
        let nesterov = false;
        let maximize = false;
        // Without dampening, momentum that starts at zero needs no special first step.
        let is_first_step = false;
        operator!(
            "aten::_fused_sgd_",
            lists.params,
            lists.grads,
            momentum_buffers,
            args.weight_decay(self.weight_decay),
            self.momentum,
            args.lr,
            dampening,
            nesterov,
            maximize,
            is_first_step,
            grad_scale
        )?;
        Ok(())
    }
}
