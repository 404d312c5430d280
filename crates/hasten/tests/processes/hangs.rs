use std::time::Duration;

use hasten::{DType, Device, Loader, Reduction, Sgd, Sharding, Tensor};

use super::model::Net;
use super::*;

const TIMEOUT: Duration = Duration::from_secs(3);

/// A first meeting takes as long as it needs, so that the short timeout is for the fault alone.
fn impatient(settings: &Settings, change: impl FnOnce(&mut Settings)) -> [Accelerator; 2] {
    let patient = join(settings, |_| {});
    patient.group().barrier().unwrap();
    let mut settings = settings.clone();
    settings.timeout = TIMEOUT;
    [join(&settings, change), patient]
}

#[test]
fn a_rank_that_is_stuck_is_named_with_the_operation_by_every_rank() {
    in_jobs(&["3"], |settings| {
        let [accelerator, patient] = impatient(&settings, |_| {});
        let is_stuck = settings.ranks.rank == 1;
        if is_stuck {
            patient.group().barrier().unwrap();
        }
        assert_fails(accelerator.group().barrier(), &["rank 1 did not reach barrier within 3 s"]);
        if !is_stuck {
            patient.group().barrier().unwrap();
        }
        patient.group().barrier().unwrap();
    });
}

#[test]
fn a_rank_that_does_not_send_or_receive_or_exchange_is_named() {
    in_jobs(&["3 CALL=receive", "3 CALL=send", "3 CALL=all_to_all"], |settings| {
        let [accelerator, patient] = impatient(&settings, |_| {});
        let group = accelerator.group();
        let tensor = Tensor::full(&[3], 0.0, DType::F32, Device::CPU).unwrap();
        // Rank 2 makes no call. In a chain, rank 0 waits for rank 1, which is not to blame.
        let next = group.rank() + 1;
        if next < 3 {
            let outcome = match std::env::var("CALL").unwrap().as_str() {
                "receive" => group.receive(&tensor, next).map(drop),
                "send" => group.send(&tensor, next),
                _ => group.all_to_all(&tensor, &[1; 3]).map(drop),
            };
            assert_fails(outcome, &["rank 2 did not reach", "within 3 s"]);
        }
        patient.group().barrier().unwrap();
    });
}

#[test]
fn a_rank_that_runs_out_of_batches_is_named() {
    in_jobs(&["2 SHORT=0", "2 SHORT=1"], |settings| {
        let short: usize = std::env::var("SHORT").unwrap().parse().unwrap();
        let [accelerator, _patient] = impatient(&settings, |_| {});
        let net = Net::new(&accelerator, false);
        let mut run =
            accelerator.prepare(net.parameters.clone(), Sgd::new(0.1), Loader::new(vec![1, 2], 2).epochs(5)).unwrap();
        net.train(&mut run, 3);
        if settings.ranks.rank != short {
            let outcome = run.step(&[1], |pass, ids| net.loss(pass, ids));
            assert_fails(outcome, &[&format!("rank {short} did not"), "the all-reduce of the gradients"]);
        }
    });
}

#[test]
fn a_rank_that_never_joins_is_named() {
    in_jobs(&["2"], |mut settings| {
        let patient = join(&settings, |_| {});
        if settings.ranks.rank == 0 {
            settings.timeout = TIMEOUT / 10;
            assert_fails(Accelerator::new(settings), &["rank 1 did not join the job within 0.3 s"]);
        }
        patient.group().barrier().unwrap();
    });
}

#[test]
fn different_collectives_are_never_taken_for_each_other() {
    in_jobs(&["2"], |settings| {
        let (rank, accelerator) = (settings.ranks.rank, join(&settings, |it| it.debug = true));
        let group = accelerator.group();
        let outcome = if rank == 0 { group.barrier() } else { group.check_trigger().map(drop) };
        assert_fails(outcome, &["rank 1 did not reach barrier", "check_trigger"]);
        let tensor = Tensor::full(&[2, 3 + rank], 0.0, DType::F32, Device::CPU).unwrap();
        assert_fails(
            group.reduce(&tensor, Reduction::Sum),
            &["reduce", "rank 0 has float32 [2, 3]", "rank 1 has float32 [2, 4]"],
        );

        // Units of one size, so that nothing but their names shows the mistake.
        let accelerator = join(&settings, |it| it.sharding = Sharding::Full);
        let net = Net::new(&accelerator, false);
        accelerator.evaluate(|pass| pass.around(&net.blocks[rank].0, &[], |_, _| Ok(Vec::new()))).unwrap();
        assert_fails(accelerator.group().barrier(), &["made different collectives"]);
    });
}
