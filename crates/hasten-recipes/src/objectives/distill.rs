//! Distillation: at each trained token of the data, the student learns a teacher's whole distribution.

use hasten::ops::Distillation;
use hasten::{Loss, Pass, Result, Run, refuse};
use hasten_models::Pretrained;

use super::{Context, Kind, LANGUAGE_MODELS, Needs, Objective, Setup};
use crate::data::{Data, Item, Items, RecordKind, sequences_of, shortened};
use crate::frozen_model::FrozenModel;

pub(super) const KIND: Kind = Kind {
    name: "distill",
    title: "distillation",
    tasks: LANGUAGE_MODELS,
    records: RecordKind::Answers,
    options: &["teacher", "temperature", "kd_ratio"],
    infer: |clues| clues.flags.teacher.as_ref().map(|_| "--teacher is given".to_owned()),
    turns_dropout_off: false,
    batch_size: None,
    learning_rates: None,
    new,
};

struct Distill {
    teacher: FrozenModel,
    distillation: Distillation,
}

fn new(setup: &Setup) -> Result<Box<dyn Objective>> {
    let flags = &setup.flags.objective;
    let Some(name) = &flags.teacher else { refuse!("distillation needs a --teacher MODEL.") };
    let teacher = FrozenModel::open(setup, "--teacher", name)?;
    check_is_teacher_for(&teacher.pretrained, setup.pretrained)?;
    let distillation =
        Distillation { temperature: flags.temperature.unwrap_or(1.0), kd_ratio: flags.kd_ratio.unwrap_or(1.0) };
    Ok(Box::new(Distill { teacher, distillation }))
}

/// The teacher reads the student's ids, so each must be the same token to both. It may have further ones after those.
fn check_is_teacher_for(teacher: &Pretrained, student: &Pretrained) -> Result<()> {
    const REMEDY: &str = "Choose a --teacher of the student's own family";
    if teacher.task() != student.task() {
        refuse!("the teacher's task is {}, and the student's is {}. {REMEDY}.", teacher.task(), student.task());
    }
    let ids = student.tokenizer().num_ids().min(student.vocab_size());
    let spelling = |model: &Pretrained, id: usize| match model.tokenizer().token(id as u32) {
        Some(token) if id < model.vocab_size() => format!("{:?}", shortened(&token)),
        _ => "nothing".to_owned(),
    };
    if let Some(id) = (0..ids).find(|id| spelling(teacher, *id) != spelling(student, *id)) {
        refuse!(
            "the teacher and the student have different vocabularies: token {id} is {} to the teacher, which has {}, and \
             {} to the student, which has {}. {REMEDY}, or fine-tune on answers that the teacher has generated.",
            spelling(teacher, id),
            teacher.tokenizer().num_ids(),
            spelling(student, id),
            student.tokenizer().num_ids()
        );
    }
    Ok(())
}

impl Objective for Distill {
    fn settings(&self) -> Vec<(&'static str, String)> {
        vec![
            ("teacher", self.teacher.public_name().to_owned()),
            ("temperature", self.distillation.temperature.to_string()),
            ("KD ratio", self.distillation.kd_ratio.to_string()),
        ]
    }

    fn check_data(&self, data: &Data) -> Result<()> {
        let longest = data.longest()?.sequences.swap_remove(0);
        let teacher = &self.teacher.pretrained;
        let tokens = if teacher.is_encoder_decoder() {
            longest.source.len().max(longest.target.len())
        } else {
            longest.tokens()
        };
        if let Some(limit) = teacher.length_limit()
            && tokens > limit
        {
            refuse!(
                "an example has {tokens} tokens, and the teacher has positions for {limit}. Pass --max-length {limit}."
            );
        }
        Ok(())
    }

    fn needs(&self) -> Needs {
        Needs { frozen_models: vec![self.teacher.size], ..Needs::default() }
    }

    fn attach_to(&self, context: &Context, run: &mut Run<Items>) -> Result<()> {
        self.teacher.load(context.accelerator)?;
        run.identify("teacher's weights", self.teacher.pretrained.fingerprint()?);
        Ok(())
    }

    fn loss(&self, context: &Context, pass: &Pass, items: &[Item]) -> Result<Loss> {
        let examples = sequences_of(items);
        let teacher = self.teacher.model()?;
        let taught = context.accelerator.evaluate(|pass| teacher.predict(pass, &examples))?;
        let predictions = context.model.predict(pass, &examples)?;
        let sums = predictions.distill(&taught, self.distillation)?;
        let tokens = predictions.count();
        Ok(Loss::new(sums.loss, tokens).with_metric("kl", sums.divergence, tokens).with_metric(
            "cross_entropy",
            sums.cross_entropy,
            tokens,
        ))
    }
}
