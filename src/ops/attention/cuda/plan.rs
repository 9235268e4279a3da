//! How one pass is cut into blocks, in which order they start, and which tiles of the mask they read.

use candle_core::{CudaDevice, Layout};
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
};
use cudarc::driver::{CudaSlice, DeviceRepr};

use super::SOFTMAX_GRADIENT;
use super::arguments::Strided;
use crate::dispatch::{Float, View, gpu};
use crate::error::{During, Result};
use crate::ops::attention::problem::{Problem, strides};
use crate::runtime::{self, Grid, Module, module};

static MASK: Module = module!("attention_mask");

/// `PAIRED_COLUMNS` in `attention_backward.cuh`.
const PAIRED_COLUMNS: usize = 128;
/// `THREADS` in `attention_mask.cu`.
const SURVEY_THREADS: u32 = 128;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pass {
    Forward,
    Queries,
    Keys,
}

pub(super) struct Plan {
    /// Of the kernel, without its dtype.
    pub name: String,
    pub grid: Grid,
    pub schedule: Schedule,
    /// What the schedule points to.
    _holds: Option<CudaSlice<u8>>,
}

/// `Schedule` in `attention_route.cuh`.
#[repr(C)]
pub(super) struct Schedule {
    holds: Strided,
    passing: usize,
    matrices: u32,
    cohort: u32,
}

const _: () = assert!(size_of::<Schedule>() == 48);

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Schedule {}

impl Plan {
    /// With the largest blocks whose tiles fit in shared memory. With a mask, this launches its survey.
    pub(super) fn new<T: Float>(
        pass: Pass,
        problem: &Problem,
        bias: Option<View>,
        device: &CudaDevice,
    ) -> Result<Self> {
        let attribute = |which| {
            let value = device.cuda_stream().context().attribute(which);
            value
                .during("cuDeviceGetAttribute")
                .map(|value| value as usize)
        };
        let tiling = Tiling::new(pass, problem.head_size, size_of::<T>());
        let limit = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let warps = (2..=4)
            .rfind(|&warps| tiling.shared_bytes(warps) <= limit)
            .unwrap_or(1);
        let rows = warps * tiling.rows_per_warp;

        let (heads, length) = match pass {
            Pass::Forward | Pass::Queries => (problem.heads, problem.queries),
            Pass::Keys => (problem.kv_heads, problem.keys),
        };
        let matrices = problem.batch * heads;
        let blocks = matrices * length.div_ceil(rows) * tiling.splits;
        let cache = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?;

        let tile = match pass {
            Pass::Forward | Pass::Queries => [rows, tiling.step],
            Pass::Keys => [tiling.step, rows],
        };
        let (holds, [batch, head, down, across]) = match bias {
            Some(bias) => {
                survey(bias, tile, device).map(|(holds, strides)| (Some(holds), strides))?
            }
            None => (None, [0; 4]),
        };
        let (own, passing) = if pass == Pass::Keys {
            (across, down)
        } else {
            (down, across)
        };
        Ok(Self {
            name: format!("attention_{}_{}", tiling.name, tiling.padded),
            grid: Grid::new(blocks, 32 * warps as u32)
                .shared_bytes(tiling.shared_bytes(warps) as u32),
            // A launch has fewer than 2^31 blocks, and so of matrices.
            schedule: Schedule {
                holds: Strided {
                    address: gpu::or_null(holds.as_ref()),
                    strides: [batch, head, own],
                },
                passing,
                matrices: matrices as u32,
                cohort: cohort(pass, problem, matrices, cache / size_of::<T>()) as u32,
            },
            _holds: holds,
        })
    }
}

/// The sizes that a kernel was compiled with.
struct Tiling {
    pass: Pass,
    name: &'static str,
    /// Each kernel takes any smaller head size too, which it pads with zeros.
    padded: usize,
    element: usize,
    /// `STEP` or `FORWARD_STEP`.
    step: usize,
    /// Eight times `FORWARD_R` or `BACKWARD_R`.
    rows_per_warp: usize,
    /// The blocks that share the columns of the same rows.
    splits: usize,
}

impl Tiling {
    fn new(pass: Pass, head_size: usize, element: usize) -> Self {
        let padded = head_size.next_power_of_two().max(32);
        let (step, rows_per_warp) = match (pass, padded) {
            (_, 129..) => (64 / element, 32 / element),
            (Pass::Forward, 64) if element == 2 => (128, 32),
            (Pass::Forward, _) => (128 / element, 64 / element),
            _ => (128 / element, 16),
        };
        let (name, has_two_sums) = match pass {
            Pass::Forward => ("forward", false),
            Pass::Queries => ("backward_queries", element == 2),
            Pass::Keys => ("backward_keys", true),
        };
        let splits = if has_two_sums {
            padded.div_ceil(PAIRED_COLUMNS)
        } else {
            1
        };
        Self {
            pass,
            name,
            padded,
            element,
            step,
            rows_per_warp,
            splits,
        }
    }

    fn shared_bytes(&self, warps: usize) -> usize {
        let (owned_tiles, floats) = match self.pass {
            Pass::Forward => (1, 0),
            Pass::Queries => (2, 0),
            Pass::Keys => (2, self.step * SOFTMAX_GRADIENT),
        };
        let rows = 2 * self.step + owned_tiles * warps * self.rows_per_warp;
        rows * (self.padded * self.element + 16) + floats * size_of::<f32>()
    }
}

/// How many of the result's `matrices` start their heaviest blocks before any starts a lighter one: so
/// many that what passes their blocks fills at most half of a cache of `cache` elements.
fn cohort(pass: Pass, problem: &Problem, matrices: usize, cache: usize) -> usize {
    // Without a band all blocks weigh the same.
    if !problem.is_banded() {
        return 1;
    }
    let (sharing, passing_rows) = match pass {
        Pass::Forward | Pass::Queries => (problem.group(), 2 * problem.keys),
        Pass::Keys => (1, 2 * problem.group() * problem.queries),
    };
    let most = (cache / 2 / (passing_rows * problem.head_size)).max(1);
    // A small last cohort would start its heavy blocks late.
    let sets = matrices / sharing;
    sets.div_ceil(sets.div_ceil(most)) * sharing
}

/// What `bias` holds in each tile of `[queries, keys]`, and the strides of that, which broadcast as its own do.
fn survey(
    bias: View,
    tile: [usize; 2],
    device: &CudaDevice,
) -> Result<(CudaSlice<u8>, [usize; 4])> {
    let (batch, heads, rows, columns) = bias.dims4()?;
    let layout = Layout::contiguous((
        batch,
        heads,
        rows.div_ceil(tile[0]),
        columns.div_ceil(tile[1]),
    ));
    let tiles = layout.shape().elem_count();
    let mut holds = runtime::alloc::<u8>(device, tiles)?;
    MASK.kernel(device, "attention_survey")?
        .arg(&bias.address::<f32>()?)
        .arg(&(rows as i32))
        .arg(&(columns as i32))
        .arg(&(tile[0] as i32))
        .arg(&(tile[1] as i32))
        .arg(&mut holds)
        .launch(Grid::new(tiles, SURVEY_THREADS))?;
    Ok((holds, strides(&layout)))
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Device, Tensor};

    use super::*;
    use crate::ops::attention::AttentionOptions;

    #[test]
    fn causal_heads_take_turns_in_even_cohorts_that_fit_the_cache() -> Result<()> {
        let of = |heads| {
            Tensor::zeros((), DType::BF16, &Device::Cpu)?.broadcast_as((1, heads, 2048, 128))
        };
        let cohort_of = |pass, kv_heads, causal, mib: usize| -> Result<usize> {
            let (q, k) = (of(32)?, of(kv_heads)?);
            let problem = Problem::new([&q, &k, &k], &AttentionOptions::new().causal(causal))?;
            let matrices = if pass == Pass::Keys { kv_heads } else { 32 };
            Ok(cohort(pass, &problem, matrices, (mib << 20) / 2))
        };
        // A head's keys and values take 1 MiB.
        assert_eq!(cohort_of(Pass::Forward, 32, true, 50)?, 16);
        assert_eq!(cohort_of(Pass::Forward, 8, true, 50)?, 32);
        assert_eq!(cohort_of(Pass::Forward, 8, true, 1)?, 4);
        assert_eq!(cohort_of(Pass::Keys, 8, true, 50)?, 4);
        assert_eq!(cohort_of(Pass::Forward, 32, false, 50)?, 1);
        Ok(())
    }
}
