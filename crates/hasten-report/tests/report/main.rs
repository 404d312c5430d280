//! Scores, trackers, the model card and the report, through the public interface.

mod card;
mod classes;
mod page;
mod scores;
mod trackers;
