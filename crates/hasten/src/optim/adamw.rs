//! Adam with decoupled weight decay (Loshchilov and Hutter, 2019, "Decoupled Weight Decay Regularization").

use hasten_torch::operator;

use super::rule::{FusedRule, TensorLists, UpdateArgs, UpdateRule, check_below};
use crate::{DType, Result, Tensor};

/// Adam with decoupled weight decay, as `torch.optim.AdamW`.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    lr: f64,
    beta1: f64,
    beta2: f64,
    epsilon: f64,
    weight_decay: f64,
}

impl AdamW {
    /// With PyTorch's betas (0.9, 0.999) and epsilon (1e-8), and no weight decay.
    pub fn new(lr: f64) -> Self {
        Self { lr, beta1: 0.9, beta2: 0.999, epsilon: 1e-8, weight_decay: 0.0 }
    }

    /// The decay rates of `exp_avg` and `exp_avg_sq`, the running means of the gradient and of its square.
    #[must_use]
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self { beta1, beta2, ..self }
    }

    /// What keeps the denominator from zero.
    #[must_use]
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Shrinks every trained parameter by this times the learning rate in each step.
    #[must_use]
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    pub(crate) fn factors(&self, args: &UpdateArgs) -> Factors {
        Factors {
            decay: 1.0 - args.lr * args.weight_decay(self.weight_decay),
            beta1: self.beta1,
            beta2: self.beta2,
            bias_correction2_rsqrt: bias_correction(self.beta2, args.step).sqrt().recip(),
            epsilon: self.epsilon,
            step_size: args.lr / bias_correction(self.beta1, args.step),
        }
    }
}

/// The numbers of one update.
pub(crate) struct Factors {
    /// What weight decay multiplies a parameter by.
    pub(crate) decay: f64,
    pub(crate) beta1: f64,
    pub(crate) beta2: f64,
    pub(crate) bias_correction2_rsqrt: f64,
    pub(crate) epsilon: f64,
    pub(crate) step_size: f64,
}

/// What divides a running mean that started at zero.
fn bias_correction(beta: f64, step: usize) -> f64 {
    1.0 - beta.powf(step as f64)
}

impl UpdateRule for AdamW {
    fn name(&self) -> &'static str {
        "adamw"
    }

    /// They are `exp_avg` and `exp_avg_sq`, under the names that the checkpoint format gives them.
    fn state_names(&self) -> &'static [&'static str] {
        &["mean", "square"]
    }

    fn describe(&self) -> String {
        let Self { lr, beta1, beta2, epsilon, weight_decay } = self;
        format!("lr {lr:e}, betas {beta1} and {beta2}, epsilon {epsilon:e}, weight decay {weight_decay}")
    }

    fn check(&self) -> Result<()> {
        check_below("the learning rate", self.lr, f64::INFINITY)?;
        check_below("weight decay", self.weight_decay, f64::INFINITY)?;
        check_below("epsilon", self.epsilon, f64::INFINITY)?;
        check_below("the first beta", self.beta1, 1.0)?;
        check_below("the second beta", self.beta2, 1.0)
    }

    fn base_lr(&self) -> f64 {
        self.lr
    }

    fn single_tensor_step(&self, param: &Tensor, grad: &Tensor, state: &[Tensor], args: &UpdateArgs) -> Result<()> {
        let exp_avg = &state[0];
        let exp_avg_sq = &state[1];
        let Factors { decay, beta1, beta2, bias_correction2_rsqrt, epsilon, step_size } = self.factors(args);
        param.scale_(decay)?;
        operator!("aten::lerp_.Scalar", exp_avg, grad, 1.0 - beta1)?;
        exp_avg_sq.scale_(beta2)?;
        operator!("aten::addcmul_", exp_avg_sq, grad, grad, 1.0 - beta2)?;

        let denom = exp_avg_sq.sqrt()?.scale(bias_correction2_rsqrt)?.add_scalar(epsilon)?;
        operator!("aten::addcdiv_", param, exp_avg, denom, -step_size)?;
        Ok(())
    }

    fn foreach_step(&self, TensorLists { params, grads, state }: &TensorLists, args: &UpdateArgs) -> Result<()> {
        let exp_avgs = &state[0];
        let exp_avg_sqs = &state[1];
        let Factors { decay, beta1, beta2, bias_correction2_rsqrt, epsilon, step_size } = self.factors(args);
        operator!("aten::_foreach_mul_.Scalar", params, decay)?;
        operator!("aten::_foreach_lerp_.Scalar", exp_avgs, grads, 1.0 - beta1)?;
        operator!("aten::_foreach_mul_.Scalar", exp_avg_sqs, beta2)?;
        operator!("aten::_foreach_addcmul_.Scalar", exp_avg_sqs, grads, grads, 1.0 - beta2)?;

        let denoms = operator!("aten::_foreach_sqrt", exp_avg_sqs)?;
        operator!("aten::_foreach_mul_.Scalar", denoms, bias_correction2_rsqrt)?;
        operator!("aten::_foreach_add_.Scalar", denoms, epsilon)?;
        operator!("aten::_foreach_addcdiv_.Scalar", params, exp_avgs, denoms, -step_size)?;
        Ok(())
    }

    fn as_fused(&self) -> Option<&dyn FusedRule> {
        Some(self)
    }
}

impl FusedRule for AdamW {
    fn fused_step(&self, lists: &TensorLists, args: &UpdateArgs, grad_scale: Option<&Tensor>) -> Result<()> {
        let step = Tensor::full(&[], args.step as f64, DType::F32, args.grad_scale.device())?;
        let state_steps = vec![step; lists.params.len()];
        let exp_avgs = &lists.state[0];
        let exp_avg_sqs = &lists.state[1];
        let max_exp_avg_sqs = Vec::<Tensor>::new();
        let amsgrad = false;
        let maximize = false;
        operator!(
            "aten::_fused_adamw_",
            lists.params,
            lists.grads,
            exp_avgs,
            exp_avg_sqs,
            max_exp_avg_sqs,
            state_steps,
            args.lr,
            self.beta1,
            self.beta2,
            args.weight_decay(self.weight_decay),
            self.epsilon,
            amsgrad,
            maximize,
            grad_scale
        )?;
        Ok(())
    }
}
