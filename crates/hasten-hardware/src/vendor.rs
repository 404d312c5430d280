//! The form that each vendor's file fills in.

use crate::Host;
use crate::card::Card;
use crate::obstacle::Obstacle;

/// The `c10::DeviceType` that PyTorch keeps for plug-ins, which give it a name of their own.
pub const PRIVATE_USE: i8 = 20;

/// Keeps the cards that pass a test, or says why none does.
type Filter = fn(&Host, Vec<Card>) -> Result<Vec<Card>, Obstacle>;

pub struct Vendor {
    /// PyTorch's name for the device.
    pub name: &'static str,
    pub hardware: &'static str,
    /// The value of `c10::DeviceType`.
    pub torch_code: i8,
    /// Every card that is plugged in, with or without a driver.
    pub(crate) find: fn(&Host) -> Vec<Card>,
    /// Keeps those that have a driver and that this user may open.
    pub(crate) reach: Filter,
    /// Keeps those that the visibility mask shows, in its order.
    pub(crate) mask: Filter,
    /// The variable that a launcher sets to choose cards.
    pub mask_variable: Option<&'static str>,
    /// accelerate's name for a job on several of them.
    pub distributed_type: Option<&'static str>,
    /// Refuses environment variables that hasten cannot work under.
    pub(crate) check_settings: fn(&Host) -> Result<(), Obstacle>,
    /// If the settings ask for a mode that runs nothing until a step is marked: the Python function that marks one.
    pub step_marker: fn(&Host) -> Option<&'static str>,
    /// What any program's worker needs to be told about its place.
    pub environment: fn(&Host, &Seat) -> Vec<(&'static str, String)>,
    /// What hasten itself also sets before the vendor's Python packages load.
    pub own_environment: &'static [(&'static str, &'static str)],
    /// What hasten sets for PyTorch before it loads a card's library, in a process of its own. The user's values win.
    pub default_environment: fn(&Host, &Card) -> Vec<(&'static str, &'static str)>,
    /// The variables that `hasten env` shows. None may hold a secret.
    pub variables: &'static [&'static str],
    /// Its libraries that PyTorch links to and that come in wheels of their own, in the order to load them.
    pub wheel_libraries: &'static [WheelLibrary],
    /// Python packages that are imported before the device is used.
    pub packages: &'static [Package],
    /// Collective backends, best first.
    pub backends: &'static [Backend],
    pub quirks: Quirks,
    /// The cards that `--simulate` stands in for, by name. The first is the default.
    pub(crate) simulated: fn() -> Vec<(&'static str, Card)>,
}

impl Vendor {
    /// A PrivateUse1 plug-in with no card, mask or quirk. A vendor's file overrides what differs.
    pub(crate) const PLAIN: Self = Self {
        name: "",
        hardware: "",
        torch_code: PRIVATE_USE,
        find: |_| Vec::new(),
        reach: |_, cards| Ok(cards),
        mask: |_, cards| Ok(cards),
        mask_variable: None,
        distributed_type: None,
        check_settings: |_| Ok(()),
        step_marker: |_| None,
        environment: |_, _| Vec::new(),
        own_environment: &[],
        default_environment: |_, _| Vec::new(),
        variables: &[],
        wheel_libraries: &[],
        packages: &[],
        backends: &[],
        quirks: Quirks::NONE,
        simulated: Vec::new,
    };
}

/// A process's place among those on its machine.
pub struct Seat<'a> {
    pub card_name: &'a str,
    pub card_id: Option<&'a str>,
    pub local_rank: usize,
    pub local_size: usize,
}

/// A build of PyTorch, and the driver under it.
#[derive(Debug)]
pub struct Build {
    pub name: &'static str,
    /// The file in PyTorch's `lib` that drives the card, without its extension, unless every build can.
    pub library: Option<&'static str>,
    /// What hasten installs to get that file.
    pub wheel: Option<Wheel>,
    /// What to do when the library loads and the card does not answer.
    pub driver_remedy: &'static str,
}

#[derive(Debug)]
pub struct Wheel {
    pub version: &'static str,
    /// `None` is pip's configured index.
    pub index: Option<&'static str>,
    /// Refuses, before the download, a card or driver that is too old for it.
    pub check: fn(&Host, &Card) -> Result<(), Obstacle>,
}

/// A library that PyTorch's own search path finds only if both wheels are in one folder. `import torch` looks further.
#[derive(Debug)]
pub struct WheelLibrary {
    /// The top folder of its wheel. The file is in `lib` there, or in `lib` of a folder there.
    pub package: &'static str,
    /// Its file's name before `.so`.
    pub name: &'static str,
    /// The library of PyTorch's that needs it. What `libtorch_cpu` needs, all of them need.
    pub needed_by: &'static str,
}

/// A Python package that registers a device or adds to it. hasten never installs one.
#[derive(Debug)]
pub struct Package {
    pub module: &'static str,
    pub title: &'static str,
    /// How to get it, if the device cannot do without. An optional one that fails is passed over with a warning.
    pub required: Option<&'static str>,
    /// Why its version cannot be used with PyTorch's, if so. It gets the two in that order.
    pub mismatch: fn(&str, &str) -> Option<String>,
    /// Shown whenever it is used.
    pub notice: Option<&'static str>,
}

/// A backend of `torch.distributed`.
#[derive(Debug)]
pub struct Backend {
    pub name: &'static str,
    /// The Python module that registers it, unless PyTorch has it.
    pub module: Option<&'static str>,
    /// Whether it has the AVG reduction.
    pub averages: bool,
}

/// How a vendor's devices differ from the usual. The engine honours each, and the simulator enforces it.
#[derive(Debug)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct Quirks {
    /// A process sees only the card of its local rank, as index 0.
    pub one_device_per_process: bool,
    /// Each new shape of an operator's inputs is compiled.
    pub compiles_shapes: bool,
    /// Running out of memory is an ordinary error with one of these texts.
    pub out_of_memory_texts: &'static [&'static str],
    /// Whether its allocator raises PyTorch's own error for that, and keeps statistics.
    pub standard_allocator: bool,
    /// The query for free memory may fail with this text.
    pub free_memory_error: Option<&'static str>,
    /// What a card without 64-bit floats says when it meets one.
    pub float64_error: &'static str,
    /// What PyTorch's fused optimizers may fail with on such a card.
    pub fused_optimizer_error: Option<&'static str>,
    /// In some releases its fused optimizers take a divisor for the gradients, and do not divide.
    pub ignores_grad_scale: bool,
    /// An elementwise operator can write its result in a narrower type than it read.
    pub narrows_results: bool,
    /// Its random generators are host generators, though not the host's own.
    pub host_generators: bool,
    /// A copy from pinned memory can be queued behind its other work, and the memory dropped at once.
    pub queues_uploads: bool,
    /// The operators that its plug-in's autocast runs in 16 bits besides the products, and those that it runs in 32.
    pub autocast_rules: [&'static str; 2],
    /// Whether PyTorch can wait for one of its streams.
    pub synchronizes_streams: bool,
    /// Other threads launch its operators later. They read a tensor's memory then, and an error comes with the next read.
    pub launches_late: bool,
    /// An operator that it has no kernel for runs on the host, without a word.
    pub falls_back_to_host: bool,
    /// Which of the operators that only some devices have it has kernels for, with spaces between.
    pub optional_operators: &'static str,
    /// The fused attention that PyTorch has for a card. The engine asks PyTorch, and this is the simulator's answer.
    pub fused_attention: fn(&Card) -> FusedAttention,
    /// PyTorch prefers an attention that builds a plan for each new shape, which ragged batches would pay for in every step.
    pub plans_attention: bool,
}

/// The kernels of `scaled_dot_product_attention` that keep no scores for backward.
#[derive(Clone, Copy, Debug)]
pub struct FusedAttention {
    pub flash: Flash,
    /// The memory-efficient kernel, which takes a mask, dropout and any type, but no grouped heads.
    pub efficient: bool,
}

/// Flash attention, which takes grouped heads, 16-bit types only, and no mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum Flash {
    Absent,
    /// For examples of one length, without dropout.
    Dense,
    /// Also for packed examples, with windows and dropout.
    Varlen,
}

impl Quirks {
    pub(crate) const NONE: Self = Self {
        one_device_per_process: false,
        compiles_shapes: false,
        out_of_memory_texts: &[],
        standard_allocator: true,
        free_memory_error: None,
        float64_error: "float64 is not supported",
        fused_optimizer_error: None,
        ignores_grad_scale: false,
        narrows_results: true,
        host_generators: false,
        queues_uploads: false,
        autocast_rules: ["", ""],
        synchronizes_streams: true,
        launches_late: false,
        falls_back_to_host: false,
        optional_operators: "",
        fused_attention: |_| FusedAttention { flash: Flash::Absent, efficient: false },
        plans_attention: false,
    };
}
