//! What the tests share: devices, skipping, child processes and comparisons.

pub mod allocations;
mod compare;
mod graphs;
mod process;
pub mod sim;

use std::io::Write;

pub use anyhow::Result;
use candle_accelerator as accel;
use candle_core::Device;

pub use compare::*;
pub use graphs::{Outputs, graph, on_cpu_and_gpu};
pub use process::Process;

/// Turns each `fn name(&Device) -> Result<()>` into the tests `name::cpu` and `name::gpu`.
macro_rules! on_each_device {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn cpu() -> $crate::support::Result<()> {
                super::$name(&candle_core::Device::Cpu)
            }

            #[test]
            #[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
            fn gpu() -> $crate::support::Result<()> {
                $crate::support::gpus().map_or(Ok(()), |[gpu]| super::$name(&gpu))
            }
        }
    )+};
}

/// Says that this test cannot run here. With `FORBID_SKIPS` set, as in CI, that fails it.
pub fn skip(reason: &str) {
    let thread = std::thread::current();
    let line = format!("skipped {}: {reason}\n", thread.name().unwrap_or("a test"));
    assert!(std::env::var_os("FORBID_SKIPS").is_none(), "{line}");
    // Not `eprintln!`, which the harness hides for a test that passes.
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Whether `count` GPUs can be used. If not, the test is reported as skipped.
pub fn has_gpus(count: usize) -> bool {
    match accel::cuda::set_device(count - 1) {
        Ok(()) => accel::cuda::set_device(0).is_ok(),
        Err(reason) => {
            skip(&format!("needs {count} GPU(s): {reason}"));
            false
        }
    }
}

/// The first `N` GPUs, or `None` after reporting a skip.
pub fn gpus<const N: usize>() -> Option<[Device; N]> {
    has_gpus(N).then(|| std::array::from_fn(|ordinal| accel::device(ordinal).unwrap()))
}

/// Asserts that `result` is an error whose message holds each of `words`.
#[track_caller]
pub fn assert_fails<T, E: std::fmt::Display>(result: Result<T, E>, words: &[&str]) {
    let Err(error) = result else {
        panic!("expected an error with {words:?}")
    };
    let message = error.to_string();
    assert!(
        words.iter().all(|word| message.contains(word)),
        "expected {words:?} in: {message}"
    );
}
