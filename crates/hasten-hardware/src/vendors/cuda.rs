//! NVIDIA GPUs, and AMD GPUs, which PyTorch's ROCm build also calls `cuda`.

use std::cmp::Reverse;

use crate::card::{Card, GIB, Standing, Support};
use crate::obstacle::{Layer, Obstacle};
use crate::survey::{keep, unless_all_hidden};
use crate::vendor::{Backend, Build, Flash, FusedAttention, Quirks, Seat, Vendor, Wheel, WheelLibrary};
use crate::{Host, pci, tool};

const NVIDIA: u32 = 0x10de;
const AMD: u32 = 0x1002;
/// WSL reaches every GPU through this file. It shows no card on the PCI bus, and has no vendor's kernel driver.
const WSL_DEVICE: &str = "dev/dxg";
const ALLOCATOR: &str = "PYTORCH_CUDA_ALLOC_CONF";
const EXPERIMENTAL_ATTENTION: &str = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL";

pub(super) const VENDOR: Vendor = Vendor {
    name: "cuda",
    hardware: "NVIDIA or AMD GPU",
    torch_code: 1,
    find: |host| [in_runtimes_order(host, nvidia_cards(host)), amd_cards(host)].concat(),
    reach,
    mask,
    // ROCm reads it too.
    mask_variable: Some("CUDA_VISIBLE_DEVICES"),
    distributed_type: Some("MULTI_GPU"),
    environment,
    default_environment,
    variables: &[
        "CUDA_VISIBLE_DEVICES",
        "CUDA_DEVICE_ORDER",
        "HIP_VISIBLE_DEVICES",
        "ROCR_VISIBLE_DEVICES",
        "HSA_OVERRIDE_GFX_VERSION",
        "PYTORCH_ALLOC_CONF",
        ALLOCATOR,
        EXPERIMENTAL_ATTENTION,
        "NCCL_SOCKET_IFNAME",
    ],
    wheel_libraries: WHEEL_LIBRARIES,
    backends: &[Backend { name: "nccl", module: None, averages: true }],
    quirks: Quirks {
        out_of_memory_texts: &["CUDA error: out of memory", "HIP error: out of memory", "_STATUS_ALLOC_FAILED"],
        queues_uploads: true,
        optional_operators: "_fused_adamw_ _fused_sgd_ native_dropout_backward _foreach mm.dtype addmm.dtype_out \
                             _grouped_mm",
        fused_attention: |card| FusedAttention {
            flash: if card.generation >= 80 { Flash::Varlen } else { Flash::Absent },
            efficient: true,
        },
        // cuDNN's, on Hopper and later.
        plans_attention: true,
        ..Quirks::NONE
    },
    simulated: || {
        let card = |name, capability, memory| Card { memory: Some(memory * GIB), ..nvidia_card(name, capability) };
        vec![("h100", card("NVIDIA H100", 90, 80)), ("a100", card("NVIDIA A100", 80, 40)), ("t4", card("Tesla T4", 75, 16))]
    },
    ..Vendor::PLAIN
};

const CUDA: Build = Build {
    name: "cuda",
    library: Some("libtorch_cuda"),
    wheel: Some(Wheel { version: "2.15.0", index: None, check: check_for_default_wheel }),
    driver_remedy: "Install or update NVIDIA's driver (on Ubuntu, `sudo ubuntu-drivers install`) and reboot; \
                    `nvidia-smi` must then list the card",
};

/// Each comes after those that it needs, or it would take them from a toolkit on `LD_LIBRARY_PATH`.
const WHEEL_LIBRARIES: &[WheelLibrary] = &[
    WheelLibrary { needed_by: "libtorch_cpu", ..nvidia_library("libcudart") },
    WheelLibrary { needed_by: "libtorch_cpu", ..nvidia_library("libcupti") },
    nvidia_library("libcublasLt"),
    nvidia_library("libcublas"),
    nvidia_library("libcudnn"),
    nvidia_library("libnvrtc"),
    nvidia_library("libnvrtc-builtins"),
    nvidia_library("libnvJitLink"),
    nvidia_library("libcufft"),
    nvidia_library("libcurand"),
    nvidia_library("libcusparse"),
    nvidia_library("libcusparseLt"),
    // Where PyTorch 2.7's is.
    WheelLibrary { package: "cusparselt", ..nvidia_library("libcusparseLt") },
    nvidia_library("libcusolver"),
    nvidia_library("libnccl"),
    nvidia_library("libnvshmem_host"),
    nvidia_library("libcufile"),
];

const fn nvidia_library(name: &'static str) -> WheelLibrary {
    WheelLibrary { package: "nvidia", name, needed_by: "libtorch_cuda" }
}

const ROCM: Build = Build {
    name: "rocm",
    library: Some("libtorch_hip"),
    wheel: Some(Wheel { version: "2.14.0", index: Some("https://download.pytorch.org/whl/rocm7.2"), check: |_, _| Ok(()) }),
    driver_remedy: "Install AMD's driver (`sudo amdgpu-install --usecase=rocm`) and reboot; `rocminfo` must then list \
                    the card",
};

/// The part of one of the torch wheel's pip requirements that its CPU library cannot load without, if any.
///
/// The default Linux wheel links even that library against the CUDA runtime and profiler, but none of the rest.
pub fn cpu_library_requirement(requirement: &str) -> Option<String> {
    let (_, version_and_marker) = requirement.strip_prefix("cuda-toolkit[")?.split_once(']')?;
    Some(format!("cuda-toolkit[cudart,cupti]{version_and_marker}"))
}

/// The tool knows which cards a container was given, and sees them where there is no PCI bus, as under WSL.
fn nvidia_cards(host: &Host) -> Vec<Card> {
    let mut plugged = host.pci_devices(NVIDIA);
    plugged.retain(pci::PciDevice::is_gpu);
    if plugged.is_empty() && !host.exists("dev/nvidiactl") && !host.exists(WSL_DEVICE) {
        return Vec::new();
    }
    let read = |row: Vec<&str>| match row[..] {
        [uuid, capability, memory, name, ref rest @ ..] => Some(Card {
            id: Some(uuid.to_owned()),
            // Under MIG a process gets a slice, and this is the whole card's.
            memory: tool::mebibytes(memory).filter(|_| rest.get(1) != Some(&"Enabled")),
            ..nvidia_card(name, capability.replace('.', "").parse().ok()?)
        }),
        _ => None,
    };
    let listed: Vec<_> = tool::rows(&nvidia_smi(host).unwrap_or_default()).filter_map(read).collect();
    if !listed.is_empty() {
        return listed;
    }
    let from_bus = |device: pci::PciDevice| {
        // Each generation has its own ranges of device ids.
        let capability = match device.device {
            ..0x1e00 => 70,
            0x1e00..0x2000 | 0x2100..0x2200 => 75,
            0x2300..0x2400 | 0x2600.. => 89,
            _ => 80,
        };
        Card { address: device.address, ..nvidia_card(&format!("NVIDIA GPU {:04x}", device.device), capability) }
    };
    plugged.into_iter().map(from_bus).collect()
}

fn nvidia_smi(host: &Host) -> Option<String> {
    const QUERY: &[&str] = &["--query-gpu=uuid,compute_cap,memory.total,name,driver_version,mig.mode.current", "--format=csv,noheader"];
    // WSL puts its folder on PATH only in some shells, and not under ssh, sudo or systemd.
    host.tool("nvidia-smi", QUERY).or_else(|| host.tool("/usr/lib/wsl/lib/nvidia-smi", QUERY))
}

/// The tool lists cards by their place on the bus. CUDA puts the fastest first, by a rule that it does not publish,
/// and the newest is the best guess at that.
fn in_runtimes_order(host: &Host, mut cards: Vec<Card>) -> Vec<Card> {
    if host.variable("CUDA_DEVICE_ORDER") != Some("PCI_BUS_ID") {
        cards.sort_by_key(|card| Reverse(card.generation));
    }
    cards
}

/// `capability` is ten times the compute capability.
fn nvidia_card(name: &str, capability: u32) -> Card {
    Card {
        generation: capability,
        bf16: Support::native_if(capability >= 80, Support::Emulated),
        // Older cards have no matrix units for it.
        fp16: Support::native_if(capability >= 70, Support::Emulated),
        fp8: Support::native_if(capability >= 89, Support::Absent),
        ..Card::new(name, &CUDA)
    }
}

fn environment(host: &Host, seat: &Seat) -> Vec<(&'static str, String)> {
    /// Drivers before this one claim that GeForce 40 cards can reach each other's memory, and NCCL then hangs.
    const HONEST_DRIVER: u32 = 551;
    let lacks_peer_access = seat.card_name.contains("RTX 40") && driver_version(host).is_some_and(|driver| driver < HONEST_DRIVER);
    let switches = [("TORCH_NCCL_ASYNC_ERROR_HANDLING", true), ("NCCL_P2P_DISABLE", lacks_peer_access), ("NCCL_IB_DISABLE", lacks_peer_access)];
    let unset = switches.into_iter().filter(|(name, is_needed)| *is_needed && host.variable(name).is_none());
    unset.map(|(name, _)| (name, "1".to_owned())).collect()
}

fn default_environment(host: &Host, card: &Card) -> Vec<(&'static str, &'static str)> {
    let is_set = |name| host.variable(name).is_some();
    if card.build.name == ROCM.name {
        // Without it, attention on many Radeon cards is unfused. On other cards it changes nothing.
        return if is_set(EXPERIMENTAL_ATTENTION) { Vec::new() } else { vec![(EXPERIMENTAL_ATTENTION, "1")] };
    }
    if is_set(ALLOCATOR) || is_set("PYTORCH_ALLOC_CONF") || !maps_virtual_memory(host, card) {
        return Vec::new();
    }
    // Packed batches seldom repeat a size, which fragments segments of fixed size.
    vec![(ALLOCATOR, "expandable_segments:True")]
}

/// Whether the driver's calls for that are known to work. Under WSL, on a vGPU or on a Jetson, the first may fail.
fn maps_virtual_memory(host: &Host, card: &Card) -> bool {
    // A vGPU's name ends in its profile, as in `NVIDIA A40-48C`.
    let profile = card.name.rsplit_once('-').and_then(|(_, end)| end.strip_suffix(['A', 'B', 'C', 'Q']));
    let is_vgpu = profile.is_some_and(|gibibytes| gibibytes.parse::<u32>().is_ok());
    // The tool gives no memory for a Jetson, which shares the processor's.
    card.memory.is_some() && !is_vgpu && !host.exists(WSL_DEVICE)
}

fn driver_version(host: &Host) -> Option<u32> {
    let major = |version: &str| version.split_once('.')?.0.parse().ok();
    match host.read("proc/driver/nvidia/version") {
        Some(text) => text.split_whitespace().find_map(major),
        // WSL and some sandboxes have no such file.
        None => major(tool::rows(&nvidia_smi(host)?).next()?.get(4)?),
    }
}

/// The default wheel is built for CUDA 13.
fn check_for_default_wheel(host: &Host, card: &Card) -> Result<(), Obstacle> {
    const OLDEST_DRIVER: u32 = 580;
    const OLDEST_CARD: u32 = 75;
    const OLDER_WHEEL: &str = "`pip install torch --index-url https://download.pytorch.org/whl/cu126` in the active Python environment";
    if card.generation < OLDEST_CARD {
        let cause = format!("the PyTorch that hasten installs has no kernels for the {}", card.name);
        return Err(Obstacle::new(Layer::Build, cause, format!("Run {OLDER_WHEEL}")));
    }
    match driver_version(host) {
        Some(driver) if driver < OLDEST_DRIVER => Err(Obstacle::new(
            Layer::Driver,
            format!("NVIDIA's driver is version {driver}, and the PyTorch that hasten installs needs {OLDEST_DRIVER}"),
            format!("Update it, or run {OLDER_WHEEL}"),
        )),
        _ => Ok(()),
    }
}

fn amd_cards(host: &Host) -> Vec<Card> {
    if host.exists(WSL_DEVICE) {
        return amd_cards_under_wsl(host);
    }
    let card = |device: pci::PciDevice| {
        let memory = host.read(&pci::file(&device.address, "mem_info_vram_total"));
        let memory = memory.and_then(|text| text.trim().parse().ok());
        let card = amd_card(&format!("AMD GPU {:04x}", device.device), gfx_target(host, &device.address));
        Card { memory: memory.filter(|_| card.standing == Standing::Discrete), address: device.address, ..card }
    };
    // Instinct cards call themselves processing accelerators, and not display controllers.
    let is_card = |device: &pci::PciDevice| device.is_gpu() || gfx_target(host, &device.address).is_some();
    host.pci_devices(AMD).into_iter().filter(is_card).map(card).collect()
}

/// Only the runtime can see them there, and its tool gives each a line such as `Name: gfx1100`.
fn amd_cards_under_wsl(host: &Host) -> Vec<Card> {
    let listed = host.tool("rocminfo", &[]).or_else(|| host.tool("/opt/rocm/bin/rocminfo", &[]));
    let card = |line: &str| {
        let digits = line.trim().strip_prefix("Name:")?.trim().strip_prefix("gfx")?;
        // The last two digits are hexadecimal.
        let (major, rest) = digits.split_at_checked(digits.len().checked_sub(2)?)?;
        let rest = u32::from_str_radix(rest, 16).ok()?;
        let target = major.parse::<u32>().ok()?.checked_mul(10_000)? + rest / 16 * 100 + rest % 16;
        Some(amd_card(&format!("AMD GPU gfx{digits}"), Some(target)))
    };
    listed.unwrap_or_default().lines().filter_map(card).collect()
}

fn amd_card(name: &str, target: Option<u32>) -> Card {
    let standing = match target {
        Some(110_500..120_000) => Standing::Integrated,
        // Cards before Vega, and the graphics of other Ryzen processors.
        Some(..90_000 | 90_002 | 90_009 | 90_012 | 100_303 | 100_305 | 100_306 | 110_003) => Standing::Unsupported,
        _ => Standing::Discrete,
    };
    let target = target.unwrap_or_default();
    Card {
        standing,
        bf16: Support::native_if(matches!(target, 90_008..100_000 | 110_000..), Support::Emulated),
        fp8: Support::native_if(matches!(target, 90_400..100_000 | 120_000..), Support::Absent),
        ..Card::new(name, &ROCM)
    }
}

/// The architecture as the compute driver numbers it: 90402 is gfx942.
fn gfx_target(host: &Host, address: &str) -> Option<u32> {
    const NODES: &str = "sys/class/kfd/kfd/topology/nodes";
    let render_node = host.list(&pci::file(address, "drm")).into_iter().find(|name| name.starts_with("renderD"))?;
    host.list(NODES).into_iter().find_map(|node| {
        let properties = host.read(&format!("{NODES}/{node}/properties"))?;
        let property = |key: &str| properties.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
        property("drm_render_minor").filter(|minor| render_node.strip_prefix("renderD") == Some(minor))?;
        property("gfx_target_version")?.parse().ok()
    })
}

/// One build of PyTorch drives one maker's cards, so the best card that works decides.
fn reach(host: &Host, mut cards: Vec<Card>) -> Result<Vec<Card>, Obstacle> {
    cards.sort_by_key(|card| card.standing);
    let best = cards.first().map(|card| card.standing);
    cards.retain(|card| Some(card.standing) == best);
    let mut cards = keep(cards, |card| {
        // A tool listed it, so it has opened it.
        if card.address.is_empty() {
            return Ok(());
        }
        let (driver, node, container_flags) = match card.build.name {
            "cuda" => ("nvidia", "dev/nvidiactl", "--gpus all"),
            _ => ("amdgpu", "dev/kfd", "--device /dev/kfd --device /dev/dri"),
        };
        if pci::driver(host, &card.address).as_deref() != Some(driver) {
            let cause = format!("the {} is not bound to the `{driver}` kernel driver", card.name);
            return Err(Obstacle::new(Layer::Driver, cause, card.build.driver_remedy));
        }
        host.may_open(node, container_flags)
    })?;
    let build = cards.first().map(|card| card.build.name);
    cards.retain(|card| Some(card.build.name) == build);
    Ok(cards)
}

fn mask(host: &Host, mut cards: Vec<Card>) -> Result<Vec<Card>, Obstacle> {
    let is_amd = cards.iter().any(|card| card.build.name == ROCM.name);
    let variables: &[&str] = match (is_amd, host.variable("HIP_VISIBLE_DEVICES")) {
        (false, _) => &["CUDA_VISIBLE_DEVICES"],
        (true, None) => &["ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"],
        (true, Some(_)) => &["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"],
    };
    for variable in variables {
        if let Some(list) = host.variable(variable) {
            cards = unless_all_hidden(host, variable, select(&cards, list))?;
        }
    }
    Ok(cards)
}

/// As the runtime reads it: an entry that is not valid ends the list, and a repeated one hides everything.
fn select(cards: &[Card], list: &str) -> Vec<Card> {
    let (mut shown, mut entries) = (Vec::new(), Vec::new());
    for entry in list.split(',').map(str::trim) {
        if entries.contains(&entry) {
            return Vec::new();
        }
        entries.push(entry);
        let card = match entry.parse::<usize>() {
            Ok(position) => cards.get(position).cloned(),
            // A slice of a card, or a card whose id only the runtime knows.
            Err(_) if entry.starts_with("MIG-") || (entry.starts_with("GPU-") && cards[0].id.is_none()) => {
                Some(Card { id: Some(entry.to_owned()), memory: None, ..cards[0].clone() })
            }
            Err(_) if entry.starts_with("GPU-") => {
                cards.iter().find(|card| card.id.as_ref().is_some_and(|id| id.starts_with(entry))).cloned()
            }
            Err(_) => None,
        };
        let Some(card) = card else { break };
        shown.push(card);
    }
    shown
}
