//! The engine for a model that another language runs, which is how the Python package uses it.
//!
//! That side owns the forward pass, the call of backward and the optimizer. Sharding, the reducer, the end of its
//! reduction and checkpoints are the ones that [`Run`](crate::Run) uses. It may change in any release.

mod backward;
mod model;
mod process;
mod reduction;
mod saved_state;
mod scaler;

pub use self::backward::BackwardPass;
pub use self::model::{HostedModel, HostedParameter};
pub use self::process::{Process, Request};
pub use self::saved_state::{Piece, SavedState};
pub use self::scaler::Scaler;
pub use crate::precision::loss_scale::ScaleRule;
