//! `x wᵀ` for many rows on Intel's matrix units (AMX), which multiply BF16 and sum in F32.
//!
//! The weights must be BF16 values. An F32 is the sum of three, its *planes*, so `x` is not rounded.
//! The units find `w xᵀ`, which takes the weights as they lie, and `x` in columns of 16 rows.
//! Rust has no stable intrinsics for them.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::{MaybeUninit, transmute};
use std::ops::Range;
use std::sync::LazyLock;

use candle_core::{DType, Storage};

use super::cpu::Matrix;
use super::weights::{GROUP, Weights};
use crate::dispatch::simd::vector::{LANES, Vector, VectorWork, with_vectors};
use crate::dispatch::simd::{self, Isa};
use crate::dispatch::{Float, View, cpu_storage};
use crate::error::Result;

/// A block of the result has two tiles each way.
const SIDE: usize = 2 * LANES;
/// The bytes of `x` that each weight meets while it is widened: most of the second-level cache.
const X_BYTES: usize = 5 << 18;
const HIGH_HALF: u32 = 0xFFFF_0000;

/// Sixteen rows of 64 bytes. In an operand, word `i` of a group holds its values `i` and `16 + i`.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Tile([[u32; LANES]; LANES]);

impl Tile {
    const ZERO: Self = Self([[0; LANES]; LANES]);
}

/// Proof that this process may use the units.
#[derive(Clone, Copy)]
pub(in crate::ops) struct Amx(());

impl Amx {
    pub(in crate::ops) fn find() -> Option<Self> {
        static GRANTED: LazyLock<bool> = LazyLock::new(|| {
            const TILES_AND_BF16: u32 = 1 << 24 | 1 << 22;
            const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
            const XFEATURE_XTILEDATA: libc::c_long = 18;
            __cpuid_count(7, 0).edx & TILES_AND_BF16 == TILES_AND_BF16
                // SAFETY: this only asks Linux to save the tiles with each thread's state.
                && unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) } == 0
        });
        (Isa::current() == Isa::Avx512 && *GRANTED).then_some(Self(()))
    }

    /// `x` is F32 or BF16 and lies by rows, and nothing is empty. The result is F32 if it `widens`.
    pub(in crate::ops) fn product<T: Float>(
        self,
        widens: bool,
        x: &Matrix<T>,
        weights: &impl Weights,
        bias: Option<View>,
    ) -> Result<Storage> {
        let widen = |first, tiles: &mut [Tile], factors: &mut [f32; SIDE]| {
            with_vectors(Widening {
                weights,
                first,
                tiles,
                factors,
            })
        };
        match widens {
            true => product::<T, f32>(x, weights.sides()[0], &widen, bias),
            false => product::<T, T>(x, weights.sides()[0], &widen, bias),
        }
    }
}

/// Fills two tiles for each group with the `SIDE` rows of the weights from some row on, and gives their factors.
type Widen<'a> = &'a (dyn Fn(usize, &mut [Tile], &mut [f32; SIDE]) + Sync);

fn product<T: Float, Out: Float>(
    x: &Matrix<T>,
    outputs: usize,
    widen: Widen,
    bias: Option<View>,
) -> Result<Storage> {
    let (rows, groups) = (x.layout.rows, x.layout.cols.div_ceil(GROUP));
    let planes = if T::DTYPE == DType::BF16 { 1 } else { 3 };
    // For `SIDE` rows of `x`.
    let strip = 2 * planes * groups;
    let at_once = SIDE * (X_BYTES / (strip * size_of::<Tile>())).max(1);
    // With spare tasks, a thread that is held up does not hold up the rest.
    let share = outputs.div_ceil(4 * simd::threads()).next_multiple_of(SIDE);

    let bias = bias.map(View::values::<Out>).transpose()?;
    let mut result = simd::allocate(rows * outputs)?;
    let unwritten = &mut result.spare_capacity_mut()[..rows * outputs];
    for (top, result) in (0..)
        .step_by(at_once)
        .zip(unwritten.chunks_mut(at_once * outputs))
    {
        let strips = (result.len() / outputs).div_ceil(SIDE);
        let ([columns], _) = simd::collect_rows(strips, 1, [strip], |strips, [sink]| {
            let first = top + strips.start * SIDE;
            // SAFETY: an `Amx` was found, and so was AVX-512.
            unsafe {
                arrange(x, first..rows.min(first + SIDE), planes, &mut |tiles| {
                    sink.copy(tiles)
                })
            };
        })?;

        let mut parts =
            Vec::from_iter(simd::split(0..outputs, share).map(|cols| (cols, Vec::new())));
        for row in result.chunks_mut(outputs) {
            parts
                .iter_mut()
                .zip(row.chunks_mut(share))
                .for_each(|((_, rows), part)| rows.push(part));
        }
        simd::map(parts, true, |(cols, mut targets)| {
            let bias = bias.as_ref().map(|bias| &bias[cols.clone()]);
            // SAFETY: as above.
            unsafe {
                fill(
                    &mut targets,
                    cols,
                    (&columns, [groups, planes]),
                    widen,
                    bias,
                )
            }
        });
    }
    // SAFETY: the parts cover every row, and `fill` writes all of each.
    unsafe { result.set_len(rows * outputs) };
    Ok(cpu_storage::<Out>(result))
}

/// Gives, for each group and each plane, the two tiles of up to `SIDE` rows.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
fn arrange<T: Float>(
    x: &Matrix<T>,
    rows: Range<usize>,
    planes: usize,
    give: &mut dyn FnMut(&[Tile]),
) {
    // By half of the group and by plane, then by tile.
    let (mut values, mut tiles) = ([[Tile::ZERO; 2]; 2], [[Tile::ZERO; 2]; 3]);
    for left in (0..x.layout.cols).step_by(GROUP) {
        if left + GROUP > x.layout.cols {
            values = [[Tile::ZERO; 2]; 2];
        }
        for (place, row) in rows.clone().enumerate() {
            for (half, part) in values.iter_mut().zip(x.line(row)[left..].chunks(LANES)) {
                let words = &mut half[place / LANES].0[place % LANES];
                match part.first_chunk::<LANES>() {
                    Some(whole) => *words = whole.map(|value| value.widen().to_bits()),
                    None => words
                        .iter_mut()
                        .zip(part)
                        .for_each(|(word, value)| *word = value.widen().to_bits()),
                }
            }
        }
        for tile in 0..2 {
            let [low, high] = [transposed(&values[0][tile]), transposed(&values[1][tile])];
            for (line, mut pair) in low.into_iter().zip(high).map(<[_; 2]>::from).enumerate() {
                for plane in &mut tiles[..planes] {
                    let [low, high] = [take_plane(&mut pair[0]), take_plane(&mut pair[1])];
                    // SAFETY: both types are sixteen words.
                    plane[tile].0[line] = unsafe {
                        transmute::<__m512i, [u32; LANES]>(_mm512_or_si512(
                            _mm512_srli_epi32::<16>(low),
                            high,
                        ))
                    };
                }
            }
        }
        give(tiles[..planes].as_flattened());
    }
}

/// Moves each value's leading BF16 out of it. What is not finite goes whole.
#[target_feature(enable = "avx512f,avx512dq")]
#[inline]
fn take_plane(values: &mut __m512) -> __m512i {
    const NAN: i32 = 0x81;
    const INFINITE: i32 = 0x18;
    let quiet = _mm512_mask_mov_ps(
        *values,
        _mm512_fpclass_ps_mask::<NAN>(*values),
        _mm512_set1_ps(f32::NAN),
    );
    let plane = _mm512_and_si512(
        _mm512_castps_si512(quiet),
        _mm512_set1_epi32(HIGH_HALF.cast_signed()),
    );
    let finite = !_mm512_fpclass_ps_mask::<{ NAN | INFINITE }>(*values);
    *values = _mm512_maskz_sub_ps(finite, *values, _mm512_castsi512_ps(plane));
    plane
}

/// Four perfect shuffles of its rows.
#[target_feature(enable = "avx512f")]
#[inline]
fn transposed(tile: &Tile) -> [__m512; LANES] {
    let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    // SAFETY: both types are 256 words.
    let mut rows = unsafe { transmute::<Tile, [__m512; LANES]>(*tile) };
    for _ in 0..4 {
        let old = rows;
        for row in 0..LANES / 2 {
            rows[2 * row] = _mm512_permutex2var_ps(old[row], low, old[row + LANES / 2]);
            rows[2 * row + 1] = _mm512_permutex2var_ps(old[row], high, old[row + LANES / 2]);
        }
    }
    rows
}

/// Writes the columns `cols` of some rows of the result.
///
/// # Safety
/// An [`Amx`] was found.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
unsafe fn fill<Out: Float>(
    targets: &mut [&mut [MaybeUninit<Out>]],
    cols: Range<usize>,
    (columns, [groups, planes]): (&[Tile], [usize; 2]),
    widen: Widen,
    bias: Option<&[Out]>,
) {
    // Palette 1, and eight whole tiles.
    let mut shapes = [0u8; 64];
    shapes[0] = 1;
    for tile in 0..8 {
        (shapes[16 + 2 * tile], shapes[48 + tile]) = (64, 16);
    }
    let (mut weights, mut factors, mut sums) = (
        vec![Tile::ZERO; 2 * groups],
        [0.0; SIDE],
        [[Tile::ZERO; 2]; 2],
    );
    // SAFETY: the caller found the units, and the shapes are valid.
    unsafe { asm!("ldtilecfg [{}]", in(reg) &raw const shapes, options(nostack, readonly)) };
    for part in simd::split(0..cols.len(), SIDE) {
        widen(cols.start + part.start, &mut weights, &mut factors);
        let mut addends = [-0.0; SIDE];
        for (addend, bias) in addends
            .iter_mut()
            .zip(bias.map_or(&[][..], |bias| &bias[part.clone()]))
        {
            *addend = bias.widen();
        }
        for (targets, strip) in targets
            .chunks_mut(SIDE)
            .zip(columns.chunks(2 * planes * groups))
        {
            // SAFETY: the tiles have their shapes.
            unsafe { multiply(&weights, strip, planes, &mut sums) };
            for (targets, [first, second]) in targets.chunks_mut(LANES).zip(&sums) {
                for (target, row) in targets
                    .iter_mut()
                    .zip(transposed(first).into_iter().zip(transposed(second)))
                {
                    // SAFETY: both types are 32 floats.
                    let sums = unsafe { transmute::<[__m512; 2], [f32; SIDE]>(row.into()) };
                    let mut values = [MaybeUninit::uninit(); SIDE];
                    for col in 0..SIDE {
                        values[col].write(Out::narrow(sums[col] * factors[col] + addends[col]));
                    }
                    match target[part.start..].first_chunk_mut() {
                        Some(whole) => *whole = values,
                        None => target[part.clone()].copy_from_slice(&values[..part.len()]),
                    }
                }
            }
        }
    }
    // SAFETY: as above. Without this, each switch of threads would save the tiles.
    unsafe { asm!("tilerelease", options(nostack, nomem)) };
}

/// `sums[i][j]` becomes the product of the weights' tiles `j` and the strip's tiles `i`.
///
/// # Safety
/// This thread has given all eight tiles their whole shapes. The compiler never uses them itself.
#[inline(always)]
unsafe fn multiply(weights: &[Tile], strip: &[Tile], planes: usize, sums: &mut [[Tile; 2]; 2]) {
    let (weights, strip, pitch) = (
        weights.as_chunks::<2>().0,
        strip.as_chunks::<2>().0,
        64usize,
    );
    // SAFETY: each load and store covers one `Tile` of the array that it is given.
    unsafe {
        asm!(
            "tilezero tmm0",
            "tilezero tmm1",
            "tilezero tmm2",
            "tilezero tmm3",
            options(nostack, nomem)
        );
        for (weights, planes) in weights.iter().zip(strip.chunks(planes)) {
            asm!(
                "tileloadd tmm4, [{tiles} + {pitch}]",
                "tileloadd tmm5, [{tiles} + {pitch} + 1024]",
                tiles = in(reg) weights,
                pitch = in(reg) pitch,
                options(nostack, readonly),
            );
            for plane in planes {
                // A tile cannot be loaded while it is in use, so the wait for the cache must come earlier.
                let ahead = plane
                    .as_ptr()
                    .cast::<i8>()
                    .wrapping_add(2 * size_of_val(plane));
                let fetch = |quarter: usize| {
                    (0..8).for_each(|line| {
                        _mm_prefetch::<_MM_HINT_T0>(ahead.wrapping_add(512 * quarter + 64 * line))
                    })
                };
                asm!("tileloadd tmm6, [{} + {}]", "tdpbf16ps tmm0, tmm4, tmm6", in(reg) &plane[0], in(reg) pitch, options(nostack, readonly));
                fetch(0);
                asm!("tdpbf16ps tmm1, tmm5, tmm6", options(nostack, nomem));
                fetch(1);
                asm!("tileloadd tmm7, [{} + {}]", "tdpbf16ps tmm2, tmm4, tmm7", in(reg) &plane[1], in(reg) pitch, options(nostack, readonly));
                fetch(2);
                asm!("tdpbf16ps tmm3, tmm5, tmm7", options(nostack, nomem));
                fetch(3);
            }
        }
        asm!(
            "tilestored [{tiles} + {pitch}], tmm0",
            "tilestored [{tiles} + {pitch} + 1024], tmm1",
            "tilestored [{tiles} + {pitch} + 2048], tmm2",
            "tilestored [{tiles} + {pitch} + 3072], tmm3",
            tiles = in(reg) sums,
            pitch = in(reg) pitch,
            options(nostack),
        );
    }
}

/// See [`Widen`]. Past the last row it repeats that.
struct Widening<'a, W> {
    weights: &'a W,
    first: usize,
    tiles: &'a mut [Tile],
    factors: &'a mut [f32; SIDE],
}

impl<W: Weights> VectorWork for Widening<'_, W> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let [rows, cols] = self.weights.sides();
        assert_eq!(self.tiles.len(), 2 * cols.div_ceil(GROUP));
        for (place, factor) in self.factors.iter_mut().enumerate() {
            let row = self.weights.row((self.first + place).min(rows - 1));
            *factor = self.weights.factor(row);
            for (group, tiles) in self.tiles.as_chunks_mut::<2>().0.iter_mut().enumerate() {
                // SAFETY: the number of groups was just checked.
                let [low, high] = unsafe { self.weights.group::<V>(row, group) };
                let (low, high, words) = (
                    low.to_array(),
                    high.to_array(),
                    &mut tiles[place / LANES].0[place % LANES],
                );
                for lane in 0..LANES {
                    words[lane] = low[lane].to_bits() >> 16 | high[lane].to_bits() & HIGH_HALF;
                }
            }
        }
    }
}
