//! What a finished run says about itself.

mod axis;
mod card;
mod classes;
mod curves;
mod escape;
mod page;
mod plot;
mod score;
mod usage;

pub use score::Score;

use crate::scores::ClassScores;

/// What the model card and the report are made from. They may be published, so it holds no row and no path.
#[derive(Clone, Debug, Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct Summary {
    /// The base model's name on the Hub, or `None` for a local one.
    pub base_model: Option<String>,
    /// `seq2seq`, `causal` or `classify`.
    pub task: String,
    /// Whether the output is a LoRA adapter and not a whole model.
    pub is_adapter: bool,
    /// Whether the text model is wrapped with a vision or audio tower.
    pub has_towers: bool,
    /// Whether the folder has a `generation_config.json`.
    pub has_generation_config: bool,
    /// Whether conversations were written as `User:` and `Assistant:` lines.
    pub is_plain_chat: bool,
    /// The system prompt that conversations were given.
    pub system: Option<String>,
    /// The variables that the chat template was given, as a JSON object.
    pub chat_template_args: Option<String>,
    /// A classifier's classes, in order. One that gives a number has none.
    pub classes: Vec<String>,
    /// For a multi-label classifier, the probability from which it gives a label.
    pub threshold: Option<f64>,
    /// What was put before each input.
    pub prefix: Option<String>,
    /// The inputs' language code, for models that take one.
    pub source_language: Option<String>,
    /// The outputs' language code.
    pub target_language: Option<String>,
    /// Settings and counts, shown as a table of names and values.
    pub facts: Vec<(String, String)>,
    /// Scores on held-out data.
    pub scores: Vec<Score>,
    /// A classifier's scores for each class on that data, after training.
    pub class_scores: Option<ClassScores>,
}

impl Summary {
    /// A `README.md` for the Hub, tagged `hasten`.
    pub fn model_card(&self) -> String {
        card::render(self)
    }

    /// A page that needs no other file, with plots of the lines in `metrics`. Lines that cannot be read are left out.
    pub fn html(&self, metrics: impl std::io::BufRead) -> String {
        page::render(self, &curves::Curves::read(metrics))
    }

    fn title(&self) -> String {
        match &self.base_model {
            Some(base) => format!("{base}, fine-tuned"),
            None => "A fine-tuned model".to_owned(),
        }
    }

    fn purpose(&self) -> &'static str {
        match self.task.as_str() {
            "seq2seq" if self.target_language.is_some() => "translation",
            "seq2seq" => "text-to-text generation",
            "classify" => "text classification",
            _ => "text generation",
        }
    }

    /// The facts, after what a user of the model must know.
    fn details(&self) -> Vec<(&str, String)> {
        let usage = [
            ("Prefix", self.prefix.as_deref().filter(|prefix| !prefix.is_empty()).map(escape::quoted)),
            ("Source language", self.source_language.clone()),
            ("Target language", self.target_language.clone()),
            ("Threshold", self.threshold.map(|threshold| threshold.to_string())),
        ];
        let facts = self.facts.iter().map(|(name, value)| (name.as_str(), value.clone()));
        usage.into_iter().filter_map(|(name, value)| Some((name, value?))).chain(facts).collect()
    }
}
