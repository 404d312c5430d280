//! The seam between a [`Model`] and whoever runs its forward pass: one of hasten's architectures, or transformers.
//!
//! Either way the parameters are hasten's, and so are the embedding table, the head, the loss and the searches.

use hasten::{Pass, Result, Tensor};

use crate::Model;
use crate::batch::PackedBatch;
use crate::transformers::Decoding;

/// What a forward pass gives for each token that was asked for. Rows beyond those are padding.
pub(crate) enum Prediction {
    /// What the head takes, so that its loss never needs all the logits at once.
    HiddenStates(Tensor),
    /// From a model whose head is more than a matmul.
    Logits(Tensor),
    /// A pipeline's earlier stages have nothing to show.
    OnLastStage,
}

pub(crate) trait TrainableModel {
    /// Runs whole sequences, and predicts at `rows_to_keep` of the packed batch or else at every token.
    fn predict(
        &self,
        model: &Model,
        pass: &Pass,
        encoder_batch: Option<&PackedBatch>,
        batch: &PackedBatch,
        rows_to_keep: Option<&Tensor>,
    ) -> Result<Prediction>;

    /// A classifier's logits. In each sequence, the token type is 1 from its second segment's start on.
    fn classify(&self, model: &Model, pass: &Pass, batch: &PackedBatch, second_starts: &[usize]) -> Result<Tensor>;

    /// The state of a new generation, if the model keeps that itself and not in hasten's KV cache.
    fn own_decoding(&self) -> Option<Decoding<'_>> {
        None
    }
}

/// The model's own [`Network`](crate::architectures::Network), on packed tokens.
pub(crate) struct Native;

impl TrainableModel for Native {
    fn predict(
        &self,
        model: &Model,
        pass: &Pass,
        encoder_batch: Option<&PackedBatch>,
        batch: &PackedBatch,
        rows_to_keep: Option<&Tensor>,
    ) -> Result<Prediction> {
        let hidden_states = model.forward(pass, encoder_batch, batch, rows_to_keep)?;
        Ok(hidden_states.map_or(Prediction::OnLastStage, Prediction::HiddenStates))
    }

    fn classify(&self, model: &Model, pass: &Pass, batch: &PackedBatch, second_starts: &[usize]) -> Result<Tensor> {
        let inputs_embeds = model.embed(batch)?;
        model.network.classify(&pass.packed(&batch.seq_lens), batch, &inputs_embeds, second_starts)
    }
}
