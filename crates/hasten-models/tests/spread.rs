//! Each architecture, spread over two simulated cards, host memory and disk. A process has one accelerator, so this is
//! a program of its own.

use std::path::Path;

use hasten::dispatch::{Budgets, DeviceMap, Place, Room, Strategy};
use hasten::{Accelerator, DeviceKind, Precision, Settings, Simulation};
use hasten_models::{Example, Hub, Label, LoadOptions, Model, Pretrained};

const PLACES: [Place; 4] = [Place::Device(1), Place::Disk, Place::Cpu, Place::Device(0)];

/// The logits and the loss, and what a beam search gives.
fn outputs(accelerator: &Accelerator, pretrained: &Pretrained, model: &Model) -> (Vec<f32>, Vec<Vec<u32>>) {
    let texts = [[vec![5, 6, 7, 8, 9], vec![10, 11]], [vec![12], vec![13, 14, 15]]];
    let prompts = texts.clone().map(|[source, _]| source);
    let examples = texts.map(|[source, target]| {
        if pretrained.task() == hasten_models::Task::Classify {
            Example::labelled(source, target, Label::Class(1))
        } else {
            Example::new(source, target)
        }
    });
    let outcome = accelerator.evaluate(|pass| {
        let numbers = [model.logits(pass, &examples)?.to_vec()?, model.loss(pass, &examples)?.sum.to_vec()?].concat();
        if pretrained.task() == hasten_models::Task::Classify {
            return Ok((numbers, Vec::new()));
        }
        let mut search = pretrained.generation()?;
        search.num_beams = 2;
        search.max_new_tokens = 4;
        Ok((numbers, model.generate(pass, &prompts, &search, |_, _| Ok(()))?))
    });
    outcome.unwrap()
}

#[test]
fn every_part_gives_the_same_logits_in_every_place() {
    let mut settings = Settings::default();
    settings.device = Some(DeviceKind::Xpu);
    settings.simulation = Some(Simulation::default());
    settings.precision = Some(Precision::Fp32);
    let accelerator = Accelerator::new(settings).unwrap();
    std::env::set_current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures")).unwrap();
    for name in
        ["t5", "llama3", "mistral", "smollm2-lora", "bart", "nllb", "gpt2", "bert", "gemma4", "gpt-oss", "qwen3.5-moe"]
    {
        let pretrained = Pretrained::open(&Hub::from_env().unwrap(), name).unwrap();
        let mut options = LoadOptions::default();
        options.frozen = true;
        let whole = pretrained.load(&accelerator, &options).unwrap();
        let units = whole.parameters().units();
        let expected = outputs(&accelerator, &pretrained, &whole);
        for turn in 0..PLACES.len() {
            let places = PLACES.into_iter().cycle().skip(turn);
            let map =
                Strategy::Explicit(DeviceMap(units.iter().map(|unit| unit.name().to_owned()).zip(places).collect()));
            let budgets = accelerator.budgets(&Budgets::new()).unwrap();
            options.places =
                Some(pretrained.place(&accelerator, &options, &budgets, Room::default(), &map).unwrap().map);
            let spread = pretrained.load(&accelerator, &options).unwrap();
            let (numbers, texts) = outputs(&accelerator, &pretrained, &spread);
            assert!(
                numbers.iter().zip(&expected.0).all(|(ours, whole)| (ours - whole).abs() < 1e-5),
                "{name}: {map:?}"
            );
            assert_eq!((numbers.len(), &texts), (expected.0.len(), &expected.1), "{name}: {map:?}");
        }
    }
}
