//! Choosing a device: the one that was named, or the best that works.

use hasten_hardware::internal::{
    Candidate, Card, Layer, Obstacle, Standing, candidates, simulated_cards, simulated_kinds, visible_cards,
};
use hasten_hardware::{DeviceKind, Host};
use hasten_plan::{Ranks, format_bytes};
use hasten_torch::internal::{Install, Request, Unusable, open};
use hasten_torch::{Device, note};

use super::{Capabilities, DeviceHandle};
use crate::{Error, Problem, Remedy, Result, refuse};

/// A simulated device. The default is the vendor's usual card, with its real memory.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Simulation {
    /// The model of card. A name that is not known is refused, with those that are.
    pub card: Option<String>,
    /// The bytes of memory on each card.
    pub memory: Option<u64>,
}

/// The device that a process wants.
#[derive(Clone, Copy)]
pub(crate) struct DeviceRequest<'a> {
    pub(crate) host: &'a Host,
    /// `None` takes the best device.
    pub(crate) kind: Option<DeviceKind>,
    pub(crate) simulation: Option<&'a Simulation>,
    /// The local rank picks the card.
    pub(crate) ranks: &'a Ranks,
    pub(crate) install: Install,
}

impl DeviceRequest<'_> {
    pub(crate) fn open(&self) -> Result<DeviceHandle> {
        if self.simulation.is_some() && matches!(self.kind, None | Some(DeviceKind::Cpu)) {
            let kinds: Vec<_> = simulated_kinds().map(|kind| kind.to_string()).collect();
            refuse!("a simulation needs an accelerator to simulate. Name one as the device: {}.", kinds.join(", "));
        }
        match self.kind {
            Some(kind) => self.open_kind(kind).map_err(|unusable| refusal(kind, unusable)),
            None => self.open_best(),
        }
    }

    pub(super) fn open_kind(&self, kind: DeviceKind) -> Result<DeviceHandle, Unusable> {
        let Some(Simulation { card, memory }) = self.simulation else {
            return self.open_cards(kind, &visible_cards(self.host, kind)?, "as asked");
        };
        let cards = simulated_cards(self.host, kind, card.as_deref(), *memory)?;
        note(format_args!(
            "Notice: {kind} is simulated. The CPU stands in for the {} with {}, so speed here says nothing about it.",
            cards[0].name,
            format_bytes(cards[0].memory.unwrap_or_default())
        ));
        self.open_cards(kind, &cards, "as asked")
    }

    fn open_best(&self) -> Result<DeviceHandle> {
        let candidates = candidates(self.host);
        let reason =
            if candidates.len() == 1 { "the only accelerator here" } else { "the best accelerator here that works" };
        let reason_for_cpu =
            if candidates.is_empty() { "no accelerator was found" } else { "no accelerator here can be used" };
        for candidate in candidates {
            let kind = candidate.kind;
            match self.open_candidate(candidate, reason) {
                Ok(device) => return Ok(device),
                Err(Unusable::Obstacle(obstacle)) if obstacle.layer != Layer::Setting => {
                    let is_intended = matches!(obstacle.layer, Layer::Preference | Layer::Mask);
                    let level = if is_intended { "Notice" } else { "Warning" };
                    note(format_args!("{level}: {kind} is not used, because {obstacle}"));
                }
                Err(unusable) => return Err(refusal(kind, unusable)),
            }
        }
        let cpu = self.open_kind(DeviceKind::Cpu).map_err(|unusable| refusal(DeviceKind::Cpu, unusable))?;
        Ok(DeviceHandle { reason: reason_for_cpu.to_owned(), ..cpu })
    }

    fn open_candidate(&self, candidate: Candidate, reason: &str) -> Result<DeviceHandle, Unusable> {
        let cards = candidate.cards?;
        // An integrated GPU gains too little to download gigabytes for unasked.
        let is_worth_a_download = cards[0].standing == Standing::Discrete || cards[0].build.wheel.is_none();
        let install = if is_worth_a_download { self.install } else { Install::Never };
        Self { install, ..*self }.open_cards(candidate.kind, &cards, reason)
    }

    fn open_cards(&self, kind: DeviceKind, cards: &[Card], reason: &str) -> Result<DeviceHandle, Unusable> {
        let is_simulated = self.simulation.is_some();
        let request = Request {
            host: self.host,
            kind,
            cards,
            local_rank: self.ranks.local_rank,
            local_size: self.ranks.local_size,
            simulate: is_simulated,
            install: self.install,
        };
        // PyTorch may number unlike cards in another order, and all the ranks of a job must make the same choices.
        let card = cards.iter().fold(request.card().clone(), Card::limited_by);
        let mut handle = DeviceHandle {
            kind,
            device: Device::CPU,
            name: if is_simulated { format!("simulated {}", card.name) } else { card.name.clone() },
            reason: reason.to_owned(),
            capabilities: Capabilities::of(kind, &card),
            card,
            is_simulated,
            packages: Vec::new(),
            variables: Vec::new(),
        };
        if kind == DeviceKind::Cpu {
            return Ok(handle);
        }
        let opened = open(&request)?;
        handle.device = opened.device;
        handle.packages = opened.packages;
        handle.variables = opened.variables;
        if let Ok((_, total)) = handle.device.capacity() {
            handle.capabilities.memory = Some(total);
        }
        Ok(handle)
    }
}

fn refusal(kind: DeviceKind, unusable: Unusable) -> Error {
    let obstacle: Obstacle = match unusable {
        Unusable::Obstacle(obstacle) => obstacle,
        Unusable::Error(error) => return error,
    };
    let cause = format!("cannot use device {kind}: {obstacle}");
    if obstacle.layer == Layer::Hardware {
        return Error::refused(Problem::new(cause, Remedy::UseCpuOrSimulate { device: kind.to_string() }));
    }
    Error::refused(cause)
}
