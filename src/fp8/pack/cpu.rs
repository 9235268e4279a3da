//! Packing and unpacking on the CPU. `cols` is the number of codes in a row.

use candle_core::Storage;

use super::row_len;
use crate::Result;
use crate::dispatch::simd::{self, vectorised};
use crate::dispatch::{View, cpu_storage};

pub(super) fn pack(codes: View) -> Result<Storage> {
    let (cols, codes) = (row_len(codes.dims()), codes.values::<u8>()?);
    let (cols, width) = (cols.max(1), cols.max(1).div_ceil(2));
    simd::collect(codes.len() / cols * width, width, |start, sink| {
        let rows = codes[start / width * cols..]
            .chunks(cols)
            .take(sink.remaining() / width);
        vectorised!(for row in rows {
            let (pairs, last) = row.as_chunks();
            sink.map(pairs, |[low, high]| low & 0xF | high << 4);
            sink.map(last, |low| low & 0xF);
        })
    })
    .map(cpu_storage)
}

pub(super) fn unpack(bytes: &[u8], cols: usize) -> Result<Vec<u8>> {
    let (cols, width) = (cols.max(1), cols.max(1).div_ceil(2));
    let mut codes = simd::allocate(bytes.len() / width * cols + 1)?;
    for row in bytes.chunks(width) {
        codes.extend(row.iter().flat_map(|byte| [byte & 0xF, byte >> 4]));
        codes.truncate(codes.len() - cols % 2);
    }
    Ok(codes)
}
