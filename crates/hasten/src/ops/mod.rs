//! Operations on packed batches, where the examples' tokens lie end to end with no padding.

mod attention;
mod head_loss;

pub use attention::{Attention, Packing, Sight};
pub use head_loss::linear_cross_entropy;
