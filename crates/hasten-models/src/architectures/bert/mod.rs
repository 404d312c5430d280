//! BERT, RoBERTa and DistilBERT, with a classification head on each sequence's first token.

mod config;

use std::rc::Rc;

use hasten::layers::{Embedding, LayerNorm, Linear};
use hasten::ops::MaskType;
use hasten::{Pass, Result, Tensor, Unit};

pub(super) use self::config::{Config, Variant};
use super::layers::{FeedForward, MultiHeadAttention, NormPosition, Residual, embed_positions};
use super::{Architecture, ModelSpec, Network};
use crate::batch::{AttentionMetadata, PackedBatch};
use crate::indices::padded_index_tensor;
use crate::layer_builder::LayerBuilder;

struct EmbeddingLayer {
    word_embeddings: Embedding,
    position_embeddings: Embedding,
    token_type_embeddings: Option<Embedding>,
    layer_norm: LayerNorm,
    dropout: f64,
    /// For RoBERTa, whose positions start after it.
    position_padding_idx: Option<usize>,
}

impl EmbeddingLayer {
    fn new(builder: &LayerBuilder, config: &Config, dropout: Option<f64>) -> Result<Self> {
        let Config { hidden_size, pad_token_id, type_vocab_size, .. } = *config;
        let position_padding_idx = (config.variant == Variant::Roberta).then_some(pad_token_id);
        Ok(Self {
            word_embeddings: builder
                .token_embedding("word_embeddings", config.vocab_size, hidden_size)?
                .with_padding(Some(pad_token_id)),
            position_embeddings: builder
                .embedding("position_embeddings", config.max_position_embeddings, hidden_size)?
                .with_padding(position_padding_idx),
            token_type_embeddings: match type_vocab_size {
                0 => None,
                _ => Some(builder.embedding("token_type_embeddings", type_vocab_size, hidden_size)?),
            },
            layer_norm: builder.layer_norm("LayerNorm", hidden_size, config.layer_norm_eps)?,
            dropout: dropout.unwrap_or(config.hidden_dropout_prob),
            position_padding_idx,
        })
    }

    fn forward(
        &self,
        pass: &Pass,
        batch: &PackedBatch,
        inputs_embeds: &Tensor,
        second_segment_starts: &[usize],
    ) -> Result<Tensor> {
        let position_ids = match self.position_padding_idx {
            Some(padding_idx) => batch.fairseq_position_ids(padding_idx),
            None => batch.position_ids().collect(),
        };
        let mut embeddings = inputs_embeds.add(&embed_positions(&self.position_embeddings, position_ids, batch)?)?;
        if let Some(table) = &self.token_type_embeddings {
            // RoBERTa has a single token type.
            let second_type = usize::from(table.weight().shape()[0] > 1);
            let mut token_type_ids = Vec::new();
            for (&seq_len, &second_start) in batch.seq_lens.iter().zip(second_segment_starts) {
                token_type_ids
                    .extend((0..seq_len).map(|position| if position < second_start { 0 } else { second_type }));
            }
            embeddings = embeddings.add(&table.forward(&padded_index_tensor(token_type_ids, batch.device)?)?)?;
        }
        pass.dropout(&self.layer_norm.forward(&embeddings)?, self.dropout)
    }
}

struct EncoderLayer {
    unit: Unit,
    attention: MultiHeadAttention,
    attention_residual: Residual,
    feed_forward_residual: Residual,
    feed_forward: FeedForward,
}

impl EncoderLayer {
    fn new(builder: &LayerBuilder, config: &Config, layer_idx: usize, dropout: Option<f64>) -> Result<Self> {
        let (unit, builder) = builder.start_unit();
        let names = config.variant.names();
        let hidden_dropout = dropout.unwrap_or(config.hidden_dropout_prob);
        let attention_probs_dropout = dropout.unwrap_or(config.attention_probs_dropout_prob);
        let attention_output_dropout = if config.variant == Variant::DistilBert { 0.0 } else { hidden_dropout };
        let residual = |name, dropout| -> Result<Residual> {
            let norm = builder.layer_norm(name, config.hidden_size, config.layer_norm_eps)?;
            Ok(Residual { norm, norm_position: NormPosition::Post, dropout })
        };
        Ok(Self {
            unit,
            attention: MultiHeadAttention::new(
                &builder,
                names.attention,
                layer_idx,
                config.hidden_size,
                config.head_dim(),
                attention_probs_dropout,
            )?,
            attention_residual: residual(names.attention_norm, attention_output_dropout)?,
            feed_forward_residual: residual(names.feed_forward_norm, hidden_dropout)?,
            feed_forward: FeedForward::new(
                &builder,
                names.feed_forward,
                config.hidden_size,
                config.intermediate_size,
                config.hidden_act,
                0.0,
            )?,
        })
    }

    fn forward(&self, pass: &Pass, hidden_states: &Tensor, metadata: &AttentionMetadata) -> Result<Tensor> {
        let hidden_states =
            self.attention_residual.around(pass, hidden_states, |x| self.attention.forward(pass, x, metadata))?;
        self.feed_forward_residual.around(pass, &hidden_states, |x| self.feed_forward.forward(pass, x))
    }

    /// `forward` with the engine's hooks around it.
    fn call(self: &Rc<Self>, pass: &Pass, hidden_states: Tensor, metadata: &Rc<AttentionMetadata>) -> Result<Tensor> {
        let layer = Rc::clone(self);
        let metadata = Rc::clone(metadata);
        let mut outputs = pass.around(&self.unit, &[hidden_states], move |pass, inputs| {
            Ok(vec![layer.forward(pass, &inputs[0], &metadata)?])
        })?;
        Ok(outputs.remove(0))
    }
}

struct ClassificationHead {
    variant: Variant,
    pooler: Linear,
    classifier: Linear,
    dropout: f64,
}

impl ClassificationHead {
    fn new(root: &LayerBuilder, config: &Config, dropout: Option<f64>) -> Result<Self> {
        let [pooler, classifier] = config.variant.names().classifier_layers;
        Ok(Self {
            variant: config.variant,
            pooler: root.classifier_layer(pooler, config.hidden_size, config.hidden_size)?,
            classifier: root.classifier_layer(classifier, config.hidden_size, root.num_labels()?)?,
            dropout: dropout.unwrap_or(config.classifier_dropout),
        })
    }

    fn forward(&self, pass: &Pass, batch: &PackedBatch, hidden_states: &Tensor) -> Result<Tensor> {
        // From here on each sequence is one row.
        let pass = pass.packed(&vec![1; batch.num_sequences()]);
        let input_dropout = if self.variant == Variant::Roberta { self.dropout } else { 0.0 };
        let first_tokens = pass.dropout(&hidden_states.index_select(0, &batch.first_token_rows()?)?, input_dropout)?;
        let pooled = match self.variant {
            Variant::Bert | Variant::Roberta => self.pooler.forward(&first_tokens)?.tanh()?,
            Variant::DistilBert => self.pooler.forward(&first_tokens)?.relu()?,
        };
        let logits = self.classifier.forward(&pass.dropout(&pooled, self.dropout)?)?;
        logits.narrow(0, 0, batch.num_sequences())
    }
}

struct BertForSequenceClassification {
    embeddings: EmbeddingLayer,
    layers: Vec<Rc<EncoderLayer>>,
    head: ClassificationHead,
}

impl Architecture for Config {
    fn spec(&self) -> ModelSpec {
        self.model_spec()
    }

    fn build(&self, root: &LayerBuilder, dropout: Option<f64>) -> Result<Box<dyn Network>> {
        let names = self.variant.names();
        let builder = root.child(names.base_model_prefix.trim_end_matches('.'));
        let embeddings = EmbeddingLayer::new(&builder.child("embeddings"), self, dropout)?;
        let mut layers = Vec::new();
        for index in 0..self.num_hidden_layers {
            layers.push(Rc::new(EncoderLayer::new(&builder.child(names.layers).child(index), self, index, dropout)?));
        }
        let head = ClassificationHead::new(root, self, dropout)?;
        Ok(Box::new(BertForSequenceClassification { embeddings, layers, head }))
    }
}

impl Network for BertForSequenceClassification {
    fn input_embeddings(&self) -> &Embedding {
        &self.embeddings.word_embeddings
    }

    fn classify(
        &self,
        pass: &Pass,
        batch: &PackedBatch,
        inputs_embeds: &Tensor,
        second_segment_starts: &[usize],
    ) -> Result<Tensor> {
        let mut hidden_states = self.embeddings.forward(pass, batch, inputs_embeds, second_segment_starts)?;
        let metadata = batch.self_attention(MaskType::Bidirectional)?;
        for layer in &self.layers {
            hidden_states = layer.call(pass, hidden_states, &metadata)?;
        }
        self.head.forward(pass, batch, &hidden_states)
    }
}
