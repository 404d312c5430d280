//! Weights in 8-bit floats, each with a scale for the whole matrix, for each row or for each block.
//!
//! transformers' `fp8` method calls the scales `weight_scale_inv`, and `fbgemm_fp8` and compressed-tensors call them
//! `weight_scale`. Under either name they multiply the stored values.

use hasten::{DType, Result, Tensor, WeightFiles};

use super::{QuantizedTensor, QuantizedTensors, check_scales_are_finite, damaged, part_shape};

const FP8_DTYPES: [DType; 4] = [DType::F8_E4M3, DType::F8_E5M2, DType::F8_E4M3_FNUZ, DType::F8_E5M2_FNUZ];
const SCALE_SUFFIXES: [&str; 2] = ["_scale_inv", "_scale"];
const ACTIVATION_SCALES: [&str; 8] = [
    "activation_scale",
    ".input_scale",
    ".input_scale_ub",
    ".output_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
];

/// A matrix, or a stack of them such as experts'.
struct Fp8Tensor {
    name: String,
    scale_name: String,
    shape: Vec<usize>,
    /// The rows and the columns that one scale stands for. The last block in each direction may be short.
    block_size: [usize; 2],
}

/// `block_sizes` are those that the config states.
pub(super) fn find(files: &WeightFiles, block_sizes: &[[usize; 2]]) -> Result<QuantizedTensors> {
    let mut found = QuantizedTensors::new();
    for name in files.names() {
        if files.dtype(name).is_ok_and(|dtype| FP8_DTYPES.contains(&dtype)) {
            found.insert(name.to_owned(), Box::new(Fp8Tensor::new(files, name, block_sizes)?));
        }
    }
    Ok(found)
}

/// Whether a tensor says how a server rounds activations or its KV cache. hasten rounds neither.
pub(super) fn is_activation_scale(name: &str) -> bool {
    ACTIVATION_SCALES.iter().any(|suffix| name.ends_with(suffix))
}

impl Fp8Tensor {
    fn new(files: &WeightFiles, name: &str, stated_block_sizes: &[[usize; 2]]) -> Result<Self> {
        let shape = part_shape(files, name, name, &FP8_DTYPES)?;
        let scale_names = SCALE_SUFFIXES.map(|suffix| format!("{name}{suffix}"));
        let Some(scale_name) = scale_names.iter().find(|scale_name| files.shape(scale_name).is_some()) else {
            return Err(damaged(name, format_args!("its scale is missing, which is {}", scale_names.join(" or "))));
        };
        let scale_shape = part_shape(files, name, scale_name, &[DType::F32, DType::BF16, DType::F16])?;
        let Some(block_size) = find_block_size(shape, scale_shape, stated_block_sizes) else {
            let problem = format!("it has shape {shape:?}, which {scale_name} of shape {scale_shape:?} does not fit");
            return Err(damaged(name, problem));
        };
        Ok(Self { name: name.to_owned(), scale_name: scale_name.clone(), shape: shape.to_vec(), block_size })
    }
}

/// The block that makes the scales' shape. It cannot be worked out from the shapes alone, as the last may be short.
fn find_block_size(shape: &[usize], scale_shape: &[usize], stated: &[[usize; 2]]) -> Option<[usize; 2]> {
    let (stack, &[rows, columns]) = shape.split_last_chunk()?;
    if shape.contains(&0) {
        return None;
    }
    if scale_shape.iter().all(|size| *size == 1) {
        return Some([rows, columns]);
    }
    let grid = match *scale_shape.strip_prefix(stack)? {
        [] | [1] => [1, 1],
        [grid_rows] => [grid_rows, 1],
        [grid_rows, grid_columns] => [grid_rows, grid_columns],
        _ => return None,
    };
    let mut candidates = stated.to_vec();
    candidates.extend([[rows, columns], [1, columns], [rows, 1]]);
    let [block_rows, block_columns] = candidates
        .into_iter()
        .find(|[block_rows, block_columns]| [rows.div_ceil(*block_rows), columns.div_ceil(*block_columns)] == grid)?;
    Some([block_rows.min(rows), block_columns.min(columns)])
}

impl QuantizedTensor for Fp8Tensor {
    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn parts(&self) -> Vec<&str> {
        vec![&self.name, &self.scale_name]
    }

    fn dequantize(&self, files: &WeightFiles) -> Result<Tensor> {
        let weight = files.get(&self.name)?.to_dtype(DType::F32)?;
        let scales = files.get(&self.scale_name)?.to_dtype(DType::F32)?;
        check_scales_are_finite(&self.name, &scales)?;

        let rows = self.shape[self.shape.len() - 2];
        let columns = self.shape[self.shape.len() - 1];
        let [block_rows, block_columns] = self.block_size;
        let grid_rows = rows.div_ceil(block_rows);
        let grid_columns = columns.div_ceil(block_columns);
        let matrices = weight.reshape(&[weight.numel() / (rows * columns), rows, columns])?;
        let scales = scales.reshape(&[scales.numel() / (grid_rows * grid_columns), grid_rows, grid_columns])?;
        let row_scales = scales.repeat_interleave(block_rows, 1)?.narrow(1, 0, rows)?;
        // One column of blocks at a time, so that the scales are never spread to the weight's size.
        for (index, start) in (0..columns).step_by(block_columns).enumerate() {
            let blocks = matrices.narrow(2, start, block_columns.min(columns - start))?;
            blocks.mul_(&row_scales.narrow(2, index, 1)?)?;
        }
        matrices.reshape(&self.shape)
    }
}
