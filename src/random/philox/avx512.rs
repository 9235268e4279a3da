//! Philox with AVX-512 intrinsics.
//!
//! A register holds one word of eight blocks, each in the low half of a 64-bit lane. Multiplying
//! ignores the high halves, so a product serves as its own low word, and a round is six instructions.

use std::arch::x86_64::*;

use super::{Block, MULTIPLIERS, ROUNDS, round_key};

/// Blocks in flight: four sets of registers hide the multiplier's latency.
const BATCH: usize = 32;

/// Fills whole batches with successive blocks, over which the counter's lowest word must not wrap.
#[target_feature(enable = "avx512f")]
pub(super) fn fill(key: u64, first: u64, stream: u64, blocks: &mut [Block]) {
    let splat = |word: u32| _mm512_set1_epi64(word.into());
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
    // This order spares `transpose` any crossing of lanes.
    let lanes = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
    let mut lowest = _mm512_add_epi32(splat(first as u32), lanes);
    for batch in blocks.as_chunks_mut::<BATCH>().0 {
        let set = |index: u32| counter(_mm512_add_epi32(lowest, splat(8 * index)));
        let (mut a, mut b, mut c, mut d) = (set(0), set(1), set(2), set(3));
        // Written out, so that the compiler hoists what does not depend on the lowest word.
        macro_rules! rounds {
            ($($round:literal)+) => {$(
                let key = keys[$round];
                (a, b, c, d) = (round(a, key), round(b, key), round(c, key), round(d, key));
            )+};
        }
        rounds!(0 1 2 3 4 5 6 7 8 9);
        let rows = [transpose(a), transpose(b), transpose(c), transpose(d)];
        // SAFETY: both types are 512 bytes of integers, for which every bit pattern is valid.
        *batch = unsafe { std::mem::transmute::<[[__m512i; 2]; 4], [Block; BATCH]>(rows) };
        lowest = _mm512_add_epi32(lowest, splat(BATCH as u32));
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn round([c0, c1, c2, c3]: [__m512i; 4], [k0, k1]: [__m512i; 2]) -> [__m512i; 4] {
    const XOR: i32 = 0x96;
    let p = _mm512_mul_epu32(c0, _mm512_set1_epi64(MULTIPLIERS[0].into()));
    let q = _mm512_mul_epu32(c2, _mm512_set1_epi64(MULTIPLIERS[1].into()));
    [
        _mm512_ternarylogic_epi32::<XOR>(high_words(q), c1, k0),
        q,
        _mm512_ternarylogic_epi32::<XOR>(high_words(p), c3, k1),
        p,
    ]
}

/// A shuffle, since on Intel a shift would compete with the products for their port.
#[inline]
#[target_feature(enable = "avx512f")]
fn high_words(products: __m512i) -> __m512i {
    _mm512_shuffle_epi32::<_MM_PERM_CDAB>(products)
}

/// From one word of every block in a register to four whole blocks in a register.
#[inline]
#[target_feature(enable = "avx512f")]
fn transpose([c0, c1, c2, c3]: [__m512i; 4]) -> [__m512i; 2] {
    let front = _mm512_mask_shuffle_epi32::<_MM_PERM_CDAB>(c0, 0xAAAA, c1);
    let back = _mm512_mask_shuffle_epi32::<_MM_PERM_CDAB>(c2, 0xAAAA, c3);
    [
        _mm512_unpacklo_epi64(front, back),
        _mm512_unpackhi_epi64(front, back),
    ]
}
