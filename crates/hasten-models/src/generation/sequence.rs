//! A sequence that is being generated.

/// The decoder's prompt, and the tokens generated after it so far.
#[derive(Clone)]
pub(super) struct Sequence {
    pub(super) tokens: Vec<u32>,
    pub(super) prompt_len: usize,
    /// The number that was asked for, or fewer where the model would run out of positions.
    pub(super) max_new_tokens: usize,
}

impl Sequence {
    pub(super) fn new_tokens(&self) -> &[u32] {
        &self.tokens[self.prompt_len..]
    }

    pub(super) fn is_finished(&self, eos_token_ids: &[u32]) -> bool {
        let new_tokens = self.new_tokens();
        new_tokens.len() >= self.max_new_tokens || new_tokens.last().is_some_and(|last| eos_token_ids.contains(last))
    }
}
