//! candle's `BackendDevice`, on our handles, allocator and generators.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(not(feature = "cuda"))]
#[path = "no_cuda.rs"]
mod cuda;

use std::any::TypeId;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{
    CpuStorage, CudaDevice, CudaStorage, DType, Device, DeviceLocation, Result, Shape, Storage,
    WithDType,
};

use crate::dispatch::checked_len;
use crate::dispatch::{Element, with_element};
use crate::error::Error;
use crate::random::{self, Generator};
use crate::runtime::{self, Gpu};

/// A GPU as a candle [`BackendDevice`], whose storage becomes a plain tensor through
/// `Tensor::from_storage`. The crate's constructors go through it.
///
/// It differs from candle's `CudaDevice` in three ways. `new` gives the process's
/// [one handle](crate::device()). Seeds and draws are those of the GPU's
/// [default generator](random::default_generator). Sizes are checked, and an allocation that fails
/// empties the cache and tries again.
#[derive(Clone, Debug)]
pub struct CudaBackend {
    /// Always a CUDA device.
    device: Device,
}

impl CudaBackend {
    /// The backend of any handle, ours or not.
    pub(crate) fn of(handle: &CudaDevice) -> Self {
        Self {
            device: Device::Cuda(handle.clone()),
        }
    }

    /// The handle that its storage belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    pub(crate) fn filled<T: Element>(&self, value: T, shape: &Shape) -> Result<CudaStorage> {
        Ok(cuda::filled(
            self.handle()?,
            value,
            checked_len(shape, T::DTYPE)?,
        )?)
    }

    fn handle(&self) -> Result<&CudaDevice> {
        self.device.as_cuda_device()
    }

    fn generator(&self) -> Result<Generator> {
        Ok(random::default_generator(self.location())?)
    }
}

impl BackendDevice for CudaBackend {
    type Storage = CudaStorage;

    fn new(ordinal: usize) -> Result<Self> {
        Ok(Self {
            device: runtime::open(ordinal)?.clone(),
        })
    }

    fn location(&self) -> DeviceLocation {
        self.device.location()
    }

    fn same_device(&self, other: &Self) -> bool {
        self.device.same_device(&other.device)
    }

    fn zeros_impl(&self, shape: &Shape, dtype: DType) -> Result<CudaStorage> {
        let len = checked_len(shape, dtype)?;
        with_element!(dtype, "zeros", T => Ok(cuda::zeros::<T>(self.handle()?, len)?))
    }

    unsafe fn alloc_uninit(&self, shape: &Shape, dtype: DType) -> Result<CudaStorage> {
        let len = checked_len(shape, dtype)?;
        with_element!(dtype, "alloc_uninit", T => Ok(cuda::uninit::<T>(self.handle()?, len)?))
    }

    fn storage_from_slice<V: WithDType>(&self, values: &[V]) -> Result<CudaStorage> {
        with_element!(V::DTYPE, "upload", T => Ok(cuda::uploaded::<T>(self.handle()?, same_type(values)?)?))
    }

    fn storage_from_cpu_storage(&self, storage: &CpuStorage) -> Result<CudaStorage> {
        with_element!(storage.dtype(), "upload", T => self.storage_from_slice(storage.as_slice::<T>()?))
    }

    fn storage_from_cpu_storage_owned(&self, storage: CpuStorage) -> Result<CudaStorage> {
        self.storage_from_cpu_storage(&storage)
    }

    fn rand_uniform(
        &self,
        shape: &Shape,
        dtype: DType,
        low: f64,
        high: f64,
    ) -> Result<CudaStorage> {
        on_gpu(
            self.generator()?
                .uniform_storage(low..high, shape, dtype, &self.device)?,
        )
    }

    fn rand_normal(&self, shape: &Shape, dtype: DType, mean: f64, std: f64) -> Result<CudaStorage> {
        on_gpu(
            self.generator()?
                .normal_storage(mean, std, shape, dtype, &self.device)?,
        )
    }

    fn set_seed(&self, seed: u64) -> Result<()> {
        Ok(random::set_state(
            self.location(),
            Generator::new(seed).state(),
        )?)
    }

    fn get_current_seed(&self) -> Result<u64> {
        Ok(self.generator()?.initial_seed())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(Gpu::opened(crate::device::gpu_ordinal(self.location())?)?.synchronize()?)
    }
}

fn on_gpu(storage: Storage) -> Result<CudaStorage> {
    match storage {
        Storage::Cuda(storage) => Ok(storage),
        _ => Err(Error::argument("CudaBackend", "expected storage on a GPU").into()),
    }
}

/// candle's trait bounds `V` too loosely to upload it, so this recovers the type behind its dtype.
fn same_type<V: WithDType, T: Element>(values: &[V]) -> Result<&[T]> {
    if TypeId::of::<V>() != TypeId::of::<T>() {
        return Err(Error::unsupported(
            "upload",
            format!(
                "{} is not one of candle's types",
                std::any::type_name::<V>()
            ),
        )
        .into());
    }
    // SAFETY: `V` is `T`.
    Ok(unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), values.len()) })
}
