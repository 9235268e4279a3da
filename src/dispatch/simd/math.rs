//! Arithmetic without branches or calls, so that loops over it vectorise.

use std::f32::consts::{LN_2, LOG2_E};

/// Adding this rounds to an integer, and leaves that plus f32's exponent bias in the low bits.
const ROUNDER: f32 = (3 << 22 | 127) as f32;

/// The first terms of the Taylor series of `e^(rate x)`.
const fn taylor(rate: f32) -> [f32; 7] {
    let (mut terms, mut n) = ([1.0; 7], 1);
    while n < terms.len() {
        terms[n] = terms[n - 1] * rate / n as f32;
        n += 1;
    }
    terms
}

/// `terms[0] + terms[1] x + ...`
#[inline(always)]
pub(crate) fn polynomial<const N: usize>(x: f32, terms: [f32; N]) -> f32 {
    let mut sum = terms[N - 1];
    let mut n = N - 1;
    while n > 0 {
        n -= 1;
        sum = sum.mul_add(x, terms[n]);
    }
    sum
}

/// `2^x` to a few ulps, for `x` below 127. Results under 2^-64 become zero: they cannot change a
/// softmax, and their products would be subnormal, which is slow.
#[inline(always)]
pub(crate) fn power_of_two(x: f32) -> f32 {
    let rounded = x + ROUNDER;
    let fraction = x - (rounded - ROUNDER);
    let power =
        polynomial(fraction, const { taylor(LN_2) }) * f32::from_bits(rounded.to_bits() << 23);
    if x < -64.0 { 0.0 } else { power }
}

/// `e^x` to a few ulps, for `x` up to 88. Results that would be subnormal become zero.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    const LN_2_REST: f32 = (std::f64::consts::LN_2 - LN_2 as f64) as f32;
    let rounded = x.mul_add(LOG2_E, ROUNDER);
    let whole = rounded - ROUNDER;
    let rest = whole.mul_add(-LN_2_REST, whole.mul_add(-LN_2, x));
    // Estrin's scheme: its short chains of steps matter more here than their number.
    let [_, _, c2, c3, c4, c5, c6] = const { taylor(1.0) };
    let (square, scale) = (rest * rest, f32::from_bits(rounded.to_bits() << 23));
    let high = square.mul_add(c6, rest.mul_add(c5, c4));
    let tail = square.mul_add(square.mul_add(high, rest.mul_add(c3, c2)), rest);
    let power = tail.mul_add(scale, scale);
    if x < -87.0 { 0.0 } else { power }
}

/// `sigmoid(x)` and `sigmoid(-x)`, each accurate where it is small.
#[inline(always)]
pub(crate) fn sigmoids(x: f32) -> (f32, f32) {
    let power = exp(-x.abs());
    let large = 1.0 / (1.0 + power);
    let small = power * large;
    if x < 0.0 {
        (small, large)
    } else {
        (large, small)
    }
}

#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    const SERIES: [f32; 5] = [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0];
    let power = exp(-2.0 * x.abs());
    // Near zero this difference cancels.
    let far = ((1.0 - power) / (1.0 + power)).copysign(x);
    if x.abs() < 0.25 {
        x * polynomial(x * x, SERIES)
    } else {
        far
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_follows(ours: fn(f32) -> f32, exact: fn(f64) -> f64, range: [i32; 2], error: f64) {
        for x in (1000 * range[0]..1000 * range[1]).map(|step| (step as f32 + 0.5) / 1000.0) {
            let ratio = f64::from(ours(x)) / exact(x.into());
            assert!(
                (ratio - 1.0).abs() < error,
                "off by a factor of {ratio} at {x}"
            );
        }
        assert!(ours(f32::NAN).is_nan());
    }

    #[test]
    fn the_functions_are_accurate_and_keep_nan() {
        assert_follows(power_of_two, f64::exp2, [-64, 1], 3e-7);
        assert_follows(exp, f64::exp, [-87, 88], 3e-7);
        assert_follows(
            |x| sigmoids(x).0,
            |x| 1.0 / (1.0 + (-x).exp()),
            [-80, 80],
            4e-7,
        );
        assert_follows(tanh, f64::tanh, [-20, 20], 7e-7);
    }

    #[test]
    fn powers_are_one_at_zero_and_zero_far_below() {
        for power in [power_of_two, exp] {
            assert_eq!(
                [0.0, f32::MIN, f32::NEG_INFINITY].map(power),
                [1.0, 0.0, 0.0]
            );
        }
    }
}
