//! Working out, from where each rank says that it is, which of them a collective is waiting for.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

const RANKS_SHOWN: usize = 8;

/// How far a rank has come.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct Position {
    /// The collectives that it has started in each of its groups.
    pub(super) started: BTreeMap<usize, u64>,
    pub(super) latest: String,
    pub(super) has_left: bool,
}

impl Position {
    fn is_behind(&self, other: &Self) -> bool {
        self.started.iter().any(|(group, count)| other.started.get(group).is_some_and(|others| count < others))
    }
}

/// Why `operation` cannot end, if a rank is to blame. A rank that did not answer has no position.
pub(super) fn blame(positions: &[Option<Position>], operation: &str, timeout: Duration) -> Option<String> {
    let known = || positions.iter().flatten();
    let those = |is_one: &dyn Fn(Option<&Position>) -> bool| {
        let ranks: Vec<_> = (0..positions.len()).filter(|rank| is_one(positions[*rank].as_ref())).collect();
        (!ranks.is_empty()).then_some(ranks)
    };
    if let Some(silent) = those(&|position| position.is_none()) {
        return Some(silence(&silent, operation));
    }
    let is_late = |position: &Position| known().any(|other| position.is_behind(other));
    // One that is late in one group may only be waiting for another rank in its second.
    let is_held_up = |position: &Position| known().any(|other| other.is_behind(position));
    let late = those(&|position| position.is_some_and(|position| is_late(position) && !is_held_up(position)))
        .or_else(|| those(&|position| position.is_some_and(is_late)));
    let Some(late) = late else {
        let main = positions.first()?.as_ref()?;
        let astray = those(&|other| other.is_some_and(|it| it.started == main.started && it.latest != main.latest))?;
        let (ranks, theirs) = (list(&astray), &positions[astray[0]].as_ref()?.latest);
        return Some(format!(
            "{ranks} did not reach {}, where rank 0 is, and went to {theirs}. Every rank must make the same collectives.",
            main.latest
        ));
    };
    let first = positions[late[0]].as_ref()?;
    let last = match first.latest.as_str() {
        "" => "joining the job",
        latest if latest == operation => "the one before of that name",
        latest => latest,
    };
    let ranks = list(&late);
    Some(if first.has_left {
        format!("{ranks} did not reach {operation}, and left the job after {last}")
    } else {
        format!(
            "{ranks} did not reach {operation} within {} s, and got no further than {last}. Every rank must make \
             the same collectives; if this one is only slow, raise the timeout (--timeout).",
            timeout.as_secs_f64()
        )
    })
}

pub(super) fn silence(ranks: &[usize], operation: &str) -> String {
    format!(
        "{} did not complete {operation}, and gives no answer: dead, frozen or cut off from the network",
        list(ranks)
    )
}

pub(super) fn confession(rank: usize, frozen_for: Duration, operation: &str) -> String {
    format!(
        "rank {rank} was frozen or suspended for {} s, and the other ranks gave up before {operation}. For a longer \
         pause, raise the timeout (--timeout).",
        frozen_for.as_secs()
    )
}

/// As in `rank 1, rank 5 and 20 more`.
pub(super) fn list(ranks: &[usize]) -> String {
    let shown: Vec<_> = ranks.iter().take(RANKS_SHOWN).map(|rank| format!("rank {rank}")).collect();
    let more =
        if ranks.len() > RANKS_SHOWN { format!(" and {} more", ranks.len() - RANKS_SHOWN) } else { String::new() };
    format!("{}{more}", shown.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rank_at_the_end_of_a_chain_of_waits_is_blamed() {
        let at = |started: [(usize, u64); 2]| Some(Position { started: started.into(), ..Position::default() });
        // Rank 0 waits for rank 1 in group 1, and rank 1 for rank 3 in group 4.
        let mut positions = [at([(1, 8), (3, 4)]), at([(1, 7), (4, 4)]), at([(2, 7), (3, 4)]), at([(2, 7), (4, 3)])];
        let verdict = |positions: &[_]| blame(positions, "a sum", Duration::from_secs(5));
        assert!(verdict(&positions).unwrap().starts_with("rank 3 did not reach a sum within 5 s"));
        assert_eq!(verdict(&[positions[0].clone(), positions[0].clone()]), None);
        positions[2] = None;
        assert!(verdict(&positions).unwrap().starts_with("rank 2 did not complete a sum"));
    }
}
