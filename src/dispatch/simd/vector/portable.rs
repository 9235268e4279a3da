//! Plain arrays, which the compiler vectorises as well as it can.

use std::array::from_fn;

use half::f16;

use super::{E2M1, LANES, Vector, half_mask};
use crate::dispatch::Float;

#[derive(Clone, Copy)]
pub(super) struct Portable([f32; LANES]);

impl Vector for Portable {
    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    fn load<T: Float>(values: &[T; LANES]) -> Self {
        Self(values.map(T::widen))
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        self.0
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] * other.0[lane]))
    }

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] - other.0[lane]))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(from_fn(|lane| {
            self.0[lane].mul_add(factor.0[lane], addend.0[lane])
        }))
    }

    #[inline(always)]
    fn sum(mut self) -> f32 {
        for half in [8, 4, 2, 1] {
            for lane in 0..half {
                self.0[lane] += self.0[lane + half];
            }
        }
        self.0[0]
    }

    #[inline(always)]
    fn rounded_to_f16(self) -> Self {
        Self::load(&self.0.map(f16::narrow))
    }

    #[inline(always)]
    fn from_bytes(codes: &[u8; 2 * LANES], shift: u32) -> [Self; 2] {
        let half = |code: u8| i16::from(code.cast_signed()) << shift & half_mask(shift);
        let value = |index: usize| f16::from_bits(half(codes[index]).cast_unsigned()).widen();
        [0, LANES].map(|first| Self(from_fn(|lane| value(first + lane))))
    }

    #[inline(always)]
    fn from_nibbles<T: Float>(codes: &[u8; LANES], scales: [f32; 2]) -> [Self; 2] {
        from_fn(|half| {
            let values = codes.map(|pair| E2M1[usize::from(pair >> (4 * half) & 0xF)]);
            Self(values).mul(Self::splat(scales[half])).rounded::<T>()
        })
    }
}
