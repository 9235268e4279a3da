//! The GPUs, like `torch.cuda`.
//!
//! Everything here exists in every build. Without the `cuda` feature, a driver or a GPU,
//! [`availability`] says why, and what needs a GPU returns that same error.
//!
//! The *current GPU* is what a bare `"cuda"` means. It is the local rank's GPU, until a CUDA
//! [scope](crate::set_device) or [`set_device`] selects another on this thread.

use crate::device::{self, IntoDevice};
use crate::error::Result;
use crate::random;
use crate::runtime::Gpu;

pub use crate::backend::CudaBackend;
pub use crate::gemm_benchmark::{GemmConfig, GemmPrecision, GemmReport, gemm_benchmark};
pub use crate::memory::{empty_cache, memory_stats, reset_peak_memory_stats, set_memory_limit};
pub use crate::platform::{Capability, MemoryInfo, Version};
pub use crate::query::{
    CudaContext, Properties, StandardCudaContext, availability, device_count, is_available,
    memory_info, memory_info_all, properties, version,
};
pub use crate::runtime::MemoryStats;
pub use crate::tensor::typed::{
    BFloat16Tensor, BoolTensor, ByteTensor, CharTensor, DoubleTensor, Float8Tensor, FloatTensor,
    HalfTensor, IntTensor, LongTensor, Typed, kind,
};

/// The ordinal of the current GPU. It opens nothing.
///
/// # Errors
/// If CUDA is not available, or the local rank is malformed or has no GPU.
pub fn current_device() -> Result<usize> {
    device::current_gpu()
}

/// Selects the current GPU for this thread, until the enclosing CUDA scope ends. A negative index
/// does nothing.
///
/// It opens no scope, so constructors still use [`crate::current_device`].
///
/// # Errors
/// If `spec` is not a GPU that can be used.
pub fn set_device(spec: impl IntoDevice) -> Result<()> {
    device::select_gpu(spec)
}

/// Seeds the current GPU's [default generator](crate::random::default_generator), without opening
/// the GPU. It does nothing if there is no [current GPU](current_device).
pub fn manual_seed(seed: u64) {
    if let Ok(ordinal) = device::current_gpu() {
        random::seed_gpu(ordinal, seed);
    }
}

/// Seeds every GPU's default generator, without opening any. It does nothing without CUDA.
pub fn manual_seed_all(seed: u64) {
    random::seed_all_gpus(seed);
}

/// Waits for all work on the current GPU.
///
/// # Errors
/// As [`synchronize_device`].
pub fn synchronize() -> Result<()> {
    synchronize_device("cuda")
}

/// Waits for all work in every stream of a GPU. One that is not in use stays unopened.
///
/// # Errors
/// If `spec` is not a visible GPU, if queued work failed, or inside a graph capture.
pub fn synchronize_device(spec: impl IntoDevice) -> Result<()> {
    Gpu::in_use(device::gpu_ordinal(spec)?)?.map_or(Ok(()), |gpu| gpu.synchronize())
}
