//! Tensors whose dtype and GPU residence are in their type.

pub mod kind;

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use candle_core::{DType, Device, DeviceLocation, Shape, Tensor, WithDType};

use super::{from_host, full_on, zeros_on};
use crate::device::{self, IntoDevice, current_gpu};
use crate::dispatch::checked_len;
use crate::dispatch::with_element;
use crate::error::{Error, Location, Result, Unavailable};
use crate::{dispatch::simd, platform};
use kind::sealed::Stored;
use kind::{Kind, Native};

/// F32 on a GPU.
pub type FloatTensor = Typed<kind::Float>;
/// F64 on a GPU.
pub type DoubleTensor = Typed<kind::Double>;
/// F16 on a GPU.
pub type HalfTensor = Typed<kind::Half>;
/// BF16 on a GPU of capability 8.0 or more.
pub type BFloat16Tensor = Typed<kind::BFloat16>;
/// F8E4M3, unscaled, on a GPU of capability 8.9 or more.
pub type Float8Tensor = Typed<kind::Float8>;
/// U8 on a GPU.
pub type ByteTensor = Typed<kind::Byte>;
/// `i8` on a GPU. candle has no such dtype and would read the bits as U8, so this kind converts to
/// and from [`Tensor`] only through [`bits`](Typed::bits) and [`from_bits`](Typed::from_bits).
pub type CharTensor = Typed<kind::Char>;
/// I32 on a GPU.
pub type IntTensor = Typed<kind::Int>;
/// I64 on a GPU.
pub type LongTensor = Typed<kind::Long>;
/// Truth values on a GPU, stored as U8 like candle's masks: all but zero is true.
pub type BoolTensor = Typed<kind::Bool>;

/// A tensor on a GPU, of the [kind] `K`. It dereferences to [`Tensor`], and the constructors
/// use the [current GPU](crate::cuda::current_device).
///
/// ```
/// use candle_accelerator::cuda::{FloatTensor, HalfTensor};
///
/// fn rows(x: &HalfTensor) -> usize {
///     x.dims()[0]
/// }
///
/// if HalfTensor::is_available() {
///     let x = FloatTensor::from_slice(&[1.0, 2.0, 3.0], (3, 1))?;
///     let doubled = FloatTensor::try_from(x.affine(2.0, 0.0)?)?;
///     assert_eq!(rows(&doubled.cast()?), 3);
/// }
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
///
/// The compiler refuses another kind:
///
/// ```compile_fail,E0308
/// # use candle_accelerator::cuda::{FloatTensor, HalfTensor};
/// # fn rows(x: &HalfTensor) -> usize { x.dims()[0] }
/// rows(&FloatTensor::ones((3, 1))?);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
#[derive(Clone)]
pub struct Typed<K: Kind>(Tensor, PhantomData<K>);

impl<K: Kind> Typed<K> {
    /// Says why the current GPU cannot hold this kind. It opens nothing.
    ///
    /// # Errors
    /// [`Unavailable::Kind`], with the kind's name and the cause: the feature is off, there is no
    /// GPU, or its capability is too low. Otherwise as [`current_device`](crate::cuda::current_device).
    pub fn availability() -> Result<()> {
        Self::availability_on(current_gpu().map_err(Self::named)?)
    }

    /// Whether the current GPU can hold this kind.
    pub fn is_available() -> bool {
        Self::availability().is_ok()
    }

    /// Zeros, or `false`.
    ///
    /// # Errors
    /// As [`availability`](Self::availability), and if the size overflows or memory runs out.
    pub fn zeros(shape: impl Into<Shape>) -> candle_core::Result<Self> {
        zeros_on(&Self::open()?, shape.into(), K::DTYPE).map(Self::wrap)
    }

    /// Ones, or `true`.
    ///
    /// # Errors
    /// As [`zeros`](Self::zeros).
    pub fn ones(shape: impl Into<Shape>) -> candle_core::Result<Self> {
        let (device, shape) = (Self::open()?, shape.into());
        with_element!(K::DTYPE, "ones", T => full_on(&device, T::from_f64(1.0), shape).map(Self::wrap))
    }

    /// A copy of `values`, in row-major order.
    ///
    /// # Errors
    /// As [`zeros`](Self::zeros), and if `shape` has another number of elements.
    pub fn from_slice(values: &[K::Value], shape: impl Into<Shape>) -> candle_core::Result<Self> {
        let (device, shape) = (Self::open()?, shape.into());
        let (len, wanted) = (values.len(), checked_len(&shape, K::DTYPE)?);
        if len != wanted {
            let reason = format!("the shape {shape:?} needs {wanted} values, but got {len}");
            return Err(Error::argument(K::NAME, reason).into());
        }
        let stored = simd::collect(len, 1, |start, sink| {
            sink.map(&values[start..start + sink.remaining()], Stored::store);
        })?;
        from_host(&device, WithDType::to_cpu_storage_owned(stored), shape).map(Self::wrap)
    }

    /// The values in row-major order. It waits for the GPU.
    ///
    /// # Errors
    /// If queued work or the copy failed.
    pub fn to_vec(&self) -> candle_core::Result<Vec<K::Value>> {
        if self.0.elem_count() == 0 {
            return Ok(Vec::new());
        }
        let host = self.0.detach().to_device(&Device::Cpu)?;
        let stored = host.flatten_all()?.to_vec1()?;
        Ok(stored.into_iter().map(Stored::load).collect())
    }

    /// The values as another kind, on the same GPU. The rules are those of Rust's `as`:
    ///
    /// | To | Rule |
    /// |---|---|
    /// | a float | Rounded once, to nearest even. Overflow gives infinity, or ±448 in `Float8Tensor` |
    /// | an integer, from a float | Rounded towards zero and clamped. NaN gives 0 |
    /// | an integer, from an integer | The low bits |
    /// | `BoolTensor` | True unless zero. Back from it, true is 1 |
    ///
    /// Gradients flow between F32, F64, F16 and BF16.
    ///
    /// # Errors
    /// If the GPU cannot hold the other kind, or memory runs out.
    pub fn cast<To: Kind>(&self) -> candle_core::Result<Typed<To>> {
        Typed::<To>::availability_on(device::gpu_ordinal(self.0.device().location())?)?;
        super::cast::cast(&self.0, K::ENCODING, To::ENCODING).map(Typed::wrap)
    }

    fn wrap(tensor: Tensor) -> Self {
        Self(tensor, PhantomData)
    }

    fn checked(tensor: Tensor) -> Result<Self> {
        if tensor.dtype() == K::DTYPE && tensor.device().is_cuda() {
            return Ok(Self::wrap(tensor));
        }
        let (dtype, place) = (tensor.dtype(), Location(tensor.device().location()));
        let reason = format!(
            "expected {:?} on a cuda device, but got {dtype:?} on {place}",
            K::DTYPE
        );
        Err(Error::argument(K::NAME, reason))
    }

    fn open() -> Result<Device> {
        Self::availability()?;
        // The scope's own handle may be a stock one, whose stream is not ordered with ours.
        let (scoped, gpu_id) = (device::current_device(), current_gpu()?);
        match scoped.location() == (DeviceLocation::Cuda { gpu_id }) {
            true => Ok(scoped),
            false => device::device(gpu_id),
        }
    }

    fn availability_on(ordinal: usize) -> Result<()> {
        platform::dtype_availability(ordinal, K::DTYPE).map_err(Self::named)
    }

    fn named(error: Error) -> Error {
        match error {
            Error::Unavailable(cause) => Error::Unavailable(Unavailable::Kind {
                kind: K::NAME,
                cause: Box::new(cause),
            }),
            other => other,
        }
    }
}

impl Typed<kind::Char> {
    /// Reads each byte of a U8 tensor as an `i8`, so that 255 is -1.
    ///
    /// # Errors
    /// If it is not U8, or not on a GPU.
    pub fn from_bits(bits: Tensor) -> Result<Self> {
        Self::checked(bits)
    }

    /// The U8 tensor that holds the bits, and knows the shape and the device. For the numbers,
    /// [`cast`](Self::cast) to a wider kind.
    pub fn bits(&self) -> &Tensor {
        &self.0
    }
}

/// It neither copies nor converts: another dtype or device is an error that names both.
impl<K: Native> TryFrom<Tensor> for Typed<K> {
    type Error = Error;

    fn try_from(tensor: Tensor) -> Result<Self> {
        Self::checked(tensor)
    }
}

impl<K: Native> From<Typed<K>> for Tensor {
    fn from(typed: Typed<K>) -> Self {
        typed.0
    }
}

impl<K: Native> Deref for Typed<K> {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.0
    }
}

impl<K: Native> AsRef<Tensor> for Typed<K> {
    fn as_ref(&self) -> &Tensor {
        &self.0
    }
}

impl<K: Kind> fmt::Debug for Typed<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = Location(self.0.device().location());
        write!(f, "{}({:?}, {place})", K::NAME, self.0.dims())
    }
}

/// Says why a device cannot hold and compute in `dtype`. It opens nothing.
///
/// # Errors
/// If the device cannot be used, if its capability or the built target is too low for `dtype`, or
/// if candle only stores `dtype` as raw bytes. Metal is not known.
pub fn dtype_availability(spec: impl IntoDevice, dtype: DType) -> Result<()> {
    const OP: &str = "dtype_availability";
    let location = device::locate(spec)?;
    with_element!(dtype, OP, _T => Ok::<_, Error>(()))?;
    match location {
        DeviceLocation::Cpu => Ok(()),
        DeviceLocation::Cuda { gpu_id } => platform::dtype_availability(gpu_id, dtype),
        DeviceLocation::Metal { .. } => {
            Err(Error::unsupported(OP, "knows the CPU and CUDA, not Metal"))
        }
    }
}

/// Whether a device can hold and compute in `dtype`. [`dtype_availability`] says why not.
pub fn supports_dtype(spec: impl IntoDevice, dtype: DType) -> bool {
    dtype_availability(spec, dtype).is_ok()
}
