//! BF16 products with AVX-512's `vdpbf16ps`, which adds the products of a pair to each F32 lane.
//! The `gemm` crate has no such kernel.

use std::arch::is_x86_feature_detected;
use std::arch::x86_64::{__m512, __m512bh, _mm512_dpbf16_ps};
use std::mem::transmute;

use candle_core::DType;

use super::cpu::Matrix;
use crate::dispatch::Float;

const LANES: usize = 16;
/// A block of the result takes 24 of the 32 registers.
const ROWS: usize = 12;
const VECTORS: usize = 2;
const COLS: usize = VECTORS * LANES;

type Sums = [f32; LANES];
/// Each holds two neighbours along the depth, the first in its low half.
type Pairs = [u32; LANES];

/// `sums += a b`, if the operands are BF16 and the CPU has the instruction.
pub(super) fn add_product<T: Float>(sums: &mut [f32], a: &Matrix<T>, b: &Matrix<T>) -> bool {
    // With fewer rows, packing `b` costs more than the instruction saves.
    let applies = T::DTYPE == DType::BF16 && a.layout.rows >= ROWS && has_instruction();
    if applies {
        // SAFETY: the features were just detected.
        unsafe { with_instruction(sums, a, b) };
    }
    applies
}

fn has_instruction() -> bool {
    is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bf16")
}

#[target_feature(enable = "avx512f,avx512bf16")]
fn with_instruction<T: Float>(sums: &mut [f32], a: &Matrix<T>, b: &Matrix<T>) {
    multiply(sums, a, b, |sums, a, b| {
        // SAFETY: each type is 64 bytes, of which any are valid.
        unsafe {
            let [a, b] = [
                transmute::<Pairs, __m512bh>(a),
                transmute::<Pairs, __m512bh>(b),
            ];
            transmute::<__m512, Sums>(_mm512_dpbf16_ps(transmute::<Sums, __m512>(sums), a, b))
        }
    });
}

#[inline(always)]
fn multiply<T: Float>(
    sums: &mut [f32],
    a: &Matrix<T>,
    b: &Matrix<T>,
    add_pairs: impl Fn(Sums, Pairs, Pairs) -> Sums,
) {
    let (cols, steps) = (b.layout.cols, a.layout.cols.div_ceil(2));
    let (a, b) = (packed::<T, ROWS>(a), packed::<T, COLS>(&b.t()));
    for (b, left) in b.chunks_exact(steps).zip((0..).step_by(COLS)) {
        for (a, sums) in a.chunks_exact(steps).zip(sums.chunks_mut(ROWS * cols)) {
            let mut block = [[[0.0; LANES]; VECTORS]; ROWS];
            for (a, b) in a.iter().zip(b) {
                let b = b.as_chunks().0;
                for row in 0..ROWS {
                    for vector in 0..VECTORS {
                        block[row][vector] =
                            add_pairs(block[row][vector], [a[row]; LANES], b[vector]);
                    }
                }
            }
            for (sums, row) in sums.chunks_exact_mut(cols).zip(block) {
                for (sum, part) in sums[left..].iter_mut().zip(row.as_flattened()) {
                    *sum += part;
                }
            }
        }
    }
}

/// Panels of `N` rows, one step along the depth after another, filled up with zeros.
#[inline(always)]
fn packed<T: Float, const N: usize>(matrix: &Matrix<T>) -> Vec<[u32; N]> {
    let steps = matrix.layout.cols.div_ceil(2);
    let mut panels = vec![[0; N]; matrix.layout.rows.div_ceil(N) * steps];
    let bits = |value: &T| value.widen().to_bits() >> 16;
    for (index, line) in matrix.lines().enumerate() {
        if matrix.layout.by_columns {
            let (step, shift) = (index / 2, index % 2 * 16);
            for (panel, values) in panels.chunks_exact_mut(steps).zip(line.chunks(N)) {
                for (pair, value) in panel[step].iter_mut().zip(values) {
                    *pair |= bits(value) << shift;
                }
            }
        } else {
            let panel = &mut panels[index / N * steps..];
            for (step, values) in panel.iter_mut().zip(line.chunks(2)) {
                step[index % N] = bits(&values[0]) | values.get(1).map_or(0, bits) << 16;
            }
        }
    }
    panels
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    /// The instruction, as Intel's manual defines it.
    fn add_pairs(sums: Sums, a: Pairs, b: Pairs) -> Sums {
        let (low, high) = (
            |x: u32| f32::from_bits(x << 16),
            |x: u32| f32::from_bits(x >> 16 << 16),
        );
        std::array::from_fn(|i| sums[i] + high(a[i]) * high(b[i]) + low(a[i]) * low(b[i]))
    }

    #[test]
    fn every_orientation_gives_the_exact_sums_of_small_integers() {
        let (rows, depth, cols) = (29, 7, 45);
        let value = |index: usize| (index * 7 % 11) as f32 - 5.0;
        let values: Vec<_> = (0..depth * cols)
            .map(|index| bf16::from_f32(value(index)))
            .collect();
        let lying = |rows, cols| Matrix::dense(&values[..rows * cols], rows, cols);
        let (a_turned, b_turned) = (lying(depth, rows), lying(cols, depth));
        for a in [lying(rows, depth), a_turned.t()] {
            for b in [lying(depth, cols), b_turned.t()] {
                let at = |matrix: &Matrix<bf16>, row: usize, col: usize| {
                    let [down, across] = matrix.layout.strides();
                    value(row * down + col * across)
                };
                let sum = |index| {
                    (0..depth)
                        .map(|k| at(&a, index / cols, k) * at(&b, k, index % cols))
                        .sum()
                };
                let expected: Vec<f32> = (0..rows * cols).map(sum).collect();

                let mut sums = vec![0.0; rows * cols];
                multiply(&mut sums, &a, &b, add_pairs);
                assert_eq!(sums, expected);
                sums.fill(0.0);
                assert_eq!(add_product(&mut sums, &a, &b), has_instruction());
                assert!(sums == expected || !has_instruction());
            }
        }
    }
}
