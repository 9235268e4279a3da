//! The host's side of `kernels/rows.cuh`.

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaSlice, DevicePtr, DeviceRepr, LaunchArgs, PushKernelArg};

use super::copy::gathered;
use super::{Contiguous, as_cuda, or_null};
use crate::dispatch::layout::RowLayout;
use crate::dispatch::{Element, View};
use crate::error::Result;
use crate::runtime::Grid;

impl<'a> View<'a> {
    /// The values in row-major order: borrowed if they already lie so, else copied.
    pub(crate) fn gpu_values<T: Element>(self) -> Result<Contiguous<'a, T>> {
        let (storage, layout) = (as_cuda(self.storage())?, self.layout());
        match layout.is_contiguous() {
            true => super::contiguous(storage, layout),
            false => self.gpu_copy().map(Contiguous::Copied),
        }
    }

    /// The rows along the last axis. They are copied only if they are not dense.
    pub(crate) fn gpu_rows<T: Element>(self) -> Result<Rows<T>> {
        match RowLayout::of(self.layout()) {
            Some(layout) => Ok(Rows::new(self.address::<T>()?, layout, None)),
            None => self.gpu_rows_copied(),
        }
    }

    /// A contiguous copy, which starts on 256 bytes.
    pub(crate) fn gpu_rows_copied<T: Element>(self) -> Result<Rows<T>> {
        let copy = self.gpu_copy()?;
        let layout = RowLayout::contiguous(self.dims());
        Ok(Rows::new(or_null(Some(&copy)), layout, Some(copy)))
    }

    /// Where the first element is.
    pub(crate) fn address<T: Element>(self) -> Result<CUdeviceptr> {
        let all = as_cuda(self.storage())?.as_cuda_slice::<T>()?;
        let start = all.device_ptr(all.stream()).0;
        Ok(start + (self.layout().start_offset() * size_of::<T>()) as CUdeviceptr)
    }

    pub(crate) fn gpu_copy<T: Element>(self) -> Result<CudaSlice<T>> {
        gathered(
            self.worker.as_cuda_device()?,
            as_cuda(self.storage())?,
            self.layout(),
        )
    }
}

/// A tensor as dense rows. A reference to it is a kernel argument.
pub(crate) struct Rows<T> {
    pub layout: RowLayout,
    argument: RowsArgument,
    _copy: Option<CudaSlice<T>>,
}

/// `Rows` in `rows.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct RowsArgument {
    address: CUdeviceptr,
    strides: [usize; 3],
    /// Zero if the last stride alone leads from each row to the next.
    middle: usize,
    inner: usize,
}

const _: () = assert!(size_of::<RowsArgument>() == 48);

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for RowsArgument {}

impl<T> Rows<T> {
    fn new(address: CUdeviceptr, layout: RowLayout, copy: Option<CudaSlice<T>>) -> Self {
        let argument = match layout.pitch {
            Some(pitch) => RowsArgument {
                address,
                strides: [0, 0, pitch],
                ..RowsArgument::default()
            },
            None => RowsArgument {
                address,
                strides: layout.strides,
                middle: layout.sizes[1],
                inner: layout.sizes[2],
            },
        };
        Self {
            layout,
            argument,
            _copy: copy,
        }
    }

    /// Contiguous rows that are kept alive elsewhere.
    pub(crate) fn at(address: CUdeviceptr, count: usize, width: usize) -> Self {
        Self::new(address, RowLayout::contiguous(&[count, width]), None)
    }

    /// The rows of an input, or a null pointer for one that is absent.
    pub(crate) fn or_null(view: Option<View>) -> Result<Self>
    where
        T: Element,
    {
        view.map_or_else(|| Ok(Self::at(0, 0, 0)), View::gpu_rows)
    }

    pub(crate) fn address(&self) -> CUdeviceptr {
        self.argument.address
    }

    pub(crate) fn teams(&self) -> Teams {
        Teams::new::<T>(self.layout.count(), self.layout.width)
    }
}

// SAFETY: it defers to cudarc's implementation for plain data.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b Rows<T>> for LaunchArgs<'a> {
    fn arg(&mut self, rows: &'b Rows<T>) -> &mut Self {
        self.arg(&rows.argument)
    }
}

/// `Teams` in `rows.cuh`: how threads divide a matrix, with one team to a row.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Teams {
    pub rows: usize,
    pub width: usize,
    /// The threads of a team, a power of two.
    size: usize,
}

const _: () = assert!(size_of::<Teams>() == 24);

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Teams {}

impl Teams {
    /// `HELD` in `rows.cuh`: the packets that a thread keeps in registers.
    const HELD: usize = 4;
    const USUAL_THREADS: usize = 256;
    const MAX_THREADS: usize = 512;

    pub(crate) fn new<T>(rows: usize, width: usize) -> Self {
        let packets = width.div_ceil(16 / size_of::<T>());
        // Eight neighbours read a whole cache line between them.
        let threads = packets.div_ceil(Self::HELD).max(packets.min(8));
        let size = threads.next_power_of_two().min(Self::MAX_THREADS);
        Self { rows, width, size }
    }

    fn threads(&self) -> usize {
        self.size.max(Self::USUAL_THREADS)
    }

    /// With a team for each row.
    pub(crate) fn grid(&self) -> Grid {
        self.grid_within(usize::MAX).0
    }

    /// A grid of at most `threads`, for a kernel whose teams loop over rows, and its number of teams.
    pub(crate) fn grid_within(&self, threads: usize) -> (Grid, usize) {
        let per_block = self.threads() / self.size;
        let blocks = self.rows.div_ceil(per_block).min(threads / self.threads());
        (Grid::new(blocks, self.threads() as u32), blocks * per_block)
    }
}
