//! The processes of a job: how they meet, collectives among them, and finding the one that holds the others up.

pub(crate) mod agreement;
mod backend;
mod blame;
mod communicator;
pub(crate) mod group;
pub(crate) mod mesh;
mod objects;
mod point_to_point;
mod rendezvous;
pub(crate) mod shards;
mod watchdog;

pub(crate) use self::communicator::Work;
