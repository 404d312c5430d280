//! The number formats that training can compute in, and which of them a card has.

use std::fmt;
use std::str::FromStr;

use hasten_hardware::internal::{Card, Support};

use crate::{DType, DeviceKind};

/// The number format that training computes in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Weights, arithmetic and optimizer state in 32-bit floats.
    Fp32,
    /// Matmuls in bf16, under autocast. Trained weights, their gradients and optimizer state stay in 32 bits.
    Bf16,
    /// Everything in bf16, for half the memory. Updates are rounded at random, so that small ones are not lost.
    PureBf16,
    /// As [`Self::Bf16`], in fp16. The loss is scaled, and a step that overflows is skipped.
    Fp16,
    /// As [`Self::Bf16`], with the matmuls of each [`Linear`](crate::layers::Linear) in 8-bit floats.
    Fp8,
}

impl Precision {
    /// Every precision.
    pub const ALL: &[Self] = &[Self::Fp32, Self::Bf16, Self::PureBf16, Self::Fp16, Self::Fp8];

    /// The type of matmuls, and of frozen matrices.
    pub fn compute_dtype(self) -> DType {
        match self {
            Self::Fp32 => DType::F32,
            Self::Fp16 => DType::F16,
            Self::Bf16 | Self::PureBf16 | Self::Fp8 => DType::BF16,
        }
    }

    /// The type of trained weights, their gradients and optimizer state, and of the hidden states between blocks.
    pub fn param_dtype(self) -> DType {
        if self == Self::PureBf16 { DType::BF16 } else { DType::F32 }
    }

    /// How the card multiplies in [`Self::compute_dtype`].
    pub(crate) fn matmul_support(self, card: &Card) -> Support {
        match self {
            Self::Fp32 => Support::Native,
            Self::Fp16 => card.fp16,
            Self::Bf16 | Self::PureBf16 | Self::Fp8 => card.bf16,
        }
    }

    /// The precisions that the card can train in, best first.
    pub(super) fn of_card(kind: DeviceKind, card: &Card) -> Vec<Self> {
        let best = Self::best_for(kind, card);
        let others = Self::ALL.iter().copied().filter(|other| *other != best && other.is_possible_on(card));
        std::iter::once(best).chain(others).collect()
    }

    fn best_for(kind: DeviceKind, card: &Card) -> Self {
        // 16-bit instructions gain a processor too little to give up its exact results unasked.
        if kind == DeviceKind::Cpu {
            Self::Fp32
        } else if card.bf16 == Support::Native {
            Self::Bf16
        } else if card.fp16 == Support::Native {
            Self::Fp16
        } else {
            Self::Fp32
        }
    }

    fn is_possible_on(self, card: &Card) -> bool {
        let lacks_fp8 = self == Self::Fp8 && card.fp8 == Support::Absent;
        self.matmul_support(card) != Support::Absent && !lacks_fp8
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

pub(crate) fn list(precisions: &[Precision]) -> String {
    precisions.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}
