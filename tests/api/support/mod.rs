//! What the tests share: devices, child processes and comparisons.

pub mod allocations;
mod compare;
mod graphs;
mod process;
pub mod sim;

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

            #[needs(gpu)]
            #[test]
            fn gpu() -> $crate::support::Result<()> {
                let [gpu] = $crate::support::gpus();
                super::$name(&gpu)
            }
        }
    )+};
}

/// Fails a test whose `needs` could not foresee that it cannot run. `on_gpu.py` looks for these words.
#[track_caller]
pub fn cannot_run(reason: &str) -> ! {
    panic!("cannot run here: {reason}")
}

#[track_caller]
pub fn require_gpus(count: usize) {
    if let Err(reason) =
        accel::cuda::set_device(count - 1).and_then(|()| accel::cuda::set_device(0))
    {
        cannot_run(&format!("needs {count} GPU(s): {reason}"));
    }
}

/// The first `N` GPUs.
#[track_caller]
pub fn gpus<const N: usize>() -> [Device; N] {
    require_gpus(N);
    std::array::from_fn(|ordinal| accel::device(ordinal).unwrap())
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
