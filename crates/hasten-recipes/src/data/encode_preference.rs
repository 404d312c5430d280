//! From preferences and rated answers to examples. Each answer is encoded as it would be for supervised training.

use super::conversation::Conversation;
use super::encode::{Encoded, Encoder};
use super::message::Role;
use super::record_kind::{BAD, GOOD};
use super::remarks::Remark;
use super::shape::Content;

impl Encoder<'_> {
    /// The chosen example and the rejected one, or neither.
    pub(super) fn preference(&self, sides: [Content; 2]) -> Result<Encoded, String> {
        let [mut chosen, mut rejected] = match sides {
            [Content::Text(chosen), Content::Text(rejected)] => self.continuations([&chosen, &rejected])?,
            [Content::Chat(mut chosen), Content::Chat(mut rejected)] => {
                let shared = chosen.untrain_shared_start(&mut rejected);
                if let Some(remark) = fault_of_conversations([&chosen, &rejected], shared) {
                    return Ok(Encoded { remarks: [remark].into(), ..Encoded::default() });
                }
                [self.one_answer(Content::Chat(chosen))?, self.one_answer(Content::Chat(rejected))?]
            }
            [chosen, rejected] => [self.one_answer(chosen)?, self.one_answer(rejected)?],
        };
        chosen.was_truncated |= rejected.was_truncated;
        chosen.unknown_tokens += rejected.unknown_tokens;
        chosen.remarks.append(&mut rejected.remarks);
        chosen.notes = vec![GOOD.to_owned(), BAD.to_owned()];
        if chosen.examples.is_empty() || rejected.examples.is_empty() {
            chosen.examples.clear();
        } else if chosen.examples == rejected.examples {
            chosen.examples.clear();
            chosen.remarks.insert(Remark::SameAnswers);
        } else {
            chosen.examples.append(&mut rejected.examples);
        }
        Ok(chosen)
    }

    /// Of a conversation, the rating is the last answer's.
    pub(super) fn rated(&self, mut answer: Content, is_good: bool) -> Result<Encoded, String> {
        if let Content::Chat(conversation) = &mut answer {
            conversation.train_last_answer_only();
        }
        let mut encoded = self.one_answer(answer)?;
        encoded.notes.push(if is_good { GOOD } else { BAD }.to_owned());
        Ok(encoded)
    }

    fn one_answer(&self, answer: Content) -> Result<Encoded, String> {
        let encoded = self.encode(answer)?;
        if encoded.examples.len() > 1 {
            return Err(
                "has an answer of several turns, which the chat template does not write as one text. Keep one \
                        turn in each answer."
                    .to_owned(),
            );
        }
        Ok(encoded)
    }
}

/// Why two conversations that begin with so many `shared` messages are not two answers to one prompt, if they are not.
fn fault_of_conversations(sides: [&Conversation; 2], shared: usize) -> Option<Remark> {
    if sides.iter().all(|side| side.messages.len() == shared) {
        return Some(Remark::SameAnswers);
    }
    let goes_on_with_prompt =
        |side: &&Conversation| side.messages.get(shared).is_some_and(|next| next.role != Role::Assistant);
    (shared == 0 || sides.iter().any(goes_on_with_prompt)).then_some(Remark::NoSharedPrompt)
}
