//! Permutations, as a keyed cipher on the indices, so that each element is computed alone.
//!
//! A Feistel network permutes the numbers below a power of two. An index whose image is too large
//! goes through it again until it lands in range, which keeps the map one-to-one. The rounds add
//! where ciphers usually xor, because xor would give only even permutations.

use std::marker::PhantomData;

use super::{Distribution, Integer};
use crate::dispatch::simd::Sink;
use crate::error::{Error, Result};
use crate::random::philox::{self, blocks_for};
use crate::runtime::Position;

const ROUNDS: usize = 12;
/// A network narrower than this would need more rounds to mix.
const MIN_BITS: u32 = 8;
const TILE: usize = 512;

/// `with_dtype` for the dtypes that index a tensor of any length.
macro_rules! with_index {
    ($dtype:expr, $op:expr, $t:ident => $body:expr) => {
        $crate::dispatch::with_dtype!($dtype, $op, [U32: u32, I64: i64], $t => $body)
    };
}
pub(in crate::random) use with_index;

#[derive(Clone, Copy)]
#[repr(C)]
pub(in crate::random) struct Permutation<T> {
    len: u64,
    high_bits: u32,
    low_bits: u32,
    value: PhantomData<T>,
}

impl<T: Integer> Permutation<T> {
    pub(in crate::random) fn new(len: usize) -> Result<Self> {
        Self::check(len)?;
        let bits = len.next_power_of_two().ilog2().max(MIN_BITS);
        Ok(Self {
            len: len as u64,
            high_bits: bits.div_ceil(2),
            low_bits: bits / 2,
            value: PhantomData,
        })
    }

    fn check(len: usize) -> Result<()> {
        if i64::try_from(len.saturating_sub(1)).is_ok_and(|last| T::try_from(last).is_ok()) {
            return Ok(());
        }
        let reason = format!("the indices below {len} do not fit in {:?}", T::DTYPE);
        Err(Error::argument(Self::NAME, reason))
    }
}

/// One round for many indices: adds a keyed hash of one half to the other, which has `bits` bits.
#[inline(always)]
fn round(targets: &mut [u32], sources: &[u32], key: u32, bits: u32) {
    let unused = u32::BITS - bits;
    for (target, source) in targets.iter_mut().zip(sources) {
        let hash = (source ^ key).wrapping_mul(0x85EB_CA6B);
        let hash = (hash ^ hash >> 16).wrapping_mul(0xC2B2_AE35);
        *target = target.wrapping_add(hash >> unused) & u32::MAX >> unused;
    }
}

impl<T: Integer> Distribution for Permutation<T> {
    type Value = T;
    const NAME: &'static str = "randperm";

    fn blocks(self, _len: usize) -> u64 {
        blocks_for::<u32>(ROUNDS)
    }

    #[inline(always)]
    fn fill(self, position: Position, start: usize, sink: &mut Sink<T>) {
        let mut keys = [0; ROUNDS];
        philox::fill(position.seed, position.offset, 0, &mut keys);
        let (mut high, mut low) = ([0u32; TILE], [0u32; TILE]);
        let (mut values, mut pending) = ([0u64; TILE], [0u16; TILE]);
        for first in (start..start + sink.remaining()).step_by(TILE) {
            let len = sink.remaining().min(TILE);
            for place in 0..len {
                let index = (first + place) as u64;
                high[place] = (index >> self.low_bits) as u32;
                low[place] = (index & ((1 << self.low_bits) - 1)) as u32;
                pending[place] = place as u16;
            }
            let mut waiting = len;
            while waiting > 0 {
                for &[first_key, second_key] in keys.as_chunks().0 {
                    round(&mut high[..waiting], &low, first_key, self.high_bits);
                    round(&mut low[..waiting], &high, second_key, self.low_bits);
                }
                for at in 0..std::mem::take(&mut waiting) {
                    let image = u64::from(high[at]) << self.low_bits | u64::from(low[at]);
                    values[usize::from(pending[at])] = image;
                    (high[waiting], low[waiting], pending[waiting]) =
                        (high[at], low[at], pending[at]);
                    waiting += usize::from(image >= self.len);
                }
            }
            sink.map(&values[..len], T::wrap);
        }
    }
}
