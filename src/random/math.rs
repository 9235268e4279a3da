//! From random words to real numbers. `kernels/random.cuh` does the same, step for step.
//!
//! Maths libraries differ in their last bits, so this uses only what IEEE 754 defines exactly: the
//! four operations, the square root and the fused multiply-add.

use std::convert::identity;
use std::f64::consts::{FRAC_PI_4, LN_2};
use std::hint::select_unpredictable;
use std::ops::{Add, Div, Mul, Neg, Sub};

use half::{bf16, f16};

use super::philox::Word;
use crate::dispatch::Float;

/// The type in which values are computed: `f32` or `f64`.
pub(super) trait Real:
    Float
    + Default
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    /// The unsigned integer of the same width.
    type Bits: Word;
    /// How many terms of each series reach this type's precision.
    const LOG_TERMS: usize;
    const ANGLE_TERMS: usize;

    fn of(value: f64) -> Self;
    fn from_bits(bits: Self::Bits) -> Self;
    fn to_bits(self) -> Self::Bits;
    fn fma(self, factor: Self, addend: Self) -> Self;
    fn root(self) -> Self;
    fn top_bit(word: Self::Bits) -> bool;
    /// In [0, 1), from as many of the top bits as the mantissa holds.
    fn unit(word: Self::Bits) -> Self;
    /// In (0, 1], from all but the top bit.
    fn positive_unit(word: Self::Bits) -> Self;
    /// In [-π/4, π/4], from all but the top bit.
    fn angle(word: Self::Bits) -> Self;
    /// `(e, m)` such that this positive, normal number is `2^e * m`, with `m` in [√½, √2).
    fn split(self) -> (Self, Self);
}

macro_rules! real {
    ($real:ident, $bits:ty, $signed:ty, log: $log:literal, angle: $angle:literal) => {
        impl Real for $real {
            type Bits = $bits;
            const LOG_TERMS: usize = $log;
            const ANGLE_TERMS: usize = $angle;

            #[inline(always)]
            fn of(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn from_bits(bits: $bits) -> Self {
                Self::from_bits(bits)
            }

            #[inline(always)]
            fn to_bits(self) -> $bits {
                self.to_bits()
            }

            #[inline(always)]
            fn fma(self, factor: Self, addend: Self) -> Self {
                self.mul_add(factor, addend)
            }

            #[inline(always)]
            fn root(self) -> Self {
                self.sqrt()
            }

            #[inline(always)]
            fn top_bit(word: $bits) -> bool {
                (word as $signed) < 0
            }

            #[inline(always)]
            fn unit(word: $bits) -> Self {
                (word >> (<$bits>::BITS - Self::MANTISSA_DIGITS)) as Self * (Self::EPSILON / 2.0)
            }

            #[inline(always)]
            fn positive_unit(word: $bits) -> Self {
                let step = -1.0 / <$signed>::MIN as Self;
                ((word as $signed & <$signed>::MAX) as Self).mul_add(step, step / 2.0)
            }

            #[inline(always)]
            fn angle(word: $bits) -> Self {
                (word << 1) as $signed as Self * (-FRAC_PI_4 as Self / <$signed>::MIN as Self)
            }

            #[inline(always)]
            fn split(self) -> (Self, Self) {
                const SHIFT: u32 = $real::MANTISSA_DIGITS - 1;
                let bits = self.to_bits() as $signed;
                let exponent =
                    (bits - std::$real::consts::FRAC_1_SQRT_2.to_bits() as $signed) >> SHIFT;
                (
                    exponent as i32 as Self,
                    Self::from_bits((bits - (exponent << SHIFT)) as $bits),
                )
            }
        }
    };
}
real!(f32, u32, i32, log: 4, angle: 5);
real!(f64, u64, i64, log: 10, angle: 9);

/// A float dtype that can be drawn.
pub(super) trait Sample: Float {
    type Real: Real;
    /// What a uniform value takes: as many bits as the value has.
    type Word: Word;
    const EPSILON: f64;
    const MIN_POSITIVE: f64;
    const MAX: f64;

    /// In [0, 1).
    fn uniform(word: Self::Word) -> Self::Real;
    /// Exact.
    fn to_real(self) -> Self::Real;
    /// Rounds to nearest even.
    fn from_real(value: Self::Real) -> Self;

    /// The greatest value of this type that is at most `value`, given that there is one.
    fn at_most(value: f64) -> f64 {
        let value = value.min(Self::MAX);
        let binade = f64::from_bits(value.to_bits() & f64::INFINITY.to_bits());
        let spacing = binade.max(Self::MIN_POSITIVE) * Self::EPSILON;
        (value / spacing).floor() * spacing
    }

    /// The least value of this type that is at least `value`, given that there is one.
    fn at_least(value: f64) -> f64 {
        -Self::at_most(-value)
    }
}

macro_rules! sample {
    ($type:ty, $real:ty, $word:ty, $to_f64:expr, $uniform:expr, $to_real:expr, $from_real:expr) => {
        impl Sample for $type {
            type Real = $real;
            type Word = $word;
            const EPSILON: f64 = $to_f64(<$type>::EPSILON);
            const MIN_POSITIVE: f64 = $to_f64(<$type>::MIN_POSITIVE);
            const MAX: f64 = $to_f64(<$type>::MAX);

            #[inline(always)]
            fn uniform(word: $word) -> $real {
                $uniform(word)
            }

            #[inline(always)]
            fn to_real(self) -> $real {
                $to_real(self)
            }

            #[inline(always)]
            fn from_real(value: $real) -> Self {
                $from_real(value)
            }
        }
    };
}
sample!(f64, f64, u64, identity, f64::unit, identity, identity);
sample!(f32, f32, u32, exact, f32::unit, identity, identity);
sample!(
    f16,
    f32,
    u16,
    f16::to_f64_const,
    short_unit,
    f16::widen,
    f16::narrow
);
sample!(
    bf16,
    f32,
    u16,
    bf16::to_f64_const,
    short_unit,
    bf16::widen,
    bf16::narrow
);

const fn exact(value: f32) -> f64 {
    value as f64
}

#[inline(always)]
fn short_unit(word: u16) -> f32 {
    f32::from(word) / 65536.0
}

/// The coefficients of `-2 ln((1 + s) / (1 - s)) / s` in powers of `s²`.
const LOG_SERIES: [f64; 10] = {
    let mut series = [0.0; _];
    let mut k = 0;
    while k < series.len() {
        series[k] = -4.0 / (2 * k + 1) as f64;
        k += 1;
    }
    series
};
/// Those of `cos x` and of `sin x / x` in powers of `x²`.
const COS_SERIES: [f64; 9] = taylor(0);
const SIN_SERIES: [f64; 9] = taylor(1);

/// `(-1)^k / (2k + first)!`
const fn taylor<const N: usize>(first: usize) -> [f64; N] {
    let mut series = [1.0; N];
    let mut k = 1;
    while k < N {
        let power = 2 * k + first;
        series[k] = -series[k - 1] / (power * (power - 1)) as f64;
        k += 1;
    }
    series
}

/// Horner's rule, for coefficients from the lowest power up.
#[inline(always)]
pub(super) fn polynomial<R: Real>(coefficients: &[f64], x: R) -> R {
    let last = coefficients.len() - 1;
    let mut sum = R::of(coefficients[last]);
    for k in (0..last).rev() {
        sum = sum.fma(x, R::of(coefficients[k]));
    }
    sum
}

/// `-2 ln u` for a uniform `u`: an exponential value of mean 2. It ignores the top bit.
#[inline(always)]
pub(super) fn exponential<R: Real>(word: R::Bits) -> R {
    let (exponent, mantissa) = R::positive_unit(word).split();
    let s = (mantissa - R::of(1.0)) / (mantissa + R::of(1.0));
    exponent.fma(
        R::of(-2.0 * LN_2),
        s * polynomial(&LOG_SERIES[..R::LOG_TERMS], s * s),
    )
}

/// Two independent standard normal values, by Box and Muller's method.
#[inline(always)]
pub(super) fn normal_pair<R: Real>(first: R::Bits, second: R::Bits) -> (R, R) {
    point_at(exponential(first), first, second)
}

/// The second half of [`normal_pair`]: a point in a uniform direction, given its squared radius.
///
/// The angle covers a quarter turn, where short series suffice. One top bit negates the point and
/// the other swaps its coordinates, which reaches the other three quarters.
#[inline(always)]
pub(super) fn point_at<R: Real>(square: R, first: R::Bits, second: R::Bits) -> (R, R) {
    let radius = square.root();
    let radius = if R::top_bit(first) { -radius } else { radius };
    let angle = R::angle(second);
    let x = radius * polynomial(&COS_SERIES[..R::ANGLE_TERMS], angle * angle);
    let y = radius * (angle * polynomial(&SIN_SERIES[..R::ANGLE_TERMS], angle * angle));
    let swapped = R::top_bit(second);
    (
        select_unpredictable(swapped, y, x),
        select_unpredictable(swapped, x, y),
    )
}

/// Written with comparisons, because devices disagree on the minimum of two zeros.
#[inline(always)]
pub(super) fn clamp<R: Real>(value: R, [least, greatest]: [R; 2]) -> R {
    let value = if value < least { least } else { value };
    if value > greatest { greatest } else { value }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    fn assert_accurate<R: Real + Sample>(words: [R::Bits; 2]) {
        let radius = (-2.0 * R::positive_unit(words[0]).to_f64().ln()).sqrt();
        let radius = if R::top_bit(words[0]) {
            -radius
        } else {
            radius
        };
        let (sin, cos) = R::angle(words[1]).to_f64().sin_cos();
        let expected = if R::top_bit(words[1]) {
            [sin, cos]
        } else {
            [cos, sin]
        };
        let (x, y) = normal_pair::<R>(words[0], words[1]);
        for (got, expected) in [x, y].into_iter().zip(expected) {
            let (got, expected) = (got.to_f64(), radius * expected);
            let tolerance = 4.0 * <R as Sample>::EPSILON * expected.abs();
            assert!(
                (got - expected).abs() <= tolerance,
                "got {got:e}, expected {expected:e}"
            );
        }
    }

    #[test]
    fn normals_are_within_four_epsilons_of_the_formula() {
        let mut rng = StdRng::seed_from_u64(0);
        let mut words = vec![0, 1, u64::MAX, u64::MAX >> 1, 1 << 62, 1 << 63];
        words.extend((0..500).map(|i| rng.next_u64() >> (i % 64 * (i % 2))));
        for &first in &words {
            for &second in &words {
                assert_accurate::<f64>([first, second]);
                assert_accurate::<f32>([(first >> 32) as u32, (second >> 32) as u32]);
            }
        }
    }

    #[test]
    fn directed_rounding_finds_the_neighbours() {
        for bits in 1..0x7c00 {
            let [below, value] = [bits - 1, bits].map(|bits| f16::from_bits(bits).to_f64());
            assert_eq!((f16::at_most(value), f16::at_least(value)), (value, value));
            assert_eq!(f16::at_most(value.next_down()), below);
            assert_eq!(f16::at_most((-below).next_down()), -value);
        }
        assert_eq!(f32::at_most(f64::INFINITY), f64::from(f32::MAX));
        assert_eq!(f64::at_least(5e-324), 5e-324);
    }
}
