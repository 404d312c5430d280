//! Tensor parallelism for the Llama family. Each rank has some of the heads and a slice of the MLP, so a layer needs
//! two all-reduces in each direction. The embedding table, the head and the layers' norms stay whole.
//!
//! Shoeybi et al., 2019, "Megatron-LM: Training Multi-Billion Parameter Language Models Using Model Parallelism".

use hasten::Split;

use super::Config;
use crate::architectures::TensorParallelPlan;

/// `Split::Outputs` is transformers' "colwise", and `Split::Inputs` its "rowwise".
pub(super) fn tp_plan(config: &Config) -> TensorParallelPlan {
    TensorParallelPlan {
        layers: &[
            ("q_proj", Split::Outputs),
            ("k_proj", Split::Outputs),
            ("v_proj", Split::Outputs),
            ("q_norm", Split::Shared),
            ("k_norm", Split::Shared),
            ("o_proj", Split::Inputs),
            ("gate_proj", Split::Outputs),
            ("up_proj", Split::Outputs),
            ("down_proj", Split::Inputs),
        ],
        divided_sizes: vec![
            (config.num_attention_heads, "attention heads"),
            (config.num_key_value_heads, "key-value heads"),
            (config.intermediate_size, "MLP units"),
        ],
    }
}
