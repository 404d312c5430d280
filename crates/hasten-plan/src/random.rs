//! Seeded randomness without state. A run's order of examples depends on these values, so they must never change.

/// A seed for the stream `label` under `seed`, unrelated to that of any other label.
pub fn derive_seed(seed: u64, label: u64) -> u64 {
    mix(mix(seed) ^ label)
}

/// The output function of SplitMix64.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// Where a random permutation of `0..len` sends `position`, in constant memory.
///
/// A Feistel network permutes a power of four; applying it again until the value is below `len` restricts it.
pub(crate) fn permute(position: u64, len: u64, seed: u64) -> u64 {
    const ROUNDS: u64 = 8;
    let half_bits = (u64::BITS - len.leading_zeros()).div_ceil(2).max(3);
    let mask = (1 << half_bits) - 1;
    let mut value = position;
    loop {
        let mut left = value >> half_bits;
        let mut right = value & mask;
        for round in 0..ROUNDS {
            (left, right) = (right, left ^ (derive_seed(derive_seed(seed, round), right) & mask));
        }
        value = (left << half_bits) | right;
        if value < len {
            return value;
        }
    }
}
