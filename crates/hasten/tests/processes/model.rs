//! A small model with the traits that trip distributed training up.

use hasten::layers::Linear;
use hasten::{Accelerator, Dataset, Device, Init, Loss, Parameter, Parameters, Pass, Result, Run, Step, Tensor, Unit};

const WIDTH: usize = 7;

pub(crate) struct Net {
    pub(crate) parameters: Parameters,
    /// It is in the root, and used at both ends.
    tied: Parameter,
    pub(crate) blocks: Vec<(Unit, Linear)>,
    /// Whether it takes liberties that full sharding does not allow.
    is_irregular: bool,
}

/// An example is its id, and has this many tokens.
#[expect(clippy::trivially_copy_pass_by_ref, reason = "a loader takes this signature")]
pub(crate) fn tokens(id: &usize) -> usize {
    [1, 3, 20, 100, 0][id % 5]
}

impl Net {
    pub(crate) fn new(accelerator: &Accelerator, is_irregular: bool) -> Self {
        let builder = accelerator.builder();
        let block = |index: usize| {
            let (unit, builder) = builder.child(index).start_unit();
            builder.parameter("unused", &[2], Init::Constant(1.0)).unwrap();
            (unit, Linear::new(&builder, WIDTH, WIDTH, true).unwrap())
        };
        let tied = builder.parameter("tied", &[WIDTH, WIDTH], Init::Normal(0.4)).unwrap();
        let blocks = (0..3).map(block).collect();
        Self { parameters: builder.parameters(), tied, blocks, is_irregular }
    }

    pub(crate) fn loss(&self, pass: &Pass, ids: &[usize]) -> Result<Loss> {
        let mut sum = Tensor::full(&[], 0.0, hasten::DType::F32, pass.device())?;
        // The irregular model takes another path for each example.
        for part in ids.chunks(if self.is_irregular { 1 } else { ids.len() }) {
            let values: Vec<f32> = part
                .iter()
                .flat_map(|id| (0..tokens(id) * WIDTH).map(move |at| ((at + 31 * id) as f32).sin()))
                .collect();
            let input = Tensor::from_slice(&values, &[values.len() / WIDTH, WIDTH], pass.device())?;
            let mut state = input.linear(&self.tied.tensor(), None)?;
            if self.is_irregular {
                // Its gradient comes after its unit has finished.
                state = self.blocks[2].1.forward(&state)?;
            }
            for index in [0, 1, 0, 2].into_iter().filter(|index| !self.is_irregular || *index != 1 || part[0] == 2) {
                let (unit, layer) = self.blocks[index].clone();
                state = pass
                    .around(&unit, &[state], move |_, inputs| Ok(vec![layer.forward(&inputs[0])?.tanh()?]))?
                    .remove(0);
            }
            sum = sum.add(&state.linear(&self.tied.tensor(), None)?.sub(&input)?.square()?.sum()?)?;
        }
        Ok(Loss::new(sum, ids.iter().map(tokens).sum()))
    }

    pub(crate) fn train<D: Dataset<Example = usize>>(&self, run: &mut Run<D>, steps: usize) -> Vec<Step> {
        let mut step =
            || run.next_batch().unwrap().map(|batch| run.step(&batch, |pass, ids| self.loss(pass, ids)).unwrap());
        std::iter::from_fn(&mut step).take(steps).collect()
    }

    pub(crate) fn weights(&self) -> Vec<f64> {
        weights(&self.parameters)
    }
}

pub(crate) fn weights(parameters: &Parameters) -> Vec<f64> {
    let on_host = |each: Parameter| each.gather()?.to(Device::CPU, hasten::DType::F32)?.to_vec::<f64>();
    parameters.all().flat_map(|each| on_host(each).unwrap()).collect()
}

/// The norm of the difference, over that of `expected`.
pub(crate) fn distance(found: &[f64], expected: &[f64]) -> f64 {
    assert_eq!(found.len(), expected.len());
    let squares: f64 = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
    (squares / expected.iter().map(|value| value * value).sum::<f64>()).sqrt()
}
