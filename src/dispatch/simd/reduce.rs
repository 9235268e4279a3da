//! Reductions of a row of F32, in an order that is the same on every CPU.
//!
//! They use intrinsics, because the compiler often leaves partial results in scalar registers.

use crate::dispatch::Float;

/// The partial results that a reduction keeps: enough to hide the latency of an addition.
const LANES: usize = 32;

/// `row` itself if it is F32, and else its values in `buffer`.
#[inline(always)]
pub(crate) fn wide<'a, T: Float>(row: &'a [T], buffer: &'a mut Vec<f32>) -> &'a [f32] {
    if let Some(row) = T::as_slice_of(row) {
        return row;
    }
    buffer.resize(row.len(), 0.0);
    for (wide, value) in buffer.iter_mut().zip(row) {
        *wide = value.widen();
    }
    buffer
}

#[inline(always)]
pub(crate) fn total(row: &[f32]) -> f32 {
    fold::<TOTAL>(row, row)
}

#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    fold::<DOT>(a, b)
}

/// The largest value that is not NaN, or minus infinity.
#[inline(always)]
pub(crate) fn largest(row: &[f32]) -> f32 {
    fold::<LARGEST>(row, row)
}

const TOTAL: u8 = 0;
const DOT: u8 = 1;
const LARGEST: u8 = 2;

const fn neutral(kind: u8) -> f32 {
    if kind == LARGEST {
        f32::NEG_INFINITY
    } else {
        0.0
    }
}

#[inline(always)]
fn step<const KIND: u8>(so_far: f32, a: f32, b: f32) -> f32 {
    if KIND == DOT {
        a.mul_add(b, so_far)
    } else {
        join::<KIND>(so_far, a)
    }
}

#[inline(always)]
fn join<const KIND: u8>(a: f32, b: f32) -> f32 {
    match KIND {
        LARGEST if b > a => b,
        LARGEST => a,
        _ => a + b,
    }
}

#[inline(always)]
fn fold<const KIND: u8>(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks(), b.as_chunks());
    let [a, b, c, d, e, f, g, h] = eight_partials::<KIND>(a, b);
    let join = join::<KIND>;
    let whole = join(join(join(a, e), join(c, g)), join(join(b, f), join(d, h)));
    a_rest
        .iter()
        .zip(b_rest)
        .fold(whole, |whole, (&a, &b)| step::<KIND>(whole, a, b))
}

#[inline(always)]
fn eight_partials<const KIND: u8>(a: &[[f32; LANES]], b: &[[f32; LANES]]) -> [f32; 8] {
    #[cfg(target_arch = "x86_64")]
    if super::Isa::current() >= super::Isa::Avx2 {
        // SAFETY: that instruction set has the features.
        return unsafe { with_avx2::<KIND>(a, b) };
    }
    let mut partial = [neutral(KIND); LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            partial[lane] = step::<KIND>(partial[lane], a[lane], b[lane]);
        }
    }
    let pair = |lane: usize| join::<KIND>(partial[lane], partial[lane + 8]);
    std::array::from_fn(|lane| join::<KIND>(pair(lane), pair(lane + 16)))
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
#[inline]
fn with_avx2<const KIND: u8>(a: &[[f32; LANES]], b: &[[f32; LANES]]) -> [f32; 8] {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    // The maximum gives its second operand if either is NaN.
    let join = |a, b| {
        if KIND == LARGEST {
            _mm256_max_ps(b, a)
        } else {
            _mm256_add_ps(a, b)
        }
    };
    // SAFETY: both types are 32 floats.
    let vectors =
        |values: &[f32; LANES]| unsafe { transmute::<[f32; LANES], [__m256; 4]>(*values) };
    let mut partial = [_mm256_set1_ps(neutral(KIND)); 4];
    for (a, b) in a.iter().zip(b) {
        let (a, b) = (vectors(a), vectors(b));
        for part in 0..4 {
            partial[part] = match KIND {
                DOT => _mm256_fmadd_ps(a[part], b[part], partial[part]),
                _ => join(partial[part], a[part]),
            };
        }
    }
    let [a, b, c, d] = partial;
    // SAFETY: both types are 8 floats.
    unsafe { transmute::<__m256, [f32; 8]>(join(join(a, b), join(c, d))) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dispatch::simd::testing::for_each_isa;

    #[test]
    fn every_instruction_set_gives_the_same_right_result() {
        for len in [0, 5, 32, 203] {
            let mut row: Vec<_> = (0..len).map(|index| (index as f32).sin()).collect();
            let exact: f64 = row.iter().map(|&x| f64::from(x).powi(2)).sum();
            let mut results = Vec::new();
            for_each_isa(|_| results.push([total(&row), dot(&row, &row)]));
            assert!(results.iter().all(|result| *result == results[0]));
            assert!((results[0][0] - row.iter().sum::<f32>()).abs() < 1e-5);
            assert!((f64::from(results[0][1]) - exact).abs() < 1e-4);

            row.iter_mut().step_by(3).for_each(|x| *x = f32::NAN);
            let most = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            for_each_isa(|_| assert_eq!(largest(&row), most));
        }
    }
}
