//! How the work is split changes no gradient, and a run follows PyTorch's.

use hasten::{AdamW, Decay, Optimizer, Schedule};
use hasten_models::Lora;

use super::*;

#[test]
fn micro_batches_of_one_and_three_give_the_gradients_of_the_whole_batch() {
    for name in CHECKPOINTS {
        let model = Folder::of(name).load().unwrap();
        let (whole_loss, whole) = gradients(&accelerator(), &model, 8);
        for size in [1, 3] {
            let (loss, parts) = gradients(&accelerator(), &model, size);
            assert!((loss - whole_loss).abs() < 1e-5, "{name}: {loss} is not {whole_loss}");
            for (parameter, gradient) in &parts {
                assert_close(gradient, &whole[parameter], 2e-5, &format!("{name}, {parameter}, parts of {size}"));
            }
        }
    }
}

#[test]
fn activation_checkpointing_gives_the_same_gradients_with_dropout_on() {
    let mut settings = settings();
    settings.activation_checkpointing = true;
    let recomputing = Accelerator::new(settings).unwrap();
    for name in CHECKPOINTS {
        let model = Folder::of(name).load_with(&with_dropout(0.2)).unwrap();
        let (kept_loss, kept) = gradients(&accelerator(), &model, 3);
        let (loss, recomputed) = gradients(&recomputing, &model, 3);
        assert!((loss - kept_loss).abs() < 1e-6, "{name}: {loss} is not {kept_loss}");
        assert!((loss - expected(name).get("loss").unwrap().item().unwrap()).abs() > 1e-4, "{name} dropped nothing");
        for (parameter, gradient) in &recomputed {
            assert_close(gradient, &kept[parameter], 1e-5, &format!("{name}, {parameter}"));
        }
    }
}

/// Checks each step's loss, gradient norm and rate against the run in `make_fixtures.py`.
fn follow(name: &str, optimizer: impl Into<Optimizer>, decay: Decay) -> Model {
    let model = Folder::of("smollm2").load().unwrap();
    let loader = Loader::new(examples(), 3).shuffle(false).max_steps(20).micro_batch_size(2);
    let mut run = accelerator().prepare(model.parameters().clone(), optimizer, loader).unwrap();
    run.set_schedule(Schedule::new(decay, 3));
    run.set_max_grad_norm(Some(3.0)).unwrap();
    let steps = values(&expected(name).get("steps").unwrap());
    let clipped = steps.chunks(3).filter(|step| step[1] > 3.0).count();
    assert!((1..20).contains(&clipped), "some steps should clip and some not, and {clipped} do");
    for theirs in steps.chunks(3) {
        let batch = run.next_batch().unwrap().unwrap();
        let step = run.step(&batch, |pass, part| model.loss(pass, part)).unwrap();
        for (ours, theirs) in [step.loss, step.grad_norm, step.lr].into_iter().zip(theirs) {
            assert!((ours as f32 - theirs).abs() <= 1e-4 * theirs, "{step:?}: {ours} is not {theirs}");
        }
    }
    assert!(run.next_batch().unwrap().is_none());
    model
}

#[test]
fn adamw_follows_pytorch() {
    follow("adamw", AdamW::new(0.01).betas(0.8, 0.95).epsilon(1e-6).weight_decay(0.1), Decay::Cosine);
}

#[test]
fn sgd_ends_on_pytorchs_weights() {
    let trained = follow("sgd", Sgd::new(0.05).momentum(0.9).weight_decay(0.01), Decay::Linear);
    let start = Folder::of("smollm2").load().unwrap();
    let theirs = expected("sgd");
    for (end, start) in trained.parameters().all().zip(start.parameters().all()) {
        let update = |end: &Tensor| values(&end.sub(&start.tensor()).unwrap());
        assert_close(&update(&end.tensor()), &update(&theirs.get(end.name()).unwrap()), 1e-3, end.name());
    }
}

#[test]
fn a_new_adapter_changes_nothing_and_is_all_that_trains() {
    let mut options = with_dropout(0.0);
    options.lora = Some(Lora::new(2));
    let model = Folder::of("qwen2").load_with(&options).unwrap();
    assert_close(&logits(&model), &values(&expected("qwen2").get("logits").unwrap()), 1e-4, "logits");
    assert!(model.parameters().trainable().all(|parameter| parameter.name().contains(".lora_")));
    assert_eq!(model.parameters().trainable().count(), 2 * 7 * 2);
}
