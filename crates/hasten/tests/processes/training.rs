use std::cell::RefCell;
use std::rc::Rc;

use hasten::layers::Linear;
use hasten::torch::attach_backward;
use hasten::{
    AdamW, Compression, DType, Decay, Init, Loader, Loss, Offload, Precision, Schedule, Sgd, Sharding, Tensor,
};

use super::model::{Net, distance, tokens, weights};
use super::*;

const LEVELS: [Sharding; 4] = [Sharding::None, Sharding::Optimizer, Sharding::Gradients, Sharding::Full];

/// Nine examples in batches of four leave a last batch of one. Weight decay shows whether an unused weight was updated.
fn outcome(accelerator: &Accelerator, is_irregular: bool, micro_batch_size: usize) -> Vec<f64> {
    let net = Net::new(accelerator, is_irregular);
    let loader =
        Loader::new((0..9).collect::<Vec<_>>(), 4).balance(tokens).micro_batch_size(micro_batch_size).max_steps(10);
    let mut run =
        accelerator.prepare(net.parameters.clone(), Sgd::new(0.1).momentum(0.5).weight_decay(0.1), loader).unwrap();
    run.set_schedule(Schedule::new(Decay::Linear, 4));
    run.set_max_grad_norm(Some(1.0)).unwrap();
    let steps = net.train(&mut run, usize::MAX);
    assert_eq!(steps.iter().map(|step| step.examples).collect::<Vec<_>>(), [4, 4, 1, 4, 4, 1, 4, 4, 1, 4]);
    assert!(steps.iter().all(|step| step.tokens == step.count) && steps.iter().any(|step| step.grad_norm > 1.0));
    steps.iter().flat_map(|step| [step.loss, step.grad_norm, step.lr]).chain(net.weights()).collect()
}

#[test]
fn no_split_changes_what_a_model_with_tied_unused_and_repeated_weights_learns() {
    in_jobs(&["2", "3"], |settings| {
        for (sharding, recomputes) in LEVELS.into_iter().flat_map(|level| [(level, false), (level, true)]) {
            let accelerator = join(&settings, |it| (it.sharding, it.activation_checkpointing) = (sharding, recomputes));
            for is_irregular in [false, sharding != Sharding::Full] {
                let expected = outcome(&alone(&settings), is_irregular, 4);
                for micro_batch_size in [1, 4] {
                    let apart = distance(&outcome(&accelerator, is_irregular, micro_batch_size), &expected);
                    assert!(apart < 1e-6, "{apart} with {sharding}, {recomputes}, {is_irregular}, {micro_batch_size}");
                }
            }
        }
    });
}

#[test]
fn offload_changes_nothing_that_is_learnt() {
    in_jobs(&["1 HASTEN_DEVICE=cuda HASTEN_SIMULATE=1", "2 HASTEN_DEVICE=xpu HASTEN_SIMULATE=1"], |settings| {
        let expected = outcome(&alone(&settings), false, 4);
        for (sharding, offload) in
            LEVELS.map(|level| (level, Offload::Optimizer)).into_iter().chain([(Sharding::Full, Offload::All)])
        {
            let accelerator = join(&settings, |it| (it.sharding, it.offload) = (sharding, offload));
            assert!(distance(&outcome(&accelerator, false, 1), &expected) < 1e-6, "{sharding}, {offload}");
        }
    });
}

#[test]
fn compression_rounds_the_gradients_and_no_more() {
    in_jobs(&["2"], |settings| {
        let expected = outcome(&alone(&settings), false, 4);
        for (compression, most) in [(Compression::Fp16, 1e-3), (Compression::Bf16, 1e-2)] {
            for sharding in [Sharding::None, Sharding::Full] {
                let accelerator = join(&settings, |it| (it.sharding, it.compression) = (sharding, compression));
                let apart = distance(&outcome(&accelerator, false, 1), &expected);
                assert!((most / 1000.0..most).contains(&apart), "{apart} with {compression} and {sharding}");
            }
        }
        // The gradient of this sum is far beyond fp16, and that of its mean is 1.
        let accelerator = join(&settings, |it| it.compression = Compression::Fp16);
        let builder = accelerator.builder();
        let weight = builder.parameter("weight", &[], Init::Constant(0.0)).unwrap();
        let mut run = accelerator.prepare(builder.parameters(), Sgd::new(1.0), Loader::new(vec![0], 1)).unwrap();
        let step = run.step(&[0], |_, _| Ok(Loss::new(weight.tensor().scale(1e6)?, 1_000_000))).unwrap();
        assert!((step.grad_norm - 1.0).abs() < 1e-3, "{step:?}");
    });
}

#[test]
fn local_sgd_lets_replicas_drift_and_then_takes_their_mean() {
    in_jobs(&["2"], |settings| {
        let accelerator = join(&settings, |it| it.local_sgd = Some(3));
        let builder = accelerator.builder();
        let weight = builder.parameter("weight", &[1], Init::Constant(0.0)).unwrap();
        let loader = Loader::new(vec![2.0, 6.0], 2).shuffle(false).max_steps(4);
        let mut run = accelerator.prepare(builder.parameters(), Sgd::new(0.25), loader).unwrap();
        let mut path = Vec::new();
        while let Some(batch) = run.next_batch().unwrap() {
            run.step(&batch, |_, goals| Ok(Loss::new(weight.tensor().add_scalar(-goals[0])?.square()?.sum()?, 1)))
                .unwrap();
            path.push(weight.tensor().item().unwrap());
        }
        // Each step goes half of the way to the replica's own goal. The run's last step takes the mean too.
        assert_eq!(path, [[1.0, 1.5, 3.5, 3.75], [3.0, 4.5, 3.5, 3.75]][settings.ranks.rank]);
    });
}

/// Blocks that are each more than a message, of a size that no number of processes divides.
fn wide_blocks(accelerator: &Accelerator, count: usize) -> (hasten::Parameters, Vec<(hasten::Unit, Linear)>) {
    let builder = accelerator.builder();
    let block = |index| {
        let (unit, builder) = builder.child(index).start_unit();
        (unit, Linear::new(&builder, 2051, 2051, true).unwrap())
    };
    let blocks = (0..count).map(block).collect();
    (builder.parameters(), blocks)
}

fn run_blocks(pass: &hasten::Pass, blocks: &[(hasten::Unit, Linear)], mut state: Tensor) -> Result<Loss> {
    for (unit, layer) in blocks {
        let layer = layer.clone();
        state = pass.around(unit, &[state], move |_, inputs| Ok(vec![layer.forward(&inputs[0])?]))?.remove(0);
    }
    Ok(Loss::new(state.to_dtype(DType::F32)?.square()?.sum()?, 1))
}

fn wide_input(pass: &hasten::Pass, id: usize) -> Result<Tensor> {
    Tensor::full(&[1, 2051], 1.0 + id as f64, DType::F32, pass.device())
}

#[test]
fn gradients_leave_during_the_last_backward_pass_and_no_other() {
    in_jobs(&["2"], |settings| {
        let accelerator = join(&settings, |_| {});
        let (parameters, blocks) = wide_blocks(&accelerator, 2);
        let loader = Loader::new((0..6).collect::<Vec<_>>(), 6).micro_batch_size(1);
        let mut run = accelerator.prepare(parameters, Sgd::new(0.0), loader).unwrap();
        let has_left = Rc::new(RefCell::new(Vec::new()));
        let batch = run.next_batch().unwrap().unwrap();
        let loss = |pass: &hasten::Pass, ids: &[usize]| {
            let (input, has_left, last) =
                (wide_input(pass, ids[0])?, Rc::clone(&has_left), blocks[1].1.weight().tensor());
            let probed = attach_backward(&[blocks[0].1.weight().tensor()], &[input], move |_| {
                has_left.borrow_mut().push(last.grad()?.is_none());
                Ok(vec![None])
            })?;
            run_blocks(pass, &blocks, probed[0].clone())
        };
        run.step(&batch, loss).unwrap();
        assert_eq!(*has_left.borrow(), [false, false, true]);
    });
}

#[test]
fn tensors_larger_than_a_message_are_cut_and_put_together_again() {
    in_jobs(&["3"], |settings| {
        let train = |accelerator: &Accelerator| {
            let (parameters, blocks) = wide_blocks(accelerator, 1);
            let loader = Loader::new((0..4).collect::<Vec<_>>(), 4).micro_batch_size(1).epochs(2);
            let mut run = accelerator.prepare(parameters.clone(), Sgd::new(1e-5), loader).unwrap();
            while let Some(batch) = run.next_batch().unwrap() {
                run.step(&batch, |pass, ids| run_blocks(pass, &blocks, wide_input(pass, ids[0])?)).unwrap();
            }
            parameters.all().next().unwrap().gather().unwrap()
        };
        let expected = train(&alone(&settings));
        for sharding in [Sharding::Optimizer, Sharding::Full] {
            let found = train(&join(&settings, |it| it.sharding = sharding));
            assert!(found.sub(&expected).and_then(|gap| gap.abs()?.max()?.item()).unwrap() < 1e-7, "{sharding}");
        }
    });
}

#[test]
fn with_full_sharding_no_process_holds_the_whole_model() {
    in_jobs(&["2 HASTEN_DEVICE=cuda HASTEN_SIMULATE=1"], |settings| {
        const BLOCKS: usize = 10;
        // With everything offloaded, the device holds only what is whole. Autocast must keep no copies either.
        let accelerator = join(&settings, |it| {
            (it.sharding, it.offload, it.precision) = (Sharding::Full, Offload::All, Some(Precision::Bf16));
        });
        let (parameters, blocks) = wide_blocks(&accelerator, BLOCKS);
        assert_fails(blocks[0].1.weight().tensor().sum(), &["outside the run of its unit"]);
        let mut run = accelerator.prepare(parameters, Sgd::new(1e-6), Loader::new(vec![0, 1], 2)).unwrap();
        let batch = run.next_batch().unwrap().unwrap();
        run.step(&batch, |pass, ids| run_blocks(pass, &blocks, wide_input(pass, ids[0])?)).unwrap();
        run.save(scratch()).unwrap();
        let (peak, whole) = (accelerator.device().simulation_counts().unwrap().peak_memory, BLOCKS * 2051 * 2051 * 4);
        assert!((peak as usize) < whole / 2, "{peak} of {whole}");
        let saved = hasten::WeightFiles::open([scratch().join("model.safetensors")]).unwrap();
        assert_eq!((saved.names().count(), saved.get("9.weight").unwrap().dtype()), (2 * BLOCKS, DType::F32));
    });
}

#[test]
fn a_loop_of_ones_own_may_give_the_processes_unequal_work() {
    in_jobs(&["2"], |settings| {
        let train = |accelerator: &Accelerator, ids: &[usize]| {
            let net = Net::new(accelerator, false);
            let mut run =
                accelerator.prepare(net.parameters.clone(), AdamW::new(0.01), Loader::new(vec![0], 1)).unwrap();
            for id in ids {
                run.backward(|pass| net.loss(pass, &[*id])).unwrap();
            }
            run.update().unwrap().grad_norm
        };
        for shares in [[&[0, 1, 2, 3, 5][..], &[6, 7, 8]], [&[], &[2]]] {
            let found = train(&join(&settings, |_| {}), shares[settings.ranks.rank]);
            assert!(distance(&[found], &[train(&alone(&settings), &shares.concat())]) < 1e-6);
        }
    });
}

#[test]
fn processes_that_differ_are_refused_and_copies_start_from_rank_0s() {
    in_jobs(&["2"], |settings| {
        let rank = settings.ranks.rank;
        let accelerator = join(&settings, |_| {});
        let net = Net::new(&accelerator, false);
        let before = net.weights();
        net.blocks[0].1.weight().tensor().detach().and_then(|weight| weight.scale_(1.0 + rank as f64)).unwrap();
        let prepare =
            |examples| accelerator.prepare(net.parameters.clone(), Sgd::new(0.1), Loader::new(vec![0; examples], 1));
        assert_fails(prepare(3 + rank), &["from 3 examples", "from 4 examples"]);
        prepare(3).unwrap();
        assert_eq!(weights(&net.parameters), before);

        let mut unlike = settings.clone();
        unlike.seed = rank as u64;
        assert_fails(Accelerator::new(unlike), &["seed 0", "seed 1"]);
        let split = join(&settings, |it| it.tensor_parallel = 2);
        assert_fails(
            split.prepare(Net::new(&split, false).parameters, Sgd::new(0.1), Loader::new(vec![0], 1)),
            &["split layers"],
        );
    });
}

#[test]
fn on_a_vendors_backend_each_unit_travels_as_one_message() {
    in_jobs(&["2 HASTEN_DEVICE=cuda HASTEN_SIMULATE=1"], |settings| {
        let accelerator = join(&settings, |it| it.sharding = Sharding::Full);
        // The collectives of the start of a run, and those of a step.
        let collectives = |units: usize, width: usize| {
            let builder = accelerator.builder();
            let block = |index: usize| {
                let (unit, builder) = builder.child(index).start_unit();
                (unit, Linear::new(&builder, width, width, true).unwrap())
            };
            let blocks: Vec<_> = (0..units).map(block).collect();
            let count = || accelerator.group().collectives_started();
            let at_first = count();
            let mut run =
                accelerator.prepare(builder.parameters(), Sgd::new(0.1), Loader::new(vec![(); 2], 2)).unwrap();
            let at_start = count();
            let loss = |pass: &hasten::Pass, _: &[()]| {
                let mut state = Tensor::full(&[1, width], 1.0, DType::F32, pass.device())?;
                for (unit, layer) in blocks.clone() {
                    state =
                        pass.around(&unit, &[state], move |_, inputs| Ok(vec![layer.forward(&inputs[0])?]))?.remove(0);
                }
                Ok(Loss::new(state.sum()?, 1))
            };
            run.step(&[()], loss).unwrap();
            [at_start - at_first, count() - at_start]
        };
        let [at_start, two_small] = collectives(2, 4);
        // Each of these would be two of Gloo's messages.
        assert_eq!(collectives(2, 2100)[1], two_small);
        // Two gathers and a reduce-scatter.
        assert_eq!(collectives(3, 4)[1], two_small + 3);
        // The processes compare their plans, and then make each kind of collective, before any rehearsal.
        assert!(at_start > 3);
    });
}

#[test]
fn ranks_with_unlike_models_are_told_the_parameter() {
    in_jobs(&["2"], |settings| {
        let rank = settings.ranks.rank;
        let accelerator = join(&settings, |_| {});
        let builder = accelerator.builder();
        builder.parameter("same", &[2], Init::Constant(1.0)).unwrap();
        builder.parameter("unlike", &[3 + rank], Init::Constant(1.0)).unwrap();
        let run = accelerator.prepare(builder.parameters(), Sgd::new(0.1), Loader::new(vec![0, 1], 2));
        assert_fails(
            run,
            &["rank 1 has unlike (float32 [4], trained), where rank 0 has unlike (float32 [3], trained)"],
        );
    });
}

/// Its gradient is in no bucket, and so must not be waited for as a late one.
#[test]
fn a_parameter_without_elements_does_not_keep_a_step_from_ending() {
    in_jobs(&["2"], |settings| {
        let accelerator = join(&settings, |_| {});
        let builder = accelerator.builder();
        let weight = builder.parameter("weight", &[1], Init::Constant(1.0)).unwrap().tensor();
        let empty = builder.parameter("empty", &[0], Init::Constant(1.0)).unwrap().tensor();
        let mut run = accelerator.prepare(builder.parameters(), Sgd::new(0.25), Loader::new(vec![0, 1], 2)).unwrap();
        let batch = run.next_batch().unwrap().unwrap();
        run.step(&batch, |_, _| Ok(Loss::new(weight.sum()?.add(&empty.sum()?)?, 1))).unwrap();
        assert_eq!(weight.to_vec::<f32>().unwrap(), [0.75]);
    });
}
