//! What a step promises: exact accumulation, a seeded order, and no harm from a failure.

use std::cell::RefCell;
use std::rc::Rc;

use hasten::{
    AdamW, Checkpoints, DType, Dataset, Device, Error, Init, Loader, Loss, Parameter, Result, Run, Sgd, WeightFiles,
    refuse,
};

use super::*;

/// An example is some numbers, and the model is their mean.
type Numbers = Vec<f32>;

fn squared_errors(mean: &Parameter, examples: &[Numbers]) -> Result<Loss> {
    let numbers = examples.concat();
    let errors = Tensor::from_slice(&numbers, &[numbers.len()], Device::CPU)?.sub(&mean.tensor())?;
    Ok(Loss::new(errors.square()?.sum()?, numbers.len()))
}

fn start(loader: Loader<Vec<Numbers>>) -> (Parameter, Run<Vec<Numbers>>) {
    let builder = accelerator().builder();
    let mean = builder.parameter("mean", &[1], Init::Constant(0.0)).unwrap();
    (mean, accelerator().prepare(builder.parameters(), Sgd::new(0.5), loader).unwrap())
}

#[test]
fn each_term_weighs_the_same_however_the_batch_is_cut() {
    let batch = vec![vec![10.0], vec![1.0, 2.0, 3.0], vec![], vec![4.0]];
    let loader = || Loader::new(batch.clone(), 4);
    for (loader, parts) in [(loader(), 1), (loader().micro_batch_size(1), 4), (loader().token_budget(4, Vec::len), 2)] {
        let (mean, mut run) = start(loader);
        let mut calls = 0;
        let step = run.step(&batch, |_, part| {
            calls += 1;
            squared_errors(&mean, part)
        });
        let step = step.unwrap();
        assert_eq!((calls, step.number, step.count, step.loss, step.grad_norm), (parts, 1, 5, 26.0, 8.0));
        assert_eq!(values(&mean.tensor()), [4.0]);
    }
}

#[test]
fn clipping_bounds_the_update_and_reports_the_norm_before() {
    let (mean, mut run) = start(Loader::new(vec![vec![4.0]], 1));
    run.set_max_grad_norm(Some(2.0)).unwrap();
    let step = run.step(&[vec![4.0]], |_, part| squared_errors(&mean, part)).unwrap();
    assert_close(&[step.grad_norm as f32, values(&mean.tensor())[0]], &[8.0, 1.0], "norm and weight");
}

#[test]
fn a_failed_step_leaves_no_trace() {
    let (mean, mut run) = start(Loader::new(vec![vec![0.0]], 2).micro_batch_size(1));
    let error = run.step(&[vec![7.0], vec![f32::NAN]], |_, part| squared_errors(&mean, part)).unwrap_err();
    assert!(matches!(error, Error::NotFinite { quantity: "loss", step: 1, .. }), "{error}");
    let fails_late = |_: &_, part: &[Numbers]| match part[0].len() {
        0 => refuse!("the user's own failure"),
        _ => squared_errors(&mean, part),
    };
    assert!(run.step(&[vec![7.0], vec![]], fails_late).is_err());

    let step = run.step(&[vec![3.0]], |_, part| squared_errors(&mean, part)).unwrap();
    assert_eq!((step.number, values(&mean.tensor())), (1, vec![3.0]));
}

#[test]
fn the_seed_alone_decides_the_order_and_each_epoch_holds_each_example_once() {
    let order = |seed, micro_batch_size| {
        let mut settings = settings();
        settings.seed = seed;
        let accelerator = Accelerator::new(settings).unwrap();
        let builder = accelerator.builder();
        builder.parameter("unused", &[1], Init::Constant(0.0)).unwrap();
        let loader = Loader::new((0..10).collect::<Vec<i32>>(), 4).epochs(2).micro_batch_size(micro_batch_size);
        let mut run = accelerator.prepare(builder.parameters(), Sgd::new(1.0), loader).unwrap();
        std::iter::from_fn(|| run.next_batch().unwrap()).collect::<Vec<_>>()
    };
    let batches = order(1, 4);
    assert_eq!(batches, order(1, 1));
    assert_ne!(batches, order(2, 4));
    assert_ne!(batches[..3], batches[3..]);
    assert_eq!(batches.iter().map(Vec::len).collect::<Vec<_>>(), [4, 4, 2, 4, 4, 2]);
    for mut epoch in batches.chunks(3).map(<[_]>::concat) {
        epoch.sort_unstable();
        assert_eq!(epoch, (0..10).collect::<Vec<_>>());
    }
}

#[test]
fn dropout_keeps_the_mean_differs_between_steps_and_is_off_in_evaluation() {
    let ones = Tensor::full(&[100_000], 1.0, DType::F32, Device::CPU).unwrap();
    let masks = || {
        let (mean, mut run) = start(Loader::new(vec![vec![0.0]], 1));
        let mut masks = Vec::new();
        for _ in 0..2 {
            let draw = |pass: &hasten::Pass, part: &[Numbers]| {
                masks.push(values(&pass.dropout(&ones, 0.2)?));
                squared_errors(&mean, part)
            };
            run.step(&[vec![1.0]], draw).unwrap();
        }
        masks
    };
    let drawn = masks();
    assert!(drawn == masks() && drawn[0] != drawn[1]);
    assert!(drawn[0].iter().all(|value| [0.0, 1.25].contains(value)));
    assert!((drawn[0].iter().sum::<f32>() / 1e5 - 1.0).abs() < 0.01);
    assert_eq!(values(&accelerator().evaluate(|pass| pass.dropout(&ones, 0.2)).unwrap()), values(&ones));
}

#[test]
fn saved_weights_load_into_a_new_model() {
    let folder = tempfile::tempdir().unwrap();
    let (mean, mut run) = start(Loader::new(vec![vec![0.0]], 1));
    run.step(&[vec![3.0]], |_, part| squared_errors(&mean, part)).unwrap();
    run.save(folder.path()).unwrap();
    let files = WeightFiles::open([folder.path().join("model.safetensors")]).unwrap();
    let builder = accelerator().builder().with_source(Some(Rc::new(files)));
    assert_eq!(values(&builder.parameter("mean", &[1], Init::Constant(0.0)).unwrap().tensor()), [3.0]);
}

#[test]
fn settings_that_cannot_train_are_refused() {
    let prepare = |trainable, optimizer: AdamW, loader| {
        let builder = accelerator().builder().trainable(trainable);
        builder.parameter("weight", &[1], Init::Constant(0.0)).unwrap();
        accelerator().prepare(builder.parameters(), optimizer, loader).err().unwrap().to_string()
    };
    let (adamw, loader) = (AdamW::new(0.1), || Loader::new(vec![1], 1));
    assert!(prepare(false, adamw, loader()).contains("no trainable parameter"));
    assert!(prepare(true, AdamW::new(f64::NAN), loader()).contains("learning rate"));
    assert!(prepare(true, adamw.betas(0.9, 1.0), loader()).contains("second beta"));
    assert!(prepare(true, adamw, Loader::new(vec![], 1)).contains("number of examples"));
    assert!(prepare(true, adamw, Loader::new(vec![1], 0)).contains("batch size"));
    assert!(prepare(true, adamw, loader().micro_batch_size(0)).contains("micro-batch"));
}

#[test]
fn a_parameter_loaded_from_a_strided_view_is_updated_in_every_element() {
    struct LeftHalf;
    impl hasten::WeightSource for LeftHalf {
        fn load(&self, _: &str, _: &[usize]) -> Result<Tensor> {
            Tensor::full(&[2, 4], 1.0, DType::F32, Device::CPU)?.narrow(1, 0, 2)
        }
    }
    let builder = accelerator().builder().with_source(Some(Rc::new(LeftHalf)));
    assert!(builder.parameter("misshapen", &[4], Init::Constant(0.0)).is_err());
    let weight = builder.parameter("weight", &[2, 2], Init::Constant(0.0)).unwrap();
    let mut run = accelerator().prepare(builder.parameters(), Sgd::new(0.5), Loader::new(vec![()], 1)).unwrap();
    run.step(&[()], |_, _| Ok(Loss::new(weight.tensor().sum()?, 1))).unwrap();
    assert_eq!(values(&weight.tensor()), [0.5; 4]);
}

/// Notes which examples are asked for. The third cannot be read.
struct Watched(Rc<RefCell<Vec<usize>>>);

impl Dataset for Watched {
    type Example = Numbers;

    fn count(&self) -> usize {
        3
    }

    fn example(&self, index: usize) -> Result<Numbers> {
        self.0.borrow_mut().push(index);
        if index == 2 {
            refuse!("unreadable");
        }
        Ok(vec![index as f32])
    }
}

#[test]
fn a_prefetched_batch_is_made_in_the_step_before_and_its_failure_waits_for_its_own() {
    let asked = Rc::new(RefCell::new(Vec::new()));
    let builder = accelerator().builder();
    let mean = builder.parameter("mean", &[1], Init::Constant(0.0)).unwrap();
    let loader = Loader::new(Watched(Rc::clone(&asked)), 1).shuffle(false).prefetch(true);
    let mut run = accelerator().prepare(builder.parameters(), Sgd::new(0.5), loader).unwrap();
    for step in 0..2 {
        let batch = run.next_batch().unwrap().unwrap();
        assert_eq!(batch, [[step as f32]]);
        run.step(&batch, |_, part| squared_errors(&mean, part)).unwrap();
        assert!(asked.borrow().iter().copied().eq(0..step + 2), "{asked:?}");
    }
    assert!(run.next_batch().unwrap_err().to_string().contains("unreadable"));
}

#[test]
#[cfg(target_os = "linux")]
fn a_checkpoint_in_the_background_holds_its_own_step_and_equals_one_that_was_waited_for() {
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [mut at_once, mut in_background] = folders.each_ref().map(|folder| Checkpoints::new(folder.path()));
    let builder = accelerator().builder();
    // Large enough that the next step changes the weights while the file is being written.
    let weight = builder.parameter("weight", &[4 << 20], Init::Constant(1.0)).unwrap().tensor();
    let mut run = accelerator().prepare(builder.parameters(), AdamW::new(0.1), Loader::new(vec![(); 9], 1)).unwrap();
    let step = |run: &mut Run<_>| run.step(&[()], |_, _| Ok(Loss::new(weight.square()?.sum()?, 1))).unwrap();

    step(&mut run);
    let expected = at_once.save(&run).unwrap();
    let pending = in_background.start_save(&run).unwrap();
    step(&mut run);
    let found = in_background.finish_save(pending).unwrap();
    for file in std::fs::read_dir(expected).unwrap().map(Result::unwrap) {
        assert!(std::fs::read(file.path()).unwrap() == std::fs::read(found.join(file.file_name())).unwrap());
    }

    // Whatever ends the run, a save that was started comes to its end.
    drop(in_background.start_save(&run).unwrap());
    assert_eq!(in_background.steps().unwrap(), [1, 2]);
    assert_eq!(in_background.resume(&mut run).unwrap(), Some(folders[1].path().join("step-2")));
}
