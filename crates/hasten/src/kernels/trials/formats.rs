//! The trials of the forms that read or write weights in fewer bits.

use super::Trial;
use crate::ops::fp8::{Layouts, Quantized, quantize};
use crate::ops::frozen::FrozenWeight;
use crate::precision::fp8::Fp8Format;
use crate::precision::quantization::Codebook;
use crate::{DType, Device, Quantization, Result};

/// More than one block, and a part of another.
const IN_FEATURES: usize = 72;
const OUT_FEATURES: usize = 24;

impl Trial {
    fn quantized_weights(&self) -> Result<Vec<FrozenWeight>> {
        let matrix = self.random_in(&[OUT_FEATURES, IN_FEATURES], DType::F32)?.to(Device::CPU, DType::F32)?;
        let mut weights = Vec::new();
        for kind in [Quantization::Int8, Quantization::Nf4] {
            let stored = kind.encode(&matrix)?.to(self.device, DType::U8)?;
            weights.push(FrozenWeight { stored, codebook: Some(Codebook::new(kind, IN_FEATURES, self.device)?) });
        }
        Ok(weights)
    }

    pub(super) fn dequantize(&self) -> Result<f64> {
        let weights = self.quantized_weights()?;
        self.compare(&[], || weights.iter().map(|weight| weight.upcast(self.dtype)).collect())
    }

    pub(super) fn frozen_matmul(&self) -> Result<f64> {
        let input = self.leaf(&[self.rows(), IN_FEATURES])?;
        let other_dtype = if self.dtype == DType::BF16 { DType::F16 } else { DType::BF16 };
        let mut weights = self.quantized_weights()?;
        weights
            .push(FrozenWeight { stored: self.random_in(&[OUT_FEATURES, IN_FEATURES], other_dtype)?, codebook: None });
        let distance =
            self.compare(&[&input], || weights.iter().map(|weight| weight.clone().linear(&input)).collect())?;
        Ok(distance.max(self.dequantize()?))
    }

    /// More than one tile across.
    pub(super) fn fp8_scaling(&self) -> Result<f64> {
        let matrix = self.random(&[self.rows(), 140])?;
        self.compare(&[], || {
            let mut outputs = Vec::new();
            for format in [Fp8Format::E4M3, Fp8Format::E5M2] {
                let layouts = Layouts { as_it_is: true, transposed: true };
                let Quantized { as_it_is, transposed } = quantize(&matrix, format, layouts)?;
                for quantized in as_it_is.into_iter().chain(transposed) {
                    outputs.extend([quantized.data.reinterpret(DType::U8)?, quantized.scale]);
                }
            }
            Ok(outputs)
        })
    }
}
