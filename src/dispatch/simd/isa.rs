//! Run-time choice of the CPU's instruction set.
//!
//! Hot loops are plain Rust that the compiler vectorises. [`vectorised!`] compiles one for each
//! instruction set, so whatever it calls must be `#[inline(always)]`.

use std::sync::LazyLock;

/// An instruction set. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Isa {
    Portable,
    /// With FMA and F16C.
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// F, BW, DQ and VL.
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Isa {
    /// The best that this CPU has.
    #[inline]
    pub(crate) fn current() -> Self {
        static BEST: LazyLock<Isa> = LazyLock::new(Isa::detect);
        let best = *BEST;
        #[cfg(test)]
        let best = testing::CEILING.get().unwrap_or(best).min(best);
        best
    }

    fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            if has!("avx2") && has!("fma") && has!("f16c") {
                let wide =
                    has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
                return if wide { Self::Avx512 } else { Self::Avx2 };
            }
        }
        Self::Portable
    }
}

/// Evaluates an expression with the best instruction set of this CPU.
macro_rules! vectorised {
    ($body:expr) => {
        $crate::dispatch::simd::with_best_isa(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorised;

#[inline(always)]
pub(crate) fn with_best_isa<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn avx2<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
    fn avx512<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    match Isa::current() {
        Isa::Portable => body(),
        // SAFETY: `Isa::current` detected each feature that the function enables.
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => unsafe { avx2(body) },
        // SAFETY: as above.
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => unsafe { avx512(body) },
    }
}

/// Hints that `len` values from `start` on will soon be used. The addresses need not be valid.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(crate) fn prefetch<T>(start: *const T, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..(len * size_of::<T>()).div_ceil(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 CPU has the instruction, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_byte_add(64 * line).cast()) };
    }
}

#[cfg(test)]
pub(crate) mod testing {
    use super::Isa;
    use std::cell::Cell;

    thread_local!(pub(super) static CEILING: Cell<Option<Isa>> = const { Cell::new(None) });

    /// Runs `body` once for each instruction set that this CPU has. The choice holds on this
    /// thread only, so inputs must be small enough to stay on it.
    pub(crate) fn for_each_isa(mut body: impl FnMut(Isa)) {
        #[cfg(target_arch = "x86_64")]
        let all = [Isa::Portable, Isa::Avx2, Isa::Avx512];
        #[cfg(not(target_arch = "x86_64"))]
        let all = [Isa::Portable];
        for isa in all.into_iter().filter(|&isa| isa <= Isa::detect()) {
            CEILING.set(Some(isa));
            body(isa);
        }
        CEILING.set(None);
    }
}
