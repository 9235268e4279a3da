//! Products of F32, F16 and BF16 matrices, summed in F32, on candle's own cuBLAS handle.

use candle_core::{CudaDevice, DType};
use cudarc::cublas::result::{self, CublasError};
use cudarc::cublas::sys::{self, cublasComputeType_t, cublasOperation_t, cudaDataType};
use cudarc::driver::sys::CUdeviceptr;
use parking_lot::{Mutex, MutexGuard};

use crate::error::{During, Error, Result};

const OP: &str = "matrix product";

/// A matrix in a GPU's memory.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub address: CUdeviceptr,
    pub dtype: DType,
    pub rows: usize,
    pub cols: usize,
    /// The distance between rows, or between columns if it lies `by_columns`.
    pub pitch: usize,
    pub by_columns: bool,
}

/// Queues `c = a b`, or `c += a b`. `c` lies by rows, and has the dtype of the others or is F32.
///
/// # Safety
/// Each matrix describes memory of `device` that lives until the work has run.
pub(crate) unsafe fn gemm(
    device: &CudaDevice,
    [a, b, c]: [Matrix; 3],
    accumulate: bool,
) -> Result<()> {
    crate::runtime::bind(device)?;
    let stream = device.cuda_stream();
    if c.rows == 0 || c.cols == 0 || a.cols == 0 && accumulate {
        return Ok(());
    }
    if a.cols == 0 {
        let bytes = c.rows * c.pitch * c.dtype.size_in_bytes();
        // SAFETY: the caller answers for `c`.
        return unsafe {
            cudarc::driver::result::memset_d8_async(c.address, 0, bytes, stream.cu_stream())
        }
        .during("cuMemsetD8Async");
    }
    let size = |size: usize| {
        let reason = || format!("cuBLAS takes sides and strides below 2^31, not {size}");
        i32::try_from(size).map_err(|_| Error::unsupported(OP, reason()))
    };
    let handle = *device.cublas_handle().handle();
    let compute = match a.dtype == DType::F32 && candle_core::cuda::gemm_reduced_precision_f32() {
        true => cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32,
        false => cublasComputeType_t::CUBLAS_COMPUTE_32F,
    };
    // SAFETY: the device keeps its handle alive.
    let _mode = (c.dtype != DType::F32)
        .then(|| unsafe { WideSums::on(handle) })
        .transpose()?;
    let (alpha, beta) = (1f32, f32::from(accumulate));
    // cuBLAS reads by columns, so it is asked for `cᵀ = bᵀ aᵀ`.
    // SAFETY: the scalars are read before the call returns, and the caller answers for the matrices.
    unsafe {
        result::gemm_ex(
            handle,
            b.operation(),
            a.operation(),
            size(c.cols)?,
            size(c.rows)?,
            size(a.cols)?,
            (&raw const alpha).cast(),
            b.address as _,
            b.data_type(),
            size(b.pitch)?,
            a.address as _,
            a.data_type(),
            size(a.pitch)?,
            (&raw const beta).cast(),
            c.address as _,
            c.data_type(),
            size(c.pitch)?,
            compute,
            sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
        )
    }
    .map_err(failed("cublasGemmEx"))
}

/// By default cuBLAS may add up the parts of a long sum in a result's 16 bits. This forbids that
/// while it lives, and then gives candle's handle its own mode back.
struct WideSums {
    handle: sys::cublasHandle_t,
    /// A `cublasMath_t`, or several joined.
    before: u32,
    _turn: MutexGuard<'static, ()>,
}

impl WideSums {
    /// # Safety
    /// The handle outlives the result.
    unsafe fn on(handle: sys::cublasHandle_t) -> Result<Self> {
        static TURN: Mutex<()> = Mutex::new(());
        let (turn, mut before) = (TURN.lock(), 0u32);
        // SAFETY: the caller answers for the handle, and a mode has 32 bits.
        unsafe { sys::cublasGetMathMode(handle, (&raw mut before).cast()) }
            .result()
            .map_err(failed("cublasGetMathMode"))?;
        let guard = Self {
            handle,
            before,
            _turn: turn,
        };
        guard.set(sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION as u32)?;
        Ok(guard)
    }

    fn set(&self, mode: u32) -> Result<()> {
        unsafe extern "C" {
            /// cudarc's takes an enum, which cannot hold a mode that is joined with a flag.
            fn cublasSetMathMode(handle: sys::cublasHandle_t, mode: u32) -> sys::cublasStatus_t;
        }
        // SAFETY: the handle is live, and the mode is one of cuBLAS's own.
        unsafe { cublasSetMathMode(self.handle, mode) }
            .result()
            .map_err(failed("cublasSetMathMode"))
    }
}

impl Drop for WideSums {
    fn drop(&mut self) {
        self.set(self.before).unwrap_or_else(crate::runtime::defer);
    }
}

impl Matrix {
    fn operation(&self) -> cublasOperation_t {
        match self.by_columns {
            true => cublasOperation_t::CUBLAS_OP_T,
            false => cublasOperation_t::CUBLAS_OP_N,
        }
    }

    fn data_type(&self) -> cudaDataType {
        match self.dtype {
            DType::F16 => cudaDataType::CUDA_R_16F,
            DType::BF16 => cudaDataType::CUDA_R_16BF,
            _ => cudaDataType::CUDA_R_32F,
        }
    }
}

fn failed(call: &'static str) -> impl Fn(CublasError) -> Error {
    move |CublasError(status)| Error::Library {
        library: "cuBLAS",
        call,
        code: status as i32,
        message: format!("{status:?}"),
    }
}
