//! Which cards a process could use, and in what order to try the kinds.

use crate::card::{Card, Standing};
use crate::obstacle::{Layer, Obstacle};
use crate::{DeviceKind, Host};

/// How many cards a simulated machine has.
const SIMULATED_CARDS: usize = 2;

/// A kind of accelerator that is plugged in.
#[derive(Debug)]
pub struct Candidate {
    pub kind: DeviceKind,
    /// Its visible cards, or why the automatic choice passes it over.
    pub cards: Result<Vec<Card>, Obstacle>,
}

/// The cards of one kind that have a driver, may be opened and are not masked. There is at least one.
pub fn visible_cards(host: &Host, kind: DeviceKind) -> Result<Vec<Card>, Obstacle> {
    (kind.vendor().check_settings)(host)?;
    usable_cards(host, kind)
}

/// As [`visible_cards`], for any program, and so under any of the vendor's settings.
pub fn usable_cards(host: &Host, kind: DeviceKind) -> Result<Vec<Card>, Obstacle> {
    let cards = (kind.vendor().find)(host);
    if cards.is_empty() {
        return Err(Obstacle::new(
            Layer::Hardware,
            format!("no {} was found", kind.hardware()),
            "`hasten env` lists what is here",
        ));
    }
    reachable(host, kind, cards)
}

fn reachable(host: &Host, kind: DeviceKind, cards: Vec<Card>) -> Result<Vec<Card>, Obstacle> {
    (kind.vendor().mask)(host, (kind.vendor().reach)(host, cards)?)
}

/// Every kind of accelerator that is plugged in, best first.
pub fn candidates(host: &Host) -> Vec<Candidate> {
    ranked(host, |kind, cards| (kind.vendor().check_settings)(host).and_then(|()| reachable(host, kind, cards)))
}

/// The best kind that any program could use, or else why the best one cannot. `view` gives the machine under its mask.
pub fn best_usable(view: impl Fn(DeviceKind) -> Host) -> Result<(DeviceKind, Vec<Card>), Obstacle> {
    let mut first_obstacle = None;
    for Candidate { kind, cards } in ranked(&view(DeviceKind::Cpu), |kind, cards| reachable(&view(kind), kind, cards)) {
        match cards {
            Ok(cards) => return Ok((kind, cards)),
            Err(obstacle) => first_obstacle = first_obstacle.or(Some(obstacle)),
        }
    }
    Err(first_obstacle.unwrap_or_else(|| {
        Obstacle::new(Layer::Hardware, "no accelerator was found", "`hasten env` lists what is here")
    }))
}

fn ranked(host: &Host, reach: impl Fn(DeviceKind, Vec<Card>) -> Result<Vec<Card>, Obstacle>) -> Vec<Candidate> {
    let accelerators = DeviceKind::ALL.iter().copied().filter(|kind| *kind != DeviceKind::Cpu);
    let mut found: Vec<_> = accelerators
        .filter_map(|kind| {
            let cards = (kind.vendor().find)(host);
            Some((cards.iter().map(|card| card.standing).min()?, kind, cards))
        })
        .collect();
    found.sort_by_key(|(standing, ..)| *standing);
    let best = found.first().map(|(standing, ..)| *standing);
    let assess = |(standing, kind, cards): (Standing, DeviceKind, Vec<Card>)| {
        let by_name =
            |cause| Err(Obstacle::new(Layer::Preference, cause, format!("Name {kind} as the device to try it anyway")));
        let cards = match standing {
            Standing::Unsupported => by_name(format!("PyTorch does not support the {}", cards[0].name)),
            // Even if that card is broken or masked: a job that was meant for it would crawl here.
            Standing::Integrated if best == Some(Standing::Discrete) => {
                by_name(format!("the {} is not a discrete card, and this machine has one", cards[0].name))
            }
            _ => reach(kind, cards),
        };
        Candidate { kind, cards }
    };
    found.into_iter().map(assess).collect()
}

/// The kinds that can be simulated.
pub fn simulated_kinds() -> impl Iterator<Item = DeviceKind> {
    DeviceKind::ALL.iter().copied().filter(|kind| !(kind.vendor().simulated)().is_empty())
}

/// The visible cards of a made-up machine, under the vendor's real settings and mask.
pub fn simulated_cards(
    host: &Host,
    kind: DeviceKind,
    model: Option<&str>,
    memory: Option<u64>,
) -> Result<Vec<Card>, Obstacle> {
    let models = (kind.vendor().simulated)();
    let Some((_, card)) = models.iter().find(|(name, _)| model.is_none_or(|model| model.eq_ignore_ascii_case(name)))
    else {
        let names: Vec<_> = models.iter().map(|(name, _)| *name).collect();
        return Err(match model.filter(|_| !names.is_empty()) {
            Some(model) => Obstacle::new(
                Layer::Setting,
                format!("there is no simulated card `{model}`"),
                format!("Choose from {}", names.join(", ")),
            ),
            None => Obstacle::new(Layer::Setting, "it has no simulation", "Name an accelerator as the device"),
        });
    };
    (kind.vendor().check_settings)(host)?;
    let card = |index: usize| Card { id: Some(index.to_string()), memory: memory.or(card.memory), ..card.clone() };
    (kind.vendor().mask)(host, (0..SIMULATED_CARDS).map(card).collect())
}

/// The cards for which `check` passes, or else the first one's obstacle.
pub(crate) fn keep(cards: Vec<Card>, check: impl Fn(&Card) -> Result<(), Obstacle>) -> Result<Vec<Card>, Obstacle> {
    let (mut kept, mut first_obstacle) = (Vec::new(), None);
    for card in cards {
        match check(&card) {
            Ok(()) => kept.push(card),
            Err(obstacle) => first_obstacle = first_obstacle.or(Some(obstacle)),
        }
    }
    first_obstacle.filter(|_| kept.is_empty()).map_or(Ok(kept), Err)
}

/// `shown`, unless the mask in `variable` left nothing.
pub(crate) fn unless_all_hidden(host: &Host, variable: &str, shown: Vec<Card>) -> Result<Vec<Card>, Obstacle> {
    if !shown.is_empty() {
        return Ok(shown);
    }
    let cause = format!("{variable}={} shows no card", host.variable(variable).unwrap_or_default());
    Err(Obstacle::new(Layer::Mask, cause, format!("Correct it, or run `unset {variable}`")))
}
