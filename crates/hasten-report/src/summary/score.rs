//! A score before and after training, and how it reads.

/// The key of each score that we know, its usual spelling, and whether more is better.
const KNOWN: [(&str, &str, bool); 14] = [
    ("loss", "Loss", false),
    ("perplexity", "Perplexity", false),
    ("mse", "MSE", false),
    ("bleu", "BLEU", true),
    ("chrf", "chrF", true),
    ("accuracy", "Accuracy", true),
    ("f1", "F1", true),
    ("micro_f1", "Micro F1", true),
    ("macro_f1", "Macro F1", true),
    ("exact_match", "Exact match", true),
    ("pearson", "Pearson", true),
    ("reward", "Reward", true),
    ("reward_accuracy", "Reward accuracy", true),
    ("reward_margin", "Reward margin", true),
];

/// One measure on held-out data.
#[derive(Clone, Debug, Default)]
pub struct Score {
    /// Such as `loss` or `bleu`. A change in a well-known score is marked as better or worse.
    pub name: String,
    /// Before training, if that was measured.
    pub before: Option<f64>,
    /// After training.
    pub after: f64,
}

impl Score {
    pub(super) fn label(&self) -> &str {
        self.known().map_or(&self.name, |(_, label, _)| label)
    }

    /// `better` or `worse`, if we can tell.
    pub(super) fn verdict(&self) -> Option<&'static str> {
        let before = self.before?;
        let (.., more_is_better) = self.known()?;
        if figure(before) == figure(self.after) {
            return None;
        }
        let order = self.after.partial_cmp(&before)?;
        Some(if order.is_gt() == more_is_better { "better" } else { "worse" })
    }

    fn known(&self) -> Option<(&'static str, &'static str, bool)> {
        KNOWN.into_iter().find(|(key, ..)| key.eq_ignore_ascii_case(&self.name))
    }
}

/// About four digits.
pub(super) fn figure(value: f64) -> String {
    match value.abs() {
        ..10.0 => format!("{value:.3}"),
        10.0..1e3 => format!("{value:.2}"),
        1e3..1e6 => format!("{value:.0}"),
        size if size.is_finite() => format!("{value:.2e}"),
        _ => "n/a".into(),
    }
}
