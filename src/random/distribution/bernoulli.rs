//! Ones and zeros, from 32 bits each.

use std::marker::PhantomData;

use super::Distribution;
use crate::dispatch::Element;
use crate::dispatch::simd::Sink;
use crate::error::{Error, Result};
use crate::random::philox::{Words, blocks_for};
use crate::runtime::Position;

/// `with_dtype` for the dtypes that masks come in.
macro_rules! with_mask {
    ($dtype:expr, $op:expr, $t:ident => $body:expr) => {
        $crate::dispatch::with_dtype!(
            $dtype, $op, [U8: u8, F32: f32, F64: f64, F16: half::f16, BF16: half::bf16], $t => $body
        )
    };
}
pub(in crate::random) use with_mask;

pub(in crate::random) fn check_probability(op: &'static str, p: f64) -> Result<()> {
    if (0.0..=1.0).contains(&p) {
        return Ok(());
    }
    Err(Error::argument(
        op,
        format!("the probability must be in [0, 1], but is {p:?}"),
    ))
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(in crate::random) struct Bernoulli<T> {
    /// How many of the 2^32 words give a one.
    ones: u64,
    value: PhantomData<T>,
}

impl<T: Element> Bernoulli<T> {
    pub(in crate::random) fn new(p: f64) -> Result<Self> {
        check_probability(Self::NAME, p)?;
        Ok(Self {
            ones: (p * (1u64 << 32) as f64).round() as u64,
            value: PhantomData,
        })
    }
}

impl<T: Element> Distribution for Bernoulli<T> {
    type Value = T;
    const NAME: &'static str = "bernoulli";

    fn blocks(self, len: usize) -> u64 {
        blocks_for::<u32>(len)
    }

    #[inline(always)]
    fn fill(self, position: Position, start: usize, sink: &mut Sink<T>) {
        let (zero, one) = (T::zero(), T::one());
        // Comparing in 32 bits fits twice as many lanes in a register.
        let Ok(ones) = u32::try_from(self.ones) else {
            return sink.generate(sink.remaining(), |_| one);
        };
        let mut words = Words::new(position, start, sink.remaining());
        while let Some(tile) = words.next_tile() {
            sink.map(tile, |word: u32| if word < ones { one } else { zero });
        }
    }
}
