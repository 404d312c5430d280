//! Intel GPUs.

use serde_json::Value;

use crate::card::{Card, GIB, Standing, Support};
use crate::obstacle::{Layer, Obstacle};
use crate::survey::{keep, unless_all_hidden};
use crate::vendor::{Backend, Build, Flash, FusedAttention, Package, Quirks, Seat, Vendor, Wheel};
use crate::{Host, pci};

const INTEL: u32 = 0x8086;
const MASK: &str = "ZE_AFFINITY_MASK";
const HIERARCHY: &str = "ZE_FLAT_DEVICE_HIERARCHY";
const NO_FLOAT64: &str = "Required aspect fp64 is not supported on the device";
const INTEGRATED_ADDRESS: &str = "0000:00:02.0";

pub(super) const VENDOR: Vendor = Vendor {
    name: "xpu",
    hardware: "Intel GPU",
    torch_code: 12,
    find,
    reach,
    mask,
    mask_variable: Some(MASK),
    distributed_type: Some("MULTI_XPU"),
    environment,
    variables: &[
        MASK,
        HIERARCHY,
        "ONEAPI_DEVICE_SELECTOR",
        "PYTORCH_ENABLE_XPU_FALLBACK",
        "UR_L0_ENABLE_RELAXED_ALLOCATION_LIMITS",
        "CCL_PROCESS_LAUNCHER",
        "CCL_ATL_TRANSPORT",
    ],
    packages: &[Package {
        module: "intel_extension_for_pytorch",
        title: "IPEX",
        required: None,
        mismatch: ipex_mismatch,
        notice: Some("IPEX is no longer maintained, and stock PyTorch drives Intel GPUs without it"),
    }],
    backends: &[
        Backend { name: "xccl", module: None, averages: true },
        Backend { name: "ccl", module: Some("oneccl_bindings_for_pytorch"), averages: false },
    ],
    quirks: Quirks {
        out_of_memory_texts: &["XPU out of memory", "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY"],
        free_memory_error: Some("The device doesn't support querying the available free memory"),
        float64_error: NO_FLOAT64,
        fused_optimizer_error: Some(NO_FLOAT64),
        queues_uploads: true,
        // oneDNN makes a primitive for each shape of a product or of attention.
        compiles_shapes: true,
        optional_operators: "_fused_adamw_ _fused_sgd_ native_dropout_backward _foreach mm.dtype addmm.dtype_out",
        // Only the Max series and the B-series, which are also the cards with 64-bit floats, have flash's backward.
        fused_attention: |card| FusedAttention {
            flash: if card.float64 { Flash::Dense } else { Flash::Absent },
            efficient: false,
        },
        ..Quirks::NONE
    },
    simulated: || vec![("a770", card(0x56a0, "")), ("b580", card(0xe20b, "")), ("max1100", card(0x0bda, ""))],
    ..Vendor::PLAIN
};

const BUILD: Build = Build {
    name: "xpu",
    library: Some("libtorch_xpu"),
    wheel: Some(Wheel { version: "2.15.0", index: Some("https://download.pytorch.org/whl/xpu"), check: |_, _| Ok(()) }),
    driver_remedy: "Install Intel's compute runtime (on Ubuntu, `sudo apt install libze1 libze-intel-gpu1 \
                    intel-opencl-icd`) on Linux 6.12 or later, and check ONEAPI_DEVICE_SELECTOR",
};

/// From the kernel's list of device ids. A model that is sold with two sizes of memory has the larger.
fn card(device: u32, address: &str) -> Card {
    let (model, gibibytes, standing) = match device {
        0x56a0 => ("Arc A770", Some(16), Standing::Discrete),
        0x56a1 => ("Arc A750", Some(8), Standing::Discrete),
        0x5690..=0x56bf => ("Arc A-series GPU", None, Standing::Discrete),
        0x56c0..=0x56c2 => ("Data Center GPU Flex", None, Standing::Discrete),
        0x0bd5 => ("Data Center GPU Max 1550", Some(128), Standing::Discrete),
        0x0bda => ("Data Center GPU Max 1100", Some(48), Standing::Discrete),
        0x0b69 | 0x0b6e | 0x0bd4..=0x0be5 => ("Data Center GPU Max", None, Standing::Discrete),
        0xe20b => ("Arc B580", Some(12), Standing::Discrete),
        0xe200..=0xe2ff => ("Arc B-series GPU", None, Standing::Discrete),
        // Meteor Lake H, Arrow Lake H, Lunar Lake and Panther Lake.
        0x7d55 | 0x7dd5 | 0x7d51 | 0x7dd1 | 0x6420 | 0x64a0 | 0x64b0 | 0xb080..=0xb0bf => {
            ("Arc integrated GPU", None, Standing::Integrated)
        }
        0x4905..=0x4909 => ("Iris Xe MAX", None, Standing::Unsupported),
        _ if address == INTEGRATED_ADDRESS => ("integrated GPU", None, Standing::Unsupported),
        _ => ("GPU", None, Standing::Discrete),
    };
    let is_alchemist = (0x5690..=0x56c2).contains(&device);
    Card {
        address: address.to_owned(),
        memory: gibibytes.map(|size: u64| size * GIB),
        standing,
        fp8: Support::Emulated,
        float64: !is_alchemist,
        // The runtime keeps the last few pages of the 4 GiB for itself.
        largest_allocation: (is_alchemist || standing != Standing::Discrete).then_some(4 * GIB - 8192),
        ..Card::new(format!("Intel {model}"), &BUILD)
    }
}

/// Discrete cards come first, as Level Zero lists them.
fn find(host: &Host) -> Vec<Card> {
    let mut cards = Vec::new();
    for device in host.pci_devices(INTEL).into_iter().filter(pci::PciDevice::is_gpu) {
        let card = card(device.device, &device.address);
        let tiles = if device.device == 0x0bd5 && host.variable(HIERARCHY) != Some("COMPOSITE") { 2 } else { 1 };
        let tile = Card { memory: card.memory.map(|memory| memory / tiles as u64), ..card };
        cards.extend(std::iter::repeat_n(tile, tiles));
    }
    cards.sort_by_key(|card| card.standing);
    cards
}

fn reach(host: &Host, cards: Vec<Card>) -> Result<Vec<Card>, Obstacle> {
    let best = cards.first().map(|card| card.standing);
    let mut cards = keep(cards, |card| {
        let has_driver = matches!(pci::driver(host, &card.address).as_deref(), Some("i915" | "xe"));
        let render_node = host.list(&pci::file(&card.address, "drm")).into_iter().find(|name| name.starts_with("renderD"));
        let Some(node) = render_node.filter(|_| has_driver) else {
            let cause = format!("the {} is not bound to the `xe` or `i915` kernel driver", card.name);
            return Err(Obstacle::new(Layer::Driver, cause, BUILD.driver_remedy));
        };
        host.may_open(&format!("dev/dri/{node}"), "--device /dev/dri")
    })?;
    if cards.first().map(|card| card.standing) != best {
        // PyTorch would take the integrated GPU in the place of the card that cannot be reached.
        let cause = "only the integrated GPU can be opened, and not the discrete card";
        return Err(Obstacle::new(Layer::Driver, cause, BUILD.driver_remedy));
    }
    name_from_tool(host, &mut cards);
    Ok(cards)
}

fn name_from_tool(host: &Host, cards: &mut [Card]) {
    let listed = host.tool("xpu-smi", &["discovery", "-j"]).and_then(|text| serde_json::from_str::<Value>(&text).ok());
    for entry in listed.as_ref().and_then(|listed| listed["device_list"].as_array()).into_iter().flatten() {
        for card in cards.iter_mut().filter(|card| entry["pci_bdf_address"] == card.address.as_str()) {
            if let Some(name) = entry["device_name"].as_str() {
                name.clone_into(&mut card.name);
            }
        }
    }
}

fn mask(host: &Host, mut cards: Vec<Card>) -> Result<Vec<Card>, Obstacle> {
    if let Some(list) = host.variable(MASK).filter(|list| !list.is_empty()) {
        // An entry is a card, or `card.tile`.
        let position = |entry: &str| entry.trim().split('.').next()?.parse::<usize>().ok();
        let shown = list.split(',').filter_map(|entry| cards.get(position(entry)?).cloned()).collect();
        cards = unless_all_hidden(host, MASK, shown)?;
    }
    // PyTorch hides integrated GPUs beside a discrete one.
    let best = cards.iter().map(|card| card.standing).min();
    cards.retain(|card| Some(card.standing) == best);
    Ok(cards)
}

/// oneCCL looks for MPI's launcher unless it is told the local ranks.
fn environment(host: &Host, seat: &Seat) -> Vec<(&'static str, String)> {
    if ["CCL_PROCESS_LAUNCHER", "MPI_LOCALRANKID"].iter().any(|name| host.variable(name).is_some()) {
        return Vec::new();
    }
    vec![
        ("CCL_PROCESS_LAUNCHER", "none".to_owned()),
        ("CCL_LOCAL_RANK", seat.local_rank.to_string()),
        ("CCL_LOCAL_SIZE", seat.local_size.to_string()),
        ("CCL_ATL_TRANSPORT", host.variable("CCL_ATL_TRANSPORT").unwrap_or("ofi").to_owned()),
    ]
}

/// IPEX ends the process when it is imported beside another release of PyTorch.
fn ipex_mismatch(ipex: &str, torch: &str) -> Option<String> {
    if ipex.ends_with("+cpu") {
        return Some(format!("{ipex} is the build for processors"));
    }
    (!ipex.split('.').take(2).eq(torch.split('.').take(2))).then(|| format!("{ipex} does not match PyTorch {torch}"))
}
