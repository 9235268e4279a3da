//! Graphs. A capture swallows other threads' work, so each such test needs a process of its own.

use candle_accelerator::{self as accel, Graph};
use candle_core::{Device, Tensor};

use super::{Process, Result};

pub type Outputs = candle_core::Result<Vec<Tensor>>;

pub fn graph<S, F: FnMut(&mut S, &[Tensor]) -> Outputs>(
    device: &Device,
    state: S,
    step: F,
) -> Graph<S, F> {
    // SAFETY: each test is alone on its GPU, and keeps what its step uses alive.
    unsafe { Graph::capture(device, state, step) }.unwrap()
}

pub fn on_cpu_and_gpu(test: fn(&Device) -> Result<()>) {
    Process::new().run(|| test(&Device::Cpu));
    Process::with_gpus(1).run(|| test(&accel::device(0)?));
}
