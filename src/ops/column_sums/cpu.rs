//! Column sums on the CPU.

use candle_core::{DType, Storage};

use crate::dispatch::simd::{self, vectorised};
use crate::dispatch::{Float, View, cpu_storage, with_narrow_float};
use crate::error::Result;

/// Summing this many rows apart from the rest bounds the rounding error, and makes a task.
const BAND: usize = 4096;
const COLUMNS: usize = 256;

pub(super) fn sum<T: Float>(dtype: DType, matrix: View) -> Result<Storage> {
    let rows = matrix.rows::<T>()?;
    let (count, width) = (rows.count(), rows.width());
    let blocks = simd::split(0..count, BAND).flat_map(|band| {
        simd::split(0..width, COLUMNS).map(move |columns| (band.clone(), columns))
    });
    let worthwhile = simd::parallel_chunk(count * width, 1).is_some();
    let parts = simd::map(blocks, worthwhile, |(band, columns)| {
        let mut sums = vec![0f32; columns.len()];
        vectorised!(for row in band {
            for (sum, value) in sums.iter_mut().zip(&rows.row(row)[columns.clone()]) {
                *sum += value.widen();
            }
        });
        (columns, sums)
    });
    let mut totals = simd::filled(0f32, width)?;
    for (columns, sums) in parts {
        for (total, sum) in totals[columns].iter_mut().zip(sums) {
            *total += sum;
        }
    }
    with_narrow_float!(dtype, "column_sums", Out => {
        Ok(cpu_storage(totals.into_iter().map(Out::narrow).collect()))
    })
}
