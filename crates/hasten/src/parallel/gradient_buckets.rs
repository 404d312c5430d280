//! Which gradients share a bucket of the [reducer](super::reducer).

use hasten_plan::{Segment, plan_comm_buckets};

use crate::DType;
use crate::distributed::shards::BUCKET_ELEMENTS;

pub(super) struct GradientSpec<Unit> {
    pub(super) numel: usize,
    pub(super) dtype: DType,
    /// `None` for the root unit.
    pub(super) unit: Option<Unit>,
}

/// Buckets in the reverse of the parameters' order, which is roughly backward's and has the root unit last.
///
/// On a vendor's backend each unit has a bucket of its own. A unit's gradients are ready together, and only a bucket that
/// leaves at once can travel beside the next unit's work.
pub(super) fn plan_gradient_buckets<Unit: PartialEq>(
    gradients: &[GradientSpec<Unit>],
    shards: usize,
    is_per_unit: bool,
) -> Vec<Vec<Segment>> {
    let groups = if is_per_unit { group_by_unit(gradients) } else { vec![0; gradients.len()] };
    let mut tensors = Vec::new();
    for (gradient, group) in gradients.iter().zip(groups).rev() {
        tensors.push((gradient.numel, (gradient.dtype, group)));
    }
    // The root's tables may outweigh many blocks, so they are cut to the size of the largest block.
    let capacity = if is_per_unit { BUCKET_ELEMENTS.max(largest_block(gradients, shards)) } else { BUCKET_ELEMENTS };
    let mut buckets = plan_comm_buckets(&tensors, shards, capacity);
    for segment in buckets.iter_mut().flatten() {
        segment.tensor = gradients.len() - 1 - segment.tensor;
    }
    buckets
}

/// For each gradient, a number that is the same for those that may share a bucket.
///
/// A Python model without blocks has a unit for each parameter. Small ones of those travel together, as in DDP, or each bias
/// and adapter would cost a collective.
fn group_by_unit<Unit: PartialEq>(gradients: &[GradientSpec<Unit>]) -> Vec<usize> {
    let mut groups = Vec::new();
    let mut group = 0;
    let mut room = 0;
    for unit in units(gradients) {
        let lone_numel = match unit {
            [GradientSpec { numel, unit: Some(_), .. }] => Some(*numel),
            _ => None,
        };
        match lone_numel {
            Some(numel) if numel <= room => room -= numel,
            _ => {
                group += 1;
                room = lone_numel.map_or(0, |numel| BUCKET_ELEMENTS.saturating_sub(numel));
            }
        }
        groups.resize(groups.len() + unit.len(), group);
    }
    groups
}

/// The most elements that a unit other than the root has, with the padding of its shards.
fn largest_block<Unit: PartialEq>(gradients: &[GradientSpec<Unit>], shards: usize) -> usize {
    let blocks = units(gradients).filter(|unit| unit[0].unit.is_some());
    blocks.map(|unit| unit.iter().map(|gradient| gradient.numel.next_multiple_of(shards)).sum()).max().unwrap_or(0)
}

fn units<Unit: PartialEq>(gradients: &[GradientSpec<Unit>]) -> impl Iterator<Item = &[GradientSpec<Unit>]> {
    gradients.chunk_by(|first, second| first.unit == second.unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The gradients in each bucket on a vendor's backend, for gradients that are given as their unit and size.
    fn members(gradients: &[(Option<usize>, usize)], shards: usize) -> Vec<Vec<usize>> {
        let specs: Vec<_> =
            gradients.iter().map(|&(unit, numel)| GradientSpec { numel, dtype: DType::F32, unit }).collect();
        let buckets = plan_gradient_buckets(&specs, shards, true);
        buckets.iter().map(|bucket| bucket.iter().map(|segment| segment.tensor).collect()).collect()
    }

    #[test]
    fn each_block_has_a_bucket_however_small_it_is() {
        let gradients = [(None, 8), (Some(1), 8), (Some(1), 8), (Some(2), 8), (Some(2), 8)];
        assert_eq!(members(&gradients, 2), [vec![4, 3], vec![2, 1], vec![0]]);
    }

    #[test]
    fn small_lone_parameters_share_a_bucket_and_a_large_one_is_not_cut() {
        let half = BUCKET_ELEMENTS / 2;
        let sizes = [10 * BUCKET_ELEMENTS, 8, half, half, 8, 8];
        let gradients: Vec<_> = sizes.into_iter().enumerate().map(|(unit, numel)| (Some(unit), numel)).collect();
        for shards in [1, 2] {
            assert_eq!(members(&gradients, shards), [vec![5, 4, 3], vec![2, 1], vec![0]]);
        }
    }
}
