//! bitsandbytes' 4-bit weights (Dettmers et al., 2023, "QLoRA: Efficient Finetuning of Quantized LLMs").
//!
//! The flattened weight is cut into blocks, which take no notice of its rows. The files have, under the weight's name:
//!
//! | Suffix | Content |
//! |---|---|
//! | None | Two codes in each byte, the first in the high half. `quant_storage` may call the bytes floats |
//! | `.quant_map` | The 16 levels that the codes stand for |
//! | `.absmax` | Each block's scale. With double quantisation, a byte that indexes `.nested_quant_map` |
//! | `.nested_absmax` | With double quantisation, the scale of each block of scales |
//! | `.quant_state.bitsandbytes__nf4` | JSON as bytes, with the shape and the sizes of the blocks |

use hasten::internal::{NF4_BLOCK, NF4_LEVELS, pack_nf4};
use hasten::torch::operator;
use hasten::{DType, Result, Tensor, WeightFiles};
use serde::Deserialize;

use super::{QuantizedTensor, QuantizedTensors, check_scales_are_finite, damaged, part_shape};
use crate::lm_head::LM_HEAD_WEIGHT;

const STATE_INFIX: &str = ".quant_state.bitsandbytes__";
const STORAGE_DTYPES: [DType; 6] = [DType::U8, DType::I8, DType::F16, DType::BF16, DType::F32, DType::F64];
/// The largest block that bitsandbytes makes.
const MAX_BLOCKSIZE: usize = 4096;

#[derive(Deserialize)]
struct QuantState {
    /// `[out_features, in_features]`
    shape: [u32; 2],
    blocksize: usize,
    nested_blocksize: Option<usize>,
    nested_offset: Option<f64>,
}

/// The second quantisation, which is of the scales.
struct NestedScales {
    absmax: String,
    quant_map: String,
    blocksize: usize,
    offset: f64,
}

struct FourBitTensor {
    name: String,
    state: String,
    absmax: String,
    quant_map: String,
    nested: Option<NestedScales>,
    out_features: usize,
    in_features: usize,
    blocksize: usize,
    has_nf4_levels: bool,
    /// Whether the model has the weight as `[in_features, out_features]`, which bitsandbytes never does.
    is_transposed: bool,
    shape: [usize; 2],
}

pub(super) fn find(files: &WeightFiles, fan_in_fan_out: bool) -> Result<QuantizedTensors> {
    let mut found = QuantizedTensors::new();
    for state in files.names() {
        if let Some((name, _)) = state.split_once(STATE_INFIX) {
            let is_transposed = fan_in_fan_out && name != LM_HEAD_WEIGHT;
            found.insert(name.to_owned(), Box::new(FourBitTensor::new(files, name, state, is_transposed)?));
        }
    }
    for absmax in files.names() {
        if let Some(name) = absmax.strip_suffix(".absmax")
            && !found.contains_key(name)
        {
            return Err(damaged(name, "its quant_state is missing"));
        }
    }
    Ok(found)
}

impl FourBitTensor {
    fn new(files: &WeightFiles, name: &str, state_name: &str, is_transposed: bool) -> Result<Self> {
        let state: QuantState = serde_json::from_slice(&files.bytes(state_name)?)
            .map_err(|error| damaged(name, format_args!("its quant_state is malformed ({error})")))?;
        let is_usable = |blocksize: usize| (1..=MAX_BLOCKSIZE).contains(&blocksize);
        if !is_usable(state.blocksize) || !state.nested_blocksize.is_none_or(is_usable) || state.shape.contains(&0) {
            return Err(damaged(name, "its quant_state has a size that is out of range"));
        }
        let nested = match (state.nested_blocksize, state.nested_offset) {
            (Some(blocksize), Some(offset)) => Some(NestedScales {
                absmax: format!("{name}.nested_absmax"),
                quant_map: format!("{name}.nested_quant_map"),
                blocksize,
                offset,
            }),
            _ => None,
        };
        let [out_features, in_features] = state.shape.map(|size| size as usize);
        let mut tensor = Self {
            name: name.to_owned(),
            state: state_name.to_owned(),
            absmax: format!("{name}.absmax"),
            quant_map: format!("{name}.quant_map"),
            nested,
            out_features,
            in_features,
            blocksize: state.blocksize,
            has_nf4_levels: false,
            is_transposed,
            shape: if is_transposed { [in_features, out_features] } else { [out_features, in_features] },
        };
        tensor.check_parts(files)?;
        tensor.has_nf4_levels = files.bytes(&tensor.quant_map)? == NF4_LEVELS.map(f32::to_le_bytes).as_flattened();
        Ok(tensor)
    }

    fn numel(&self) -> usize {
        self.out_features * self.in_features
    }

    fn check_parts(&self, files: &WeightFiles) -> Result<()> {
        let check = |part: &str, dtypes: &[DType], expected_bytes: usize| {
            let numel: usize = part_shape(files, &self.name, part, dtypes)?.iter().product();
            let bytes = numel * files.dtype(part)?.size();
            if bytes != expected_bytes {
                let problem = format!("{part} has {bytes} bytes, where its quant_state calls for {expected_bytes}");
                return Err(damaged(&self.name, problem));
            }
            Ok(())
        };
        let float_size = size_of::<f32>();
        let num_blocks = self.numel().div_ceil(self.blocksize);
        check(&self.name, &STORAGE_DTYPES, self.numel().div_ceil(2))?;
        check(&self.quant_map, &[DType::F32], 16 * float_size)?;
        let Some(nested) = &self.nested else { return check(&self.absmax, &[DType::F32], num_blocks * float_size) };
        check(&self.absmax, &[DType::U8], num_blocks)?;
        check(&nested.quant_map, &[DType::F32], 256 * float_size)?;
        check(&nested.absmax, &[DType::F32], num_blocks.div_ceil(nested.blocksize) * float_size)
    }

    /// A byte for each element of the flattened weight.
    fn codes(&self, files: &WeightFiles) -> Result<Tensor> {
        let bytes = read_flat(files, &self.name)?.reinterpret(DType::U8)?;
        let high = operator!("aten::bitwise_right_shift.Tensor_Scalar", bytes, 4_i64)?.remove(0);
        let low = operator!("aten::bitwise_and.Scalar", bytes, 15_i64)?.remove(0);
        Tensor::stack(&[high, low], 1)?.flatten(0, -1)?.narrow(0, 0, self.numel())
    }

    /// Each block's scale.
    fn scales(&self, files: &WeightFiles) -> Result<Tensor> {
        let mut scales = read_flat(files, &self.absmax)?;
        if let Some(nested) = &self.nested {
            let levels = read_flat(files, &nested.quant_map)?;
            let nested_scales = read_flat(files, &nested.absmax)?;
            scales =
                dequantize_blocks(&scales, &levels, &nested_scales, nested.blocksize)?.add_scalar(nested.offset)?;
        }
        check_scales_are_finite(&self.name, &scales)?;
        Ok(scales)
    }

    /// The elements that share a scale in hasten's storage, where each row starts a new block.
    fn own_block_length(&self) -> usize {
        self.in_features.min(NF4_BLOCK)
    }
}

impl QuantizedTensor for FourBitTensor {
    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn parts(&self) -> Vec<&str> {
        let mut parts = vec![self.name.as_str(), &self.state, &self.absmax, &self.quant_map];
        if let Some(nested) = &self.nested {
            parts.extend([nested.absmax.as_str(), &nested.quant_map]);
        }
        parts
    }

    fn dequantize(&self, files: &WeightFiles) -> Result<Tensor> {
        let levels = read_flat(files, &self.quant_map)?;
        let values = dequantize_blocks(&self.codes(files)?, &levels, &self.scales(files)?, self.blocksize)?;
        let weight = values.reshape(&[self.out_features, self.in_features])?;
        if self.is_transposed { weight.transpose(0, 1)?.contiguous() } else { Ok(weight) }
    }

    /// Each of hasten's blocks must lie within one of bitsandbytes'.
    fn fits_nf4(&self) -> bool {
        let length = self.own_block_length();
        self.has_nf4_levels && self.in_features.is_multiple_of(length) && self.blocksize.is_multiple_of(length)
    }

    fn to_nf4(&self, files: &WeightFiles) -> Result<Option<Tensor>> {
        if !self.fits_nf4() {
            return Ok(None);
        }
        let length = self.own_block_length();
        let blocks_per_row = self.in_features / length;
        let scales = self.scales(files)?.repeat_interleave(self.blocksize / length, 0)?;
        let scales = scales.narrow(0, 0, self.out_features * blocks_per_row)?;
        let codes = self.codes(files)?.reshape(&[self.out_features, blocks_per_row, length])?;
        pack_nf4(&codes, &scales.reshape(&[self.out_features, blocks_per_row, 1])?).map(Some)
    }
}

fn read_flat(files: &WeightFiles, name: &str) -> Result<Tensor> {
    files.get(name)?.flatten(0, -1)
}

/// `levels[codes]`, with each run of `blocksize` times its scale. The last run may be short.
fn dequantize_blocks(codes: &Tensor, levels: &Tensor, scales: &Tensor, blocksize: usize) -> Result<Tensor> {
    let values = levels.index_select(0, &codes.to_dtype(DType::I32)?)?;
    values.mul_(&scales.repeat_interleave(blocksize, 0)?.narrow(0, 0, codes.numel())?)?;
    Ok(values)
}
