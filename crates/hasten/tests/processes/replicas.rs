//! The sum between replicas at the end of a step: under hybrid sharding, and as PowerSGD.

use hasten::{Checkpoints, Compression, Device, Init, Loader, Loss, Parameter, Precision, Run, Sgd, Sharding, Tensor};

use super::model::{Net, distance, tokens};
use super::*;

#[test]
fn hybrid_sharding_gives_one_process_s_weights_though_gradients_come_late_or_never() {
    in_jobs(&["4"], |settings| {
        let weights = |accelerator: &Accelerator, is_irregular: bool| {
            let net = Net::new(accelerator, is_irregular);
            let loader = Loader::new((0..11).collect::<Vec<_>>(), 5).epochs(2).token_budget(30, tokens);
            let mut run = accelerator.prepare(net.parameters.clone(), Sgd::new(0.02), loader).unwrap();
            net.train(&mut run, 6);
            net.weights()
        };
        for (sharding, compression, tolerance) in [
            (Sharding::Optimizer, Compression::None, 1e-6),
            (Sharding::Gradients, Compression::None, 1e-6),
            (Sharding::Full, Compression::None, 1e-6),
            (Sharding::Full, Compression::Fp16, 1e-3),
        ] {
            let hybrid = join(&settings, |it| {
                it.sharding = sharding;
                it.shard_group_size = Some(2);
                it.compression = compression;
            });
            let is_irregular = sharding != Sharding::Full;
            let apart = distance(&weights(&hybrid, is_irregular), &weights(&alone(&settings), is_irregular));
            assert!(apart < tolerance, "{apart} with {sharding} and {compression}");
        }
    });
}

#[test]
fn a_model_of_the_program_s_own_is_refused_an_axis_that_it_does_not_use() {
    in_jobs(&["2"], |settings| {
        let prepare = |accelerator: &Accelerator, net: &Net| {
            accelerator.prepare(net.parameters.clone(), Sgd::new(0.1), Loader::new(vec![1], 1))
        };
        let staged = join(&settings, |it| it.pipeline_parallel = 2);
        assert_fails(prepare(&staged, &Net::new(&staged, false)), &["pipeline parallelism", "no stages"]);

        let shared = join(&settings, |it| it.context_parallel = 2);
        let net = Net::new(&shared, false);
        let outcome = prepare(&shared, &net).unwrap().step(&[1], |pass, ids| net.loss(pass, ids));
        assert_fails(outcome, &["context parallelism", "does not divide its tokens"]);
    });
}

const SIZE: usize = 48;

/// A matrix whose gradient is the same at every step: each example adds a term of rank 1, and example 0 adds nothing.
struct Bilinear {
    weight: Parameter,
    run: Run<Vec<usize>>,
}

impl Bilinear {
    fn new(accelerator: &Accelerator, examples: Vec<usize>) -> Self {
        let builder = accelerator.builder();
        let weight = builder.parameter("weight", &[SIZE, SIZE], Init::Constant(0.0)).unwrap();
        let batch_size = examples.len();
        let run =
            accelerator.prepare(builder.parameters(), Sgd::new(1.0), Loader::new(examples, batch_size).epochs(100));
        Self { weight, run: run.unwrap() }
    }

    fn train(&mut self, steps: usize, factor: f64) -> Vec<f64> {
        let wave = |frequency: usize| {
            let values: Vec<f32> = (0..SIZE).map(|at| ((at * frequency) as f32 * 0.37).sin()).collect();
            Tensor::from_slice(&values, &[1, SIZE], Device::CPU).unwrap()
        };
        for _ in 0..steps {
            let batch = self.run.next_batch().unwrap().unwrap();
            let loss = |_: &hasten::Pass, ids: &[usize]| {
                let terms =
                    ids.iter().map(|id| wave(*id).linear(&self.weight.tensor(), None)?.mul(&wave(id + 20))?.sum());
                Ok(Loss::new(Tensor::stack(&terms.collect::<Result<Vec<_>>>()?, 0)?.sum()?.scale(factor)?, ids.len()))
            };
            self.run.step(&batch, loss).unwrap();
        }
        self.weight.gather().unwrap().to_vec().unwrap()
    }
}

fn with_powersgd(settings: &Settings, rank: usize) -> Accelerator {
    join(settings, |it| {
        it.compression = Compression::PowerSgd;
        it.powersgd_rank = rank;
        if it.ranks.size == 4 {
            it.sharding = Sharding::Gradients;
            it.shard_group_size = Some(2);
        }
    })
}

#[test]
fn powersgd_is_exact_up_to_its_rank_also_after_a_gradient_of_zeros() {
    in_jobs(&["2", "4"], |settings| {
        let train = |accelerator: &Accelerator| {
            let mut model = Bilinear::new(accelerator, vec![0, 1, 2, 3]);
            model.train(1, 0.0);
            model.train(3, 1.0)
        };
        let apart = distance(&train(&with_powersgd(&settings, 4)), &train(&alone(&settings)));
        assert!(apart < 1e-5, "{apart}");
    });
}

#[test]
fn powersgd_keeps_nothing_of_a_step_that_fp16_skips() {
    in_jobs(&["2"], |mut settings| {
        let examples = || (1..=6).collect::<Vec<_>>();
        settings.precision = Some(Precision::Fp16);
        let accelerator = with_powersgd(&settings, 1);
        let mut model = Bilinear::new(&accelerator, examples());
        let before = model.train(2, 1e-3);
        assert_eq!(model.train(1, 1e30), before);
        // With no new gradient, only what was left over could move the weights.
        assert_eq!(model.train(1, 0.0), before);

        settings.precision = Some(Precision::Fp32);
        let unscaled = Bilinear::new(&with_powersgd(&settings, 1), examples()).train(2, 1e-3);
        assert!(distance(&before, &unscaled) < 0.01);
    });
}

#[test]
fn what_powersgd_leaves_out_is_sent_later_also_after_a_resume() {
    in_jobs(&["2"], |settings| {
        let examples = || (1..=6).collect::<Vec<_>>();
        let accelerator = with_powersgd(&settings, 1);
        let mut exact = Bilinear::new(&alone(&settings), examples());
        let mut compressed = Bilinear::new(&accelerator, examples());
        let at_first = distance(&compressed.train(1, 1.0), &exact.train(1, 1.0));
        let mut checkpoints = Checkpoints::new(scratch());
        checkpoints.save(&compressed.run).unwrap();
        let unbroken = compressed.train(79, 1.0);
        let at_last = distance(&unbroken, &exact.train(79, 1.0));
        assert!(at_first > 0.5 && at_last < 0.1, "{at_first} and then {at_last}");

        let mut resumed = Bilinear::new(&accelerator, examples());
        checkpoints.resume(&mut resumed.run).unwrap();
        assert_eq!(resumed.train(79, 1.0), unbroken);
    });
}
