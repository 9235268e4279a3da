//! What the FP8 launches share: the module, and how its threads divide a tensor.

use cudarc::driver::DeviceRepr;

use super::codec::Codec;
use super::tiling::Tiling;
use crate::runtime::{Grid, Module, module};

pub(super) static MODULE: Module = module!("fp8");

/// `SHARE` in `fp8_tiling.cuh`: the elements that a thread keeps in registers.
const SHARE: usize = 16;
const USUAL_THREADS: usize = 256;
const MAX_THREADS: usize = 1024;

/// How threads divide a [`Tiling`]. `fp8_tiling.cuh` explains it.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Teams {
    tiling: Tiling,
    runs_per_row: usize,
    /// How many teams a block needs. With one, a kernel can find the block's amax by itself.
    pub(super) per_block: usize,
    log2_size: usize,
}

const _: () = assert!(size_of::<Teams>() == 88);

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Teams {}
// SAFETY: as above.
unsafe impl DeviceRepr for Codec {}

impl Teams {
    /// For a kernel whose runs are 16 bytes of `T`.
    pub(super) fn new<T>(tiling: Tiling) -> Self {
        let run = 16 / size_of::<T>();
        let runs_per_row = tiling.block_cols.div_ceil(run);
        let threads = (tiling.block_rows * runs_per_row).div_ceil(SHARE / run);
        let size = if threads > MAX_THREADS {
            USUAL_THREADS
        } else {
            threads.next_power_of_two()
        };
        let log2_size = size.ilog2() as usize;
        Self {
            tiling,
            runs_per_row,
            per_block: threads.div_ceil(size),
            log2_size,
        }
    }

    pub(super) fn grid(&self) -> Grid {
        let threads = (self.tiling.blocks * self.per_block) << self.log2_size;
        let together = USUAL_THREADS.max(1 << self.log2_size);
        Grid::new(threads.div_ceil(together), together as u32)
    }
}
