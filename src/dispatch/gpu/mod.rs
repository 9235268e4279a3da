//! Reading and writing a tensor's values on a GPU.

mod copy;
mod rows;
mod table;

use candle_core::{CudaDevice, CudaStorage, DType, Storage, Tensor};
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaSlice, DevicePtr};

use super::Element;
use crate::error::{Error, Result};
use crate::runtime;

pub(crate) use copy::{Contiguous, Strides, address, contiguous, filled, gathered, view_mut};
pub(crate) use rows::{Rows, Teams};
pub(crate) use table::{Entry, Table};

/// `PLANES` in `planes.cuh`: the planes of an image in which one thread serves its pixel.
pub(crate) const PLANES: usize = 16;

pub(crate) fn storage<T: Element>(values: CudaSlice<T>, device: &CudaDevice) -> Storage {
    Storage::Cuda(T::wrap_cuda_slice(values, device.clone()))
}

pub(crate) fn as_cuda(storage: &Storage) -> Result<&CudaStorage> {
    match storage {
        Storage::Cuda(storage) => Ok(storage),
        _ => Err(Error::argument("storage", "expected a tensor on a GPU")),
    }
}

/// Runs `work`, which takes the [`address`] of each of `tensors`, in order with their own streams.
pub(crate) fn with_addresses<'a, R>(
    device: &CudaDevice,
    tensors: impl IntoIterator<Item = &'a Tensor>,
    work: impl FnOnce() -> Result<R>,
) -> Result<R> {
    runtime::report_fault(runtime::ordinal(device))?;
    let handles = tensors
        .into_iter()
        .inspect(|x| runtime::must_repeat((x.dims(), x.stride(), x.layout().start_offset())))
        .filter_map(|tensor| tensor.device().as_cuda_device().ok());
    runtime::ordered(device, handles, work)
}

/// Room for an output, if it is wanted.
pub(crate) fn room_if<T: Element>(
    wanted: bool,
    device: &CudaDevice,
    len: usize,
) -> Result<Option<CudaSlice<T>>> {
    wanted.then(|| runtime::alloc(device, len)).transpose()
}

/// A kernel argument for a slice that may be absent.
pub(crate) fn or_null<T>(values: Option<&CudaSlice<T>>) -> CUdeviceptr {
    values.map_or(0, |values| values.device_ptr(values.stream()).0)
}

/// `FloatKind` in `common.cuh`, for a kernel that learns a dtype as it runs.
pub(crate) fn kind(dtype: DType) -> u32 {
    match dtype {
        DType::F32 => 0,
        DType::F16 => 1,
        _ => 2,
    }
}
