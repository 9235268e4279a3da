//! One AVX-512 register.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "in each, `run` has found the instructions, and a load reads one whole array"
)]

use std::arch::x86_64::*;
use std::mem::transmute;

use candle_core::DType;

use super::{E2M1, LANES, Vector, VectorWork, avx2, half_mask};
use crate::dispatch::Float;

#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
pub(super) fn run(work: impl VectorWork) {
    work.run::<Avx512>();
}

#[derive(Clone, Copy)]
struct Avx512(__m512);

impl Vector for Avx512 {
    const IS_PLENTIFUL: bool = true;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(unsafe { _mm512_set1_ps(value) })
    }

    #[inline(always)]
    fn load<T: Float>(values: &[T; LANES]) -> Self {
        let first = values.as_ptr();
        Self(unsafe {
            match T::DTYPE {
                DType::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(first.cast())),
                DType::BF16 => {
                    let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(first.cast()));
                    _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words))
                }
                DType::F32 => _mm512_loadu_ps(first.cast()),
                _ => _mm512_loadu_ps(values.map(T::widen).as_ptr()),
            }
        })
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        unsafe { transmute::<__m512, [f32; LANES]>(self.0) }
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        Self(unsafe { _mm512_mul_ps(self.0, other.0) })
    }

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        Self(unsafe { _mm512_sub_ps(self.0, other.0) })
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(unsafe { _mm512_fmadd_ps(self.0, factor.0, addend.0) })
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        unsafe {
            avx2::sum([
                _mm512_castps512_ps256(self.0),
                _mm512_extractf32x8_ps::<1>(self.0),
            ])
        }
    }

    #[inline(always)]
    fn rounded_to_f16(self) -> Self {
        Self(unsafe { _mm512_cvtph_ps(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0)) })
    }

    #[inline(always)]
    fn from_bytes(codes: &[u8; 2 * LANES], shift: u32) -> [Self; 2] {
        unsafe {
            let words = _mm512_cvtepi8_epi16(_mm256_loadu_si256(codes.as_ptr().cast()));
            let moved = _mm512_sllv_epi16(words, _mm512_set1_epi16(shift as i16));
            let halves = _mm512_and_si512(moved, _mm512_set1_epi16(half_mask(shift)));
            [
                Self(_mm512_cvtph_ps(_mm512_castsi512_si256(halves))),
                Self(_mm512_cvtph_ps(_mm512_extracti64x4_epi64::<1>(halves))),
            ]
        }
    }

    #[inline(always)]
    fn from_nibbles<T: Float>(codes: &[u8; LANES], [first, second]: [f32; 2]) -> [Self; 2] {
        let Self(first) = Self::load(&E2M1).mul(Self::splat(first)).rounded::<T>();
        let Self(second) = Self::load(&E2M1).mul(Self::splat(second)).rounded::<T>();
        unsafe {
            // A permutation reads only the low four bits of each index.
            let pairs = _mm512_cvtepu8_epi32(_mm_loadu_si128(codes.as_ptr().cast()));
            [
                Self(_mm512_permutexvar_ps(pairs, first)),
                Self(_mm512_permutexvar_ps(_mm512_srli_epi32::<4>(pairs), second)),
            ]
        }
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        unsafe {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [
                Self(_mm512_permutex2var_ps(self.0, low, other.0)),
                Self(_mm512_permutex2var_ps(self.0, high, other.0)),
            ]
        }
    }
}
