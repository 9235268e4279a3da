//! Tensors of indices, as the embedding and the loss read them.

use candle_core::{DType, Tensor};

use crate::dispatch::{View, simd, with_dtype};
use crate::error::{Error, Result};

/// The largest value of the indices' type, which candle takes as padding, unless that is one of
/// `count` valid indices. Then it is a value that the type cannot hold.
pub(super) fn padding(op: &'static str, indices: &Tensor, count: usize) -> Result<i64> {
    let largest = match indices.dtype() {
        DType::U8 => u8::MAX.into(),
        DType::U32 => u32::MAX.into(),
        DType::I64 => i64::MAX,
        other => {
            let reason = format!("indices must be U8, U32 or I64, not {other:?}");
            return Err(Error::argument(op, reason));
        }
    };
    Ok(if largest < count as i64 {
        i64::MAX
    } else {
        largest
    })
}

pub(super) fn on_cpu(indices: View) -> Result<Vec<i64>> {
    with_dtype!(indices.dtype(), "indices", [U8: u8, U32: u32, I64: i64], T => {
        widened(&indices.values::<T>()?)
    })
}

fn widened<T: Copy + Sync + Into<i64>>(indices: &[T]) -> Result<Vec<i64>> {
    simd::collect(indices.len(), 1, |start, sink| {
        sink.map(&indices[start..][..sink.remaining()], Into::into);
    })
}

/// For the composed forms, which must check indices before candle uses them. It waits for a GPU.
pub(super) fn downloaded(indices: &Tensor) -> candle_core::Result<Vec<i64>> {
    let on_host = indices
        .flatten_all()?
        .to_device(&candle_core::Device::Cpu)?;
    on_host.to_dtype(DType::I64)?.to_vec1()
}

#[cfg(feature = "cuda")]
pub(super) use gpu::{Indices, OnGpu};

#[cfg(feature = "cuda")]
mod gpu {
    use std::any::Any;

    use cudarc::driver::DeviceRepr;
    use cudarc::driver::sys::CUdeviceptr;

    use super::*;

    /// Contiguous indices.
    pub(in crate::ops) struct OnGpu {
        all: Indices,
        _copy: Option<Box<dyn Any>>,
    }

    /// `Indices` in `indices.cuh`.
    #[derive(Clone, Copy, Default)]
    #[repr(C)]
    pub(in crate::ops) struct Indices {
        address: CUdeviceptr,
        bytes: usize,
    }

    const _: () = assert!(size_of::<Indices>() == 16);

    // SAFETY: it is `repr(C)` and plain data.
    unsafe impl DeviceRepr for Indices {}

    impl OnGpu {
        pub(in crate::ops) fn new(indices: View) -> Result<Self> {
            with_dtype!(indices.dtype(), "indices", [U8: u8, U32: u32, I64: i64], T => {
                let copy = (!indices.is_contiguous()).then(|| indices.gpu_rows_copied::<T>());
                let copy = copy.transpose()?;
                let address = copy.as_ref().map_or(indices.address::<T>()?, |copy| copy.address());
                Ok(Self {
                    all: Indices { address, bytes: size_of::<T>() },
                    _copy: copy.map(|copy| Box::new(copy) as _),
                })
            })
        }

        /// The kernel argument for those from `first` on.
        pub(in crate::ops) fn from(&self, first: usize) -> Indices {
            let address = self.all.address + (first * self.all.bytes) as CUdeviceptr;
            Indices {
                address,
                ..self.all
            }
        }
    }
}
