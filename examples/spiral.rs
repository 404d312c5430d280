//! Trains a small model of your own to tell two spirals apart: `cargo run --release --example spiral`.

use std::io::{Write, stdout};

use hasten::layers::Linear;
use hasten::{Accelerator, AdamW, Builder, Decay, Loader, Loss, Pass, Result, Schedule, Tensor};

type Point = ([f32; 2], i64);

struct Classifier([Linear; 3]);

impl Classifier {
    fn new(builder: &Builder) -> Result<Self> {
        let layer = |name, inputs, outputs| Linear::new(&builder.child(name), inputs, outputs, true);
        Ok(Self([layer("input", 2, 64)?, layer("hidden", 64, 64)?, layer("output", 64, 2)?]))
    }

    fn loss(&self, pass: &Pass, points: &[Point]) -> Result<Loss> {
        let (places, classes): (Vec<_>, Vec<_>) = points.iter().copied().unzip();
        let places = Tensor::from_slice(places.as_flattened(), &[points.len(), 2], pass.device())?;
        let classes = Tensor::from_slice(&classes, &[points.len()], pass.device())?;
        let [input, hidden, output] = &self.0;
        let logits = output.forward(&hidden.forward(&input.forward(&places)?.relu()?)?.relu()?)?;
        Ok(Loss::new(logits.cross_entropy_sum(&classes)?, points.len()))
    }
}

fn point(index: i64) -> Point {
    let (class, angle) = (index % 2, 1.0 + index as f32 / 64.0);
    let radius = if class == 0 { angle } else { -angle } / 4.0;
    ([radius * angle.cos(), radius * angle.sin()], class)
}

fn main() -> Result<()> {
    let accelerator = Accelerator::from_env()?;
    let builder = accelerator.builder();
    let model = Classifier::new(&builder)?;
    let loader = Loader::new((0..512).map(point).collect::<Vec<_>>(), 64).epochs(50);

    let mut run = accelerator.prepare(builder.parameters(), AdamW::new(1e-2), loader)?;
    run.set_schedule(Schedule::new(Decay::Cosine, 10));
    while let Some(batch) = run.next_batch()? {
        let step = run.step(&batch, |pass, points| model.loss(pass, points))?;
        if step.number % 50 == 0 {
            writeln!(stdout(), "step {}: loss {:.4}", step.number, step.loss)?;
        }
    }
    run.save("out/spiral")
}
