//! Fills and strided copies for every dtype. candle's lack some dtypes, and index with 32 bits.

use candle_core::{CudaDevice, CudaStorage, Layout, Tensor};
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaSlice, CudaView, CudaViewMut, DevicePtr, DeviceRepr, LaunchArgs, PushKernelArg,
};

use super::as_cuda;
use crate::dispatch::{self, Element, with_element};
use crate::error::{Error, Result};
use crate::runtime::{COPY_KERNELS as MODULE, Grid, alloc};

/// `len` copies of `value`.
pub(crate) fn filled<T: Element>(
    device: &CudaDevice,
    value: T,
    len: usize,
) -> Result<CudaSlice<T>> {
    let mut target = alloc::<T>(device, len)?;
    let (bytes, repeated) = (target.num_bytes(), [value; 8]);
    // SAFETY: eight elements are at least eight bytes, and none of them is padding.
    let pattern = unsafe { repeated.as_ptr().cast::<u64>().read_unaligned() };
    let kernel = MODULE.kernel(device, "fill")?;
    kernel
        .arg(&mut target)
        .arg(&bytes)
        .arg(&pattern)
        .launch(Grid::packets::<T>(len))?;
    Ok(target)
}

/// A view's values in row-major order. A reference to it is a kernel argument.
pub(crate) enum Contiguous<'a, T> {
    Borrowed(CudaView<'a, T>),
    Copied(CudaSlice<T>),
}

impl<T> Contiguous<'_, T> {
    pub(crate) fn view(&self) -> CudaView<'_, T> {
        match self {
            Self::Borrowed(view) => view.slice(..),
            Self::Copied(slice) => slice.as_view(),
        }
    }
}

// SAFETY: both arms defer to cudarc's own implementations.
unsafe impl<'a, 'b: 'a, 'c: 'b, T> PushKernelArg<&'b Contiguous<'c, T>> for LaunchArgs<'a> {
    fn arg(&mut self, arg: &'b Contiguous<'c, T>) -> &mut Self {
        match arg {
            Contiguous::Borrowed(view) => self.arg(view),
            Contiguous::Copied(slice) => self.arg(slice),
        }
    }
}

const MAX_RANK: usize = 16;

/// `Strides` in `common.cuh`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Strides {
    rank: usize,
    size: [usize; MAX_RANK],
    stride: [usize; MAX_RANK],
}

const _: () = assert!(size_of::<Strides>() == 264);

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Strides {}

impl Strides {
    pub(crate) fn of(op: &'static str, layout: &Layout) -> Result<Self> {
        let axes = dispatch::merged_axes(layout);
        if axes.len() > MAX_RANK {
            let reason = format!(
                "a view may have {MAX_RANK} strided axes, not {}",
                axes.len()
            );
            return Err(Error::unsupported(op, reason));
        }
        let mut strides = Self {
            rank: axes.len(),
            ..Self::default()
        };
        for (axis, (size, stride)) in axes.into_iter().enumerate() {
            (strides.size[axis], strides.stride[axis]) = (size, stride);
        }
        Ok(strides)
    }
}

/// Borrows a contiguous view, and copies any other on its own handle's stream.
pub(crate) fn contiguous<'a, T: Element>(
    storage: &'a CudaStorage,
    layout: &Layout,
) -> Result<Contiguous<'a, T>> {
    match contiguous_range(layout) {
        Some(range) => Ok(Contiguous::Borrowed(storage.as_cuda_slice()?.slice(range))),
        None => gathered(&storage.device, storage, layout).map(Contiguous::Copied),
    }
}

/// A copy of a view in row-major order, made on `device`'s stream.
pub(crate) fn gathered<T: Element>(
    device: &CudaDevice,
    storage: &CudaStorage,
    layout: &Layout,
) -> Result<CudaSlice<T>> {
    let len = dispatch::checked_len(layout.shape(), T::DTYPE)?;
    let strides = Strides::of("copy", layout)?;
    let mut target = alloc::<T>(device, len)?;
    if len > 0 {
        MODULE
            .kernel(device, &format!("gather_u{}", 8 * size_of::<T>()))?
            .arg(&storage.as_cuda_slice::<T>()?.slice(layout.start_offset()..))
            .arg(&mut target)
            .arg(&len)
            .arg(&strides)
            .launch(Grid::packets::<T>(len))?;
    }
    Ok(target)
}

/// A contiguous view's values, to change in place.
pub(crate) fn view_mut<'a, T: Element>(
    storage: &'a mut CudaStorage,
    layout: &Layout,
) -> Result<CudaViewMut<'a, T>> {
    let range = contiguous_range(layout)
        .ok_or_else(|| Error::argument("in-place op", "expected a contiguous tensor"))?;
    Ok(storage.as_cuda_slice_mut::<T>()?.slice_mut(range))
}

/// Where a view's first element is, for a kernel or library that takes raw pointers. The caller
/// keeps the tensor alive, and uses the address in the order of the tensor's stream.
pub(crate) fn address(tensor: &Tensor) -> Result<CUdeviceptr> {
    let (storage, layout) = tensor.storage_and_layout();
    let storage = as_cuda(&storage)?;
    with_element!(tensor.dtype(), "address", T => {
        let start = storage.as_cuda_slice::<T>()?.device_ptr(&storage.device.cuda_stream()).0;
        Ok(start + (layout.start_offset() * size_of::<T>()) as u64)
    })
}

/// An empty view may start past the end of its storage.
fn contiguous_range(layout: &Layout) -> Option<std::ops::Range<usize>> {
    match layout.shape().elem_count() {
        0 => Some(0..0),
        _ => layout.contiguous_offsets().map(|(start, end)| start..end),
    }
}
