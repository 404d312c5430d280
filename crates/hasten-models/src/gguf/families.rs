//! The families that can be exported, and what llama.cpp's code for each can express.

use hasten::ops::Activation;

/// One of llama.cpp's architectures, which may run several of transformers' model types.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Arch {
    Gemma,
    Gemma2,
    Gemma3,
    Gpt2,
    Granite,
    Lfm2,
    Llama,
    Mistral3,
    Olmo2,
    Phi3,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Qwen35,
    Qwen35Moe,
    SmolLm3,
}

/// By `model_type`. Each is checked against llama.cpp in `tests/llama_cpp.rs`.
pub(super) const FAMILIES: &[(&str, Arch)] = &[
    ("gemma", Arch::Gemma),
    ("gemma2", Arch::Gemma2),
    ("gemma3", Arch::Gemma3),
    ("gemma3_text", Arch::Gemma3),
    ("gpt2", Arch::Gpt2),
    ("granite", Arch::Granite),
    ("granitemoehybrid", Arch::Granite),
    ("lfm2", Arch::Lfm2),
    ("llama", Arch::Llama),
    ("ministral", Arch::Llama),
    ("ministral3", Arch::Mistral3),
    ("mistral", Arch::Llama),
    ("mistral3", Arch::Llama),
    ("mixtral", Arch::Llama),
    ("olmo3", Arch::Olmo2),
    ("phi3", Arch::Phi3),
    ("qwen2", Arch::Qwen2),
    ("qwen3", Arch::Qwen3),
    ("qwen3_5", Arch::Qwen35),
    ("qwen3_5_moe", Arch::Qwen35Moe),
    ("qwen3_5_moe_text", Arch::Qwen35Moe),
    ("qwen3_5_text", Arch::Qwen35),
    ("qwen3_moe", Arch::Qwen3Moe),
    ("smollm3", Arch::SmolLm3),
];

impl Arch {
    /// Its `general.architecture`, with which its own keys start.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Gemma => "gemma",
            Self::Gemma2 => "gemma2",
            Self::Gemma3 => "gemma3",
            Self::Gpt2 => "gpt2",
            Self::Granite => "granite",
            Self::Lfm2 => "lfm2",
            Self::Llama => "llama",
            Self::Mistral3 => "mistral3",
            Self::Olmo2 => "olmo2",
            Self::Phi3 => "phi3",
            Self::Qwen2 => "qwen2",
            Self::Qwen3 => "qwen3",
            Self::Qwen3Moe => "qwen3moe",
            Self::Qwen35 => "qwen35",
            Self::Qwen35Moe => "qwen35moe",
            Self::SmolLm3 => "smollm3",
        }
    }

    pub(super) fn activation(self) -> Activation {
        match self {
            Self::Gemma | Self::Gemma2 | Self::Gemma3 | Self::Gpt2 => Activation::GeluTanh,
            _ => Activation::Silu,
        }
    }

    /// Whether RoPE turns each feature with its neighbour. transformers turns it with the one half a head away.
    pub(super) fn interleaves_rope(self) -> bool {
        matches!(self, Self::Granite | Self::Llama | Self::Mistral3 | Self::SmolLm3)
    }

    /// Whether it reads a divisor for each rotary frequency.
    pub(super) fn has_rope_factors(self) -> bool {
        matches!(self, Self::Granite | Self::Llama | Self::Mistral3)
    }

    /// Whether it reads a bias for every linear layer.
    pub(super) fn has_biases(self) -> bool {
        matches!(self, Self::Granite | Self::Llama)
    }

    /// Whether the heads together must be as wide as the hidden states.
    pub(super) fn derives_head_dim(self) -> bool {
        matches!(self, Self::Lfm2 | Self::Olmo2 | Self::Phi3 | Self::Qwen2)
    }

    /// For one with sliding windows, the usual distance between its layers of full attention.
    pub(super) fn window_period(self) -> Option<usize> {
        match self {
            Self::Gemma2 => Some(2),
            Self::Gemma3 => Some(6),
            Self::Olmo2 => Some(4),
            _ => None,
        }
    }

    pub(super) fn is_qwen35(self) -> bool {
        matches!(self, Self::Qwen35 | Self::Qwen35Moe)
    }

    pub(super) fn is_always_tied(self) -> bool {
        matches!(self, Self::Gemma | Self::Gemma2)
    }

    pub(super) fn is_never_tied(self) -> bool {
        self == Self::Olmo2
    }
}
