//! Philox4x32-10, the counter-based generator of Salmon et al. `kernels/philox.cuh` is its twin.
//!
//! The 128-bit counter is `stream * 2^64 + block`. Draws read stream 0, and a value that was
//! rejected `n` times reads the same place in stream `n`. The last stream belongs to stochastic
//! rounding, and the one before it to [`derive_key`].

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod words;

use crate::dispatch::simd::vectorised;

pub(super) use words::{TILE_BYTES, Word, Words, blocks_for, word_at};

/// The output for one counter.
pub(super) type Block = [u32; 4];

const MULTIPLIERS: [u32; 2] = [0xD251_1F53, 0xCD9E_8D57];
const KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];
const ROUNDS: usize = 10;
const DERIVATION_STREAM: u64 = u64::MAX - 1;

#[inline(always)]
fn round_key(key: u64, round: usize) -> [u32; 2] {
    let step = |half: u32, step: u32| half.wrapping_add(step.wrapping_mul(round as u32));
    [
        step(key as u32, KEY_STEPS[0]),
        step((key >> 32) as u32, KEY_STEPS[1]),
    ]
}

#[inline(always)]
pub(super) fn block(key: u64, index: u64, stream: u64) -> Block {
    let mut c = [
        index as u32,
        (index >> 32) as u32,
        stream as u32,
        (stream >> 32) as u32,
    ];
    for round in 0..ROUNDS {
        let [k0, k1] = round_key(key, round);
        let p = u64::from(MULTIPLIERS[0]) * u64::from(c[0]);
        let q = u64::from(MULTIPLIERS[1]) * u64::from(c[2]);
        c = [
            (q >> 32) as u32 ^ c[1] ^ k0,
            q as u32,
            (p >> 32) as u32 ^ c[3] ^ k1,
            p as u32,
        ];
    }
    c
}

/// The key of child number `index` of `key`.
pub(super) fn derive_key(key: u64, index: u64) -> u64 {
    let [low, high, ..] = block(key, index, DERIVATION_STREAM);
    u64::from(high) << 32 | u64::from(low)
}

/// Fills `words`, of any length, from successive blocks. The block index wraps.
pub(crate) fn fill(key: u64, first_block: u64, stream: u64, words: &mut [u32]) {
    let (blocks, tail) = words.as_chunks_mut();
    if !tail.is_empty() {
        let last = block(key, first_block.wrapping_add(blocks.len() as u64), stream);
        tail.copy_from_slice(&last[..tail.len()]);
    }
    #[cfg(target_arch = "x86_64")]
    let (first_block, blocks) = fill_front(key, first_block, stream, blocks);
    if !blocks.is_empty() {
        vectorised!({
            for (index, slot) in blocks.iter_mut().enumerate() {
                *slot = block(key, first_block.wrapping_add(index as u64), stream);
            }
        });
    }
}

/// Fills as many blocks as suit intrinsics, and gives the index and the place of those that are left.
#[cfg(target_arch = "x86_64")]
fn fill_front(key: u64, first: u64, stream: u64, blocks: &mut [Block]) -> (u64, &mut [Block]) {
    use crate::dispatch::simd::Isa;

    let before_carry = (u32::MAX - first as u32) as usize;
    // The smallest batch of AVX-512 is as long.
    let count = blocks.len().min(before_carry) / avx2::BATCH * avx2::BATCH;
    let fill = match Isa::current() {
        Isa::Avx2 if count > 0 => avx2::fill,
        Isa::Avx512 if count > 0 => avx512::fill,
        _ => return (first, blocks),
    };
    let (front, rest) = blocks.split_at_mut(count);
    // SAFETY: `Isa::current` detected the function's features.
    unsafe { fill(key, first, stream, front) };
    (first + count as u64, rest)
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, safetensors};

    use super::*;
    use crate::dispatch::simd::testing::for_each_isa;

    #[test]
    fn blocks_equal_the_published_vectors_and_curand() -> candle_core::Result<()> {
        let file = safetensors::load("tests/reference/philox.safetensors", &Device::Cpu)?;
        let rows = |name: &str| file[name].to_vec2::<u32>();
        let wide = |words: &[u32]| u64::from(words[1]) << 32 | u64::from(words[0]);
        let inputs = rows("known.counter")?.into_iter().zip(rows("known.key")?);
        for ((counter, key), output) in inputs.zip(rows("known.output")?) {
            assert_eq!(
                block(wide(&key), wide(&counter), wide(&counter[2..]))[..],
                output
            );
        }

        let streams = file["stream.words"].flatten_from(1)?.to_vec2::<u32>()?;
        for (start, expected) in file["stream.start"].to_vec2::<i64>()?.iter().zip(streams) {
            let [seed, stream, offset] = [0, 1, 2].map(|column| start[column] as u64);
            let skipped = (offset % 4) as usize;
            let mut words = vec![0; skipped + expected.len()];
            fill(seed, offset / 4, stream, &mut words);
            assert_eq!(words[skipped..], expected);
        }
        Ok(())
    }

    #[test]
    fn every_instruction_set_agrees_across_carries() {
        let (key, stream) = (0x0123_4567_89ab_cdef, 0xfedc_ba98_7654_3210);
        for_each_isa(|isa| {
            for first in [0, 7 << 40, (1 << 32) - 96, (1 << 32) - 21, u64::MAX - 20] {
                for len in [0, 3, 64, 192, 256, 407, 533] {
                    let mut words = vec![0; len];
                    fill(key, first, stream, &mut words);
                    let expected = (0..).flat_map(|i| block(key, first.wrapping_add(i), stream));
                    assert!(
                        words.into_iter().eq(expected.take(len)),
                        "{isa:?} {first} {len}"
                    );
                }
            }
        });
    }
}
