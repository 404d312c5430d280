//! Copying tensors' shards into the buffers of collectives, and out again. A buffer has a row for each process.

use std::collections::VecDeque;

use hasten_plan::{Segment, plan_messages, shard_range};

use crate::distributed::Transfer;
use crate::{DType, Device, Group, Parameter, Result, Tensor};

/// For Gloo: large enough for the network's full speed, and small enough that copies of it cost little memory.
pub(crate) const MESSAGE_ELEMENTS: usize = 4 << 20;
/// One travels while the next is filled.
pub(crate) const MESSAGES_IN_FLIGHT: usize = 2;

pub(crate) fn width(message: &[Segment]) -> usize {
    message.last().map_or(0, |last| last.offset + last.columns.len())
}

/// The matching views of a whole flat tensor and of a `[parts, width]` buffer. Padding is in neither.
pub(crate) fn matching_views(flat: &Tensor, buffer: &Tensor, segment: &Segment) -> Result<Vec<(Tensor, Tensor)>> {
    let (length, [parts, _]) = (flat.numel(), buffer.dims()?);
    let (chunk, columns) = (shard_range(length, 0, parts).len(), &segment.columns);
    let (full_rows, rest) = (length / chunk, length % chunk);
    let view = |row: usize, rows: usize, row_length: usize| {
        let count = columns.end.min(row_length) - columns.start;
        let own = flat.narrow(0, row * chunk, rows * row_length)?.reshape(&[rows, row_length])?;
        Ok((own.narrow(1, columns.start, count)?, buffer.narrow(0, row, rows)?.narrow(1, segment.offset, count)?))
    };
    [(0, full_rows, chunk), (full_rows, 1, rest)]
        .into_iter()
        .filter(|(_, _, row_length)| *row_length > columns.start)
        .map(|(row, rows, row_length)| view(row, rows, row_length))
        .collect()
}

/// A tensor to make whole from each process's shard.
pub(crate) struct Assembly {
    pub(crate) parameter: Parameter,
    pub(crate) own: Tensor,
    /// Contiguous, and of the type in which the shards travel.
    pub(crate) whole: Tensor,
}

/// All-gathers under way.
pub(crate) struct Gathering {
    group: Group,
    assemblies: Vec<Assembly>,
    unsent: VecDeque<Vec<Segment>>,
    in_flight: VecDeque<(Vec<Segment>, Transfer)>,
}

impl Gathering {
    /// Sends the first messages. The others follow as those arrive, so that few buffers exist at once.
    pub(crate) fn start(group: &Group, assemblies: Vec<Assembly>) -> Result<Self> {
        Self::send_first(group, assemblies, MESSAGE_ELEMENTS, MESSAGES_IN_FLIGHT)
    }

    /// Sends all of a unit's weights, to arrive while the unit before it runs.
    pub(crate) fn start_unit(group: &Group, assemblies: Vec<Assembly>) -> Result<Self> {
        // On a vendor's backend each collective costs launches, so those of one type make one message.
        let capacity = if group.has_vendor_backend() { usize::MAX } else { MESSAGE_ELEMENTS };
        Self::send_first(group, assemblies, capacity, usize::MAX)
    }

    fn send_first(group: &Group, assemblies: Vec<Assembly>, capacity: usize, window: usize) -> Result<Self> {
        let kinds: Vec<(usize, (DType, Device))> =
            assemblies.iter().map(|each| (each.whole.numel(), (each.whole.dtype(), each.whole.device()))).collect();
        let unsent = plan_messages(&kinds, group.size(), capacity).into();
        let mut gathering = Self { group: group.clone(), assemblies, unsent, in_flight: VecDeque::new() };
        (0..window.min(gathering.unsent.len())).try_for_each(|_| gathering.send_next())?;
        Ok(gathering)
    }

    fn send_next(&mut self) -> Result<()> {
        let Some(message) = self.unsent.pop_front() else { return Ok(()) };
        let first = &self.assemblies[message[0].tensor];
        let row = Tensor::full(&[1, width(&message)], 0.0, first.whole.dtype(), first.whole.device())?;
        for Segment { tensor, columns, offset } in &message {
            let own = &self.assemblies[*tensor].own;
            if let Some(count) = columns.end.min(own.numel()).checked_sub(columns.start).filter(|count| *count > 0) {
                row.narrow(1, *offset, count)?.copy_(&own.narrow(0, columns.start, count)?)?;
            }
        }
        let transfer = self.group.start_gather(&row, format_args!("the weights from {}", first.parameter.name()))?;
        self.in_flight.push_back((message, transfer));
        Ok(())
    }

    pub(crate) fn finish(mut self) -> Result<Vec<Assembly>> {
        while let Some((message, transfer)) = self.in_flight.pop_front() {
            let buffer = transfer.wait()?;
            self.send_next()?;
            for segment in &message {
                let whole = self.assemblies[segment.tensor].whole.flatten(0, -1)?;
                matching_views(&whole, &buffer, segment)?.iter().try_for_each(|(own, sent)| own.copy_(sent))?;
            }
        }
        Ok(self.assemblies)
    }
}
