//! Philox with AVX-512 intrinsics.
//!
//! A register holds one word of eight blocks, each in the low half of a 64-bit lane. Multiplying
//! ignores the high halves, so a product serves as its own low word, and a round is six instructions.

use std::arch::x86_64::*;
use std::hint::black_box;

use super::{Block, MULTIPLIERS, ROUNDS, round_key};

/// The blocks in a set of four registers.
const SET: usize = 8;

/// Fills pairs of sets with successive blocks, over which the counter's lowest word must not wrap.
#[target_feature(enable = "avx512f")]
pub(super) fn fill(key: u64, first: u64, stream: u64, blocks: &mut [Block]) {
    let mut keys = [[0; 2]; ROUNDS];
    for (round, slot) in keys.iter_mut().enumerate() {
        *slot = round_key(key, round);
    }
    // Zen 5 needs six sets in flight to hide a round's latency, and the registers hold no more.
    let (many, few) = blocks.as_chunks_mut::<SET>().0.as_chunks_mut::<6>();
    let next = first + many.as_flattened().as_flattened().len() as u64;
    fill_batches(&keys, first, stream, many);
    fill_batches::<2>(&keys, next, stream, few.as_chunks_mut().0);
}

#[inline]
#[target_feature(enable = "avx512f")]
fn fill_batches<const SETS: usize>(
    keys: &[[u32; 2]; ROUNDS],
    first: u64,
    stream: u64,
    batches: &mut [[[Block; SET]; SETS]],
) {
    let splat = |word: u32| _mm512_set1_epi32(word as i32);
    let advance = |sets: &mut [[__m512i; 4]; SETS], [[a, b], [c, d]]: [[u32; 2]; 2]| {
        for key in [[splat(a), splat(b)], [splat(c), splat(d)]] {
            for set in &mut *sets {
                *set = round(*set, key);
            }
        }
    };
    // With the later rounds in a loop of unknown length, their keys take no registers.
    let (opening, later) = black_box(keys.as_chunks().0).split_at(1);
    // This order spares `transpose` any crossing of lanes.
    let lanes = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
    let mut counter = [
        _mm512_add_epi32(splat(first as u32), lanes),
        splat((first >> 32) as u32),
        splat(stream as u32),
        splat((stream >> 32) as u32),
    ];
    for batch in batches {
        let mut sets = [counter; SETS];
        for set in &mut sets {
            *set = counter;
            counter[0] = _mm512_add_epi32(counter[0], splat(SET as u32));
        }
        // Apart, so that the compiler hoists what does not depend on the lowest word.
        advance(&mut sets, opening[0]);
        for &keys in later {
            advance(&mut sets, keys);
        }
        for (blocks, set) in batch.iter_mut().zip(sets) {
            *blocks = bytemuck::cast(transpose(set));
        }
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
