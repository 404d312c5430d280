//! The device's fast forms, each against its plain definition.

use hasten::DType;
use hasten::internal::Verdict;

use super::Status;

/// From a form's verdict in each case to its status, and what was measured or went wrong.
pub(super) fn summarise(verdicts: &[(DType, Verdict)]) -> (Status, String) {
    let mut distances: Vec<(DType, f64)> = Vec::new();
    let mut failures = Vec::new();
    let mut obstacles = Vec::new();
    for (dtype, verdict) in verdicts {
        match verdict {
            Verdict::Passed(distance) => match distances.last_mut() {
                Some((last, farthest)) if last == dtype => *farthest = farthest.max(*distance),
                _ => distances.push((*dtype, *distance)),
            },
            Verdict::Failed(cause) => failures.push(format!("in {dtype:?}, {cause}")),
            Verdict::Unavailable(obstacle) if !obstacles.contains(obstacle) => obstacles.push(*obstacle),
            Verdict::Unavailable(_) => {}
        }
    }
    if !failures.is_empty() {
        failures.dedup();
        return (Status::Failed, format!("{}. Training uses a slower form.", failures.join("; ")));
    }
    if distances.is_empty() {
        return (Status::Unavailable, obstacles.join("; "));
    }
    let distances: Vec<_> = distances.iter().map(|(dtype, distance)| format!("{distance:.0e} in {dtype:?}")).collect();
    (Status::Passed, format!("from the plain definition by at most {}", distances.join(", ")))
}
