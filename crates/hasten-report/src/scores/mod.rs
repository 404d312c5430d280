//! Scores of a model's outputs against the expected ones. What the longer of two lists has in excess is ignored.

mod bleu;
mod chrf;
mod labels;
mod ngrams;
mod script;
mod tokenizers;

pub use bleu::{bleu, bleu_with};
pub use chrf::chrf;
pub use labels::{accuracy, macro_f1, pearson};
pub use tokenizers::BleuTokenizer;
