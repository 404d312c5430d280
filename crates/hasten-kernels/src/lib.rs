//! CPU kernels for training and decoding, on plain memory. They use AVX-512, AVX2 or NEON, chosen at run time.
//!
//! Operands are [`Matrix`] views in any stored format, and the arithmetic is in 32 bits. No result depends on the
//! number of threads. A kernel panics if its operands' shapes disagree, so callers check what users give them.

#![allow(unsafe_code, reason = "vector instructions, and threads that write disjoint columns")]
#![allow(clippy::inline_always, reason = "code gets a processor's features only by being inlined into its dispatch")]
#![allow(clippy::missing_panics_doc, reason = "the crate's documentation says when")]

mod adamw;
mod adamw_8bit;
mod attention;
mod buffer;
mod causal_conv;
mod cross_entropy;
mod dropout;
mod format;
mod gate;
mod gated_delta;
mod matmul;
mod matrix;
mod norm;
mod rotary;
mod rows;
mod simd;
mod sublayer;
mod threads;

pub use adamw::AdamW;
pub use adamw_8bit::{AdamW8bit, Positions};
pub use attention::{Attention, AttentionGradients, BiasLayout, Span, Window};
pub use causal_conv::{CausalConv, CausalConvGradients};
pub use cross_entropy::cross_entropy;
pub use dropout::Dropout;
pub use format::{Float, Format};
pub use gate::Gate;
pub use gated_delta::{GatedDelta, GatedDeltaGradients};
pub use matmul::{Addend, Matmul, pack, packed_bytes};
pub use matrix::{Matrix, MatrixMut};
pub use norm::RmsNorm;
pub use rotary::rotate;
pub use rows::convert;
pub use simd::{has_bf16_dot, is_vectorised};
pub use sublayer::{DecodeAttention, DecodeMlp, Linear, LowRank, Residual};
pub use threads::Threads;
