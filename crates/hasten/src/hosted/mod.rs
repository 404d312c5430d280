//! The engine for a model that another language runs, which is how the Python package uses it.
//!
//! That side owns the forward pass, the call of backward and the optimizer. It may change in any release.

mod gradients;
mod model;
mod process;
mod scaler;

pub use self::model::{HostedModel, HostedParameter};
pub use self::process::{Process, Request};
pub use self::scaler::Scaler;
pub use crate::checkpoint::hosted::{Piece, SavedState};
