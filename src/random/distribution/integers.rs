//! Integers in a range, by Lemire's method: multiply, and reject the few words that would bias it.

use std::marker::PhantomData;
use std::ops::Range;

use super::Distribution;
use super::cpu::fill_by_rejection;
use crate::dispatch::Element;
use crate::dispatch::simd::Sink;
use crate::error::{Error, Result};
use crate::random::philox::blocks_for;
use crate::runtime::{Position, must_repeat};

/// A smaller range takes 32 bits a value, and a larger one 64, so that rejection stays rare.
const NARROW: u64 = 1 << 26;

pub(in crate::random) trait Integer: Element + TryFrom<i64> {
    /// Keeps the low bits.
    fn wrap(value: u64) -> Self;
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Integer for $type {
            #[inline(always)]
            fn wrap(value: u64) -> Self {
                value as Self
            }
        }
    )+};
}
integers!(u8, u32, i16, i32, i64);

/// `with_dtype` for every [`Integer`].
macro_rules! with_integer {
    ($dtype:expr, $op:expr, $t:ident => $body:expr) => {
        $crate::dispatch::with_dtype!(
            $dtype, $op, [U8: u8, U32: u32, I16: i16, I32: i32, I64: i64], $t => $body
        )
    };
}
pub(in crate::random) use with_integer;

#[derive(Clone, Copy)]
#[repr(C)]
pub(in crate::random) struct Integers<T> {
    low: u64,
    count: u64,
    /// How many words must be rejected: their number modulo `count`.
    surplus: u64,
    value: PhantomData<T>,
}

impl<T: Integer> Integers<T> {
    pub(in crate::random) fn new(range: Range<i64>) -> Result<Self> {
        let count = Self::count(&range)?;
        must_repeat(&range);
        Ok(Self {
            low: range.start as u64,
            count,
            surplus: if count < NARROW {
                (1 << 32) % count
            } else {
                count.wrapping_neg() % count
            },
            value: PhantomData,
        })
    }

    /// The size of a range that is not empty and fits in `T`.
    pub(in crate::random) fn count(range: &Range<i64>) -> Result<u64> {
        let reason = if range.is_empty() {
            format!("the range {range:?} is empty")
        } else if T::try_from(range.start).is_err() || T::try_from(range.end - 1).is_err() {
            format!("the range {range:?} does not fit in {:?}", T::DTYPE)
        } else {
            return Ok(range.end.abs_diff(range.start));
        };
        Err(Error::argument(Self::NAME, reason))
    }
}

impl<T: Integer> Distribution for Integers<T> {
    type Value = T;
    const NAME: &'static str = "randint";

    fn blocks(self, len: usize) -> u64 {
        if self.count < NARROW {
            blocks_for::<u32>(len)
        } else {
            blocks_for::<u64>(len)
        }
    }

    #[inline(always)]
    fn fill(self, position: Position, start: usize, sink: &mut Sink<T>) {
        let Self {
            low,
            count,
            surplus,
            ..
        } = self;
        if count < NARROW {
            fill_by_rejection(
                position,
                start,
                sink,
                #[inline(always)]
                |&word: &u32| {
                    let (fraction, offset) = word.carrying_mul(count as u32, 0);
                    (
                        T::wrap(low.wrapping_add(offset.into())),
                        fraction >= surplus as u32,
                    )
                },
            );
        } else {
            fill_by_rejection(
                position,
                start,
                sink,
                #[inline(always)]
                |&word: &u64| {
                    let (fraction, offset) = word.carrying_mul(count, 0);
                    (T::wrap(low.wrapping_add(offset)), fraction >= surplus)
                },
            );
        }
    }
}
