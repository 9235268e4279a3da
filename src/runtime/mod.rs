//! One handle, stream and memory pool per GPU, and the means to run kernels on them.
//!
//! Functions that take a `CudaDevice` work on that handle's stream, be it ours or a stock one.

pub(crate) mod aborted;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(not(feature = "cuda"))]
#[path = "no_cuda.rs"]
mod cuda;
mod deferred;
mod finding;
mod gate;
mod per_gpu;
mod sequence;
mod stats;
mod tape;

pub(crate) use cuda::*;
pub(crate) use deferred::{defer, report_deferred};
pub(crate) use finding::Finding;
pub(crate) use gate::{is_capturing, outside_capture, refuse_in_capture, spoils_capture};
pub(crate) use per_gpu::PerGpu;
pub(crate) use sequence::{Draw, Position, Sequence};
pub use stats::MemoryStats;
pub(crate) use tape::Tape;
