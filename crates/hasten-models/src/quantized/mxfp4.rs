//! gpt-oss's experts in MXFP4: blocks of 32 four-bit floats that share a power of two (Rouhani et al., 2023,
//! "Microscaling Data Formats for Deep Learning").
//!
//! `NAME_blocks` is `[experts, out_features, blocks, 16]`, with two codes in each byte and the first in the low half.
//! `NAME_scales` has each block's exponent. They stand for `NAME`, which is `[experts, in_features, out_features]`.

use hasten::{DType, Device, Result, Tensor, WeightFiles};

use super::{QuantizedTensor, QuantizedTensors, check_scales_are_finite, damaged, part_shape};

const BYTES_PER_BLOCK: usize = 16;
/// What the low three bits of a code stand for. The fourth is the sign.
const MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
const EXPONENT_BIAS: i32 = 127;

struct Mxfp4Tensor {
    name: String,
    blocks: String,
    scales: String,
    shape: [usize; 3],
}

pub(super) fn find(files: &WeightFiles) -> Result<QuantizedTensors> {
    let mut found = QuantizedTensors::new();
    for part in files.names() {
        if let Some(name) = part.strip_suffix("_blocks").or(part.strip_suffix("_scales")) {
            found.insert(name.to_owned(), Box::new(Mxfp4Tensor::new(files, name)?));
        }
    }
    Ok(found)
}

impl Mxfp4Tensor {
    fn new(files: &WeightFiles, name: &str) -> Result<Self> {
        let blocks = format!("{name}_blocks");
        let scales = format!("{name}_scales");
        let blocks_shape = part_shape(files, name, &blocks, &[DType::U8])?;
        let scales_shape = part_shape(files, name, &scales, &[DType::U8])?;
        if let &[experts, out_features, blocks_per_row, BYTES_PER_BLOCK] = blocks_shape
            && scales_shape == [experts, out_features, blocks_per_row]
        {
            let in_features = blocks_per_row.saturating_mul(2 * BYTES_PER_BLOCK);
            return Ok(Self { name: name.to_owned(), blocks, scales, shape: [experts, in_features, out_features] });
        }
        let problem = format!("its blocks have shape {blocks_shape:?}, and its scales {scales_shape:?}");
        Err(damaged(name, problem))
    }
}

impl QuantizedTensor for Mxfp4Tensor {
    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn parts(&self) -> Vec<&str> {
        vec![&self.blocks, &self.scales]
    }

    fn dtype(&self) -> DType {
        DType::BF16
    }

    fn dequantize(&self, files: &WeightFiles) -> Result<Tensor> {
        let value = |code: usize| if code < 8 { MAGNITUDES[code] } else { -MAGNITUDES[code - 8] };
        let pairs: Vec<f32> = (0..256).flat_map(|byte| [value(byte % 16), value(byte / 16)]).collect();
        let pairs = Tensor::from_slice(&pairs, &[256, 2], Device::CPU)?;
        // The byte 255 means "not a number", and comes out as infinite.
        let powers: Vec<f32> = (0..256).map(|byte| 2.0_f64.powi(byte - EXPONENT_BIAS) as f32).collect();
        let powers = Tensor::from_slice(&powers, &[256, 1], Device::CPU)?;

        let blocks = files.get(&self.blocks)?;
        let exponents = files.get(&self.scales)?;
        let weight = Tensor::empty(&self.shape, DType::BF16, Device::CPU)?;
        // One expert at a time, since the indices and the 32-bit values are three times the size of the result.
        for expert in 0..self.shape[0] {
            let scales = powers.embedding(&exponents.narrow(0, expert, 1)?.to_dtype(DType::I32)?, None)?;
            check_scales_are_finite(&self.name, &scales)?;
            let values = pairs.embedding(&blocks.narrow(0, expert, 1)?.to_dtype(DType::I32)?, None)?.flatten(3, 4)?;
            values.mul_(&scales)?;
            weight.narrow(0, expert, 1)?.copy_(&values.flatten(2, 3)?.transpose(1, 2)?)?;
        }
        Ok(weight)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use hasten::WeightSource;
    use hasten_hub::Hub;

    use super::*;
    use crate::quantized::LogicalFiles;

    #[test]
    fn experts_have_the_names_shapes_and_values_that_transformers_gives_them() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/quantized/mxfp4");
        let model = Hub::from_env().unwrap().open(folder.to_str().unwrap()).unwrap();
        let files = LogicalFiles::open(&model, [folder.join("model.safetensors")], false).unwrap();
        let expected = WeightFiles::open([folder.join("expected.safetensors")]).unwrap();
        for name in ["model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj"] {
            assert!(files.names().any(|listed| listed == name));
            let ours = files.load(name, expected.shape(name).unwrap()).unwrap();
            assert_eq!(ours.to_vec::<f32>().unwrap(), expected.get(name).unwrap().to_vec::<f32>().unwrap());
        }
        assert!(!files.names().any(|name| name.ends_with("_blocks") || name.ends_with("_scales")));
    }
}
