//! Philox4x32-10 on eight counters at once, each of the four words in a vector of its own.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Block, MULTIPLIERS, ROUNDS, advance, fill_blocks_portably, round_key, words};
use crate::rng::simd::has_avx2;

const LANES: usize = 8;
/// Independent sets of lanes in flight, which hide the latency of each other's multiplications.
const SETS: usize = 4;

/// Which block each lane holds: in words 0 and 1, and in words 2 and 3. `multiply` turns either
/// order into the other, just as a round moves each half to the other's place, so no round needs
/// to put lanes back. The first order is also the one that `transpose` undoes.
const LANE_ORDERS: [[u32; LANES]; 2] = [[0, 2, 4, 6, 1, 3, 5, 7], [0, 4, 2, 6, 1, 5, 3, 7]];

/// Returns false, with nothing done, if this CPU has no AVX2.
pub fn fill_blocks<const WORD: usize>(seed: u64, first: u128, out: &mut [Block]) -> bool {
    let available = has_avx2();
    if available {
        // SAFETY: the function needs AVX2, which this CPU has.
        #[allow(unsafe_code)]
        unsafe {
            fill_batches::<WORD>(seed, first, out);
        }
    }
    available
}

#[target_feature(enable = "avx2")]
fn fill_batches<const WORD: usize>(seed: u64, first: u128, out: &mut [Block]) {
    // A lane cannot carry into the next word of its counter. That comes once in 2^32 blocks.
    let before_carry = (u32::MAX - words(first)[WORD]) as usize;
    let (uncarried, _) = out.split_at_mut(out.len().min(before_carry));
    let (batches, _) = uncarried.as_chunks_mut::<{ SETS * LANES }>();

    let splat = |word: u32| _mm256_set1_epi32(word as i32);
    let keys: [_; ROUNDS as usize] =
        std::array::from_fn(|round| round_key(seed, round as u32).map(splat));
    let mut counters = words(first).map(splat);
    counters[WORD] = _mm256_add_epi32(counters[WORD], cast(LANE_ORDERS[WORD / 2]));

    for batch in batches.iter_mut() {
        let mut sets = [counters; SETS];
        for set in &mut sets {
            *set = counters;
            counters[WORD] = _mm256_add_epi32(counters[WORD], splat(LANES as u32));
        }
        let mut apply = |key| sets.iter_mut().for_each(|set| *set = round(*set, key));
        // Apart from the loop, the compiler sees that half of these two rounds is the same for
        // every batch. Unrolling all ten is slower: it then schedules one set after another.
        apply(keys[0]);
        apply(keys[1]);
        for &[first, second] in keys[2..].as_chunks().0 {
            apply(first);
            apply(second);
        }
        for (blocks, set) in batch.as_chunks_mut::<LANES>().0.iter_mut().zip(sets) {
            *blocks = cast(transpose(set));
        }
    }
    let done = batches.len() * SETS * LANES;
    fill_blocks_portably::<WORD>(seed, advance::<WORD>(first, done), &mut out[done..]);
}

#[inline]
#[target_feature(enable = "avx2")]
fn round([c0, c1, c2, c3]: [__m256i; 4], [k0, k1]: [__m256i; 2]) -> [__m256i; 4] {
    let xor = |a, b, c| _mm256_xor_si256(a, _mm256_xor_si256(b, c));
    let (low0, high0) = multiply(c0, MULTIPLIERS[0]);
    let (low2, high2) = multiply(c2, MULTIPLIERS[1]);
    [xor(high2, c1, k0), low2, xor(high0, c3, k1), low0]
}

/// The low and high halves of each product, with the middle two of every four lanes swapped.
#[inline]
#[target_feature(enable = "avx2")]
fn multiply(lanes: __m256i, multiplier: u32) -> (__m256i, __m256i) {
    let multiplier = _mm256_set1_epi32(multiplier as i32);
    let even = cast(_mm256_mul_epu32(lanes, multiplier));
    let odd = cast(_mm256_mul_epu32(_mm256_srli_epi64::<32>(lanes), multiplier));
    (
        cast(_mm256_shuffle_ps::<0b10_00_10_00>(even, odd)),
        cast(_mm256_shuffle_ps::<0b11_01_11_01>(even, odd)),
    )
}

/// From a word in each vector to two whole blocks in each.
#[inline]
#[target_feature(enable = "avx2")]
fn transpose([c0, c1, c2, c3]: [__m256i; 4]) -> [__m256i; 4] {
    let [c2, c3] = [c2, c3].map(|word| _mm256_shuffle_epi32::<0b11_01_10_00>(word));
    let front = [_mm256_unpacklo_epi32(c0, c1), _mm256_unpackhi_epi32(c0, c1)];
    let back = [_mm256_unpacklo_epi32(c2, c3), _mm256_unpackhi_epi32(c2, c3)];
    [
        _mm256_unpacklo_epi64(front[0], back[0]),
        _mm256_unpackhi_epi64(front[0], back[0]),
        _mm256_unpacklo_epi64(front[1], back[1]),
        _mm256_unpackhi_epi64(front[1], back[1]),
    ]
}
