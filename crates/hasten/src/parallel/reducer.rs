//! Adding up the processes' gradients, in messages that leave while backward goes on.
//!
//! A round sends every message once, in a fixed order, with zeros for a gradient that a process lacks. So processes
//! agree on the collectives whatever parameters each has used. A message leaves when all its units have finished.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};

use hasten_plan::{Segment, plan_messages, shard_range};

use super::layout::Layout;
use super::messages::{MESSAGE_ELEMENTS, MESSAGES_IN_FLIGHT, matching_views, width};
use crate::distributed::Transfer;
use crate::{Compression, DType, Parameter, Parameters, Result, Sharding, Tensor, Unit};

/// A trained parameter. They are in reverse order, which is roughly backward's and has the root unit last.
struct Member {
    parameter: Parameter,
    /// `None` for the root, which any unit may use until the end.
    unit: Option<usize>,
    length: usize,
}

pub(crate) struct Reducer {
    layout: Layout,
    /// How many processes share each sum.
    parts: usize,
    members: Vec<Member>,
    messages: Vec<Vec<Segment>>,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    /// For each unit, the runs that backward has still to finish.
    runs: HashMap<usize, usize>,
    round: Option<Round>,
    rounds: usize,
    /// Each with its number, and the factor that it was sent with.
    in_flight: VecDeque<(usize, f64, Transfer)>,
    sums: Vec<Option<Tensor>>,
    used: Vec<bool>,
}

struct Round {
    next: usize,
    factor: f64,
    is_filler: bool,
    /// The gradient whose segments are being sent.
    current: Option<Tensor>,
}

/// A unit's gradients are ready together, and only a message that leaves at once can travel beside the next unit's work.
///
/// The root's tables may outweigh many blocks, so they are cut to the size of the largest.
fn one_message_per_unit(members: &[Member], parts: usize) -> Vec<Vec<Segment>> {
    let blocks = members.chunk_by(|first, second| first.unit == second.unit).filter(|unit| unit[0].unit.is_some());
    let sizes = blocks.map(|unit| unit.iter().map(|member| member.length.next_multiple_of(parts)).sum());
    let kinds: Vec<_> = members.iter().map(|member| (member.length, (member.parameter.dtype(), member.unit))).collect();
    plan_messages(&kinds, parts, sizes.fold(MESSAGE_ELEMENTS, usize::max))
}

impl Reducer {
    pub(crate) fn new(layout: &Layout, parameters: &Parameters) -> Self {
        let of_unit = |unit: &Unit| {
            let id = (!unit.is_root()).then(|| unit.id());
            let trained = unit.parameters().into_iter().filter(Parameter::is_trainable);
            trained.map(move |parameter| Member { length: parameter.tensor().numel(), parameter, unit: id })
        };
        let members: Vec<Member> = parameters.units().iter().flat_map(of_unit).rev().collect();
        let parts = if layout.sharding == Sharding::None { 1 } else { layout.mesh.data.size() };
        let messages = if layout.mesh.data.has_vendor_backend() {
            one_message_per_unit(&members, parts)
        } else {
            let kinds: Vec<_> = members.iter().map(|member| (member.length, member.parameter.dtype())).collect();
            plan_messages(&kinds, parts, MESSAGE_ELEMENTS)
        };
        let reducer = Self { layout: layout.clone(), parts, members, messages, state: RefCell::default() };
        reducer.reset();
        reducer
    }

    /// Drops all that the step has added up.
    pub(crate) fn reset(&self) {
        let count = self.members.len();
        self.state.replace(State { sums: vec![None; count], used: vec![false; count], ..State::default() });
    }

    /// Whether a backward pass is to send its gradients: each one if they are sharded, and else the step's last.
    pub(crate) fn wants_round(&self, is_last: bool) -> bool {
        self.layout.sharding >= Sharding::Gradients || (is_last && self.state.borrow().rounds == 0)
    }

    /// Whether the step has sent nothing, though it must before it ends.
    pub(crate) fn owes_round(&self) -> bool {
        self.layout.sharding < Sharding::Gradients && self.state.borrow().rounds == 0
    }

    pub(crate) fn expect_run(&self, unit: &Unit) {
        *self.state.borrow_mut().runs.entry(unit.id()).or_default() += 1;
    }

    pub(crate) fn forget_runs(&self) {
        self.state.borrow_mut().runs.clear();
    }

    pub(crate) fn finish_run(&self, unit: &Unit) -> Result<()> {
        let state = &mut *self.state.borrow_mut();
        state.runs.entry(unit.id()).and_modify(|runs| *runs = runs.saturating_sub(1));
        self.send_while(state, |state, member| {
            member.unit.is_some_and(|id| state.runs.get(&id).is_none_or(|runs| *runs == 0))
        })
    }

    /// Sends all the gradients, as `backward` adds to them. They are of a sum over `count` terms, or a filler's zeros.
    pub(crate) fn round(&self, count: usize, is_filler: bool, backward: impl FnOnce() -> Result<()>) -> Result<()> {
        self.begin_round(count, is_filler)?;
        backward()?;
        self.end_round()
    }

    pub(crate) fn begin_round(&self, count: usize, is_filler: bool) -> Result<()> {
        // The gradient of a sum would overflow in fp16, where that of the mean does not.
        let factor = if self.layout.compression == Compression::Fp16 {
            (self.layout.mesh.data.exchange("the count of tokens", &count)?.iter().sum::<usize>().max(1) as f64).recip()
        } else {
            1.0
        };
        if is_filler {
            self.unsent()?
                .into_iter()
                .for_each(|slot| self.state.borrow_mut().used[self.members.len() - 1 - slot] = true);
        }
        self.state.borrow_mut().round = Some(Round { next: 0, factor, is_filler, current: None });
        Ok(())
    }

    pub(crate) fn end_round(&self) -> Result<()> {
        let state = &mut *self.state.borrow_mut();
        self.send_while(state, |_, _| true)?;
        (state.round, state.rounds) = (None, state.rounds + 1);
        Ok(())
    }

    /// The parameters that got more gradient after their message had left, as one that two units share may.
    pub(crate) fn unsent(&self) -> Result<Vec<usize>> {
        let gradients = self.members.iter().rev().map(|member| member.parameter.tensor().grad());
        Ok(gradients
            .collect::<Result<Vec<_>>>()?
            .iter()
            .enumerate()
            .filter_map(|(slot, it)| it.as_ref().map(|_| slot))
            .collect())
    }

    /// The parameters that this process has sent no gradient for. It waits for no message.
    pub(crate) fn unused(&self) -> Vec<usize> {
        self.state.borrow().used.iter().rev().enumerate().filter_map(|(slot, used)| (!used).then_some(slot)).collect()
    }

    /// For each trained parameter: the flat sum of the part that this process updates, and whether it added to it.
    pub(crate) fn sums(&self) -> Result<Vec<(Tensor, bool)>> {
        let state = &mut *self.state.borrow_mut();
        self.receive(state, 0)?;
        let none = |member: &Member| Tensor::empty(&[0], member.parameter.dtype(), self.layout.optimizer_device());
        let all = self.members.iter().zip(&state.sums).zip(&state.used).rev();
        all.map(|((member, sum), used)| Ok((sum.clone().map_or_else(|| none(member), Ok)?, *used))).collect()
    }

    fn send_while(&self, state: &mut State, is_ready: impl Fn(&State, &Member) -> bool) -> Result<()> {
        while let Some(next) = state.round.as_ref().map(|round| round.next).filter(|next| *next < self.messages.len()) {
            if !self.messages[next].iter().all(|segment| is_ready(state, &self.members[segment.tensor])) {
                break;
            }
            // A whole sum takes its message's place, so only a scattered or narrowed one gains by being received early.
            let is_kept = self.parts == 1
                && self.layout.compression == Compression::None
                && self.layout.device == self.layout.optimizer_device();
            self.receive(state, if is_kept { usize::MAX } else { MESSAGES_IN_FLIGHT - 1 })?;
            self.send(state, next)?;
        }
        Ok(())
    }

    fn send(&self, state: &mut State, number: usize) -> Result<()> {
        let (Some(round), message) = (&mut state.round, &self.messages[number]) else { return Ok(()) };
        let first = &self.members[message[0].tensor].parameter;
        let (shape, dtype) = ([self.parts, width(message)], first.dtype());
        let (mut buffer, mut wholes) = (None, Vec::new());
        for segment in message {
            let Member { parameter, length, .. } = &self.members[segment.tensor];
            if segment.columns.start == 0 {
                round.current =
                    parameter.tensor().grad()?.map(|gradient| gradient.contiguous()?.flatten(0, -1)).transpose()?;
                parameter.tensor().clear_grad()?;
                state.used[segment.tensor] |= round.current.is_some() && !round.is_filler;
            }
            let gradient = round.current.as_ref();
            if let Some(whole) = gradient.filter(|_| message.len() == 1 && *length == shape[0] * shape[1]) {
                buffer = Some(whole.to_dtype(dtype)?.reshape(&shape)?);
                continue;
            }
            if self.parts == 1 {
                wholes.push(
                    gradient.map_or_else(
                        || Tensor::full(&[*length], 0.0, dtype, self.layout.device),
                        |it| Ok(it.clone()),
                    )?,
                );
                continue;
            }
            let buffer = match &buffer {
                Some(buffer) => buffer,
                None => buffer.insert(Tensor::empty(&shape, dtype, self.layout.device)?),
            };
            if gradient.is_none() || !length.is_multiple_of(self.parts) {
                hasten_torch::operator!("aten::zero_", buffer.narrow(1, segment.offset, segment.columns.len())?)?;
            }
            for (own, sent) in
                gradient.map(|flat| matching_views(flat, buffer, segment)).transpose()?.unwrap_or_default()
            {
                sent.copy_(&own)?;
            }
        }
        // Whole gradients lie end to end, so one call joins them.
        let joined = || Tensor::cat(&wholes, 0)?.to(self.layout.device, dtype)?.reshape(&shape);
        let buffer = buffer.map_or_else(joined, Ok)?;
        let buffer = match self.layout.compression {
            Compression::Fp16 => buffer.scale(round.factor)?.to_dtype(DType::F16)?,
            Compression::Bf16 => buffer.to_dtype(DType::BF16)?,
            _ => buffer,
        };
        let (group, of) = (&self.layout.mesh.data, format_args!("the gradients from {}", first.name()));
        let transfer =
            if self.parts == 1 { group.start_sum(&buffer, of)? } else { group.start_sum_and_scatter(&buffer, of)? };
        round.next += 1;
        state.in_flight.push_back((number, round.factor, transfer));
        Ok(())
    }

    /// Waits until at most `left` messages are in flight.
    fn receive(&self, state: &mut State, left: usize) -> Result<()> {
        while let Some((number, factor, transfer)) =
            (state.in_flight.len() > left).then(|| state.in_flight.pop_front()).flatten()
        {
            let (message, device) = (&self.messages[number], self.layout.optimizer_device());
            let dtype = self.members[message[0].tensor].parameter.dtype();
            let row = transfer.wait()?.flatten(0, -1)?.to(device, dtype)?;
            if self.layout.compression == Compression::Fp16 {
                row.scale_(factor.recip())?;
            }
            for Segment { tensor, columns, offset } in message {
                let part = if self.parts == 1 { 0 } else { self.layout.mesh.data.rank() };
                let length = shard_range(self.members[*tensor].length, part, self.parts).len();
                let Some(count) = columns.end.min(length).checked_sub(columns.start).filter(|count| *count > 0) else {
                    continue;
                };
                let received = row.narrow(0, *offset, count)?;
                let sum = match &mut state.sums[*tensor] {
                    Some(sum) => sum,
                    empty if count == length => {
                        *empty = Some(received);
                        continue;
                    }
                    empty => empty.insert(Tensor::full(&[length], 0.0, dtype, device)?),
                };
                sum.narrow(0, columns.start, count)?.add_(&received)?;
            }
        }
        Ok(())
    }
}
