//! Gaudi accelerators.

use crate::card::{Card, GIB, Support};
use crate::obstacle::{Layer, Obstacle};
use crate::survey::keep;
use crate::vendor::{Backend, Build, Package, Quirks, Seat, Vendor};
use crate::{Host, pci, tool};

const HABANA: u32 = 0x1da3;
/// An inference card from the same maker, which PyTorch does not drive.
const GOYA: u32 = 0x0001;
const MASK: &str = "HABANA_VISIBLE_MODULES";
const MODULE: &str = "HLS_MODULE_ID";
const LAZY_MODE: &str = "PT_HPU_LAZY_MODE";
/// The switches of plug-ins 1.21 and 1.22, each with the value that leaves their fused attention off.
const ATTENTION_SWITCHES: [(&str, bool); 2] = [("PT_HPU_USE_OVERRIDE_ATEN_SDPA", false), ("PT_HPU_USE_ATEN_SDPA", true)];

pub(super) const VENDOR: Vendor = Vendor {
    name: "hpu",
    hardware: "Gaudi card",
    torch_code: 15,
    find,
    reach,
    mask,
    mask_variable: Some(MASK),
    distributed_type: Some("MULTI_HPU"),
    check_settings,
    step_marker,
    environment,
    // Older plug-ins are lazy by default.
    own_environment: &[(LAZY_MODE, "0")],
    default_environment: |_, _| Vec::new(),
    variables: &[MASK, MODULE, LAZY_MODE, "HABANA_VISIBLE_DEVICES", "PT_HPU_RECIPE_CACHE_CONFIG"],
    wheel_libraries: &[],
    packages: &[Package {
        module: "habana_frameworks.torch",
        title: "the Gaudi plug-in",
        required: Some(
            "Run `habanalabs-installer.sh install --type pytorch`, or use Intel's Gaudi image, and activate that \
             Python or set HASTEN_TORCH to it",
        ),
        // It checks PyTorch's version itself, and says which it needs.
        mismatch: |_, _| None,
        notice: None,
    }],
    backends: &[Backend { name: "hccl", module: Some("habana_frameworks.torch.distributed.hccl"), averages: false }],
    quirks: Quirks {
        one_device_per_process: true,
        compiles_shapes: true,
        out_of_memory_texts: &["PT_DEVMEM Allocation failed"],
        standard_allocator: false,
        synchronizes_streams: false,
        launches_late: true,
        falls_back_to_host: true,
        host_generators: true,
        autocast_rules: [
            "mul.Tensor mul.Scalar mean mean.dim softmax.int log_softmax.int layer_norm",
            "embedding div.Tensor cross_entropy_loss",
        ],
        ..Quirks::NONE
    },
    simulated: || vec![("gaudi2", card(0x1020)), ("gaudi1", card(0x1000)), ("gaudi3", card(0x1060))],
};

/// The plug-in brings the device's library.
const BUILD: Build = Build {
    name: "hpu",
    library: None,
    wheel: None,
    driver_remedy: "Run `habanalabs-installer.sh install --type base`; `hl-smi` must then list a card that is not in use",
};

fn card(device: u32) -> Card {
    let gaudi = |name: &str, gibibytes: u64| Card {
        memory: Some(gibibytes * GIB),
        fp8: Support::Native,
        float64: false,
        ..Card::new(name, &BUILD)
    };
    match device {
        0x1000..0x1020 => Card { fp16: Support::Absent, fp8: Support::Absent, ..gaudi("Gaudi 1", 32) },
        // Its format keeps the highest exponent for infinity.
        0x1020..0x1060 => Card { fp8_limit: Some(240.0), ..gaudi("Gaudi 2", 96) },
        _ => gaudi("Gaudi 3", 128),
    }
}

fn find(host: &Host) -> Vec<Card> {
    let cards = host.pci_devices(HABANA).into_iter().filter(|device| device.device != GOYA);
    cards.map(|device| Card { address: device.address, ..card(device.device) }).collect()
}

/// Gives each card its module id, which is neither its index nor the number of its device file.
fn reach(host: &Host, cards: Vec<Card>) -> Result<Vec<Card>, Obstacle> {
    let mut cards = keep(cards, |card| {
        let is_card = |name: &String| name.strip_prefix("accel").is_some_and(|number| number.parse::<u32>().is_ok());
        let Some(node) = host.list(&pci::file(&card.address, "accel")).into_iter().find(is_card) else {
            let cause = format!("the {} is not bound to the `habanalabs` kernel driver", card.name);
            return Err(Obstacle::new(Layer::Driver, cause, BUILD.driver_remedy));
        };
        host.may_open(&format!("dev/accel/{node}"), "--runtime=habana -e HABANA_VISIBLE_DEVICES=all")
    })?;
    let listed = std::cell::LazyCell::new(|| host.tool("hl-smi", &["-Q", "bus_id,module_id", "-f", "csv"]));
    for card in &mut cards {
        let from_tool = || {
            let row = tool::rows(listed.as_ref()?).find(|row| row[0].eq_ignore_ascii_case(&card.address))?;
            row.get(1).map(|&id| id.to_owned())
        };
        let id = host.read(&pci::file(&card.address, "module_id")).or_else(from_tool);
        card.id = id.map(|id| id.trim().to_owned()).filter(|id| id.parse::<u32>().is_ok());
    }
    cards.sort_by_key(|card| card.id.as_ref().and_then(|id| id.parse::<u32>().ok()));
    Ok(cards)
}

fn mask(host: &Host, cards: Vec<Card>) -> Result<Vec<Card>, Obstacle> {
    let Some(list) = host.variable(MASK).filter(|list| !list.is_empty()) else { return Ok(cards) };
    let known: Vec<&str> = cards.iter().filter_map(|card| card.id.as_deref()).collect();
    let module = |entry: &str| match cards.iter().find(|card| card.id.as_deref() == Some(entry)) {
        Some(card) => Ok(card.clone()),
        None if known.is_empty() => Ok(Card { id: Some(entry.to_owned()), ..cards[0].clone() }),
        None => Err(Obstacle::new(
            Layer::Setting,
            format!("{MASK} names module `{entry}`, and the modules here are {}", known.join(", ")),
            format!("Correct it, or run `unset {MASK}`"),
        )),
    };
    list.split(',').map(str::trim).map(module).collect()
}

fn check_settings(host: &Host) -> Result<(), Obstacle> {
    // A Python program has its own model, and marks its steps.
    if host.marks_steps() {
        return Ok(());
    }
    check_attention(host)?;
    check_lazy_mode(host)
}

/// The fused kernel's backward gives a bias, such as T5's, the bias itself or nothing as its gradient.
fn check_attention(host: &Host) -> Result<(), Obstacle> {
    for (switch, unfused) in ATTENTION_SWITCHES {
        let Some(value) = host.variable(switch).filter(|value| !value.is_empty()) else { continue };
        let is_on = !["0", "false"].contains(&value.to_lowercase().as_str());
        if is_on != unfused {
            let cause = format!("{switch}={value} asks for the plug-in's fused attention, which can give wrong gradients");
            return Err(Obstacle::new(Layer::Setting, cause, format!("Run `unset {switch}`")));
        }
    }
    Ok(())
}

/// Lazy mode runs nothing until Python marks a step.
fn check_lazy_mode(host: &Host) -> Result<(), Obstacle> {
    match host.variable(LAZY_MODE) {
        None | Some("" | "0") => Ok(()),
        Some(mode) => Err(Obstacle::new(
            Layer::Setting,
            format!("{LAZY_MODE}={mode} asks for lazy mode, and hasten runs Gaudi in eager mode only"),
            format!("Run `export {LAZY_MODE}=0`"),
        )),
    }
}

fn step_marker(host: &Host) -> Option<&'static str> {
    host.variable(LAZY_MODE).filter(|mode| !["", "0"].contains(mode)).map(|_| "habana_frameworks.torch.core.mark_step")
}

/// A lone process with no mask takes whichever module is free.
fn environment(host: &Host, seat: &Seat) -> Vec<(&'static str, String)> {
    let is_set = |name| host.variable(name).is_some_and(|value| !value.is_empty());
    let has_own_module = (seat.local_size > 1 || is_set(MASK)) && !is_set(MODULE);
    let module = || (MODULE, seat.card_id.map_or_else(|| seat.local_rank.to_string(), str::to_owned));
    has_own_module.then(module).into_iter().collect()
}
