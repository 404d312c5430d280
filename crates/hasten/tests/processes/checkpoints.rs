use std::cell::RefCell;
use std::rc::Rc;

use hasten::torch::operator;
use hasten::{AdamW, Checkpoint, Checkpoints, DType, Decay, Device, Loader, Run, Schedule, Sharding, Tensor};

use super::model::{Net, distance};
use super::*;

fn start(accelerator: &Accelerator) -> (Net, Run<Vec<usize>>) {
    let net = Net::new(accelerator, false);
    let loader = Loader::new((0..16).collect::<Vec<_>>(), 6).epochs(3);
    let mut run = accelerator.prepare(net.parameters.clone(), AdamW::new(0.01), loader).unwrap();
    run.set_schedule(Schedule::new(Decay::Cosine, 2));
    (net, run)
}

/// The ids of each of the remaining steps, over all the processes; then the rates and the final weights.
fn finish(accelerator: &Accelerator, net: &Net, run: &mut Run<Vec<usize>>) -> (Vec<Vec<usize>>, Vec<f64>) {
    let (mut ids, mut rates) = (Vec::new(), Vec::new());
    while let Some(batch) = run.next_batch().unwrap() {
        rates.push(run.step(&batch, |pass, ids| net.loss(pass, ids)).unwrap().lr);
        let mut all = accelerator.gather_for_metrics(batch).unwrap();
        all.sort_unstable();
        ids.push(all);
    }
    (ids, [rates, net.weights()].concat())
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn saved_sharded_on_two_a_run_goes_on_with_the_same_examples_on_any_number() {
    in_jobs(&["2 SAVES=1", "1", "2", "3"], |settings| {
        let accelerator = join(&settings, |it| it.sharding = Sharding::Full);
        // Within the second epoch, and at its end.
        for stop in [4, 6] {
            let mut checkpoints = Checkpoints::new(scratch().join(stop.to_string()));
            let (net, mut run) = start(&accelerator);
            if std::env::var_os("SAVES").is_some() {
                assert_eq!(checkpoints.resume(&mut run).unwrap(), None);
                net.train(&mut run, stop);
                let saved = Checkpoint::open(checkpoints.save(&run).unwrap()).unwrap();
                let stored =
                    saved.parameters().flat_map(|(name, _)| saved.weight(name).unwrap().to_vec::<f64>().unwrap());
                assert_eq!((saved.step(), stored.collect()), (stop, net.weights()));
                continue;
            }
            checkpoints.resume(&mut run).unwrap().unwrap();
            let (ids, values) = finish(&accelerator, &net, &mut run);
            let (net, mut unbroken) = start(&accelerator);
            net.train(&mut unbroken, stop);
            let (expected_ids, expected) = finish(&accelerator, &net, &mut unbroken);
            assert_eq!((ids.len(), ids), (9 - stop, expected_ids));
            assert!(distance(&values, &expected) <= if settings.ranks.size == 2 { 0.0 } else { 1e-5 });
        }
    });
}

#[test]
fn each_process_gets_its_own_state_and_random_numbers_back() {
    in_jobs(&["2"], |settings| {
        let (accelerator, rank) = (join(&settings, |it| it.local_sgd = Some(4)), settings.ranks.rank);
        let draw = || operator!("aten::rand", [3_usize]).unwrap()[0].to_vec::<f32>().unwrap();
        let registered = |best: f64, mean: f64| {
            let (net, mut run) = start(&accelerator);
            let state =
                (Rc::new(RefCell::new((rank, best))), Tensor::full(&[1], mean, DType::F32, Device::CPU).unwrap());
            run.register_state("best", &state.0);
            run.register_tensor("mean", &state.1);
            (net, run, state)
        };
        let mut checkpoints = Checkpoints::new(scratch());
        let (net, mut run, _) = registered(f64::INFINITY, rank as f64);
        accelerator.device().seed(rank as u64).unwrap();
        net.train(&mut run, 2);
        checkpoints.save(&run).unwrap();
        let expected = (draw(), finish(&accelerator, &net, &mut run));

        let (net, mut run, (best, mean)) = registered(0.0, 9.0);
        checkpoints.resume(&mut run).unwrap();
        assert_eq!((*best.borrow(), mean.item().unwrap()), ((rank, f64::INFINITY), rank as f64));
        assert_eq!((draw(), finish(&accelerator, &net, &mut run)), expected);

        let (_, mut run, _) = registered(0.0, 0.0);
        run.register_state("new", &Rc::new(RefCell::new(0)));
        assert_fails(checkpoints.resume(&mut run), &["`new`", "not saved"]);
    });
}

#[test]
fn a_save_that_no_process_makes_in_the_background_appears_at_once() {
    in_jobs(&["2"], |settings| {
        // Shards on a CPU are never copied.
        let accelerator = join(&settings, |it| it.sharding = Sharding::Full);
        let mut checkpoints = Checkpoints::new(scratch());
        let (net, mut run) = start(&accelerator);
        net.train(&mut run, 1);
        let pending = checkpoints.start_save(&run).unwrap();
        assert_eq!(checkpoints.steps().unwrap(), [1]);
        assert_eq!(checkpoints.finish_save(pending).unwrap(), scratch().join("step-1"));
    });
}

#[test]
fn a_save_never_costs_a_good_checkpoint() {
    in_jobs(&["1"], |settings| {
        let accelerator = join(&settings, |_| {});
        let mut checkpoints = Checkpoints::new(scratch()).keep(1);
        let (net, mut run) = start(&accelerator);
        for steps in [1, 1, 0] {
            net.train(&mut run, steps);
            checkpoints.save(&run).unwrap();
        }
        assert_fails(checkpoints.save(&start(&accelerator).1), &["step-2 is further on"]);
        net.train(&mut run, 1);
        net.blocks[0].1.weight().tensor().detach().and_then(|weight| weight.scale_(f64::NAN)).unwrap();
        assert_fails(checkpoints.save(&run), &["not finite"]);
        run.backward(|pass| net.loss(pass, &[1])).unwrap();
        assert_fails(checkpoints.save(&run), &["middle of a step"]);
        assert_eq!(
            (std::fs::read_dir(scratch()).unwrap().count(), Checkpoint::open(scratch()).unwrap().step()),
            (1, 2)
        );
    });
}
