//! Scores of a model's outputs against the expected ones. What the longer of two lists has in excess is ignored.

mod bleu;
mod chrf;
mod classes;
mod classes_as_json;
mod classes_as_text;
mod labels;
mod ngrams;
mod script;
mod tokenizers;

pub use bleu::{bleu, bleu_with};
pub use chrf::chrf;
pub use classes::{ClassScore, ClassScores, Confusion};
pub use labels::{accuracy, exact_match, macro_f1, pearson};
pub use tokenizers::BleuTokenizer;
