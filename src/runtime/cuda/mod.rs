//! The runtime of a CUDA build.

mod alloc;
pub(crate) mod blas;
mod capture;
mod fault;
mod gpu;
mod launch;
mod order;

pub(crate) use alloc::{Scratch, alloc, alloc_on};
pub(crate) use capture::{Captured, Preparation, before_each_replay, reserve};
pub(crate) use fault::{fault_address, map as map_host_memory, report_fault};
pub(crate) use gpu::{Gpu, open, ordinal, registered};
pub(crate) use launch::{Grid, Module, module};
pub(crate) use order::ordered;

pub(crate) static COPY_KERNELS: Module = module!("copy");
