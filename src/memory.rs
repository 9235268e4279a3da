//! Reporting on, trimming and limiting each GPU's pool.

use crate::device::{IntoDevice, gpu_ordinal};
use crate::error::Result;
use crate::platform;
use crate::runtime::{Gpu, MemoryStats};

/// Gives the cached memory of every GPU in use back to the driver, so that `nvidia-smi` and other
/// programs see it as free. It waits for queued work first. Without CUDA it does nothing.
///
/// It cannot free live tensors, the unused part of a pool's step (32 MiB) that also holds one, the
/// context with its loaded kernels and library workspaces, or the few bytes for each distinct
/// shape that candle caches for graphs.
///
/// # Errors
/// Inside a graph capture, or if the driver fails. The other GPUs are still trimmed.
pub fn empty_cache() -> Result<()> {
    let trim = |ordinal| Gpu::in_use(ordinal)?.map_or(Ok(()), |gpu| gpu.trim());
    let outcomes: Vec<_> = (0..platform::usable_count()).map(trim).collect();
    outcomes.into_iter().collect()
}

/// The memory that this process's tensors hold on a GPU, stock candle tensors included. For a GPU
/// that is not in use all figures are zero, and it stays unopened.
///
/// ```
/// use candle_accelerator::cuda;
///
/// match cuda::memory_stats("cuda") {
///     Ok(stats) => println!("{stats}"),
///     Err(reason) => println!("no statistics: {reason}"),
/// }
/// ```
///
/// # Errors
/// If `spec` is not a visible GPU, the GPU has no memory pools, or inside a graph capture.
pub fn memory_stats(spec: impl IntoDevice) -> Result<MemoryStats> {
    Gpu::in_use(gpu_ordinal(spec)?)?.map_or(Ok(MemoryStats::default()), |gpu| gpu.stats())
}

/// Lowers a GPU's peaks to its present figures.
///
/// # Errors
/// As [`memory_stats`].
pub fn reset_peak_memory_stats(spec: impl IntoDevice) -> Result<()> {
    Gpu::in_use(gpu_ordinal(spec)?)?.map_or(Ok(()), |gpu| gpu.reset_peaks())
}

/// Bounds the memory that tensors may take on a GPU, stock candle tensors included. Beyond it,
/// allocations fail with an error that [is out of memory](crate::Error::is_out_of_memory).
///
/// Pools grow in steps of 32 MiB, so `bytes` is rounded down to a multiple of that. A limit of at
/// least the GPU's size, such as `usize::MAX`, removes it. The context, workspaces and the
/// temporaries of graphs lie outside the limit. This opens the GPU and resets its peaks.
///
/// # Errors
/// If tensors are alive on the GPU or candle has cached a graph's constants there, `bytes` is below 32 MiB, the GPU has no memory pools, or
/// inside a graph capture.
pub fn set_memory_limit(spec: impl IntoDevice, bytes: usize) -> Result<()> {
    let gpu = Gpu::opened(gpu_ordinal(spec)?)?;
    gpu.set_limit(bytes)?;
    gpu.reset_peaks()
}
