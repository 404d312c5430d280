//! One step of 8-bit AdamW: decode the moments, update in 32 bits, and round back stochastically.
//!
//! An element's noise goes by the step's seed and its position in the whole weight. So shards, tensor-parallel slices,
//! chunks and devices all round it alike.

use hasten_plan::derive_seed;
use hasten_torch::operator;

use super::stochastic_rounding::{BF16_NOISE_BITS, round_to_bf16};
use super::update::{CHUNK_ELEMENTS, copy_each};
use crate::optim::codes::{MEAN_NOISE_BITS, SQUARE_NOISE_BITS, decode, encode};
use crate::optim::rule::{ParamTensors, TensorLists, UpdateArgs, UpdateRule};
use crate::{AdamW8bit, DType, Device, Result, Tensor, kernels};

/// Where the elements that a rank updates lie in the whole, flattened weight.
///
/// They are a stretch of a tensor-parallel slice, and a slice is runs of neighbouring elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Positions {
    /// The index of the first element in the slice.
    pub(crate) start: usize,
    /// The position of the slice's first element.
    pub(crate) offset: usize,
    /// The length of a run. It is not zero.
    pub(crate) run: usize,
    /// The elements between two runs, which other ranks hold.
    pub(crate) gap: usize,
}

impl Positions {
    /// The positions of the first `count` elements.
    fn tensor(self, count: usize, device: Device) -> Result<Tensor> {
        let arange = |start: usize| operator!("aten::arange.start", start, start + count, DType::I64, (), device);
        let positions = arange(self.offset + self.start)?.remove(0);
        if self.gap > 0 {
            let runs_before = operator!("aten::div.Scalar_mode", arange(self.start)?[0], self.run, "floor")?.remove(0);
            operator!("aten::add_.Tensor", positions, runs_before, self.gap)?;
        }
        Ok(positions)
    }
}

/// A rank's part of a weight, with its gradient and the codes of its moments.
pub(crate) struct CodedParam {
    pub(crate) tensors: ParamTensors,
    pub(crate) positions: Positions,
}

/// The type of all these weights and that of all their gradients, if they are ones that the fast forms can take.
pub(crate) fn dtypes_for_kernels(params: &[CodedParam]) -> Option<(DType, DType)> {
    let first = &params.first()?.tensors;
    let dtypes = (first.param.dtype(), first.grad.dtype());
    let fits = |CodedParam { tensors: ParamTensors { param, grad, state }, .. }: &CodedParam| {
        let is_like_param = |tensor: &Tensor| tensor.is_contiguous() && tensor.numel() == param.numel();
        param.numel() > 0
            && (param.dtype(), grad.dtype()) == dtypes
            && [param, grad].into_iter().chain(state).all(is_like_param)
    };
    let is_usual = matches!(dtypes, (DType::F32 | DType::BF16, DType::F32) | (DType::BF16, DType::BF16));
    (is_usual && params.iter().all(fits)).then_some(dtypes)
}

/// One step's random bits: a row each for `exp_avg`, `exp_avg_sq` and a bf16 weight.
///
/// Position `p` takes column `p % PERIOD`. An element needs new bits in each step, not other bits than all its peers.
pub(crate) struct NoiseTable(Tensor);

impl NoiseTable {
    /// A prime, so that the rows of a matrix do not all get the same bits.
    pub(crate) const PERIOD: usize = 8191;

    /// It is drawn on the host, because devices' generators differ.
    pub(crate) fn draw(seed: u64, device: Device) -> Result<Self> {
        let mut table = vec![0; 3 * Self::PERIOD];
        for column in 0..Self::PERIOD {
            let mut random = derive_seed(seed, column as u64);
            for (row, bits) in [MEAN_NOISE_BITS, SQUARE_NOISE_BITS, BF16_NOISE_BITS].into_iter().enumerate() {
                table[row * Self::PERIOD + column] = (random % (1 << bits)) as i32;
                random >>= bits;
            }
        }
        Tensor::from_slice(&table, &[3 * Self::PERIOD], device).map(Self)
    }

    /// Its rows, end to end.
    pub(crate) fn bits(&self) -> &Tensor {
        &self.0
    }

    fn look_up(&self, row: usize, columns: &Tensor) -> Result<Tensor> {
        self.0.narrow(0, row * Self::PERIOD, Self::PERIOD)?.index_select(0, columns)
    }
}

/// Updates parameters of one type, which is fp32 or bf16, and their codes.
pub(crate) fn update_8bit(
    rule: &AdamW8bit,
    params: &[CodedParam],
    args: &UpdateArgs,
    noise: &NoiseTable,
) -> Result<()> {
    if kernels::of(args.grad_scale.device()).update_8bit(rule, params, args, noise)? {
        return Ok(());
    }
    // A chunk takes some sixty calls, so small weights share one.
    let mut pieces = Vec::new();
    let mut elements = 0;
    for CodedParam { tensors, positions } in params {
        let numel = tensors.param.numel();
        let flat = tensors.map(|tensor| tensor.reshape(&[numel]))?;
        for start in (0..numel).step_by(CHUNK_ELEMENTS) {
            let length = CHUNK_ELEMENTS.min(numel - start);
            if elements + length > CHUNK_ELEMENTS {
                update_chunk(rule, std::mem::take(&mut pieces), args, noise)?;
                elements = 0;
            }
            pieces.push(CodedParam {
                tensors: flat.map(|tensor| tensor.narrow(0, start, length))?,
                positions: Positions { start: positions.start + start, ..*positions },
            });
            elements += length;
        }
    }
    if pieces.is_empty() { Ok(()) } else { update_chunk(rule, pieces, args, noise) }
}

/// Updates flat pieces as one vector.
fn update_chunk(rule: &AdamW8bit, pieces: Vec<CodedParam>, args: &UpdateArgs, noise: &NoiseTable) -> Result<()> {
    let columns = noise_columns(&pieces, args.grad_scale.device())?;
    let stored = TensorLists::of(&pieces.into_iter().map(|piece| piece.tensors).collect::<Vec<_>>());

    let moments = decode([&Tensor::cat(&stored.state[0], 0)?, &Tensor::cat(&stored.state[1], 0)?])?;
    let param = Tensor::cat(&stored.params, 0)?.to_dtype(DType::F32)?;
    let grad = Tensor::cat(&stored.grads, 0)?.to_dtype(DType::F32)?.div(args.grad_scale)?;
    rule.single_tensor_step(&param, &grad, &moments, args)?;
    drop(grad);

    if stored.params[0].dtype() == DType::BF16 {
        round_to_bf16(&param, &noise.look_up(2, &columns)?)?;
    }
    let lengths: Vec<_> = stored.params.iter().map(Tensor::numel).collect();
    copy_each(&stored.params, &param.split(&lengths, 0)?)?;
    drop(param);

    let codes = encode(moments.each_ref(), [&noise.look_up(0, &columns)?, &noise.look_up(1, &columns)?])?;
    for (parts, joined) in stored.state.iter().zip(codes) {
        // Not `copy_each`, whose fast form is tried on floats alone.
        for (part, updated) in parts.iter().zip(joined.split(&lengths, 0)?) {
            part.copy_(&updated)?;
        }
    }
    Ok(())
}

/// Each element's column in the [`NoiseTable`].
fn noise_columns(pieces: &[CodedParam], device: Device) -> Result<Tensor> {
    let mut positions = Vec::new();
    for piece in pieces {
        positions.push(piece.positions.tensor(piece.tensors.param.numel(), device)?);
    }
    operator!("aten::remainder.Scalar", Tensor::cat(&positions, 0)?, NoiseTable::PERIOD)?[0].to_dtype(DType::I32)
}
