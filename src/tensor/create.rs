//! Constructors that use the current device.

use candle_core::backend::BackendDevice;
use candle_core::scalar::Scalar;
use candle_core::{
    CpuStorage, CudaDevice, CudaStorage, DType, Device, NdArray, Result, Shape, Storage, Tensor,
    WithDType,
};

use crate::backend::CudaBackend;
use crate::device::current_device;
use crate::dispatch::{Element, with_element};
use crate::dispatch::{checked_len, tensor_from};
use crate::error::Error;
use crate::{dispatch::simd, random};

/// A tensor of zeros on the [current device](current_device).
///
/// # Errors
/// If its size overflows, memory runs out, or `dtype` is one that candle only stores as raw bytes.
pub fn zeros(shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
    zeros_on(&current_device(), shape.into(), dtype)
}

/// A tensor of ones on the [current device](current_device).
///
/// # Errors
/// As [`zeros`].
pub fn ones(shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
    with_element!(dtype, "ones", T => full_on(&current_device(), T::from_f64(1.0), shape.into()))
}

/// A tensor filled with `value`, and of its dtype, on the [current device](current_device).
///
/// # Errors
/// As [`zeros`].
pub fn full<V: WithDType>(value: V, shape: impl Into<Shape>) -> Result<Tensor> {
    with_element!(V::DTYPE, "full", T => {
        let value = V::to_cpu_storage(&[value]).as_slice::<T>()?[0];
        full_on(&current_device(), value, shape.into())
    })
}

/// Uniform values in [0, 1) on the [current device](current_device), from its
/// [default generator](random::default_generator). One seed gives the same bits on every device.
///
/// # Errors
/// As [`zeros`], on Metal, and unless `dtype` is F32, F64, F16 or BF16.
pub fn rand(shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
    let shape = shape.into();
    match current_device() {
        Device::Cuda(handle) => on_gpu(&handle, shape, |gpu, shape| {
            gpu.rand_uniform(shape, dtype, 0.0, 1.0)
        }),
        other => random::default_generator(&other)?.rand(shape, dtype, &other),
    }
}

/// Standard normal values, drawn as by [`rand()`].
///
/// # Errors
/// As [`rand()`].
pub fn randn(shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
    let shape = shape.into();
    match current_device() {
        Device::Cuda(handle) => on_gpu(&handle, shape, |gpu, shape| {
            gpu.rand_normal(shape, dtype, 0.0, 1.0)
        }),
        other => random::default_generator(&other)?.randn(shape, dtype, &other),
    }
}

/// The values `start`, `start + 1` and so on below `end`, on the [current device](current_device).
///
/// # Errors
/// As [`zeros`], and if a bound is not finite.
pub fn arange<T: WithDType>(start: T, end: T) -> Result<Tensor> {
    let span = match (start.to_scalar(), end.to_scalar()) {
        // Beyond 2^53 the bounds themselves are not exact as f64.
        (Scalar::I64(start), Scalar::I64(end)) => (i128::from(end) - i128::from(start)) as f64,
        _ => to_f64(end) - to_f64(start),
    };
    if !span.is_finite() {
        let reason = format!("the bounds must be finite, but are {start} and {end}");
        return Err(Error::argument("arange", reason).into());
    }
    let (origin, whole) = (to_f64(start), span.floor());
    // The span of 0.1 to 1.1 in F32 is just over 1, but 0.1 + 1 rounds to the end.
    let has_partial_step = span > whole && to_f64(T::from_f64(origin + whole)) < to_f64(end);
    let shape = Shape::from((whole + f64::from(has_partial_step)) as usize);
    let len = checked_len(&shape, T::DTYPE)?;
    let values = simd::collect(len, 1, |first, sink| {
        sink.generate(sink.remaining(), |index| match T::DTYPE {
            DType::I64 => start + T::from_f64((first + index) as f64),
            _ => T::from_f64(origin + (first + index) as f64),
        });
    })?;
    from_host(&current_device(), T::to_cpu_storage_owned(values), shape)
}

/// A tensor of a number, or of nested arrays, slices or vectors, on the
/// [current device](current_device).
///
/// ```
/// let x = candle_accelerator::tensor(&[[1f32, 2.], [3., 4.]])?;
/// assert_eq!(x.dims(), [2, 2]);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
///
/// # Errors
/// If the rows differ in length, or memory runs out.
pub fn tensor(data: impl NdArray) -> Result<Tensor> {
    let shape = data.shape()?;
    from_host(&current_device(), data.to_cpu_storage(), shape)
}

pub(crate) fn zeros_on(device: &Device, shape: Shape, dtype: DType) -> Result<Tensor> {
    match device {
        Device::Cuda(handle) => on_gpu(handle, shape, |gpu, shape| gpu.zeros_impl(shape, dtype)),
        _ => with_element!(dtype, "zeros", T => full_on(device, T::from_f64(0.0), shape)),
    }
}

pub(crate) fn full_on<T: Element>(device: &Device, value: T, shape: Shape) -> Result<Tensor> {
    if let Device::Cuda(handle) = device {
        return on_gpu(handle, shape, |gpu, shape| gpu.filled(value, shape));
    }
    let len = checked_len(&shape, T::DTYPE)?;
    let values = simd::collect(len, 1, |_, sink| sink.generate(sink.remaining(), |_| value))?;
    from_host(device, T::to_cpu_storage_owned(values), shape)
}

pub(crate) fn from_host(device: &Device, values: CpuStorage, shape: Shape) -> Result<Tensor> {
    match device {
        Device::Cuda(handle) => on_gpu(handle, shape, |gpu, _| {
            gpu.storage_from_cpu_storage_owned(values)
        }),
        _ => tensor_from(Storage::Cpu(values), shape).to_device(device),
    }
}

fn on_gpu(
    handle: &CudaDevice,
    shape: Shape,
    make: impl FnOnce(&CudaBackend, &Shape) -> Result<CudaStorage>,
) -> Result<Tensor> {
    let storage = make(&CudaBackend::of(handle), &shape)?;
    Ok(tensor_from(Storage::Cuda(storage), shape))
}

/// candle's `to_f64` for F8E4M3 calls itself and never returns.
fn to_f64<T: WithDType>(value: T) -> f64 {
    match value.to_scalar() {
        Scalar::F8E4M3(value) => value.to_f32().into(),
        _ => value.to_f64(),
    }
}
