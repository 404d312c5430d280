//! The checkpoints that `tests/python/make_families.py` writes.

/// The decoders that tensor parallelism can split between two ranks.
pub(crate) const DENSE: [&str; 13] = [
    "gemma",
    "gemma2",
    "gemma3-text",
    "gemma3",
    "gemma4",
    "phi3",
    "granite",
    "granite4",
    "smollm3",
    "olmo3",
    "ministral",
    "ministral3",
    "mistral3",
];
pub(crate) const MIXTURES: [&str; 5] = ["mixtral", "qwen3-moe", "gpt-oss", "gemma4-text", "qwen3.5-moe"];
pub(crate) const OTHERS: [&str; 3] = ["qwen3.5", "lfm2", "modernbert"];

pub(crate) fn all() -> Vec<&'static str> {
    [&DENSE[..], &MIXTURES, &OTHERS].concat()
}
