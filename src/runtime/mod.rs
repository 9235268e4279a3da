//! One handle, stream and memory pool per GPU, and the means to run kernels on them.
//!
//! Functions that take a `CudaDevice` work on that handle's stream, be it ours or a stock one.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(not(feature = "cuda"))]
#[path = "no_cuda.rs"]
mod cuda;
mod gate;
mod index_of;
mod per_gpu;
mod sequence;
mod stats;

pub(crate) use cuda::*;
pub(crate) use gate::{outside_capture, refuse_in_capture, spoils_capture};
pub(crate) use index_of::IndexOf;
pub(crate) use per_gpu::PerGpu;
pub(crate) use sequence::{Position, Sequence};
pub use stats::MemoryStats;
