//! The host's processor.

use std::sync::LazyLock;

use crate::Host;
use crate::card::{Card, Support};
use crate::vendor::{Build, Vendor};

pub(super) const VENDOR: Vendor = Vendor {
    name: "cpu",
    hardware: "CPU",
    torch_code: 0,
    find: |host| vec![processor(host)],
    distributed_type: Some("MULTI_CPU"),
    // Intel's OpenMP would keep idle threads spinning for 200 ms, on cores that another worker's could use.
    environment: |host, _| host.variable("KMP_BLOCKTIME").is_none().then(|| ("KMP_BLOCKTIME", "1".to_owned())).into_iter().collect(),
    variables: &["OMP_NUM_THREADS", "MKL_NUM_THREADS", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY"],
    ..Vendor::PLAIN
};

/// Every build of PyTorch drives the processor.
const BUILD: Build = Build { name: "cpu", library: None, wheel: None, driver_remedy: "" };

/// Whether PyTorch's 32-bit products come from a library that is tuned for this processor.
///
/// On x86 that is MKL, which keeps its best code for Intel's.
pub fn has_tuned_blas() -> bool {
    static IS_TUNED: LazyLock<bool> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        {
            let maker = std::arch::x86_64::__cpuid(0);
            [maker.ebx, maker.edx, maker.ecx].map(u32::to_le_bytes).as_flattened() == b"GenuineIntel"
        }
        #[cfg(not(target_arch = "x86_64"))]
        true
    });
    *IS_TUNED
}

/// Whether the processor multiplies whole tiles of bf16 numbers, as Intel's AMX does, which is faster than any vector.
pub fn has_matrix_unit() -> bool {
    static HAS_UNIT: LazyLock<bool> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        {
            const EXTENDED_FEATURES: u32 = 7;
            const AMX_BF16: u32 = 1 << 22;
            let has_leaf = std::arch::x86_64::__cpuid(0).eax >= EXTENDED_FEATURES;
            has_leaf && std::arch::x86_64::__cpuid_count(EXTENDED_FEATURES, 0).edx & AMX_BF16 != 0
        }
        #[cfg(not(target_arch = "x86_64"))]
        false
    });
    *HAS_UNIT
}

fn processor(host: &Host) -> Card {
    let flags = host.field("proc/cpuinfo", "flags").or_else(|| host.field("proc/cpuinfo", "Features"));
    let has = |wanted: &[&str]| flags.iter().flat_map(|flags| flags.split(' ')).any(|flag| wanted.contains(&flag));
    // PyTorch's 16-bit products are oneDNN's, and these variables hold it to older instructions.
    let ceiling = ["ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"].into_iter().find_map(|name| host.variable(name));
    let ceiling = ceiling.filter(|name| !name.is_empty()).unwrap_or("ALL").to_ascii_uppercase();
    let allows_fp16 = ["ALL", "DEFAULT", "FP16", "AMX", "AVX10"].iter().any(|word| ceiling.contains(word));
    let allows_bf16 = allows_fp16 || ceiling.contains("BF16");
    Card {
        memory: host.memory(),
        bf16: Support::native_if(allows_bf16 && has(&["avx512_bf16", "amx_bf16", "bf16"]), Support::Emulated),
        fp16: Support::native_if(allows_fp16 && has(&["avx512_fp16", "amx_fp16"]), Support::Emulated),
        fp8: Support::Emulated,
        ..Card::new(host.processor(), &BUILD)
    }
}
