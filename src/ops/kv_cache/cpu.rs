//! The cache on the CPU.

use candle_core::{Layout, Storage};

use crate::dispatch::{Float, Target, View, cpu_storage};
use crate::error::Result;
use crate::runtime::Finding;

pub(super) fn positions(count: usize, capacity: usize, lengths: View) -> Result<Storage> {
    let lengths = lengths.values::<u32>()?;
    if let Some(full) = lengths
        .iter()
        .position(|&length| length as usize + count > capacity)
    {
        return Err(Finding::FullCache.error(full as i64, capacity));
    }
    Ok(cpu_storage(Vec::from_iter(
        lengths
            .iter()
            .flat_map(|&length| length..length + count as u32),
    )))
}

pub(super) fn store<T: Float>(
    layer: Target,
    layout: &Layout,
    positions: View,
    k: View,
    v: View,
) -> Result<()> {
    let ((_, heads, count, size), capacity) = (k.dims4()?, layout.dims()[2]);
    let (positions, inputs) = (positions.values::<u32>()?, [k.rows::<T>()?, v.rows()?]);
    for (matrix, rows) in layer
        .values::<T>(layout)?
        .chunks_mut(capacity * size)
        .enumerate()
    {
        let (sequence, head) = (matrix / (2 * heads), matrix % (2 * heads));
        for (token, &position) in positions[sequence * count..][..count].iter().enumerate() {
            if let Some(row) = rows.chunks_mut(size).nth(position as usize) {
                row.copy_from_slice(inputs[head / heads].at([sequence, head % heads, token]));
            }
        }
    }
    Ok(())
}

pub(super) fn advance(lengths: Target, layout: &Layout, positions: View) -> Result<()> {
    let count = positions.dim(1)? as u32;
    lengths
        .values::<u32>(layout)?
        .iter_mut()
        .for_each(|length| *length += count);
    Ok(())
}
