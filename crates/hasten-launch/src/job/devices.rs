//! The devices that this machine's workers get.

use hasten_hardware::internal::{Card, Layer, Obstacle, Seat, best_usable, simulated_cards, usable_cards};
use hasten_hardware::{DeviceKind, Host};

use super::Variables;
use super::layout::Layout;
use super::mode::{Mode, Strategy, Wanted};
use crate::options::Options;
use crate::options::setting::truth_of;
use crate::{Result, refuse};

pub(crate) struct Devices {
    /// `None` in a plan for an accelerator that this machine does not have, and that the options do not name.
    pub(crate) kind: Option<DeviceKind>,
    /// Empty on the CPU, and in a plan for another machine.
    pub(crate) cards: Vec<Card>,
    pub(crate) is_simulated: bool,
    /// The machine, under the mask that `--gpu_ids` gives.
    host: Host,
    mask: Option<String>,
}

impl Devices {
    /// `is_elsewhere` says that no worker will run here, so that what is missing is only worth a warning.
    pub(crate) fn find(
        options: &Options,
        mode: &Mode,
        host: &Host,
        is_elsewhere: bool,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let mask = mask(options)?;
        let is_simulated =
            options.is_on("simulate") || host.variable("HASTEN_SIMULATE").and_then(truth_of) == Some(true);
        let on = |kind: DeviceKind, cards| Self {
            kind: Some(kind),
            cards,
            is_simulated,
            host: masked(host, kind, mask.as_deref()),
            mask: mask.clone(),
        };
        let cards_of = |kind: DeviceKind| {
            let host = masked(host, kind, mask.as_deref());
            if is_simulated { simulated_cards(&host, kind, None, None) } else { usable_cards(&host, kind) }
        };
        let named = host.variable("HASTEN_DEVICE").and_then(|name| name.parse().ok()).filter(|_| is_simulated);
        let obstacle = match (mode.wanted, named) {
            (Wanted::Kind(DeviceKind::Cpu), _) => return Ok(on(DeviceKind::Cpu, Vec::new())),
            (Wanted::Kind(kind), _) | (_, Some(kind)) => match cards_of(kind) {
                Ok(cards) => return Ok(on(kind, cards)),
                Err(obstacle) => obstacle,
            },
            _ if is_simulated => {
                refuse!("a simulation needs a kind of device. Name it with HASTEN_DEVICE, or with distributed_type.")
            }
            _ => match best_usable(|kind| masked(host, kind, mask.as_deref())) {
                Ok((kind, cards)) => return Ok(on(kind, cards)),
                Err(obstacle) => obstacle,
            },
        };

        let is_sharded = mode.strategy != Strategy::Plain;
        if is_elsewhere && (mode.wanted != Wanted::Anything || is_sharded || mask.is_some()) {
            warnings.push(format!("the plan is for a machine with an accelerator. On this one, {obstacle}"));
            let kind = if let Wanted::Kind(kind) = mode.wanted { Some(kind) } else { None };
            return Ok(Self { kind, ..on(kind.unwrap_or(usual_accelerator()), Vec::new()) });
        }
        if mode.wanted != Wanted::Anything || obstacle.layer == Layer::Setting {
            refuse!(
                "{} needs an accelerator, and here {} To run on the CPU, pass {}.",
                mode.wanted_by,
                without_advice(&obstacle),
                if options.get("device").is_some() { "--device cpu" } else { "--cpu" }
            );
        }
        if is_sharded || mask.is_some() || ![Layer::Hardware, Layer::Preference, Layer::Mask].contains(&obstacle.layer)
        {
            warnings.push(format!("the job runs on the CPU, because {}", without_advice(&obstacle)));
        }
        Ok(on(DeviceKind::Cpu, Vec::new()))
    }

    pub(crate) fn is_cpu(&self) -> bool {
        self.kind == Some(DeviceKind::Cpu)
    }

    /// The cards, or in a plan for another machine those that the mask names.
    pub(crate) fn count(&self) -> usize {
        let in_mask = self.mask.as_ref().filter(|_| !self.is_cpu()).map_or(1, |mask| mask.split(',').count());
        if self.cards.is_empty() { in_mask } else { self.cards.len() }
    }

    /// torchrun lets workers share cards, and so does a job that asked for none.
    pub(crate) fn check_count(
        &self,
        options: &Options,
        mode: &Mode,
        layout: &Layout,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        // A scheduler may show each of its tasks only its own cards.
        let (workers, cards) = (layout.workers, self.cards.len());
        if cards == 0 || workers <= cards {
            return Ok(());
        }
        let problem = format!("there are {workers} workers on this machine, and only {cards} of its cards can be used");
        if options.is_on("dry_run")
            || options.is_torchruns()
            || (mode.wanted == Wanted::Anything && mode.strategy == Strategy::Plain)
        {
            warnings.push(problem);
            return Ok(());
        }
        refuse!("{problem}. Pass --num_processes {}, or --cpu.", cards * layout.launchers)
    }

    /// The mask, and what the vendor's libraries need to know about a worker's place.
    pub(crate) fn variables(&self, local_rank: usize, local_size: usize, sees_only_its_own: bool) -> Variables {
        let vendor = self.kind.unwrap_or(usual_accelerator()).vendor();
        let shown = vendor.mask_variable.and_then(|name| self.host.variable(name)).filter(|list| !list.is_empty());
        let entry = shown.and_then(|list| list.split(',').nth(local_rank)).map(|entry| entry.trim().to_owned());
        let card = self.cards.get(local_rank);
        let id = card.and_then(|card| card.id.as_deref()).or(entry.as_deref());
        let seat = Seat { card_name: card.map_or("", |card| &card.name), card_id: id, local_rank, local_size };
        let mut variables: Variables =
            (vendor.environment)(&self.host, &seat).into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        let own = sees_only_its_own.then(|| id.map_or_else(|| local_rank.to_string(), str::to_owned));
        variables.extend(vendor.mask_variable.map(str::to_owned).zip(own.or(self.mask.clone())));
        variables
    }
}

fn usual_accelerator() -> DeviceKind {
    DeviceKind::ALL[1]
}

fn masked(host: &Host, kind: DeviceKind, mask: Option<&str>) -> Host {
    kind.vendor()
        .mask_variable
        .zip(mask)
        .map_or_else(|| host.clone(), |(name, mask)| host.clone().with_variable(name, mask))
}

/// The remedy for missing hardware is worded for commands that take `--device`.
fn without_advice(obstacle: &Obstacle) -> String {
    if obstacle.layer == Layer::Hardware { format!("{}.", obstacle.cause) } else { obstacle.to_string() }
}

fn mask(options: &Options) -> Result<Option<String>> {
    let Some(text) = options.get("gpu_ids") else { return Ok(None) };
    let entries: Vec<&str> = text.trim_matches(['[', ']', ' ']).split(',').map(str::trim).collect();
    if matches!(entries[..], [only] if only.is_empty() || only.eq_ignore_ascii_case("all")) {
        return Ok(None);
    }
    let is_id = |entry: &&str| {
        entry.starts_with(|first: char| first.is_ascii_digit() || first.is_ascii_uppercase()) && !entry.contains(' ')
    };
    if !entries.iter().all(is_id) || (1..entries.len()).any(|at| entries[..at].contains(&entries[at])) {
        refuse!("gpu_ids is `{text}`, and must be `all` or a list of different cards, such as 0,1");
    }
    Ok(Some(entries.join(",")))
}
