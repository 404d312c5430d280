//! A sequence that is being generated.

/// One prompt of a call.
pub(super) struct Request<'a> {
    pub(super) position: usize,
    /// What the encoder reads, if there is one.
    pub(super) source: Option<&'a [u32]>,
    /// What the decoder begins with: the prompt itself, or the start token if an encoder reads that.
    pub(super) start: Sequence,
}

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

    pub(super) fn last_token(&self) -> u32 {
        self.tokens[self.tokens.len() - 1]
    }

    pub(super) fn is_finished(&self, eos_token_ids: &[u32]) -> bool {
        let new_tokens = self.new_tokens();
        new_tokens.len() >= self.max_new_tokens || new_tokens.last().is_some_and(|last| eos_token_ids.contains(last))
    }
}
