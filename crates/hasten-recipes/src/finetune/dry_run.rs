//! `--dry-run`: what a run would train on and need, without reading a weight.

use std::ops::Range;

use hasten::{Dataset, Error, Result, refuse};
use hasten_models::{Example, Label, Labels, Pretrained, hub_error};

use super::announce::{self, say};
use super::batching::{MicroBatches, ScoringBatches, StepSize, activation_room};
use super::mesh_plan::MeshPlan;
use super::mesh_search::suggest;
use super::plan::TrainingPlan;
use super::report::{DryRun, Report, Tokens};
use crate::classification::label_as_text;
use crate::data::{Data, Survey};

pub(super) fn dry_run(plan: TrainingPlan, data: &Data) -> Result<Report> {
    let has_mesh = plan.accelerator.mesh().processes() > 1;
    if has_mesh {
        check_mesh_fits(&plan, &data.survey)?;
    }
    let micro_batches = MicroBatches::choose(&plan, &data.survey)?;
    // A real run on a card tries the longest example, where a dry one has only the estimate.
    plan.estimate.check_fits(micro_batches.step.largest.longest)?;
    let mesh = if has_mesh { Some(MeshPlan::announce(&plan, micro_batches.step)?) } else { None };
    if let Some(budgets) = &plan.budgets {
        let room = activation_room(&plan, &micro_batches, &ScoringBatches::choose(&plan)?);
        let strategy = plan.flags.places.strategy();
        let blueprint = plan.pretrained.blueprint();
        let mut options = plan.load_options.clone();
        options.quantization = plan.pretrained.quantization(&options);
        let placement = blueprint.place(&plan.accelerator, &options, budgets, room, &strategy)?;
        announce::device_map(&placement, &plan.load_options);
    }

    let sequences = data.items.example(0)?.sequences;
    let shown = sequences.iter().map(|sequence| show_example(&plan.pretrained, sequence, data.labels()));
    let example = shown.collect::<Result<Vec<_>>>()?.join("\nis preferred to\n");
    say(format_args!("The first example, with what is trained between ⟦ and ⟧:\n{example}"));
    let first_record = data.first_record()?.iter().map(Tokens::of).collect();
    let dry_run = DryRun { memory: micro_batches.memory, mesh, example, first_record };
    Ok(Report { dry_run: Some(dry_run), ..plan.report })
}

/// Refuses a mesh that does not fit, with its plan for one example at a time and a mesh that does.
fn check_mesh_fits(plan: &TrainingPlan, survey: &Survey) -> Result<()> {
    let smallest = StepSize::with_budget(plan, &plan.estimate, survey, 1);
    match plan.estimate.check_fits(smallest.largest.longest) {
        Err(Error::Refused(problem)) => {
            MeshPlan::announce(plan, smallest)?;
            refuse!("{problem}\n{}", suggest(plan, survey))
        }
        outcome => outcome,
    }
}

/// An example as the model sees it, with what is trained between ⟦ and ⟧.
fn show_example(model: &Pretrained, example: &Example, labels: Option<&Labels>) -> Result<String> {
    let Example { source, target, untrained, label, .. } = example;
    if let Some((label, labels)) = label.as_ref().zip(labels) {
        let label = if let Label::Value(value) = label { value.to_string() } else { label_as_text(labels, label) };
        return Ok(format!("{} → ⟦{label}⟧", decode(model, &[&source[..], target].concat())?));
    }

    let mut shown = decode(model, source)?;
    let mut ids = Vec::new();
    if model.is_encoder_decoder() {
        shown.push_str(" → ");
    } else {
        ids.extend(source.last());
    }
    let offset = ids.len();
    ids.extend(target);

    let end_of_target = target.len()..target.len();
    let mut start = 0;
    for masked in untrained.iter().chain([&end_of_target]) {
        if start < masked.start {
            let trained_text = decode_span(model, &ids, offset + start..offset + masked.start)?;
            let masked_text = decode_span(model, &ids, offset + masked.start..offset + masked.end)?;
            shown.extend(["⟦", &trained_text, "⟧", &masked_text]);
        }
        start = masked.end;
    }
    Ok(shown)
}

/// Decodes a span after the token before it. By itself, a span would lose the space that it starts with.
fn decode_span(model: &Pretrained, ids: &[u32], span: Range<usize>) -> Result<String> {
    let context_start = span.start.saturating_sub(1);
    let with_context = decode(model, &ids[context_start..span.end])?;
    let context = decode(model, &ids[context_start..span.start])?;
    match with_context.strip_prefix(&context) {
        Some(text) => Ok(text.to_owned()),
        None => decode(model, &ids[span]),
    }
}

/// Keeps the special tokens.
fn decode(model: &Pretrained, ids: &[u32]) -> Result<String> {
    model.tokenizer().decode(ids, false).map_err(hub_error)
}
