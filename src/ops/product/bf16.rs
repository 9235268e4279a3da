//! BF16 products with AVX-512's `vdpbf16ps`, which adds the products of a pair to each F32 lane.
//! The `gemm` crate has no such kernel.

use std::arch::is_x86_feature_detected;
use std::arch::x86_64::{__m512, __m512bh, _mm512_dpbf16_ps};
use std::mem::transmute;

use candle_core::DType;

use super::cpu::{Matrix, NARROW_DEPTH};
use crate::dispatch::Float;

const LANES: usize = 16;
/// A block of the result takes 24 of the 32 registers.
const ROWS: usize = 12;
const VECTORS: usize = 2;
const COLS: usize = VECTORS * LANES;
/// The most pairs along the depth.
const STEPS: usize = NARROW_DEPTH / 2;

type Sums = [f32; LANES];
/// Each holds two neighbours along the depth, the first in its low half.
type Pairs = [u32; LANES];

/// The pairs of `N` rows, one step along the depth after another.
#[derive(Clone)]
#[repr(align(64))]
struct Panel<const N: usize>([[u32; N]; STEPS]);

/// Room for the operands as the kernel reads them. Whatever lies past a last row goes into sums
/// that are dropped.
#[derive(Default)]
pub(super) struct Packed {
    a: Vec<Panel<ROWS>>,
    b: Vec<Panel<COLS>>,
}

/// `sums += a b`, if the operands are BF16 and the CPU has the instruction.
pub(super) fn add_product<T: Float>(
    sums: &mut [f32],
    a: &Matrix<T>,
    b: &Matrix<T>,
    packed: &mut Packed,
) -> bool {
    // With fewer rows, packing `b` costs more than the instruction saves.
    let applies = T::DTYPE == DType::BF16 && a.layout.rows >= ROWS && has_instruction();
    if applies {
        // SAFETY: the features were just detected.
        unsafe { with_instruction(sums, a, b, packed) };
    }
    applies
}

fn has_instruction() -> bool {
    is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("avx512bf16")
}

#[target_feature(enable = "avx512bw,avx512vl,avx512bf16")]
fn with_instruction<T: Float>(sums: &mut [f32], a: &Matrix<T>, b: &Matrix<T>, packed: &mut Packed) {
    multiply(sums, a, b, packed, |sums, a, b| {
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
    packed: &mut Packed,
    add_pairs: impl Fn(Sums, Pairs, Pairs) -> Sums,
) {
    let (cols, steps) = (b.layout.cols, a.layout.cols.div_ceil(2).min(STEPS));
    packed
        .a
        .resize(a.layout.rows.div_ceil(ROWS), Panel([[0; ROWS]; STEPS]));
    packed
        .b
        .resize(cols.div_ceil(COLS), Panel([[0; COLS]; STEPS]));
    let b = b.t();
    if b.layout.by_columns {
        interleave(&b, &mut packed.b);
    } else {
        for (index, line) in b.lines().enumerate() {
            pair_up(line, &mut packed.b[index / COLS].0, |step| {
                &mut step[index % COLS]
            });
        }
    }
    // The pairs of `a` are read one at a time, so they stay in the order that is cheaper to write.
    if a.layout.by_columns {
        interleave(a, &mut packed.a);
        add_blocks(
            sums,
            [cols, steps],
            packed,
            |row, step| step * ROWS + row,
            add_pairs,
        );
    } else {
        for (index, line) in a.lines().enumerate() {
            let row = &mut packed.a[index / ROWS].0.as_flattened_mut()[index % ROWS * STEPS..];
            pair_up(line, row, |step| step);
        }
        add_blocks(
            sums,
            [cols, steps],
            packed,
            |row, step| row * STEPS + step,
            add_pairs,
        );
    }
}

/// `place` gives the index of a row's pair in a panel of `a`.
#[inline(always)]
fn add_blocks(
    sums: &mut [f32],
    [cols, steps]: [usize; 2],
    packed: &Packed,
    place: impl Fn(usize, usize) -> usize,
    add_pairs: impl Fn(Sums, Pairs, Pairs) -> Sums,
) {
    for (Panel(b), left) in packed.b.iter().zip((0..).step_by(COLS)) {
        for (Panel(a), sums) in packed.a.iter().zip(sums.chunks_mut(ROWS * cols)) {
            let mut block = [[[0.0; LANES]; VECTORS]; ROWS];
            for (step, b) in b[..steps].iter().enumerate() {
                for (row, block) in block.iter_mut().enumerate() {
                    let a = [a.as_flattened()[place(row, step)]; LANES];
                    for (sums, &b) in block.iter_mut().zip(b.as_chunks().0) {
                        *sums = add_pairs(*sums, a, b);
                    }
                }
            }
            for (sums, row) in sums.chunks_exact_mut(cols).zip(block) {
                let parts = row.as_flattened();
                match sums[left..].first_chunk_mut::<COLS>() {
                    Some(whole) => *whole = std::array::from_fn(|col| whole[col] + parts[col]),
                    None => sums[left..]
                        .iter_mut()
                        .zip(parts)
                        .for_each(|(sum, part)| *sum += part),
                }
            }
        }
    }
}

#[inline(always)]
fn pair<T: Float>(low: T, high: T) -> u32 {
    low.widen().to_bits() >> 16 | high.widen().to_bits()
}

/// For a line that runs along the depth.
#[inline(always)]
fn pair_up<T: Float, Step>(line: &[T], steps: &mut [Step], target: impl Fn(&mut Step) -> &mut u32) {
    let (pairs, rest) = line.as_chunks();
    for (&[low, high], step) in pairs.iter().zip(steps.iter_mut()) {
        *target(step) = pair(low, high);
    }
    if let [last] = rest {
        *target(&mut steps[pairs.len()]) = pair(*last, T::zero());
    }
}

/// For a matrix whose lines each hold one place along the depth.
#[inline(always)]
fn interleave<T: Float, const N: usize>(matrix: &Matrix<T>, panels: &mut [Panel<N>]) {
    let (mut lines, zeros) = (
        matrix.lines(),
        vec![T::zero(); matrix.layout.cols % 2 * matrix.layout.rows],
    );
    for step in 0..STEPS {
        let Some(low) = lines.next() else { break };
        let high = lines.next().unwrap_or(&zeros);
        let ((low, low_rest), (high, high_rest)) = (low.as_chunks::<N>(), high.as_chunks::<N>());
        for (Panel(panel), (low, high)) in panels.iter_mut().zip(low.iter().zip(high)) {
            for row in 0..N {
                panel[step][row] = pair(low[row], high[row]);
            }
        }
        if let Some(Panel(last)) = panels.get_mut(low.len()) {
            for (target, (&low, &high)) in last[step].iter_mut().zip(low_rest.iter().zip(high_rest))
            {
                *target = pair(low, high);
            }
        }
    }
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
        let (rows, depth, cols, mut packed) = (29, 7, 45, Packed::default());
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
                multiply(&mut sums, &a, &b, &mut packed, add_pairs);
                assert_eq!(sums, expected);
                sums.fill(0.0);
                assert_eq!(
                    add_product(&mut sums, &a, &b, &mut packed),
                    has_instruction()
                );
                assert!(sums == expected || !has_instruction());
            }
        }
    }
}
