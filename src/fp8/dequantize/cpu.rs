//! Dequantising on the CPU.

use candle_core::Storage;

use crate::Result;
use crate::dispatch::simd::{self, Sink, vectorised};
use crate::dispatch::{Float, View, cpu_storage};
use crate::fp8::Quantized;
use crate::fp8::codec::{Codec, scale_back};
use crate::fp8::tiling::Tiling;

pub(super) fn dequantize<T: Float>(
    source: &Quantized,
    codes: View,
    scales: View,
) -> Result<Storage> {
    let (codec, tiling) = (
        source.format.codec(),
        Tiling::new(source.scaling, codes.dims()),
    );
    let (codes, scales) = (codes.values::<u8>()?, scales.values::<f32>()?);
    let values = simd::collect(tiling.len, 1, |mut start, sink| {
        let end = start + sink.remaining();
        while start < end {
            let stop = (start + 1).next_multiple_of(tiling.cols).min(end);
            let (block, first_width) = tiling.locate(start);
            let (row, widths) = (&codes[start..stop], (first_width, tiling.block_cols));
            vectorised!(decode_row(codec, row, widths, &scales[block..], sink));
            start = stop;
        }
    })?;
    Ok(cpu_storage::<T>(values))
}

/// Decodes part of a row, which may start inside a block.
#[inline(always)]
fn decode_row<T: Float>(
    codec: Codec,
    codes: &[u8],
    (first_width, width): (usize, usize),
    scales: &[f32],
    sink: &mut Sink<T>,
) {
    let (first, rest) = codes.split_at(first_width.min(codes.len()));
    for (block, &scale_inv) in std::iter::once(first).chain(rest.chunks(width)).zip(scales) {
        if codec.stays_in_range::<T>(scale_inv) {
            sink.map(
                block,
                #[inline(always)]
                |code| T::narrow(codec.decode(code) * scale_inv),
            );
        } else {
            sink.map(block, |code| scale_back(codec.decode(code), scale_inv));
        }
    }
}
