//! Choosing tokens on a GPU.

use candle_core::{CudaDevice, Storage};
use cudarc::driver::DeviceRepr;

use super::{Choice, Settings};
use crate::dispatch::{Float, View, gpu};
use crate::error::Result;
use crate::runtime::{self, Grid, Module, module};

static MODULE: Module = module!("random_tokens");

/// `THREADS` in the kernel.
const THREADS: u32 = 512;

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Settings {}

pub(super) fn choose<T: Float>(
    device: &CudaDevice,
    choice: &Choice,
    logits: View,
) -> Result<Storage> {
    let Settings {
        top_p,
        top_k,
        coldness,
    } = choice.settings;
    runtime::must_repeat((top_p.to_bits(), top_k, coldness.to_bits()));
    let (logits, fault) = (logits.gpu_values::<T>()?, runtime::fault_address(device)?);
    let mut tokens = runtime::alloc::<u32>(device, choice.rows)?;
    MODULE
        .kernel_for(device, "choose_token", T::DTYPE)?
        .arg(&logits)
        .arg(&choice.count)
        .arg(&choice.settings)
        .arg(&choice.generator.reserve_on(device, choice.blocks())?)
        .arg(&fault)
        .arg(&mut tokens)
        .launch(Grid::new(choice.rows, THREADS))?;
    Ok(gpu::storage(tokens, device))
}
