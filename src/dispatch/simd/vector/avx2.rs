//! Two AVX2 registers.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "in each, `run` has found the instructions, and a load reads within one array"
)]

use std::arch::x86_64::*;
use std::mem::transmute;

use candle_core::DType;

use super::{LANES, Vector, VectorWork, half_mask};
use crate::dispatch::Float;

/// Of each E2M1 value as an F16, whose low byte is zero.
const HIGH_BYTES: [u8; LANES] = [
    0x00, 0x38, 0x3C, 0x3E, 0x40, 0x42, 0x44, 0x46, 0x80, 0xB8, 0xBC, 0xBE, 0xC0, 0xC2, 0xC4, 0xC6,
];

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn run(work: impl VectorWork) {
    work.run::<Avx2>();
}

#[derive(Clone, Copy)]
struct Avx2([__m256; 2]);

/// Applies an expression to the lower halves of some vectors, and to the upper ones.
macro_rules! by_halves {
    ($($name:ident = $halves:expr),+ => $body:expr) => {
        unsafe {
            Avx2([
                { $(let $name = $halves[0];)+ $body },
                { $(let $name = $halves[1];)+ $body },
            ])
        }
    };
}

impl Avx2 {
    #[inline(always)]
    fn from_halves(halves: __m256i) -> Self {
        by_halves!(
            half = [_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves)] => _mm256_cvtph_ps(half)
        )
    }
}

impl Vector for Avx2 {
    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([unsafe { _mm256_set1_ps(value) }; 2])
    }

    #[inline(always)]
    fn load<T: Float>(values: &[T; LANES]) -> Self {
        let halves = [values.as_ptr(), values[LANES / 2..].as_ptr()];
        match T::DTYPE {
            DType::F16 => {
                by_halves!(half = halves => _mm256_cvtph_ps(_mm_loadu_si128(half.cast())))
            }
            DType::BF16 => by_halves!(half = halves => {
                let words = _mm256_cvtepu16_epi32(_mm_loadu_si128(half.cast()));
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words))
            }),
            DType::F32 => by_halves!(half = halves => _mm256_loadu_ps(half.cast())),
            _ => Self(unsafe { transmute::<[f32; LANES], [__m256; 2]>(values.map(T::widen)) }),
        }
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        unsafe { transmute::<[__m256; 2], [f32; LANES]>(self.0) }
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        by_halves!(a = self.0, b = other.0 => _mm256_mul_ps(a, b))
    }

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        by_halves!(a = self.0, b = other.0 => _mm256_sub_ps(a, b))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        by_halves!(a = self.0, b = factor.0, c = addend.0 => _mm256_fmadd_ps(a, b, c))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        unsafe { sum(self.0) }
    }

    #[inline(always)]
    fn rounded_to_f16(self) -> Self {
        by_halves!(a = self.0 => _mm256_cvtph_ps(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)))
    }

    #[inline(always)]
    fn from_bytes(codes: &[u8; 2 * LANES], shift: u32) -> [Self; 2] {
        let mut values = [Self::splat(0.0); 2];
        for half in 0..2 {
            values[half] = Self::from_halves(unsafe {
                let words =
                    _mm256_cvtepi8_epi16(_mm_loadu_si128(codes[half * LANES..].as_ptr().cast()));
                let moved = _mm256_sll_epi16(words, _mm_cvtsi32_si128(shift as i32));
                _mm256_and_si256(moved, _mm256_set1_epi16(half_mask(shift)))
            });
        }
        values
    }

    #[inline(always)]
    fn from_nibbles<T: Float>(codes: &[u8; LANES], scales: [f32; 2]) -> [Self; 2] {
        let mut values = [Self::splat(0.0); 2];
        for half in 0..2 {
            values[half] = Self::from_halves(unsafe {
                let pairs = _mm256_cvtepu8_epi16(_mm_loadu_si128(codes.as_ptr().cast()));
                let moved = if half == 0 {
                    _mm256_slli_epi16::<8>(pairs)
                } else {
                    _mm256_slli_epi16::<4>(pairs)
                };
                let table =
                    _mm256_broadcastsi128_si256(_mm_loadu_si128(HIGH_BYTES.as_ptr().cast()));
                _mm256_shuffle_epi8(table, _mm256_and_si256(moved, _mm256_set1_epi16(0x0F00)))
            })
            .mul(Self::splat(scales[half]))
            .rounded::<T>();
        }
        values
    }
}

/// # Safety
/// The CPU has AVX.
#[inline(always)]
pub(super) unsafe fn sum([low, high]: [__m256; 2]) -> f32 {
    unsafe {
        let eight = _mm256_add_ps(low, high);
        let four = _mm_add_ps(
            _mm256_castps256_ps128(eight),
            _mm256_extractf128_ps::<1>(eight),
        );
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
    }
}
