//! The trial of 8-bit AdamW's update.

use super::Trial;
use crate::kernels::without_kernels;
use crate::ops::update_8bit::{CodedParam, NoiseTable, Positions, update_8bit};
use crate::optim::codes::encode_nearest;
use crate::optim::rule::{ParamTensors, UpdateArgs};
use crate::{AdamW8bit, DType, Device, Result, Tensor, bug};

/// The last bit of a 32-bit result may differ, and very seldom that decides a rounding.
const CODES_PER_DIFFERENCE: usize = 1000;

impl Trial {
    pub(super) fn coded_update(&self) -> Result<f64> {
        let rule = AdamW8bit::new(0.1).betas(0.8, 0.9).weight_decay(0.5);
        let grad_scale = Tensor::full(&[], 4.0, DType::F32, self.device)?;
        let args = UpdateArgs { lr: 0.1, step: 3, decays: true, grad_scale: &grad_scale };
        let noise = NoiseTable::draw(0, self.device)?;
        let grad_dtypes = if self.dtype == DType::BF16 { &[DType::BF16, DType::F32][..] } else { &[DType::F32] };
        let mut max_distance = 0.0_f64;
        for &grad_dtype in grad_dtypes {
            let start = self.coded_params(grad_dtype)?;
            let outcome = || changes_and_codes(&start, |params| update_8bit(&rule, params, &args, &noise));
            let [changes, codes] = self.with_form(outcome)?;
            let [expected_changes, expected_codes] = without_kernels(outcome)?;
            max_distance = max_distance.max(self.check_close(&[changes], &[expected_changes])?);

            let pairs = codes.iter().zip(&expected_codes);
            let differing = pairs.filter(|(found, expected)| found.to_bits() != expected.to_bits()).count();
            if differing > codes.len().div_ceil(CODES_PER_DIFFERENCE) {
                bug!("{differing} of its {} codes are not the plain definition's", codes.len());
            }
        }
        Ok(max_distance)
    }

    /// A whole weight, a shard across the noise's end, and a shard of a tensor-parallel slice.
    fn coded_params(&self, grad_dtype: DType) -> Result<Vec<CodedParam>> {
        let cases = [
            (8, Positions { start: 0, offset: 0, run: 8, gap: 0 }),
            (15, Positions { start: NoiseTable::PERIOD - 4, offset: 0, run: 20_000, gap: 0 }),
            (self.by_size(200, 70_000), Positions { start: 5, offset: 37, run: 37, gap: 74 }),
        ];
        let mut params = Vec::new();
        for (length, positions) in cases {
            let random = || -> Result<Tensor> {
                let values = Tensor::empty(&[length], DType::F32, Device::CPU)?;
                values.normal_(0.0, 1.0, &self.generator)?;
                Ok(values)
            };
            // The sizes span all the codes, and go beyond them on both sides.
            let sizes = random()?.sin()?.scale(25.0)?.add_scalar(-10.0)?.exp()?;
            let codes = encode_nearest([&random()?.mul(&sizes)?, &sizes.square()?])?;
            let state = codes.iter().map(|codes| codes.to(self.device, codes.dtype())).collect::<Result<_>>()?;
            let grad = random()?.mul(&sizes)?.to_dtype(grad_dtype)?.to(self.device, grad_dtype)?;
            params
                .push(CodedParam { tensors: ParamTensors { param: self.random(&[length])?, grad, state }, positions });
        }
        Ok(params)
    }
}

/// Updates copies. It gives the weights' changes, because those are small beside the weights, and the new codes.
fn changes_and_codes(start: &[CodedParam], update: impl Fn(&[CodedParam]) -> Result<()>) -> Result<[Vec<f32>; 2]> {
    let mut params = Vec::new();
    for CodedParam { tensors, positions } in start {
        params.push(CodedParam { tensors: tensors.map(Tensor::copy)?, positions: *positions });
    }
    update(&params)?;
    let mut changes = Vec::new();
    let mut codes = Vec::new();
    for (before, after) in start.iter().zip(&params) {
        changes.extend(after.tensors.param.sub(&before.tensors.param)?.to_vec::<f32>()?);
        for state in &after.tensors.state {
            codes.extend(state.to_vec::<f32>()?);
        }
    }
    Ok([changes, codes])
}
