//! Working out, from where each rank says that it is, which of them a collective is waiting for.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Problem, Remedy};

const RANKS_SHOWN: usize = 8;

/// How far a rank has come.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct Position {
    /// The collectives that it has started in each of its groups.
    pub(super) started: BTreeMap<usize, u64>,
    /// The messages that it has exchanged with each rank, if there were any.
    pub(super) links: BTreeMap<usize, Link>,
    /// The name of the last collective that it started.
    pub(super) latest: String,
    pub(super) has_left: bool,
}

/// Counts of the messages between a rank and one other.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(super) struct Link {
    pub(super) sends_started: u64,
    /// A send holds its rank up only once it is waited for.
    pub(super) sends_awaited: u64,
    pub(super) receives_started: u64,
}

/// Whether rank `waiting` has started something that rank `late` has yet to do its part in.
fn waits_for(positions: &[&Position], waiting: usize, late: usize) -> bool {
    let ahead = positions[waiting];
    let behind = positions[late];
    let lacks_a_collective =
        behind.started.iter().any(|(group, count)| ahead.started.get(group).is_some_and(|others| count < others));
    let outward = ahead.links.get(&late).copied().unwrap_or_default();
    let inward = behind.links.get(&waiting).copied().unwrap_or_default();
    lacks_a_collective
        || outward.receives_started > inward.sends_started
        || outward.sends_awaited > inward.receives_started
}

/// Why `operation` cannot end, if a rank is to blame. A rank that did not answer has no position.
pub(super) fn blame(answers: &[Option<Position>], operation: &str, timeout: Duration) -> Option<Problem> {
    let silent: Vec<_> = (0..answers.len()).filter(|rank| answers[*rank].is_none()).collect();
    if !silent.is_empty() {
        return Some(blame_silent(&silent, operation));
    }
    let positions: Vec<&Position> = answers.iter().flatten().collect();
    let late = late_ranks(&positions);
    if late.is_empty() {
        return blame_diverged(&positions);
    }

    let first_late = positions[late[0]];
    let last_reached = match first_late.latest.as_str() {
        "" => "joining the job",
        latest if latest == operation => "the one before of that name",
        latest => latest,
    };
    let ranks = list_ranks(&late);
    if first_late.has_left {
        return Some(format!("{ranks} did not reach {operation}, and left the job after {last_reached}").into());
    }
    let cause = format!(
        "{ranks} did not reach {operation} within {} s, and got no further than {last_reached}. Every rank must make \
         the same collectives.",
        timeout.as_secs_f64()
    );
    Some(Problem::new(cause, Remedy::RaiseTimeout))
}

/// The ranks at the end of each chain of waits. A rank that is late in one group may only be waiting in its other group.
fn late_ranks(positions: &[&Position]) -> Vec<usize> {
    let ranks = 0..positions.len();
    let is_late = |rank: &usize| ranks.clone().any(|other| waits_for(positions, other, *rank));
    let is_waiting = |rank: &usize| ranks.clone().any(|other| waits_for(positions, *rank, other));
    let late: Vec<_> = ranks.clone().filter(is_late).collect();
    let culprits: Vec<_> = late.iter().copied().filter(|rank| !is_waiting(rank)).collect();
    if culprits.is_empty() { late } else { culprits }
}

/// Blames the ranks that have started as many collectives as rank 0, but another one last.
fn blame_diverged(positions: &[&Position]) -> Option<Problem> {
    let main = positions.first()?;
    let has_diverged = |other: &Position| other.started == main.started && other.latest != main.latest;
    let diverged: Vec<_> = (0..positions.len()).filter(|rank| has_diverged(positions[*rank])).collect();
    let their_latest = &positions[*diverged.first()?].latest;
    let cause = format!(
        "{} did not reach {}, where rank 0 is, and went to {their_latest}. Every rank must make the same collectives.",
        list_ranks(&diverged),
        main.latest
    );
    Some(cause.into())
}

pub(super) fn blame_silent(ranks: &[usize], operation: &str) -> Problem {
    let ranks = list_ranks(ranks);
    format!("{ranks} did not complete {operation}, and gives no answer: dead, frozen or cut off from the network")
        .into()
}

pub(super) fn blame_frozen(rank: usize, frozen_for: Duration, operation: &str) -> Problem {
    let cause = format!(
        "rank {rank} was frozen or suspended for {} s, and the other ranks gave up before {operation}.",
        frozen_for.as_secs()
    );
    Problem::new(cause, Remedy::RaiseTimeout)
}

/// As in `rank 1, rank 5 and 20 more`.
pub(super) fn list_ranks(ranks: &[usize]) -> String {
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
        let verdict = |positions: &[_]| blame(positions, "a sum", Duration::from_secs(5)).map(|problem| problem.cause);
        assert!(verdict(&positions).unwrap().starts_with("rank 3 did not reach a sum within 5 s"));
        assert_eq!(verdict(&[positions[0].clone(), positions[0].clone()]), None);
        positions[2] = None;
        assert!(verdict(&positions).unwrap().starts_with("rank 2 did not complete a sum"));
    }

    #[test]
    fn the_stage_that_holds_a_pipeline_up_is_blamed_though_it_has_sent_ahead() {
        let link =
            |sends_started, sends_awaited, receives_started| Link { sends_started, sends_awaited, receives_started };
        let at =
            |links: &[(usize, Link)]| Some(Position { links: links.iter().copied().collect(), ..Position::default() });
        // Stage 0 waits for stage 1 to take an input, and stage 1 for a gradient of stage 2. Stage 3 has yet to take that one's.
        let positions = [
            at(&[(1, link(4, 4, 0))]),
            at(&[(0, link(0, 0, 3)), (2, link(3, 2, 1))]),
            at(&[(1, link(0, 0, 2)), (3, link(1, 0, 0))]),
            at(&[]),
        ];
        let verdict = blame(&positions, "a receive", Duration::from_secs(5)).unwrap().cause;
        assert!(verdict.starts_with("rank 2 did not reach a receive"), "{verdict}");
    }
}
