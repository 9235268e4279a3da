//! How a narrow matrix is stored.
//!
//! Each row is padded with zeros to whole groups of 32 codes. A group takes 32 bytes or, in E2M1, 16:
//! its first half is in the low bits and its second in the high ones, so that each half unpacks in
//! order. Six-bit codes become E4M3, which holds all their values.
//!
//! Small blocks have few different scales: MX has 255 at most, and NVFP4 127. Each block then keeps
//! one byte, its *pick* from a list of them. That serves every writer's arithmetic, exactly.

use candle_core::{Device, Tensor};

use crate::dispatch::simd::{self, vectorised};
use crate::dispatch::{Float, read_values};
use crate::error::Result;
use crate::fp8::codec::Codec;
use crate::fp8::{Format, Quantized};
use crate::ops::product::weights::GROUP;

/// Kernels count a row's columns in 32 bits.
pub(super) const MAX_COLS: usize = 1 << 30;
/// Larger blocks' scales take little room as they are.
const MAX_PICKING_BLOCK: usize = 64;
/// 2^80. Beyond it, the quick ways to scale and round could overflow.
const MAX_REGULAR_SCALE: f32 = (1u128 << 80) as f32;

/// `Arrangement` in `narrow.cu`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct Arrangement {
    pub rows: usize,
    pub cols: usize,
    /// The bytes of a row.
    pub pitch: usize,
    pub block_rows: usize,
    pub block_cols: usize,
    /// With any that the padding of a row starts.
    pub blocks_per_row: usize,
    /// If it is regular, this shift takes a column to its block.
    pub log2_block_cols: u32,
    /// That of `Vector::from_bytes`, whose result times `factor` is a code's value.
    pub shift: u32,
    pub factor: f32,
    pub is_packed: u32,
    /// Whether vectors can decode it: a group has one scale, or two as in NVFP4, and an F16 holds each code.
    pub is_regular: u32,
    pub codec: Codec,
}

/// The parts of a matrix, on the CPU.
pub(super) struct Parts {
    pub arrangement: Arrangement,
    pub format: Format,
    pub codes: Tensor,
    pub scales: Tensor,
    pub picks: Option<Tensor>,
}

/// `source` is a matrix on the CPU, and not empty. Its weights are read as `T`.
pub(super) fn pack<T: Float>(source: &Quantized) -> Result<Parts> {
    let ((rows, cols), (block_rows, block_cols)) = (source.codes().dims2()?, source.block());
    let (block_rows, padded) = (block_rows.min(rows), cols.next_multiple_of(GROUP));
    let block_cols = if block_cols < cols {
        block_cols
    } else {
        padded.next_power_of_two()
    };
    let format = match source.format() {
        Format::E2M3 | Format::E3M2 => Format::E4M3,
        other => other,
    };
    let (shift, factor) = match format {
        Format::E4M3 => (7, 256.0),
        Format::E4M3Fnuz => (7, 128.0),
        Format::E2M1 => (8, 16384.0),
        _ => (8, 1.0),
    };
    let pitch = padded * format.bits() as usize / 8;
    let (codes, are_finite) = read_values(source.codes(), |codes: &[u8]| {
        let codec = source.format().codec();
        let all_finite = |codes: &[u8]| {
            vectorised!(
                codes
                    .iter()
                    .fold(true, |all, &code| all & codec.decode(code).is_finite())
            )
        };
        let are_finite = format.is_packed()
            || simd::map(codes.chunks(1 << 18), true, all_finite)
                .into_iter()
                .all(|all| all);
        let arranged = match format == source.format() && pitch == cols && !format.is_packed() {
            true => source.codes().clone(),
            false => Tensor::from_vec(
                arranged(codes, [cols, pitch], [source.format(), format])?,
                (rows, pitch),
                &Device::Cpu,
            )?,
        };
        Ok((arranged, are_finite))
    })?;

    let blocks_per_row = padded.div_ceil(block_cols);
    let scales = (source.scale_inv())
        .pad_with_same(1, 0, blocks_per_row - cols.div_ceil(block_cols))?
        .contiguous()?;
    let (listed, are_small) = read_values(&scales, |scales: &[f32]| {
        let has_small_blocks = block_cols < cols && block_rows * block_cols <= MAX_PICKING_BLOCK;
        let listed = has_small_blocks
            .then(|| listed(scales))
            .transpose()?
            .flatten();
        let codec = source.format().codec();
        let is_small = |&scale: &f32| {
            scale.is_nan() || scale.abs() <= MAX_REGULAR_SCALE && codec.stays_in_range::<T>(scale)
        };
        Ok((listed, scales.iter().all(is_small)))
    })?;
    let (scales, picks) = match listed {
        Some((list, picks)) => (
            Tensor::new(list, &Device::Cpu)?,
            Some(Tensor::from_vec(picks, scales.shape(), &Device::Cpu)?),
        ),
        None => (scales, None),
    };

    let is_like_nvfp4 = block_cols == GROUP / 2 && format.is_packed() && picks.is_some();
    let has_wide_blocks = block_cols.is_power_of_two() && block_cols >= GROUP || is_like_nvfp4;
    let arrangement = Arrangement {
        rows,
        cols,
        pitch,
        block_rows,
        block_cols,
        blocks_per_row,
        log2_block_cols: block_cols.ilog2(),
        shift,
        factor,
        is_packed: format.is_packed().into(),
        // The largest values of this format would be infinite in an F16.
        is_regular: (has_wide_blocks && are_finite && are_small && format != Format::E5M2Fnuz)
            .into(),
        codec: format.codec(),
    };
    Ok(Parts {
        arrangement,
        format,
        codes,
        scales,
        picks,
    })
}

/// Rows of `cols` codes as rows of `pitch` bytes.
fn arranged(codes: &[u8], [cols, pitch]: [usize; 2], [from, to]: [Format; 2]) -> Result<Vec<u8>> {
    let (old, new) = (from.codec(), to.codec());
    simd::collect(codes.len() / cols * pitch, pitch, |start, sink| {
        let rows = codes[start / pitch * cols..]
            .chunks(cols)
            .take(sink.remaining() / pitch);
        let mut padded = vec![0; cols.next_multiple_of(GROUP)];
        vectorised!(for row in rows {
            padded[..cols].copy_from_slice(row);
            if to.is_packed() {
                for group in padded.as_chunks::<GROUP>().0 {
                    sink.generate(GROUP / 2, |at| group[at] & 0xF | group[at + GROUP / 2] << 4);
                }
            } else if from == to {
                sink.copy(&padded);
            } else {
                sink.map(
                    &padded,
                    #[inline(always)]
                    |code| new.code(new.nearest(old.decode(code))),
                );
            }
        });
    })
}

/// The different scales and each block's pick, unless a byte cannot tell them apart.
fn listed(scales: &[f32]) -> Result<Option<(Vec<f32>, Vec<u8>)>> {
    let (mut list, mut picks) = (Vec::new(), simd::allocate(scales.len())?);
    let mut known: Vec<(u32, u8)> = Vec::new();
    for &scale in scales {
        let place = match known.binary_search_by_key(&scale.to_bits(), |&(bits, _)| bits) {
            Ok(place) => place,
            Err(place) => {
                let Ok(pick) = u8::try_from(list.len()) else {
                    return Ok(None);
                };
                known.insert(place, (scale.to_bits(), pick));
                list.push(scale);
                place
            }
        };
        picks.push(known[place].1);
    }
    Ok(Some((list, picks)))
}
