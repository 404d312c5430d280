//! The number format that training computes in, and how a device gets there.

pub(crate) mod fp8;
pub(crate) mod loss_scale;
pub(crate) mod quantization;
pub(crate) mod rounding;

use std::fmt;
use std::str::FromStr;

use hasten_hardware::internal::{Card, Support};
use hasten_torch::with_autocast;

use self::fp8::Fp8;
use crate::{DType, Device, DeviceHandle, DeviceKind, Result, refuse};

/// The number format that training computes in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Weights, arithmetic and optimizer state in 32-bit floats.
    Fp32,
    /// Products in bf16. Trained weights, their gradients and optimizer state stay in 32 bits.
    Bf16,
    /// Everything in bf16, for half the memory. Updates are rounded at random, so that small ones are not lost.
    PureBf16,
    /// As [`Self::Bf16`], in fp16. The loss is scaled, and a step that overflows is skipped.
    Fp16,
    /// As [`Self::Bf16`], with the products of each [`Linear`](crate::layers::Linear) in 8-bit floats.
    Fp8,
}

impl Precision {
    /// Every precision.
    pub const ALL: &[Self] = &[Self::Fp32, Self::Bf16, Self::PureBf16, Self::Fp16, Self::Fp8];

    /// The type of matrix products, and of frozen matrices.
    pub fn product_type(self) -> DType {
        match self {
            Self::Fp32 => DType::F32,
            Self::Fp16 => DType::F16,
            Self::Bf16 | Self::PureBf16 | Self::Fp8 => DType::BF16,
        }
    }

    /// The type of trained weights, their gradients and optimizer state, and the state that passes between blocks.
    pub fn weight_type(self) -> DType {
        if self == Self::PureBf16 { DType::BF16 } else { DType::F32 }
    }

    /// How the card multiplies in [`Self::product_type`].
    fn product_support(self, card: &Card) -> Support {
        match self {
            Self::Fp32 => Support::Native,
            Self::Fp16 => card.fp16,
            Self::Bf16 | Self::PureBf16 | Self::Fp8 => card.bf16,
        }
    }

    /// Those that the card can train in, best first.
    pub(crate) fn of_card(kind: DeviceKind, card: &Card) -> Vec<Self> {
        // 16-bit instructions gain a processor too little to give up its exact results unasked.
        let native = [Self::Bf16, Self::Fp16].into_iter().find(|half| half.product_support(card) == Support::Native);
        let best = native.filter(|_| kind != DeviceKind::Cpu).unwrap_or(Self::Fp32);
        let is_possible = |precision: &Self| {
            precision.product_support(card) != Support::Absent
                && (*precision != Self::Fp8 || card.fp8 != Support::Absent)
        };
        std::iter::once(best)
            .chain(Self::ALL.iter().copied().filter(|other| *other != best).filter(is_possible))
            .collect()
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Fp32 => "fp32",
            Self::Bf16 => "bf16",
            Self::PureBf16 => "pure-bf16",
            Self::Fp16 => "fp16",
            Self::Fp8 => "fp8",
        })
    }
}

impl FromStr for Precision {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.iter().copied().find(|precision| precision.to_string() == name.replace('_', "-"));
        found.ok_or_else(|| format!("`{name}` is not a precision; the precisions are {}", list(Self::ALL)))
    }
}

fn list(precisions: &[Precision]) -> String {
    precisions.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

/// A precision on one device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arithmetic {
    pub(crate) precision: Precision,
    pub(crate) device: Device,
    pub(crate) fp8: Option<Fp8>,
    pub(crate) reason: &'static str,
    /// Whether the device has bf16 at all, and fp16.
    has_halves: [bool; 2],
    /// Which of this device and the host, which runs a simulated one, have no instructions for the products.
    widens: [bool; 2],
}

impl Arithmetic {
    /// Honours the precision that was asked for or refuses it. Only fp8 loads PyTorch, to try its kernel.
    pub(crate) fn new(device: &DeviceHandle, asked: Option<Precision>) -> Result<Self> {
        let (card, possible) = (device.card(), &device.capabilities().precisions);
        let precision = asked.unwrap_or(possible[0]);
        if !possible.contains(&precision) {
            refuse!("the {} cannot train in {precision}. Use one of {}.", device.name(), list(possible));
        }
        let fp8 = (precision == Precision::Fp8).then(|| Fp8::new(device)).transpose()?;
        let is_emulated = |card: &Card| precision.product_support(card) == Support::Emulated;
        let host = device.is_simulated().then(|| DeviceHandle::choose(Some(DeviceKind::Cpu))).transpose()?;
        let reason = match (asked, fp8) {
            (None, _) if device.kind() == DeviceKind::Cpu && card.bf16 == Support::Native => {
                "the default on a CPU; this one has instructions for bf16, which may be faster"
            }
            (None, _) if precision == Precision::Fp32 => "this device has no faster format",
            (None, _) => "this device computes in it natively",
            (_, Some(fp8)) if !fp8.has_kernel() => {
                "as asked; PyTorch has no fp8 kernel here, so products are fp32 on rounded values"
            }
            (_, Some(_)) if card.fp8 == Support::Emulated => {
                "as asked; this device has no instructions for it, so it gains no speed"
            }
            _ if is_emulated(card) => {
                "as asked; this device has no instructions for it, so products are fp32 on rounded values"
            }
            _ => "as asked",
        };
        let widens = [is_emulated(card), host.is_some_and(|host| is_emulated(host.card()))];
        let has_halves = [card.bf16, card.fp16].map(|support| support != Support::Absent);
        Ok(Self { precision, device: device.device(), fp8, reason, has_halves, widens })
    }

    /// The type that a parameter is kept in. A frozen matrix is only ever read in the type of the products.
    pub(crate) fn stored_type(self, shape: &[usize], is_trainable: bool) -> DType {
        if is_trainable || shape.len() < 2 { self.precision.weight_type() } else { self.precision.product_type() }
    }

    /// Whether a frozen matrix that a file has in this type is smaller so, and gives the same products.
    pub(crate) fn keeps(self, dtype: DType) -> bool {
        let half = [DType::BF16, DType::F16].iter().position(|half| *half == dtype);
        self.precision == Precision::Fp32 && half.is_some_and(|half| self.has_halves[half])
    }

    /// Runs a forward pass.
    pub(crate) fn forward<T>(self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.precision == Precision::Fp32 {
            return body();
        }
        let product_type = self.precision.product_type();
        for (device, _) in [self.device, Device::CPU].into_iter().zip(self.widens).filter(|(_, widens)| *widens) {
            device.widen_products(product_type)?;
        }
        with_autocast(self.device, Some(product_type), body)
    }
}
