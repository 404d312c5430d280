//! The host allocator. Its figures are the whole process's, so this file holds one test.

use hasten_torch::internal::with_memory;
use hasten_torch::{DType, Device, Tensor};

#[test]
fn the_pool_keeps_its_promises() {
    blocks_never_overlap_and_all_memory_comes_back();
    pages_that_were_used_go_before_new_ones();
}

/// Each pair takes two segments, and then leaves both idle. Nothing is written, so no page is really touched.
fn pages_that_were_used_go_before_new_ones() {
    let megabytes = |count: usize| Tensor::empty(&[count << 20], DType::U8, Device::CPU).unwrap();
    let address = |tensor: &Tensor| with_memory([Some(tensor)], [], |[bytes], []| bytes.as_ptr().addr()).unwrap();
    for sizes in [[500, 100], [100, 500]] {
        let pair = sizes.map(megabytes);
        let most_used = address(&pair[usize::from(sizes[1] > sizes[0])]);
        drop(pair);
        assert_eq!(address(&megabytes(300)), most_used);
        Device::CPU.empty_cache().unwrap();
    }
}

fn blocks_never_overlap_and_all_memory_comes_back() {
    let stats = || Device::CPU.memory_stats().unwrap().unwrap();
    let mut live: Vec<(Tensor, f64)> = Vec::new();
    let mut random = 1_u64;
    for round in 0..600 {
        random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        if live.len() > 40 || (random >> 60 < 6 && !live.is_empty()) {
            let (tensor, mark) = live.swap_remove((random >> 33) as usize % live.len());
            assert!(tensor.add_scalar(-mark).unwrap().abs().unwrap().max().unwrap().item().unwrap() == 0.0);
        } else {
            let mark = f64::from(round);
            live.push((Tensor::full(&[1 + (random >> 44) as usize], mark, DType::F32, Device::CPU).unwrap(), mark));
        }
        if round % 100 == 0 {
            Device::CPU.empty_cache().unwrap();
        }
    }
    let held: usize = live.iter().map(|(tensor, _)| tensor.numel() * 4).filter(|&bytes| bytes >= 32 << 10).sum();
    assert!((held..held + 256 * live.len()).contains(&stats().allocated));

    live.clear();
    assert!(stats().peak_allocated >= held && stats().reserved > 0);
    Device::CPU.empty_cache().unwrap();
    Device::CPU.reset_peak_memory().unwrap();
    assert_eq!((stats().allocated, stats().peak_allocated, stats().reserved), (0, 0, 0));
}
