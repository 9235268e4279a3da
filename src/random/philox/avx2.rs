//! Philox with AVX2 intrinsics, which are nearly twice as fast as the compiler's own vectorisation.
//!
//! A register holds one word of eight blocks. Multiplying swaps the middle lanes of each half, and a
//! round sends each product to the other pair of words. So words 0 and 1 always keep one lane order
//! and words 2 and 3 the swapped one, and nothing is put back in order until the end.

use std::arch::x86_64::*;

use super::{Block, MULTIPLIERS, ROUNDS, round_key};

/// Blocks in flight: two sets of registers hide the multiplier's latency.
pub(super) const BATCH: usize = 16;

/// Fills whole batches with successive blocks, over which the counter's lowest word must not wrap.
#[target_feature(enable = "avx2")]
pub(super) fn fill(key: u64, first: u64, stream: u64, blocks: &mut [Block]) {
    let splat = |word: u32| _mm256_set1_epi32(word as i32);
    let mut keys = [[splat(0); 2]; ROUNDS];
    for (round, wide) in keys.iter_mut().enumerate() {
        let [k0, k1] = round_key(key, round);
        *wide = [splat(k0), splat(k1)];
    }
    let counter = |lowest| {
        [
            lowest,
            splat((first >> 32) as u32),
            splat(stream as u32),
            splat((stream >> 32) as u32),
        ]
    };
    // Even blocks in the low half and odd ones in the high half spare `transpose` a crossing.
    let lanes = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
    let mut lowest = _mm256_add_epi32(splat(first as u32), lanes);
    for batch in blocks.as_chunks_mut::<BATCH>().0 {
        let mut a = counter(lowest);
        let mut b = counter(_mm256_add_epi32(lowest, splat(8)));
        // Written out, so that the compiler hoists what does not depend on the lowest word.
        macro_rules! rounds {
            ($($round:literal)+) => {$((a, b) = (round(a, keys[$round]), round(b, keys[$round]));)+};
        }
        rounds!(0 1 2 3 4 5 6 7 8 9);
        *batch = bytemuck::cast([transpose(a), transpose(b)]);
        lowest = _mm256_add_epi32(lowest, splat(BATCH as u32));
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn round([c0, c1, c2, c3]: [__m256i; 4], [k0, k1]: [__m256i; 2]) -> [__m256i; 4] {
    let (p_high, p_low) = multiply(c0, MULTIPLIERS[0]);
    let (q_high, q_low) = multiply(c2, MULTIPLIERS[1]);
    [
        _mm256_xor_si256(q_high, _mm256_xor_si256(c1, k0)),
        q_low,
        _mm256_xor_si256(p_high, _mm256_xor_si256(c3, k1)),
        p_low,
    ]
}

/// The high and low words of each product, with lanes in the order 0, 2, 1, 3.
#[inline]
#[target_feature(enable = "avx2")]
fn multiply(words: __m256i, multiplier: u32) -> (__m256i, __m256i) {
    let multiplier = _mm256_set1_epi32(multiplier as i32);
    let even = _mm256_castsi256_ps(_mm256_mul_epu32(words, multiplier));
    let odd = _mm256_castsi256_ps(_mm256_mul_epu32(_mm256_srli_epi64::<32>(words), multiplier));
    (
        _mm256_castps_si256(_mm256_shuffle_ps::<0b11_01_11_01>(even, odd)),
        _mm256_castps_si256(_mm256_shuffle_ps::<0b10_00_10_00>(even, odd)),
    )
}

/// From one word of every block in a register to two whole blocks in a register.
#[inline]
#[target_feature(enable = "avx2")]
fn transpose([c0, c1, c2, c3]: [__m256i; 4]) -> [__m256i; 4] {
    let (front01, front23) = (_mm256_unpacklo_epi32(c0, c1), _mm256_unpackhi_epi32(c0, c1));
    let (back02, back13) = (_mm256_unpacklo_epi32(c2, c3), _mm256_unpackhi_epi32(c2, c3));
    [
        _mm256_unpacklo_epi64(front01, back02),
        _mm256_alignr_epi8::<8>(back13, front01),
        _mm256_blend_epi32::<0b1100_1100>(front23, back02),
        _mm256_unpackhi_epi64(front23, back13),
    ]
}
