//! `x wᵀ` for a few rows of `x` on the CPU: one pass over the weights, which are widened in registers.

use candle_core::Storage;

use super::cpu::Matrix;
use super::weights::{GROUP, Weights};
use crate::dispatch::simd::vector::{LANES, Vector, VectorWork, with_vectors};
use crate::dispatch::simd::{self, vectorised};
use crate::dispatch::{Float, View, cpu_storage};
use crate::error::Result;

/// With more rows of `x`, arranging the operands for a full kernel pays.
pub(super) const MAX_ROWS: usize = 12;
/// Below this many weights, waking other threads costs more than they save.
const PARALLEL_FROM: usize = 1 << 16;
/// The rows of `x` that share one widening of a weight.
const TOGETHER: usize = 4;

/// A group of a row of `x`.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Inputs([[f32; LANES]; 2]);

/// `x` lies by rows, and neither it nor the result is empty. The result is F32 if it `widens`.
pub(super) fn product<T: Float>(
    widens: bool,
    x: &Matrix<T>,
    weights: &impl Weights,
    bias: Option<View>,
) -> Result<Storage> {
    let (rows, [outputs, depth]) = (x.layout.rows, weights.sides());
    let padded_rows = if rows == 1 {
        1
    } else {
        rows.next_multiple_of(TOGETHER)
    };
    let groups = depth.div_ceil(GROUP);
    let mut inputs = simd::filled(Inputs([[0.0; LANES]; 2]), padded_rows * groups)?;
    vectorised!(
        for (targets, row) in inputs.chunks_mut(groups).zip(x.lines()) {
            for (Inputs(targets), values) in targets.iter_mut().zip(row.chunks(GROUP)) {
                for (target, value) in targets.as_flattened_mut().iter_mut().zip(values) {
                    *target = value.widen();
                }
            }
        }
    );
    let sums = sums(&inputs, padded_rows, weights)?;
    match widens {
        true => finished::<f32>(&sums, [rows, outputs], bias),
        false => finished::<T>(&sums, [rows, outputs], bias),
    }
}

fn finished<Out: Float>(
    sums: &[f32],
    [rows, outputs]: [usize; 2],
    bias: Option<View>,
) -> Result<Storage> {
    let padded_rows = sums.len() / outputs;
    let bias = bias.map(View::values::<Out>).transpose()?;
    let mut result = simd::filled(Out::zero(), rows * outputs)?;
    vectorised!(
        for (row, targets) in result.chunks_mut(outputs).enumerate() {
            let pairs = targets.iter_mut().zip(sums.chunks_exact(padded_rows));
            match &bias {
                Some(bias) => {
                    for ((target, sums), bias) in pairs.zip(&**bias) {
                        *target = Out::narrow(sums[row] + bias.widen());
                    }
                }
                None => pairs.for_each(|(target, sums)| *target = Out::narrow(sums[row])),
            }
        }
    );
    Ok(cpu_storage(result))
}

/// For each row of the weights, its sum with each of the `rows` of `inputs`.
fn sums(inputs: &[Inputs], rows: usize, weights: &impl Weights) -> Result<Vec<f32>> {
    let [outputs, depth] = weights.sides();
    let share = match outputs * depth * rows {
        ..PARALLEL_FROM => outputs,
        _ => outputs.div_ceil(simd::threads()).next_multiple_of(4),
    };
    let mut sums = simd::filled(0f32, outputs * rows)?;
    let bands = sums
        .chunks_mut(share * rows)
        .enumerate()
        .map(|(index, sums)| Band {
            inputs,
            rows,
            weights,
            first: index * share,
            sums,
        });
    simd::map(bands, share < outputs, with_vectors);
    Ok(sums)
}

/// One thread's rows of the weights.
struct Band<'a, W> {
    inputs: &'a [Inputs],
    rows: usize,
    weights: &'a W,
    first: usize,
    sums: &'a mut [f32],
}

impl<W: Weights> VectorWork for Band<'_, W> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        if const { V::IS_PLENTIFUL } {
            match self.rows {
                1 => self.in_tiles::<V, 4, 1>(),
                _ => self.in_tiles::<V, 4, TOGETHER>(),
            }
        } else {
            match self.rows {
                1 => self.in_tiles::<V, 2, 1>(),
                _ => self.in_tiles::<V, 1, TOGETHER>(),
            }
        }
    }
}

impl<W: Weights> Band<'_, W> {
    /// A tile has `R` rows of the weights and `M` of the inputs. Those of the weights lie far apart,
    /// so that each goes on where the last tile's ended, as a stream that the CPU can fetch ahead.
    #[inline(always)]
    #[expect(
        clippy::needless_range_loop,
        reason = "constant indices keep the tile in registers"
    )]
    fn in_tiles<V: Vector, const R: usize, const M: usize>(self) {
        let (count, groups) = (self.sums.len() / self.rows, self.inputs.len() / self.rows);
        assert_eq!(groups, self.weights.sides()[1].div_ceil(GROUP));
        let stride = count.div_ceil(R);
        for start in 0..stride {
            let (mut places, mut rows) = ([start; R], [self.weights.row(self.first + start); R]);
            for r in 1..R {
                places[r] = (start + r * stride).min(count - 1);
                rows[r] = self.weights.row(self.first + places[r]);
            }
            for top in (0..self.rows).step_by(M) {
                let mut inputs = [&self.inputs[..groups]; M];
                for m in 0..M {
                    inputs[m] = &self.inputs[(top + m) * groups..][..groups];
                }
                let mut sums = [[V::splat(0.0); M]; R];
                for group in 0..groups {
                    for r in 0..R {
                        // SAFETY: the number of groups was just checked.
                        let [first, second] = unsafe { self.weights.group::<V>(rows[r], group) };
                        for m in 0..M {
                            let Inputs([low, high]) = &inputs[m][group];
                            sums[r][m] = second
                                .mul_add(V::load(high), first.mul_add(V::load(low), sums[r][m]));
                        }
                    }
                }
                for r in 0..R {
                    let factor = self.weights.factor(rows[r]);
                    for m in 0..M {
                        self.sums[places[r] * self.rows + top + m] = sums[r][m].sum() * factor;
                    }
                }
            }
        }
    }
}
