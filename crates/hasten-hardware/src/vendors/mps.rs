//! Apple silicon's GPU.

use crate::Host;
use crate::card::{Card, GIB, Standing, Support};
use crate::vendor::{Build, Quirks, Vendor};

pub(super) const VENDOR: Vendor = Vendor {
    name: "mps",
    hardware: "Apple GPU",
    torch_code: 13,
    find: |host| find(host).into_iter().collect(),
    variables: &["PYTORCH_ENABLE_MPS_FALLBACK", "PYTORCH_MPS_HIGH_WATERMARK_RATIO"],
    quirks: Quirks {
        out_of_memory_texts: &["MPS backend out of memory", "Invalid buffer size"],
        standard_allocator: false,
        // MPSGraph compiles and keeps a graph for each shape.
        compiles_shapes: true,
        synchronizes_streams: false,
        ignores_grad_scale: true,
        narrows_results: false,
        optional_operators: "_fused_adamw_ _fused_sgd_",
        float64_error: "the MPS framework doesn't support float64",
        ..Quirks::NONE
    },
    simulated: || vec![("m2", card("Apple M2", 24 * GIB))],
    ..Vendor::PLAIN
};

/// On macOS the processor's library drives the GPU too.
const BUILD: Build = Build {
    name: "mps",
    library: None,
    wheel: None,
    driver_remedy: "Update to macOS 14 or later (`softwareupdate --install --all`), and use an arm64 Python",
};

fn find(host: &Host) -> Option<Card> {
    if !host.exists("System/Library/Frameworks/Metal.framework") {
        return None;
    }
    let output = host.tool("sysctl", &["-n", "machdep.cpu.brand_string", "hw.memsize"])?;
    let (chip, memory) = output.trim().split_once('\n')?;
    chip.starts_with("Apple").then_some(card(chip, memory.parse().ok()?))
}

fn card(chip: &str, system_memory: u64) -> Card {
    Card {
        // Metal lets the GPU have about this share of the memory.
        memory: Some(system_memory / 3 * 2),
        standing: Standing::Integrated,
        bf16: Support::native_if(chip.split(' ').nth(1) != Some("M1"), Support::Emulated),
        float64: false,
        ..Card::new(chip, &BUILD)
    }
}
