//! What CPU kernels are made of: instruction sets, threads, outputs and vectorised arithmetic.

mod isa;
pub(crate) mod math;
mod parallel;
pub(crate) mod reduce;
mod sink;
pub(crate) mod vector;

#[cfg(target_arch = "x86_64")]
pub(crate) use isa::Isa;
#[cfg(test)]
pub(crate) use isa::testing;
pub(crate) use isa::{prefetch, vectorised, with_best_isa};
pub(crate) use parallel::{band, for_each_chunk, map, parallel_chunk, split, threads};
pub(crate) use sink::{Sink, allocate, collect, collect_after, collect_rows, filled};
