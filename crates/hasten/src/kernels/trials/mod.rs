//! Trying a fast form against its plain definition, on the device and with gradients.

mod attention;
mod coded_update;
mod formats;
mod layers;
mod optimizer;
mod recurrent;
mod sublayer;

use hasten_torch::{Generator, backward, with_grad, without_autocast};

use super::admission::judge;
use super::{Case, Form, Verdict, with_only, without_kernels};
use crate::model::dropout_mask::{MaskSource, MicroBatch};
use crate::model::pass::Readers;
use crate::parallel_config::ParallelConfig;
use crate::precision::loss_scale::with_current;
use crate::{DType, Device, DeviceHandle, Pass, Precision, Result, Tensor, bug};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Size {
    /// Before a form's first use, where it must cost little time and memory.
    Small,
    /// Enough rows for a kernel to work in several blocks.
    Large,
}

struct Trial {
    form: Form,
    device: Device,
    dtype: DType,
    size: Size,
    /// The host's generator, so that the inputs are the same on every device.
    generator: Generator,
}

/// Gives the form's relative distance from the plain definition.
///
/// More than rounding is an [`Error::Bug`](crate::Error::Bug): the fault is the kernel's, and not the user's.
pub(super) fn run(case: Case, device: Device, size: Size) -> Result<f64> {
    let trial = Trial { form: case.form, device, dtype: case.dtype, size, generator: Generator::new(Device::CPU, 0)? };
    let body = || match case.form {
        Form::VarlenAttention | Form::AttentionDropout => {
            let Some(shape) = case.attention else { bug!("attention needs a shape to be tried on") };
            trial.attention(shape)
        }
        Form::CachedAttention => trial.cached_attention(),
        Form::Sublayer => trial.sublayers(),
        Form::CausalConv => trial.causal_conv(),
        Form::GatedDelta => trial.gated_delta(),
        Form::RmsNorm => trial.rms_norm(),
        Form::Gate => trial.gate(),
        Form::GatedProjection => trial.gated_projection(),
        Form::Rotary => trial.rotary(),
        Form::Dropout | Form::KeyedDropout => trial.dropout(),
        Form::Dequantize => trial.dequantize(),
        Form::Fp8Scaling => trial.fp8_scaling(),
        Form::RoundedUpdate => trial.rounded_update(),
        Form::CodedUpdate => trial.coded_update(),
        Form::Graph => trial.graph(),
        Form::Matmul | Form::LowRank | Form::Projections => trial.projections(),
        Form::FrozenMatmul => trial.frozen_matmul(),
        Form::MatmulToFp32 => trial.matmul_to_fp32(),
        Form::GroupedMatmul => trial.grouped_matmul(),
        Form::HeadLoss | Form::CrossEntropy => trial.head_loss(),
        Form::ForeachNorm => trial.norms(),
        Form::ForeachUpdate | Form::FusedUpdate | Form::AdamWUpdate => trial.update(),
    };
    // A trial may run in the middle of a pass, whose modes must not reach it.
    with_current(None, || with_grad(true, || without_autocast(device, body)))
}

impl Trial {
    fn by_size<T>(&self, small: T, large: T) -> T {
        if self.size == Size::Small { small } else { large }
    }

    fn random_in(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let values = Tensor::empty(shape, DType::F32, Device::CPU)?;
        values.normal_(0.0, 1.0, &self.generator)?;
        values.to_dtype(dtype)?.to(self.device, dtype)
    }

    fn random(&self, shape: &[usize]) -> Result<Tensor> {
        self.random_in(shape, self.dtype)
    }

    fn leaf(&self, shape: &[usize]) -> Result<Tensor> {
        self.leaf_in(shape, self.dtype)
    }

    fn leaf_in(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let leaf = self.random_in(shape, dtype)?;
        leaf.set_requires_grad(true)?;
        Ok(leaf)
    }

    /// A training pass whose dropout starts from this seed.
    fn pass(&self, seed: u64) -> Result<Pass> {
        let parallel = ParallelConfig { device: self.device, ..ParallelConfig::one_process() };
        let generator = Generator::new(self.device, seed)?;
        let pass = Pass::new(&parallel, Precision::Fp32, true, Readers::EveryStage, generator, Vec::new());
        Ok(pass.for_micro_batch(MaskSource::new(seed, MicroBatch::default())))
    }

    /// Runs `body` with the form, which must take its arguments.
    fn with_form<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let (result, has_run) = with_only(self.form, body);
        let result = result?;
        if !has_run {
            bug!("it declined the trial's arguments");
        }
        Ok(result)
    }

    /// Compares an operation's outputs, and the gradients of `leaves`, with and without the form.
    fn compare(&self, leaves: &[&Tensor], operation: impl Fn() -> Result<Vec<Tensor>>) -> Result<f64> {
        let found = self.with_form(|| self.outputs_and_gradients(leaves, &operation()?))?;
        let expected = without_kernels(|| self.outputs_and_gradients(leaves, &operation()?))?;
        self.check_close(&found, &expected)
    }

    /// The outputs, and then the leaves' gradients. The outputs' gradients are random, but the same in every call.
    fn outputs_and_gradients(&self, leaves: &[&Tensor], outputs: &[Tensor]) -> Result<Vec<Vec<f32>>> {
        let mut tensors = outputs.to_vec();
        if !leaves.is_empty() {
            self.generator.seed(1)?;
            let grad_output_for = |output: &Tensor| self.random_in(&output.shape(), output.dtype());
            backward(outputs, &outputs.iter().map(grad_output_for).collect::<Result<Vec<_>>>()?)?;
        }
        for leaf in leaves {
            let Some(gradient) = leaf.grad()? else { bug!("an input got no gradient") };
            tensors.push(gradient);
            leaf.clear_grad()?;
        }
        tensors.iter().map(Tensor::to_vec).collect()
    }

    /// Well above what rounding gives, and far below what a wrong kernel does.
    fn tolerance(&self) -> f64 {
        match self.dtype {
            DType::BF16 => 4e-2,
            DType::F16 => 1e-2,
            _ => 1e-4,
        }
    }

    fn check_close(&self, found: &[Vec<f32>], expected: &[Vec<f32>]) -> Result<f64> {
        let mut max_distance = 0.0_f64;
        for (found, expected) in found.iter().zip(expected) {
            let differences = found.iter().zip(expected).map(|(found, expected)| found - expected);
            let distance = norm(differences) / norm(expected.iter().copied()).max(f64::MIN_POSITIVE);
            if found.len() != expected.len() || distance.is_nan() || distance > self.tolerance() {
                bug!("its result is {distance:.1e} from the plain definition's");
            }
            max_distance = max_distance.max(distance);
        }
        Ok(max_distance)
    }
}

fn norm(values: impl Iterator<Item = f32>) -> f64 {
    values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

/// How one of a device's forms did in large trials.
pub struct KernelCheck {
    /// The form.
    pub form: Form,
    /// A verdict for each type, and for attention each shape.
    pub verdicts: Vec<(DType, Verdict)>,
}

/// Tries each of the device's forms, in each type that the device trains in.
pub fn check_kernels(handle: &DeviceHandle) -> Result<Vec<KernelCheck>> {
    let device = handle.device();
    let is_possible =
        |dtype: &DType| handle.capabilities().precisions.iter().any(|precision| precision.compute_dtype() == *dtype);
    let dtypes: Vec<_> = [DType::F32, DType::BF16, DType::F16].into_iter().filter(is_possible).collect();
    let mut checks = Vec::new();
    for form in super::of(device).forms() {
        let shapes = match form {
            Form::VarlenAttention | Form::AttentionDropout => attention::usual_shapes().map(Some).to_vec(),
            _ => vec![None],
        };
        let dtypes = match form {
            Form::ForeachUpdate | Form::FusedUpdate | Form::AdamWUpdate | Form::Graph => &[DType::F32][..],
            Form::RoundedUpdate => &[DType::BF16],
            Form::CodedUpdate => &[DType::F32, DType::BF16],
            _ => &dtypes,
        };
        let mut verdicts = Vec::new();
        for &dtype in dtypes {
            for &attention in &shapes {
                verdicts.push((dtype, judge(Case { form, dtype, attention }, device, Size::Large)?));
            }
        }
        checks.push(KernelCheck { form, verdicts });
    }
    Ok(checks)
}
