//! The check that all ranks were given the same settings, model and data, without which they would hang or diverge.

use super::group::Group;
use crate::{Result, refuse};

/// Refuses the first of a rank's facts that another rank does not share.
///
/// A fact is a phrase such as `seed 42`, and every rank lists its own in the same order.
pub(super) fn compare_facts(rank: usize, facts: &[String], other_rank: usize, other_facts: &[String]) -> Result<()> {
    for index in 0..facts.len().max(other_facts.len()) {
        let own = facts.get(index).map_or("nothing more", String::as_str);
        let other = other_facts.get(index).map_or("nothing more", String::as_str);
        if own != other {
            refuse!(
                "rank {rank} has {own}, where rank {other_rank} has {other}. Give all the same model, data and options."
            );
        }
    }
    Ok(())
}

impl Group {
    /// Fails on every rank unless all have rank 0's [facts](compare_facts). `stage` names the collective.
    pub(crate) fn check_same_facts(&self, stage: &str, facts: &[String]) -> Result<()> {
        let facts_of_main = self.broadcast_value(&facts.to_vec(), 0)?;
        self.agree(stage, compare_facts(self.rank(), facts, 0, &facts_of_main))
    }
}
