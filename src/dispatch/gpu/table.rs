//! The host's side of `kernels/table.cuh`: many tensors in one launch.

use candle_core::Tensor;
use cudarc::driver::DeviceRepr;
use cudarc::driver::sys::CUdeviceptr;

use crate::runtime::Grid;

/// One tensor's part of the work. The kernel says what the addresses are.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Entry {
    addresses: [CUdeviceptr; 4],
    count: usize,
    first_block: u32,
    kind: u32,
}

const _: () = assert!(size_of::<Entry>() == 48);

impl Entry {
    /// `like` is F32, F16 or BF16.
    pub(crate) fn new<const N: usize>(like: &Tensor, addresses: [CUdeviceptr; N]) -> Self {
        let mut entry = Self {
            count: like.elem_count(),
            kind: super::kind(like.dtype()),
            ..Self::default()
        };
        entry.addresses[..N].copy_from_slice(&addresses);
        entry
    }
}

#[repr(C)]
pub(crate) struct Table {
    entries: [Entry; Self::CAPACITY],
    size: usize,
}

const _: () = assert!(size_of::<Table>() == 3848);

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Table {}

impl Table {
    pub(crate) const CAPACITY: usize = 80;
    const THREADS: u32 = 256;
    /// `LANES` in the kernels.
    const LANES: usize = 8;

    /// Tables for all the entries, with the number of blocks in each one's grid. A block takes
    /// `runs` times the elements that its threads hold at once.
    pub(crate) fn all(entries: &[Entry], runs: usize) -> impl Iterator<Item = (Self, usize)> {
        entries.chunks(Self::CAPACITY).map(move |part| {
            let (mut entries, mut blocks) = ([Entry::default(); Self::CAPACITY], 0);
            for (slot, entry) in entries.iter_mut().zip(part) {
                // `launch` refuses a grid that outgrows this.
                *slot = Entry {
                    first_block: blocks as u32,
                    ..*entry
                };
                blocks += entry
                    .count
                    .div_ceil(runs * Self::LANES * Self::THREADS as usize);
            }
            (
                Self {
                    entries,
                    size: part.len(),
                },
                blocks,
            )
        })
    }

    pub(crate) fn grid(blocks: usize) -> Grid {
        Grid::new(blocks, Self::THREADS)
    }
}
