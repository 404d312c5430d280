//! Choosing a device: the one that was named, or the best that works.

use hasten_hardware::internal::{
    Candidate, Card, Layer, Standing, candidates, simulated_cards, simulated_kinds, visible_cards,
};
use hasten_hardware::{DeviceKind, Host};
use hasten_plan::format_bytes;
use hasten_torch::internal::{Install, Request, Unusable, open};
use hasten_torch::{Device, note};

use super::{Capabilities, DeviceHandle};
use crate::training::update::has_fused_kernels;
use crate::{Error, Result, Settings, Simulation, refuse};

/// One attempt to find a device.
pub(super) struct Choice<'a> {
    pub(super) host: &'a Host,
    pub(super) settings: &'a Settings,
    pub(super) install: Install,
}

impl Choice<'_> {
    pub(super) fn make(&self) -> Result<DeviceHandle> {
        match (self.settings.device, &self.settings.simulation) {
            (None | Some(DeviceKind::Cpu), Some(_)) => {
                let kinds: Vec<_> = simulated_kinds().map(|kind| kind.to_string()).collect();
                refuse!("a simulation needs an accelerator to simulate. Name one as the device: {}.", kinds.join(", "))
            }
            (Some(kind), _) => self.named(kind).map_err(|unusable| refusal(kind, unusable)),
            (None, None) => self.best(),
        }
    }

    pub(super) fn named(&self, kind: DeviceKind) -> Result<DeviceHandle, Unusable> {
        let Some(Simulation { card, memory }) = &self.settings.simulation else {
            return self.open(kind, &visible_cards(self.host, kind)?, "as asked".to_owned());
        };
        let cards = simulated_cards(self.host, kind, card.as_deref(), *memory)?;
        note(format_args!(
            "Notice: {kind} is simulated. The CPU stands in for the {} with {}, so speed here says nothing about it.",
            cards[0].name,
            format_bytes(cards[0].memory.unwrap_or_default())
        ));
        self.open(kind, &cards, "as asked".to_owned())
    }

    fn best(&self) -> Result<DeviceHandle> {
        let candidates = candidates(self.host);
        let reason =
            if candidates.len() == 1 { "the only accelerator here" } else { "the best accelerator here that works" };
        let fallback =
            if candidates.is_empty() { "no accelerator was found" } else { "no accelerator here can be used" };
        for Candidate { kind, cards } in candidates {
            // An integrated GPU gains too little to download gigabytes for unasked.
            let is_worth_a_download = cards
                .as_ref()
                .is_ok_and(|cards| cards[0].standing == Standing::Discrete || cards[0].build.wheel.is_none());
            let choice = Choice { install: if is_worth_a_download { self.install } else { Install::Never }, ..*self };
            match cards.map_err(Unusable::from).and_then(|cards| choice.open(kind, &cards, reason.to_owned())) {
                Ok(device) => return Ok(device),
                Err(Unusable::Obstacle(obstacle)) if obstacle.layer != Layer::Setting => {
                    let is_fault = ![Layer::Preference, Layer::Mask].contains(&obstacle.layer);
                    note(format_args!(
                        "{}: {kind} is not used, because {obstacle}",
                        if is_fault { "Warning" } else { "Notice" }
                    ));
                }
                Err(unusable) => return Err(refusal(kind, unusable)),
            }
        }
        let processor = self.named(DeviceKind::Cpu).map_err(|unusable| refusal(DeviceKind::Cpu, unusable))?;
        Ok(DeviceHandle { reason: fallback.to_owned(), ..processor })
    }

    fn open(&self, kind: DeviceKind, cards: &[Card], reason: String) -> Result<DeviceHandle, Unusable> {
        let (ranks, is_simulated) = (&self.settings.ranks, self.settings.simulation.is_some());
        let request = Request {
            host: self.host,
            kind,
            cards,
            local_rank: ranks.local_rank,
            local_size: ranks.local_size,
            simulate: is_simulated,
            install: self.install,
        };
        // PyTorch may number unlike cards in another order, and all the ranks of a job must make the same choices.
        let card = cards.iter().fold(request.card().clone(), Card::limited_by);
        let mut handle = DeviceHandle {
            kind,
            device: Device::CPU,
            name: if is_simulated { format!("simulated {}", card.name) } else { card.name.clone() },
            reason,
            capabilities: Capabilities::of(kind, &card),
            card,
            is_simulated,
            packages: Vec::new(),
            variables: Vec::new(),
        };
        if kind != DeviceKind::Cpu {
            let opened = open(&request)?;
            (handle.device, handle.packages, handle.variables) = (opened.device, opened.packages, opened.variables);
            let capabilities = &mut handle.capabilities;
            capabilities.memory = handle.device.capacity().ok().map(|(_, total)| total).or(capabilities.memory);
            capabilities.fused_optimizers = has_fused_kernels(handle.device)?;
        }
        Ok(handle)
    }
}

fn refusal(kind: DeviceKind, unusable: Unusable) -> Error {
    match unusable {
        Unusable::Obstacle(obstacle) => Error::Refused(format!("cannot use device {kind}: {obstacle}")),
        Unusable::Error(error) => error,
    }
}
