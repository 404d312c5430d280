//! Mixed precision on a device: autocast, fp16's loss scale, fp8 matmuls and quantised weights.

pub(crate) mod fp8;
pub(crate) mod loss_scale;
pub(crate) mod quantization;

use hasten_hardware::internal::{Card, Support, has_matrix_unit};
use hasten_kernels::has_bf16_dot;
use hasten_torch::with_autocast;

use self::fp8::Fp8;
use crate::device::precision::list;
use crate::env::fast_kernels_switch;
use crate::{DType, Device, DeviceHandle, DeviceKind, Precision, Result, refuse};

/// How a [`Precision`] is carried out on one device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PrecisionPolicy {
    pub(crate) precision: Precision,
    pub(crate) device: Device,
    pub(crate) fp8: Option<Fp8>,
    /// Why this precision was chosen.
    pub(crate) reason: &'static str,
    bf16: Support,
    fp16: Support,
    /// Whether the device has no instructions for the matmuls, which then run in fp32 on rounded values.
    upcasts_on_device: bool,
    /// The same for the host, if it stands in for a simulated device.
    upcasts_on_host: bool,
}

impl PrecisionPolicy {
    /// Honours the precision that was asked for or refuses it. Only fp8 loads PyTorch, to try its kernel.
    pub(crate) fn new(device: &DeviceHandle, asked: Option<Precision>) -> Result<Self> {
        let possible = &device.capabilities().precisions;
        let precision = asked.unwrap_or(possible[0]);
        if !possible.contains(&precision) {
            refuse!("the {} cannot train in {precision}. Use one of {}.", device.name(), list(possible));
        }
        let fp8 = if precision == Precision::Fp8 { Some(Fp8::new(device)?) } else { None };
        let card = device.card();
        let reason = if asked.is_some() {
            reason_when_asked(precision, card, fp8)
        } else {
            reason_for_default(precision, device)
        };
        let upcasts_on_host =
            device.is_simulated() && is_emulated(precision, DeviceHandle::choose(Some(DeviceKind::Cpu))?.card());
        Ok(Self {
            precision,
            device: device.device(),
            fp8,
            reason,
            bf16: card.bf16,
            fp16: card.fp16,
            upcasts_on_device: is_emulated(precision, card),
            upcasts_on_host,
        })
    }

    pub(crate) fn fp32_on_host() -> Self {
        Self {
            precision: Precision::Fp32,
            device: Device::CPU,
            fp8: None,
            reason: "as asked",
            bf16: Support::Absent,
            fp16: Support::Absent,
            upcasts_on_device: false,
            upcasts_on_host: false,
        }
    }

    /// The type that a parameter is kept in. A frozen matrix is only ever read in the type of the matmuls.
    pub(crate) fn storage_dtype(self, shape: &[usize], is_trainable: bool) -> DType {
        if is_trainable || shape.len() < 2 { self.precision.param_dtype() } else { self.precision.compute_dtype() }
    }

    /// Whether a frozen matrix that a file has in `dtype` is smaller in that type, and gives the same matmuls.
    pub(crate) fn can_keep(self, dtype: DType) -> bool {
        let support = match dtype {
            DType::BF16 => self.bf16,
            DType::F16 => self.fp16,
            _ => Support::Absent,
        };
        self.precision == Precision::Fp32 && support != Support::Absent
    }

    /// Runs a forward pass, under autocast unless the precision is fp32.
    pub(crate) fn autocast<T>(self, forward: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.precision == Precision::Fp32 {
            return forward();
        }
        self.upcast_emulated_matmuls()?;
        with_autocast(self.device, Some(self.precision.compute_dtype()), forward)
    }

    /// Makes 16-bit matmuls run in fp32 from now on, where there are no instructions for them.
    pub(crate) fn upcast_emulated_matmuls(self) -> Result<()> {
        let dtype = self.precision.compute_dtype();
        if self.upcasts_on_device {
            self.device.upcast_matmuls(dtype)?;
        }
        if self.upcasts_on_host {
            Device::CPU.upcast_matmuls(dtype)?;
        }
        Ok(())
    }
}

/// Processors with a matrix unit have the vectors' bf16 instruction too, but it is no faster there than fp32's.
pub(crate) fn has_fast_bf16_dot() -> bool {
    has_bf16_dot() && !has_matrix_unit()
}

fn is_emulated(precision: Precision, card: &Card) -> bool {
    precision.matmul_support(card) == Support::Emulated
}

fn reason_for_default(precision: Precision, device: &DeviceHandle) -> &'static str {
    if device.kind() == DeviceKind::Cpu && device.card().bf16 == Support::Native {
        if has_fast_bf16_dot() && matches!(fast_kernels_switch(), Ok(true)) {
            "the default on a CPU; with instructions such as this one has, bf16 is faster and learns just as well"
        } else {
            "the default on a CPU; this one has instructions for bf16, which may be faster"
        }
    } else if precision == Precision::Fp32 {
        "this device has no faster format"
    } else {
        "this device computes in it natively"
    }
}

fn reason_when_asked(precision: Precision, card: &Card, fp8: Option<Fp8>) -> &'static str {
    if fp8.is_some_and(|fp8| !fp8.has_kernel()) {
        "as asked; PyTorch has no fp8 kernel here, so products are fp32 on rounded values"
    } else if fp8.is_some() && card.fp8 == Support::Emulated {
        "as asked; this device has no instructions for it, so it gains no speed"
    } else if is_emulated(precision, card) {
        "as asked; this device has no instructions for it, so products are fp32 on rounded values"
    } else {
        "as asked"
    }
}
