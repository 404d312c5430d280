//! Tensor parallelism for the Llama family. Each process has some of the heads and a slice of the MLP, so a block needs
//! two sums in each direction. The embedding table, the head and the blocks' norms stay whole.

use hasten::Split;

use super::Config;
use crate::architectures::Splitting;

pub(super) fn splitting(config: &Config) -> Splitting {
    Splitting {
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
        sizes: vec![
            (config.heads, "attention heads"),
            (config.key_heads, "key-value heads"),
            (config.mlp_width, "MLP units"),
        ],
    }
}
