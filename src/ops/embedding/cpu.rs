//! The embedding on the CPU.

use candle_core::Storage;

use super::Embedding;
use crate::dispatch::simd::{self, vectorised};
use crate::dispatch::{Float, View, cpu_storage};
use crate::error::Result;
use crate::ops::indices;

pub(super) fn forward<T: Float>(op: Embedding, table: View, indices: View) -> Result<Storage> {
    let (table, indices) = (table.rows::<T>()?, indices::on_cpu(indices)?);
    op.check(&indices)?;
    let width = table.width();
    let ([output], _) =
        simd::collect_rows(indices.len(), simd::band(width), [width], |rows, [sink]| {
            for &index in &indices[rows] {
                match index == op.padding {
                    true => sink.generate(width, |_| T::zero()),
                    false => sink.copy(table.row(index as usize)),
                }
            }
        })?;
    Ok(cpu_storage(output))
}

pub(super) fn backward<T: Float>(op: Embedding, grad: View, indices: View) -> Result<Storage> {
    let (grad, indices) = (grad.rows::<T>()?, indices::on_cpu(indices)?);
    let mut uses = simd::allocate(indices.len())?;
    uses.extend(indices.iter().map(|&index| index as u64).zip(0usize..));
    uses.sort_unstable();
    let width = grad.width();
    let ([grad_table], _) =
        simd::collect_rows(op.rows, simd::band(width), [width], |rows, [sink]| {
            let first = uses.partition_point(|&(index, _)| index < rows.start as u64);
            let (mut uses, mut sums) = (uses[first..].iter().peekable(), vec![0f32; width]);
            vectorised!(for row in rows {
                sums.fill(0.0);
                while let Some(&(_, position)) = uses.next_if(|(index, _)| *index == row as u64) {
                    for (sum, value) in sums.iter_mut().zip(grad.row(position)) {
                        *sum += value.widen();
                    }
                }
                sink.map(&sums, T::narrow);
            })
        })?;
    Ok(cpu_storage(grad_table))
}
