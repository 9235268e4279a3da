//! The CPU's search for each block's largest magnitude.

use std::hint::black_box;

use super::input::Input;
use crate::dispatch::simd::vectorised;
use crate::fp8::scaling::{MX_BLOCK, NVFP4_BLOCK};

/// Raises `amax[i]` to the [`Input::amax`] of the `i`th run of `width` elements.
pub(super) fn raise<T: Input>(x: &[T], width: usize, amax: &mut [u32]) {
    #[inline(always)]
    fn whole_blocks<T: Input>(x: &[T], width: usize, amax: &mut [u32]) {
        for (block, amax) in x.chunks_exact(width).zip(amax) {
            // Otherwise the compiler vectorises across short blocks, with gathers.
            black_box(());
            *amax = T::amax(block).max(*amax);
        }
    }
    #[cfg(target_arch = "x86_64")]
    let (x, amax) = avx512::raise_front(x, width, amax);
    vectorised!({
        match width {
            MX_BLOCK => whole_blocks(x, MX_BLOCK, amax),
            NVFP4_BLOCK => whole_blocks(x, NVFP4_BLOCK, amax),
            _ => whole_blocks(x, width, amax),
        }
        let (whole, short) = (x.len() / width, x.len() % width);
        if short > 0 {
            whole_blocks(&x[x.len() - short..], short, &mut amax[whole..]);
        }
    })
}

/// Reducing a register for each short block would use few of its lanes. This takes sixteen blocks at a
/// time, and each step halves two registers into one.
#[cfg(target_arch = "x86_64")]
mod avx512 {
    use std::arch::x86_64::*;

    use candle_core::DType;

    use super::Input;
    use crate::dispatch::simd::Isa;

    const LANES: usize = 16;

    /// Takes as many blocks as suit this code, and gives those that are left.
    pub(super) fn raise_front<'a, 'b, T: Input>(
        x: &'a [T],
        width: usize,
        amax: &'b mut [u32],
    ) -> (&'a [T], &'b mut [u32]) {
        let raise = match width.saturating_mul(size_of::<T>()) {
            _ if T::DTYPE == DType::F64 || Isa::current() != Isa::Avx512 => return (x, amax),
            32 => raise::<T, 8>,
            64 => raise::<T, 16>,
            128 => raise::<T, 32>,
            _ => return (x, amax),
        };
        let blocks = x.len() / width / LANES * LANES;
        let ((front, rest), (done, left)) = (x.split_at(blocks * width), amax.split_at_mut(blocks));
        // SAFETY: `Isa::current` detected the features.
        unsafe { raise(front, done) };
        (rest, left)
    }

    /// For blocks of `WORDS` words, so that sixteen of them fill as many registers.
    #[target_feature(enable = "avx512f,avx512bw")]
    fn raise<T: Input, const WORDS: usize>(x: &[T], amax: &mut [u32]) {
        let per_register = size_of::<__m512i>() / size_of::<T>();
        let no_sign = _mm512_set1_epi32(if size_of::<T>() == 2 {
            0x7FFF_7FFF
        } else {
            i32::MAX
        });
        for (x, amax) in x
            .chunks_exact(WORDS * per_register)
            .zip(amax.as_chunks_mut::<LANES>().0)
        {
            let mut all = [no_sign; WORDS];
            for (index, register) in all.iter_mut().enumerate() {
                // SAFETY: `x` is as large as `WORDS` registers.
                let values = unsafe { _mm512_loadu_si512(x.as_ptr().cast::<__m512i>().add(index)) };
                *register = _mm512_and_si512(values, no_sign);
            }
            if WORDS == 32 {
                for index in 0..16 {
                    all[index] = max::<T>(all[2 * index], all[2 * index + 1]);
                }
            }
            if WORDS >= 16 {
                halve::<T, 8>(&mut all);
            }
            halve::<T, 4>(&mut all);
            halve::<T, 2>(&mut all);
            halve::<T, 1>(&mut all);
            let high = _mm512_max_epu16(_mm512_slli_epi32::<16>(all[0]), all[0]);
            let largest = match T::DTYPE {
                DType::F32 => all[0],
                DType::BF16 => _mm512_and_si512(high, _mm512_set1_epi32(!0xFFFF)),
                _ => _mm512_castps_si512(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(
                    _mm512_srli_epi32::<16>(high),
                ))),
            };
            // SAFETY: `amax` is as large as a register.
            unsafe {
                let before = _mm512_loadu_si512(amax.as_ptr().cast());
                _mm512_storeu_si512(amax.as_mut_ptr().cast(), _mm512_max_epu32(before, largest));
            }
        }
    }

    /// Fills the first `N` registers with the larger of each two neighbouring words in twice as many.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    fn halve<T, const N: usize>(all: &mut [__m512i]) {
        let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
        let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
        for index in 0..N {
            let (a, b) = (all[2 * index], all[2 * index + 1]);
            all[index] = max::<T>(
                _mm512_permutex2var_epi32(a, even, b),
                _mm512_permutex2var_epi32(a, odd, b),
            );
        }
    }

    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    fn max<T>(a: __m512i, b: __m512i) -> __m512i {
        match size_of::<T>() {
            2 => _mm512_max_epu16(a, b),
            _ => _mm512_max_epu32(a, b),
        }
    }
}
