//! The processes of a job: how they meet, collectives among them, and finding the one that holds the others up.

mod blame;
pub(crate) mod group;
mod link;
pub(crate) mod mesh;
mod values;
mod watch;

pub(crate) use self::link::Transfer;
