//! Generating text. Prompts are read packed, and then each text that goes on takes one row of the cache.

mod beams;
mod options;
mod rules;

use std::rc::Rc;

use hasten::{DType, Error, Pass, Result, refuse};

use self::beams::Beams;
pub use self::options::Generation;
pub(crate) use self::options::GenerationConfig;
use self::rules::Text;
use crate::Model;
use crate::cache::Cache;
use crate::flow::Flow;

struct Decoder<'a> {
    model: &'a Model,
    pass: &'a Pass,
    cache: Rc<Cache>,
    are_logs: bool,
}

impl Decoder<'_> {
    /// The scores of the token after each text, end to end.
    fn read(&self, sources: Option<&Flow>, flow: Flow) -> Result<Vec<f32>> {
        let Some(head) = &self.model.head else { refuse!("a classifier gives labels, and generates no text") };
        let flow = flow.after(sources).through(&self.cache)?;
        let rows = (!flow.continues()).then(|| flow.rows(|length| length - 1)).transpose()?;
        let states = self.model.run(self.pass, sources, &flow, rows.as_ref())?.narrow(0, 0, flow.lengths.len())?;
        let logits = head.logits(&states)?.to_dtype(DType::F32)?;
        if self.are_logs { logits.log_softmax(1)? } else { logits }.to_vec()
    }

    /// Each text that goes on is the row that it had, and its new token.
    fn step(&self, texts: &[(usize, u32)]) -> Result<Vec<f32>> {
        self.cache.keep(&texts.iter().map(|(row, _)| *row).collect::<Vec<_>>(), self.pass.device())?;
        self.read(None, Flow::new(texts.iter().map(|(_, token)| [token]), self.pass.device()))
    }
}

impl Model {
    /// The new tokens after each prompt, with any end token. Call it in [`hasten::Accelerator::evaluate`].
    ///
    /// `on_token` gets a prompt's position and each token as it is chosen, but not in a beam search.
    pub fn generate(
        &self,
        pass: &Pass,
        prompts: &[Vec<u32>],
        options: &Generation,
        mut on_token: impl FnMut(usize, u32) -> Result<()>,
    ) -> Result<Vec<Vec<u32>>> {
        options.check()?;
        let mut searches = self.texts(prompts, options)?.into_iter().map(Beams::new).collect::<Vec<_>>();
        let decoder = Decoder { model: self, pass, cache: Rc::default(), are_logs: options.num_beams > 1 };
        let sources = self.outline.is_encoder_decoder.then(|| Flow::new(prompts, pass.device()));
        let starts = Flow::new(searches.iter().map(|search| &search.running[0].0.tokens), pass.device());
        let (mut scores, mut outputs) = (decoder.read(sources.as_ref(), starts)?, vec![Vec::new(); prompts.len()]);
        loop {
            if scores.iter().any(|score| score.is_nan()) {
                return Err(Error::Other(
                    "the model's logits are not numbers. Check its weights, or use a wider precision.".into(),
                ));
            }
            let (mut rows, mut first_row, mut next) = (scores.chunks_mut(self.outline.vocabulary), 0, Vec::new());
            for (prompt, search) in searches.iter_mut().enumerate().filter(|(_, search)| !search.running.is_empty()) {
                let mut own: Vec<_> = rows.by_ref().take(search.running.len()).collect();
                let parents = if options.num_beams > 1 {
                    search.advance(options, &mut own)
                } else {
                    let text = &mut search.running[0].0;
                    options.constrain(text, own[0]);
                    let token = options.choose(text, prompt, own[0]);
                    text.tokens.push(token);
                    outputs[prompt].push(token);
                    on_token(prompt, token)?;
                    search.running.retain(|(text, _)| !options.has_ended(text));
                    vec![0; search.running.len()]
                };
                let tokens = search.running.iter().filter_map(|(text, _)| text.tokens.last().copied());
                next.extend(parents.into_iter().map(|parent| first_row + parent).zip(tokens));
                first_row += own.len();
            }
            if !pass.must_go_on(!next.is_empty())? {
                break;
            }
            if next.is_empty() {
                // Other processes need this one's shards.
                decoder.cache.rewind();
                next.push((0, 0));
            }
            scores = decoder.step(&next)?;
        }
        Ok(if options.num_beams > 1 { searches.into_iter().map(Beams::into_best).collect() } else { outputs })
    }

    /// What the decoder begins with, for each prompt.
    fn texts(&self, prompts: &[Vec<u32>], options: &Generation) -> Result<Vec<Text>> {
        let outline = &self.outline;
        let start = options.start_token.unwrap_or(outline.start_token);
        if prompts.is_empty() || prompts.iter().any(Vec::is_empty) {
            refuse!("generation needs a prompt, and each prompt a token");
        }
        if let Some(id) = prompts.iter().flatten().chain([&start]).find(|id| **id as usize >= outline.vocabulary) {
            refuse!(
                "the token id {id} is beyond the model's {} rows. Check that the tokenizer belongs to it.",
                outline.vocabulary
            );
        }
        let limit = outline.length_limit.unwrap_or(usize::MAX);
        if let Some(length) = prompts.iter().map(Vec::len).find(|length| *length > limit) {
            refuse!("a prompt has {length} tokens, and this model has positions for {limit}. Shorten it.");
        }
        let text = |prompt: &Vec<u32>| {
            let tokens = if outline.is_encoder_decoder { vec![start] } else { prompt.clone() };
            // The last token is never read, so it needs no position.
            Text { given: tokens.len(), most: options.max_new_tokens.min(limit - tokens.len() + 1), tokens }
        };
        Ok(prompts.iter().map(text).collect())
    }
}
