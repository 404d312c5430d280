//! What a finished run says about itself.

mod axis;
mod card;
mod curves;
mod escape;
mod page;
mod plot;
mod score;
mod usage;

pub use score::Score;

/// What the model card and the report are made from.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// A name on the Hub, or a folder.
    pub base_model: String,
    /// Whether `base_model` is a name on the Hub.
    pub base_is_on_hub: bool,
    /// `seq2seq`, `causal` or `classify`.
    pub task: String,
    /// Whether the output is a LoRA adapter and not a whole model.
    pub is_adapter: bool,
    /// The training data's name or path.
    pub data: String,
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
    /// Shown in the report, and never in the card.
    pub samples: Vec<Sample>,
}

/// A held-out example and what the model made of it.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    /// What the model was given.
    pub input: String,
    /// What the data says should follow.
    pub expected: String,
    /// The output before training, if that was measured.
    pub before: Option<String>,
    /// The output after training.
    pub after: String,
}

impl Summary {
    /// A `README.md` for the Hub, tagged `hasten`. As it may be published, it has no samples and cuts paths short.
    pub fn model_card(&self) -> String {
        card::render(self)
    }

    /// A page that needs no other file, with plots of the lines in `metrics`. Lines that cannot be read are left out.
    pub fn html(&self, metrics: impl std::io::BufRead) -> String {
        page::render(self, &curves::Curves::read(metrics))
    }

    /// The base model's name, without the folders that lead to a local one.
    fn base_name(&self) -> &str {
        if self.base_is_on_hub { &self.base_model } else { file_name(&self.base_model) }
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
        ];
        let facts = self.facts.iter().map(|(name, value)| (name.as_str(), value.clone()));
        usage.into_iter().filter_map(|(name, value)| Some((name, value?))).chain(facts).collect()
    }
}

fn file_name(path: &str) -> &str {
    std::path::Path::new(path).file_name().and_then(|name| name.to_str()).unwrap_or(path)
}
