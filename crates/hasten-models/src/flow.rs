//! The packed tokens that go through a stack of blocks, and what each of them may attend to.

use std::rc::Rc;

use hasten::ops::{AttentionOptions, MaskType, Packing};
use hasten::{Device, Pass, Result, Tensor};

use crate::cache::Cache;
use crate::example::indices;

/// Whole texts, or in generation one more token for each.
pub(crate) struct Flow {
    pub(crate) ids: Vec<u32>,
    pub(crate) lengths: Vec<usize>,
    /// The tokens that each text has had before these.
    starts: Vec<usize>,
    /// For a decoder, the lengths of the encoder's texts.
    memory_lengths: Vec<usize>,
    cache: Option<Rc<Cache>>,
    pub(crate) device: Device,
}

/// The keys that a layer's queries see. Make one for a pass, and use it in every layer.
pub(crate) struct Reach {
    /// `None` if the keys are the cache's.
    packing: Option<Packing>,
    cache: Option<Rc<Cache>>,
    /// `None` across to the encoder.
    mask_type: Option<MaskType>,
    mask: Option<Tensor>,
    /// For a decoder, the lengths of the encoder's texts.
    memory_lengths: Vec<usize>,
}

impl Flow {
    pub(crate) fn new<'a, T: IntoIterator<Item = &'a u32>>(texts: impl IntoIterator<Item = T>, device: Device) -> Self {
        let (mut ids, mut lengths) = (Vec::new(), Vec::new());
        for text in texts {
            let before = ids.len();
            ids.extend(text);
            lengths.push(ids.len() - before);
        }
        Self { ids, starts: vec![0; lengths.len()], lengths, memory_lengths: Vec::new(), cache: None, device }
    }

    pub(crate) fn after(self, encoded: Option<&Self>) -> Self {
        Self { memory_lengths: encoded.map(|flow| flow.lengths.clone()).unwrap_or_default(), ..self }
    }

    /// Its keys and values are added to the cache.
    pub(crate) fn through(self, cache: &Rc<Cache>) -> Result<Self> {
        let starts = cache.advance(&self.lengths, &self.memory_lengths, self.device)?;
        Ok(Self { starts, cache: Some(Rc::clone(cache)), ..self })
    }

    /// Whether it is one more token for each text.
    pub(crate) fn continues(&self) -> bool {
        self.starts.first().is_some_and(|start| *start > 0)
    }

    /// Each token's place in its text.
    pub(crate) fn positions(&self) -> impl Iterator<Item = usize> {
        self.starts.iter().zip(&self.lengths).flat_map(|(start, length)| *start..start + length)
    }

    /// As fairseq numbers them: from after the padding token's id, which itself stands still.
    pub(crate) fn positions_after(&self, padding: usize) -> Vec<usize> {
        let (mut ids, mut positions) = (self.ids.iter(), Vec::new());
        for (start, length) in self.starts.iter().zip(&self.lengths) {
            let mut last = padding + start;
            for is_padding in ids.by_ref().take(*length).map(|id| *id as usize == padding) {
                last += usize::from(!is_padding);
                positions.push(if is_padding { padding } else { last });
            }
        }
        positions
    }

    /// The length that the longest text reaches.
    pub(crate) fn longest(&self) -> usize {
        self.starts.iter().zip(&self.lengths).map(|(start, length)| start + length).max().unwrap_or(0)
    }

    /// The row of each text's token at `offset(length)`.
    pub(crate) fn rows(&self, offset: fn(usize) -> usize) -> Result<Tensor> {
        let rows =
            self.lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length) + offset(*length)));
        indices(rows, self.device)
    }

    pub(crate) fn within(&self, mask_type: MaskType) -> Result<Rc<Reach>> {
        self.reach(Some(mask_type), || Packing::new(&self.lengths, mask_type, self.device))
    }

    /// `None` without an encoder.
    pub(crate) fn across(&self) -> Result<Option<Rc<Reach>>> {
        let has_memory = !self.memory_lengths.is_empty() || self.cache.as_ref().is_some_and(|cache| cache.has_memory());
        has_memory
            .then(|| self.reach(None, || Packing::across(&self.lengths, &self.memory_lengths, self.device)))
            .transpose()
    }

    fn reach(&self, mask_type: Option<MaskType>, pack: impl FnOnce() -> Result<Packing>) -> Result<Rc<Reach>> {
        let cached = self.cache.as_ref().filter(|_| self.continues());
        let mask = cached.map(|cache| cache.mask(mask_type, self.device)).transpose()?.flatten();
        Ok(Rc::new(Reach {
            packing: cached.is_none().then(pack).transpose()?,
            cache: self.cache.clone(),
            mask_type,
            mask,
            memory_lengths: self.memory_lengths.clone(),
        }))
    }
}

impl Reach {
    /// The keys that a bias by position must cover.
    pub(crate) fn keys(&self) -> usize {
        self.packing
            .as_ref()
            .map_or_else(|| self.cache.as_ref().map_or(0, |cache| cache.span(self.mask_type)), Packing::longest)
    }

    /// As [`Packing::attend`].
    pub(crate) fn attend(
        &self,
        pass: &Pass,
        [queries, keys, values]: [Tensor; 3],
        terms: &AttentionOptions,
    ) -> Result<Tensor> {
        self.attend_with(pass, &queries, Some([keys, values]), terms)
    }

    /// Attends to an encoder's output, and does not ask for keys and values of it that the cache has.
    ///
    /// `keys_and_values` gets the pass for the encoder's tokens, which an adapter's dropout needs.
    pub(crate) fn attend_across(
        &self,
        pass: &Pass,
        queries: &Tensor,
        keys_and_values: impl FnOnce(&Pass) -> Result<[Tensor; 2]>,
        terms: &AttentionOptions,
    ) -> Result<Tensor> {
        let fresh = self.packing.is_some().then(|| keys_and_values(&pass.packed(&self.memory_lengths)));
        self.attend_with(pass, queries, fresh.transpose()?, terms)
    }

    fn attend_with(
        &self,
        pass: &Pass,
        queries: &Tensor,
        fresh: Option<[Tensor; 2]>,
        terms: &AttentionOptions,
    ) -> Result<Tensor> {
        let stored = self.cache.as_ref().map(|cache| cache.next_layer(self.mask_type, fresh.as_ref())).transpose()?;
        match (&self.packing, fresh, self.cache.as_ref().zip(stored)) {
            (Some(packing), Some([keys, values]), _) => packing.attend(pass, [queries, &keys, &values], terms),
            (_, _, Some((cache, stored))) => {
                cache.attend(queries, &stored, (self.mask_type, self.mask.as_ref()), terms)
            }
            _ => hasten::refuse!("attention has no keys"),
        }
    }
}
