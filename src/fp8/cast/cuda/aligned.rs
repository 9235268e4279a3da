//! The casts that `kernels/fp8_aligned.cu` takes, and how its threads divide them.

use candle_core::{CudaDevice, DType};
use cudarc::driver::{CudaSlice, DeviceRepr};

use super::Outputs;
use crate::Result;
use crate::dispatch::gpu;
use crate::fp8::Format;
use crate::fp8::cast::scale::Kind;
use crate::fp8::cast::{Cast, Direction};
use crate::fp8::scaling::{MX_BLOCK, NVFP4_BLOCK};
use crate::fp8::tiling::Tiling;
use crate::runtime::{Grid, Module, module};

static MODULE: Module = module!("fp8_aligned");

/// The elements that a thread keeps in registers.
const HELD: usize = 64;
/// The longest run, on a multiple of which every row of a block must start and end.
const RUN: usize = 16;
const WARP: usize = 32;
const FLAT_THREADS: usize = 256;
const MAX_THREADS: usize = 512;
/// A smaller block would leave most of a warp's registers empty.
const MIN_BLOCK: usize = 768;

/// What one block of threads takes: a block of the tensor, or a stretch of it. Distances are in elements.
#[derive(Clone, Copy)]
#[repr(C)]
struct Spans {
    len: usize,
    band_stride: usize,
    per_band: u32,
    width: u32,
    row_stride: u32,
    log2_threads_per_row: u32,
    /// From one of a thread's runs to its next.
    step: u32,
    /// From a span's start to the first element that lies past it.
    reach: u32,
}

const _: () = assert!(size_of::<Spans>() == 40);

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Spans {}

impl Spans {
    /// Stretches of `width` elements, one after another.
    fn rows(len: usize, width: usize, run: usize) -> (Self, Grid) {
        let threads = width.div_ceil(HELD).next_multiple_of(WARP);
        let spans = Self {
            len,
            band_stride: width,
            per_band: 1,
            width: width as u32,
            row_stride: 0,
            log2_threads_per_row: u32::BITS - 1,
            step: (threads * run) as u32,
            reach: width as u32,
        };
        (spans, Grid::new(len.div_ceil(width), threads as u32))
    }

    /// Stretches that take no notice of where blocks end.
    fn flat(len: usize, run: usize) -> (Self, Grid) {
        Self::rows(len, FLAT_THREADS * HELD, run)
    }

    /// A span for each block, if they are all alike but for the last rows of the tensor.
    fn blocks(tiling: &Tiling, run: usize) -> Option<(Self, Grid)> {
        let &Tiling {
            len,
            rows,
            cols,
            block_rows,
            block_cols,
            ..
        } = tiling;
        let size = block_rows * block_cols;
        if !(MIN_BLOCK..=MAX_THREADS * HELD).contains(&size) || block_cols % RUN != 0 {
            return None;
        }
        if cols == len {
            return Some(Self::rows(len, block_cols, run));
        }
        let threads = size.div_ceil(HELD).next_multiple_of(WARP);
        let threads_per_row = block_cols / run;
        let are_alike = cols % block_cols == 0 && (rows % block_rows == 0 || rows * cols == len);
        let step = threads / threads_per_row * cols;
        // The kernel compares distances as signed words.
        let is_near = (step * (HELD / run)) >> 31 == 0;
        let fits = threads_per_row.is_power_of_two() && threads % threads_per_row == 0;
        (are_alike && is_near && fits).then(|| {
            let spans = Self {
                len,
                band_stride: block_rows * cols,
                per_band: tiling.blocks_per_band as u32,
                width: block_cols as u32,
                row_stride: cols as u32,
                log2_threads_per_row: threads_per_row.ilog2(),
                step: step as u32,
                reach: (block_rows * cols) as u32,
            };
            (spans, Grid::new(tiling.blocks, threads as u32))
        })
    }
}

/// What a kernel writes for each element.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Output {
    Values,
    Codes,
    PackedCodes,
}

/// A cast that has a kernel here.
pub(super) struct Plan {
    kernel: String,
    spans: Spans,
    grid: Grid,
    needs_tensor_amax: bool,
}

impl Plan {
    /// For contiguous elements of `dtype` at address `x`.
    pub(super) fn new(cast: &Cast, dtype: DType, x: u64, output: Output) -> Option<Self> {
        let Cast { recipe, tiling } = cast;
        let is_aligned = x.is_multiple_of(16) && tiling.cols.is_multiple_of(RUN);
        if dtype != DType::BF16 || !is_aligned || !MODULE.is_for(89) {
            return None;
        }
        let (kind, run) = match output {
            Output::Values => ("emulate", RUN / 2),
            _ => ("quantize", RUN),
        };
        let flat = || Spans::flat(tiling.len, run);
        let is_flat_in = |width| {
            tiling.cols == tiling.len && tiling.block_cols == width && tiling.len % width == 0
        };
        let (scaling, (spans, grid), needs_tensor_amax) = match recipe.rule.kind {
            Kind::Fixed => ("wide", flat(), false),
            Kind::Amax => match Spans::blocks(tiling, run) {
                Some(blocks) => ("wide", blocks, false),
                None if tiling.blocks == 1 && tiling.len >= MIN_BLOCK => ("wide", flat(), true),
                None => return None,
            },
            Kind::MxFloor | Kind::MxRceil if is_flat_in(MX_BLOCK) => ("mx", flat(), false),
            Kind::Nvfp4 if is_flat_in(NVFP4_BLOCK) => ("nvfp4", flat(), true),
            _ => return None,
        };
        let rounding = match (recipe.direction, recipe.codec.plain_format(), output) {
            (Direction::Nearest, Some(Format::E2M1), _) if scaling == "wide" => return None,
            (Direction::Nearest, Some(Format::E2M1), Output::Codes) => "e2m1",
            (Direction::Nearest, Some(Format::E2M1), Output::PackedCodes) => "packed",
            (_, _, Output::PackedCodes) => return None,
            (Direction::Nearest, Some(Format::E4M3), _) => "e4m3",
            (Direction::Nearest, Some(Format::E5M2), _) => "e5m2",
            (Direction::Stochastic, ..) => "stochastic",
            _ => return None,
        };
        Some(Self {
            kernel: format!("fp8_{kind}_{scaling}_{rounding}"),
            spans,
            grid,
            needs_tensor_amax,
        })
    }

    pub(super) fn launch(
        &self,
        cast: &Cast,
        device: &CudaDevice,
        x: u64,
        outputs: Outputs,
    ) -> Result<()> {
        let amax = (self.needs_tensor_amax)
            .then(|| tensor_amax(device, x, cast.tiling.len))
            .transpose()?;
        let kernel = MODULE.kernel(device, &self.kernel)?;
        let known = gpu::or_null(amax.as_ref());
        let launch = kernel.arg(&self.spans).arg(&cast.recipe).arg(&x);
        launch.arg(&outputs).arg(&known).launch(self.grid)
    }
}

fn tensor_amax(device: &CudaDevice, x: u64, len: usize) -> Result<CudaSlice<u32>> {
    let (spans, grid) = Spans::flat(len, RUN / 2);
    let mut amax = gpu::filled(device, 0, 1)?;
    let kernel = MODULE.kernel(device, "fp8_tensor_amax")?;
    kernel.arg(&spans).arg(&x).arg(&mut amax).launch(grid)?;
    Ok(amax)
}
