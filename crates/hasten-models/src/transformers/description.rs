//! What `description.py` says of a model.

use std::collections::HashSet;

use serde::Deserialize;

#[derive(Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub(super) struct Description {
    /// That of transformers.
    pub(super) version: String,
    pub(super) class_name: String,
    pub(super) is_encoder_decoder: bool,
    /// Whether it is `AutoModelForImageTextToText` that loads it.
    pub(super) reads_images: bool,
    pub(super) has_layerdrop: bool,
    /// The embedding table's rows.
    pub(super) vocab_size: usize,
    /// The embedding table's columns.
    pub(super) hidden_size: usize,
    pub(super) num_heads: usize,
    pub(super) max_positions: Option<usize>,
    pub(super) length_limit: Option<usize>,
    pub(super) decoder_start_token_id: u32,
    pub(super) padding_idx: Option<usize>,
    pub(super) base_model_prefix: String,
    /// The embedding table's name, and then those of the tables that are tied to it, but for the head.
    pub(super) table_names: Vec<String>,
    pub(super) head: Option<Head>,
    pub(super) is_head_tied: bool,
    pub(super) classifier_layers: Vec<String>,
    /// The paths of the modules that become units.
    pub(super) blocks: Vec<String>,
    pub(super) projections: Vec<ProjectionLayer>,
    pub(super) experts: Vec<ExpertsLayer>,
    pub(super) fan_in_fan_out: bool,
    pub(super) parameters: Vec<OtherParameter>,
    /// The last segments of the paths of all modules that are not projections.
    pub(super) other_module_names: HashSet<String>,
    pub(super) has_stacked_experts: bool,
    pub(super) block_activations: usize,
}

#[derive(Deserialize)]
pub(super) struct Head {
    pub(super) name: String,
    pub(super) shape: [usize; 2],
}

#[derive(Deserialize)]
pub(super) struct ProjectionLayer {
    pub(super) path: String,
    pub(super) in_features: usize,
    pub(super) out_features: usize,
    pub(super) has_bias: bool,
    /// Its index in `blocks`, or `None` for the root unit.
    pub(super) block: Option<usize>,
}

/// A mixture's experts, as two stacks of matrices.
#[derive(Deserialize)]
pub(super) struct ExpertsLayer {
    pub(super) path: String,
    pub(super) num_experts: usize,
    pub(super) hidden_size: usize,
    pub(super) intermediate_size: usize,
    pub(super) is_transposed: bool,
    pub(super) block: Option<usize>,
}

/// A parameter that transformers' own code reads, such as a norm's, a convolution's or a router's.
#[derive(Deserialize)]
pub(super) struct OtherParameter {
    pub(super) name: String,
    /// `None` stands for the number of labels.
    pub(super) shape: Vec<Option<usize>>,
    pub(super) block: Option<usize>,
}
