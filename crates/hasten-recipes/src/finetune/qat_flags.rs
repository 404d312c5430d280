//! The flags for quantisation-aware training.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgAction, Args};
use hasten::{Result, refuse};
use hasten_models::{Qat, QatScheme};

use super::announce::say;
use super::flags::whole;
use crate::objectives::Kind;

const HEADING: &str = "Quantisation-aware training";

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub(crate) struct QatFlags {
    /// Train with the linear layers rounded as they will be once the model is quantised to this
    #[arg(long, value_name = "SCHEME", value_parser = scheme_parser(), help_heading = HEADING)]
    qat: Option<QatScheme>,
    /// The weights that share a scale [default: 32]
    #[arg(long, value_name = "N", value_parser = whole::<2>, help_heading = HEADING)]
    qat_group_size: Option<usize>,
    /// Make this many updates before the rounding begins [default: 0]
    #[arg(long, value_name = "STEPS", value_parser = whole::<0>, help_heading = HEADING)]
    qat_after: Option<usize>,
    /// Round the head too [default: unless it is the embedding table, or with LoRA]
    #[arg(long, action = ArgAction::Set, help_heading = HEADING)]
    qat_head: Option<bool>,
}

impl QatFlags {
    pub(super) fn resolve(&self, kind: &Kind) -> Result<Option<Qat>> {
        let Some(scheme) = self.qat else {
            if self.qat_group_size.is_some() || self.qat_after.is_some() || self.qat_head.is_some() {
                refuse!("--qat-group-size, --qat-after and --qat-head need --qat. Add it, or leave them out.");
            }
            return Ok(None);
        };
        if !kind.is_supervised() {
            refuse!("--qat is for supervised training of a language model, and not for {}. Leave it out.", kind.title);
        }
        let mut qat = Qat::new(scheme);
        qat.group_size = self.qat_group_size.unwrap_or(qat.group_size);
        qat.head = self.qat_head;
        Ok(Some(qat))
    }

    /// The first step that is rounded, counting from 1.
    pub(super) fn first_step(&self) -> usize {
        self.qat_after.unwrap_or(0).saturating_add(1)
    }

    pub(super) fn announce(&self, qat: Option<Qat>, steps: usize) {
        let Some(qat) = qat else { return };
        let first_step = self.first_step();
        say(format_args!(
            "Quantisation-aware training: {qat}, from step {first_step}. The saved weights stay in floats"
        ));
        if first_step > steps {
            say("Warning: the run ends before --qat-after, so no update is rounded");
        }
    }
}

fn scheme_parser() -> impl TypedValueParser<Value = QatScheme> {
    let named = |name: String| QatScheme::ALL.into_iter().find(|it| it.name() == name).ok_or("there is no such scheme");
    PossibleValuesParser::new(QatScheme::ALL.map(QatScheme::name)).try_map(named)
}
