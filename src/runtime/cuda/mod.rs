//! The runtime of a CUDA build.

mod alloc;
pub(crate) mod blas;
mod candle_state;
mod capture;
mod fault;
mod gpu;
mod launch;
mod order;
mod outline;
mod recording;

pub(crate) use alloc::{Scratch, alloc, alloc_on};
pub(crate) use candle_state::{graph_safe_ops, seed_candle};
pub(crate) use capture::{CaptureError, Captured};
pub(crate) use fault::{fault_address, map as map_host_memory, report_fault};
pub(crate) use gpu::{Gpu, bind, open, ordinal, registered};
pub(crate) use launch::{Grid, Module, module};
pub(crate) use order::ordered;
pub(crate) use outline::can_compare_captures;
pub(crate) use recording::{Preparation, before_each_replay, must_repeat, reserve};

pub(crate) static COPY_KERNELS: Module = module!("copy");
