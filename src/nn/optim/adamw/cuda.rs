//! AdamW on a GPU.

use std::mem::offset_of;

use candle_core::{CudaDevice, Tensor};
use candle_nn::ParamsAdamW;
use cudarc::driver::sys::{self, CUdeviceptr};
use cudarc::driver::{DeviceRepr, DriverError, result};

use super::rule::{Constants, Schedule};
use super::{Engine, OP, Slot, check};
use crate::dispatch::gpu::{self, address};
use crate::error::{During, Result};
use crate::runtime::{
    self, Grid, Module, Scratch, module, outside_capture, refuse_in_capture, spoils_capture,
};

static MODULE: Module = module!("adamw");

const MAX_TENSORS: usize = 80;
const THREADS: u32 = 256;
const ELEMENTS_PER_BLOCK: usize = 8 * THREADS as usize;

/// `Entry` in `adamw.cu`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Entry {
    /// The parameter, its gradient and its two moments.
    addresses: [CUdeviceptr; 4],
    count: usize,
    first_block: u32,
    kind: u32,
}

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Entry {}

/// `State` in `adamw.cu`: all that may change between the replays of a graph.
#[repr(C)]
struct State {
    schedule: Schedule,
    betas: [f64; 2],
    constants: Constants,
}

const _: () = assert!(size_of::<State>() == 64);

#[derive(Debug)]
pub(super) struct CudaEngine {
    device: CudaDevice,
    /// A [`State`].
    state: Scratch,
    /// The betas and the epsilon that it holds.
    written: Option<[f64; 3]>,
    is_captured: bool,
}

impl CudaEngine {
    pub(super) fn new(device: &CudaDevice) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            state: Scratch::zeroed(device, size_of::<State>())?,
            written: None,
            is_captured: false,
        })
    }

    /// Sets words of the state in stream order, without making the host wait.
    fn write(
        &self,
        offset: usize,
        words: impl IntoIterator<Item = u32>,
    ) -> Result<(), DriverError> {
        let stream = self.device.cuda_stream();
        stream.context().bind_to_thread()?;
        let addresses = (self.state.address() + offset as u64..).step_by(size_of::<u32>());
        addresses.zip(words).try_for_each(|(address, word)| {
            // SAFETY: callers pass the offset of words within the state.
            unsafe { sys::cuMemsetD32Async(address, word, 1, stream.cu_stream()) }.result()
        })
    }

    fn write_params(&mut self, params: &ParamsAdamW) -> Result<(), DriverError> {
        let Schedule { rate, decay, .. } = Schedule::new(params, 0);
        self.write(
            offset_of!(State, schedule.rate),
            [rate, decay].map(f32::to_bits),
        )?;
        let rest = Some([params.beta1, params.beta2, params.eps]);
        if self.written.take() != rest {
            let betas = [params.beta1, params.beta2].map(|beta| halves(beta.to_bits()));
            self.write(offset_of!(State, betas), betas.concat())?;
            self.write(offset_of!(State, constants), Constants::new(params).words())?;
        }
        self.written = rest;
        Ok(())
    }

    fn update(&self, work: &[(&Slot, &Tensor)]) -> Result<()> {
        let (mut table, mut blocks) = ([Entry::default(); MAX_TENSORS], 0);
        let mut gradients = Vec::new();
        for (entry, &(slot, gradient)) in table.iter_mut().zip(work) {
            let gradient = match gradient.is_contiguous() {
                true => gradient.clone(),
                false => crate::exec::copied(&gradient.detach(), gradient.device())?,
            };
            let [first, second] = &slot.moments;
            *entry = Entry {
                addresses: [
                    address(&slot.parameter)?,
                    address(&gradient)?,
                    address(first)?,
                    address(second)?,
                ],
                count: gradient.elem_count(),
                // `launch` refuses a grid that outgrows this.
                first_block: blocks as u32,
                kind: gpu::kind(gradient.dtype()),
            };
            blocks += entry.count.div_ceil(ELEMENTS_PER_BLOCK);
            gradients.push(gradient);
        }
        let handles = gradients
            .iter()
            .filter_map(|gradient| gradient.device().as_cuda_device().ok());
        runtime::ordered(&self.device, handles, || {
            MODULE
                .kernel(&self.device, "adamw_update")?
                .arg(&table)
                .arg(&(work.len() as u32))
                .arg(&self.state.address())
                .launch(Grid::new(blocks, THREADS))
        })
    }
}

impl Engine for CudaEngine {
    fn step(&mut self, _: &ParamsAdamW, work: &[(&Slot, &Tensor)]) -> Result<()> {
        runtime::report_fault(runtime::ordinal(&self.device))?;
        self.is_captured |= refuse_in_capture(OP).is_err();
        MODULE
            .kernel(&self.device, "adamw_advance")?
            .arg(&self.state.address())
            .launch(Grid::new(1, 1))?;
        work.chunks(MAX_TENSORS)
            .try_for_each(|work| self.update(work))
    }

    fn steps(&self) -> Result<u64> {
        let _pass = outside_capture("AdamW::steps", runtime::ordinal(&self.device))?;
        self.device
            .cuda_stream()
            .synchronize()
            .during("cuStreamSynchronize")?;
        let mut steps = [0u64];
        // SAFETY: the state starts with its step count, and synchronising bound the context.
        unsafe { result::memcpy_dtoh_sync(&mut steps, self.state.address()) }
            .during("cuMemcpyDtoH")?;
        Ok(steps[0])
    }

    fn set_steps(&mut self, steps: u64) -> Result<()> {
        let _pass = outside_capture("restoring AdamW", runtime::ordinal(&self.device))?;
        self.write(offset_of!(State, schedule.steps), halves(steps))
            .during("cuMemsetD32Async")
    }

    /// The trait lets this return nothing, so a failure shows in the capture or the next GPU call.
    fn params_changed(&mut self, params: &ParamsAdamW) {
        const CALL: &str = "AdamW::set_learning_rate";
        if spoils_capture(CALL) {
            return;
        }
        let Ok(_pass) = outside_capture(CALL, runtime::ordinal(&self.device)) else {
            return;
        };
        let written = match check(params) {
            Ok(()) => self.write_params(params),
            // A replay never reaches `step`, which would refuse the rate.
            Err(_) if self.is_captured => sys::CUresult::CUDA_ERROR_INVALID_VALUE.result(),
            Err(_) => Ok(()),
        };
        self.device.cuda_stream().context().record_err(written);
    }
}

fn halves(bits: u64) -> [u32; 2] {
    [bits as u32, (bits >> 32) as u32]
}
