//! Warm-up, capture and replay, around fixed inputs and outputs.

use candle_core::{CudaDevice, Device, Tensor};

use super::{Eager, OP, Runner, Step, copies, expect_signature, signature};
use crate::dispatch::{self, gpu, with_element};
use crate::error::{During, Error, Result};
use crate::runtime::{self, Captured};

/// A GPU without memory pools cannot allocate in a graph, so it runs each step eagerly.
pub(super) fn runner(device: &CudaDevice) -> Result<Box<dyn Runner>> {
    if !runtime::Gpu::of(device).has_pools() {
        return Ok(Box::new(Eager));
    }
    if device.is_event_tracking() {
        let reason = "this handle tracks events; use the one from `candle_accelerator::device`";
        return Err(Error::unsupported("Graph::capture", reason));
    }
    Ok(Box::new(Replayer {
        device: device.clone(),
        stage: Stage::Cold,
    }))
}

struct Replayer {
    device: CudaDevice,
    stage: Stage,
}

enum Stage {
    Cold,
    Warm(Buffers),
    Captured(Captured, Buffers),
}

/// The only memory through which a replay talks to its caller.
struct Buffers {
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

impl Replayer {
    /// Loads the kernels, makes the workspaces, and has candle cache the shapes that it uploads.
    fn warm_up(&self, inputs: &[Tensor], step: Step) -> Result<Buffers> {
        let inputs = copies(inputs)?;
        let _cache = self.device.enable_cuda_graph_htod_cache();
        let outputs = step(&inputs)?;
        let device = Device::Cuda(self.device.clone());
        if !outputs
            .iter()
            .all(|output| output.device().same_device(&device))
        {
            return Err(Error::argument(
                OP,
                "the outputs must be on the graph's device",
            ));
        }
        Ok(Buffers {
            outputs: copies(&outputs)?,
            inputs,
        })
    }

    fn capture(&self, buffers: &Buffers, step: Step) -> Result<Captured> {
        let _cache = self.device.enable_cuda_graph_htod_cache();
        let work = || {
            let outputs = step(&buffers.inputs)?;
            expect_signature(
                "outputs",
                &signature(&buffers.outputs),
                &signature(&outputs),
            )?;
            assign(&buffers.outputs, &outputs)
        };
        // SAFETY: the stage keeps the buffers beside the graph, and the caller of `Graph::capture`
        // vouches for the rest.
        unsafe { Captured::record(&self.device, work) }
    }
}

impl Runner for Replayer {
    fn run(&mut self, inputs: &[Tensor], step: Step) -> Result<Vec<Tensor>> {
        // If this fails or panics, the stage is left cold.
        self.stage = match std::mem::replace(&mut self.stage, Stage::Cold) {
            Stage::Cold => Stage::Warm(self.warm_up(inputs, step)?),
            Stage::Warm(buffers) => Stage::Captured(self.capture(&buffers, step)?, buffers),
            captured => captured,
        };
        match &mut self.stage {
            Stage::Cold => unreachable!("every arm above leaves a later stage"),
            Stage::Warm(buffers) => copies(&buffers.outputs),
            Stage::Captured(graph, buffers) => {
                let _pass = runtime::outside_capture(OP, runtime::ordinal(&self.device))?;
                runtime::report_fault(runtime::ordinal(&self.device))?;
                assign(&buffers.inputs, inputs)?;
                graph.launch()?;
                copies(&buffers.outputs)
            }
        }
    }

    fn is_captured(&self) -> bool {
        matches!(self.stage, Stage::Captured(..))
    }
}

fn assign(targets: &[Tensor], sources: &[Tensor]) -> Result<()> {
    let mut pairs = targets.iter().zip(sources);
    pairs.try_for_each(|(target, source)| assign_one(target, source))
}

/// `slice_set` for every dtype, layout and rank. The target is a buffer that no source shares.
fn assign_one(target: &Tensor, source: &Tensor) -> Result<()> {
    let (storage, layout) = source.storage_and_layout();
    let source = gpu::as_cuda(&storage)?;
    dispatch::edit(OP, target, |buffer| {
        with_element!(target.dtype(), OP, T => {
            let values = gpu::contiguous::<T>(source, layout)?;
            let mut buffer = buffer.gpu_values::<T>(target.layout())?;
            if !buffer.is_empty() {
                let stream = source.device.cuda_stream();
                stream.memcpy_dtod(&values.view(), &mut buffer).during("cuMemcpyDtoDAsync")?;
            }
            Ok(())
        })
    })
}
