//! Warm-up, capture and replay, around fixed inputs and outputs.

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{CudaDevice, CudaStorage, Device, Layout, Storage, Tensor};

use super::{
    Damage, Eager, OP, OUTPUTS_LOST, Runner, Signature, Step, copies, expect_signature,
    handed_over, signature,
};
use crate::backend::CudaBackend;
use crate::dispatch::{self, Target, gpu, tensor_from, with_element};
use crate::error::{During, Error, Result};
use crate::runtime::{self, CaptureError, Captured, Gpu};

const CAPTURE_SPOILT: &str = "the step ran on the host but not on the GPU, so its counts are ahead, and any tensor \
    that it made and kept has no memory; build what it changes anew, in a new graph";

/// A GPU without memory pools cannot allocate in a graph, and an old driver cannot show whether a
/// step repeats. Both run each step eagerly.
pub(super) fn runner(device: &CudaDevice) -> Result<Box<dyn Runner>> {
    if !Gpu::of(device).has_pools() || !runtime::can_compare_captures() {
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
    /// With the inputs' buffers, and the outputs' signature.
    Warm(Vec<Tensor>, Signature),
    Captured(Captured, Buffers),
}

/// The only memory through which a replay talks to its caller.
struct Buffers {
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

impl Replayer {
    /// Loads the kernels, makes the workspaces, and has candle cache the shapes that it uploads.
    fn warm_up(
        &mut self,
        inputs: &[Tensor],
        step: Step,
        damage: &mut Damage,
    ) -> Result<Vec<Storage>> {
        let inputs = copies(inputs)?;
        let _ops = runtime::graph_safe_ops(&self.device);
        let outputs = step(&inputs)?;
        let device = Device::Cuda(self.device.clone());
        if !outputs
            .iter()
            .all(|output| output.device().same_device(&device))
        {
            *damage = Some(OUTPUTS_LOST);
            return Err(Error::argument(
                OP,
                "the outputs must be on the graph's device",
            ));
        }
        self.stage = Stage::Warm(inputs, signature(&outputs));
        handed_over(&outputs, damage)
    }

    fn capture(
        &self,
        inputs: &[Tensor],
        outputs: &Signature,
        step: Step,
        damage: &mut Damage,
    ) -> Result<Stage> {
        let room = self.room_for(outputs)?.into_iter().zip(outputs);
        let buffers = Buffers {
            inputs: inputs.to_vec(),
            outputs: room
                .map(|(room, (_, shape))| tensor_from(Storage::Cuda(room), shape))
                .collect(),
        };
        // The warm-up's temporaries are in the pool's cache, which the graph's cannot use.
        Gpu::of(&self.device).trim()?;
        let _ops = runtime::graph_safe_ops(&self.device);
        let work = || {
            let given = step(&buffers.inputs)?;
            expect_signature("outputs", outputs, &signature(&given))?;
            assign(&buffers.outputs, &given)
        };
        // Beforehand, since the step may panic.
        *damage = Some(CAPTURE_SPOILT);
        // SAFETY: the stage keeps the buffers beside the graph, and the caller of `Graph::capture`
        // vouches for the rest.
        let graph = unsafe { Captured::record(&self.device, work) };
        if !matches!(
            graph,
            Err(CaptureError {
                left_traces: true,
                ..
            })
        ) {
            *damage = None;
        }
        Ok(Stage::Captured(
            graph.map_err(|error| error.cause)?,
            buffers,
        ))
    }

    fn room_for(&self, tensors: &Signature) -> Result<Vec<CudaStorage>> {
        let backend = CudaBackend::of(&self.device);
        // SAFETY: each is assigned to before anything reads it.
        let room = |(dtype, shape): &_| Ok(unsafe { backend.alloc_uninit(shape, *dtype) }?);
        tensors.iter().map(room).collect()
    }
}

impl Runner for Replayer {
    fn run(&mut self, inputs: &[Tensor], step: Step, damage: &mut Damage) -> Result<Vec<Storage>> {
        let ordinal = runtime::ordinal(&self.device);
        runtime::report_fault(ordinal)?;
        // If the capture fails, the stage is left cold.
        self.stage = match std::mem::replace(&mut self.stage, Stage::Cold) {
            Stage::Warm(inputs, outputs) => self.capture(&inputs, &outputs, step, damage)?,
            other => other,
        };
        let Stage::Captured(graph, buffers) = &self.stage else {
            return self.warm_up(inputs, step, damage);
        };
        let _no_capture = runtime::outside_capture(OP, ordinal)?;
        // Whatever can run out of memory comes before the launch.
        let room = self.room_for(&signature(&buffers.outputs))?;
        assign(&buffers.inputs, inputs)?;
        graph.launch()?;
        let filled = |(mut room, buffer): (CudaStorage, &Tensor)| {
            copy_into(Target::Cuda(&mut room), buffer).map(|()| Storage::Cuda(room))
        };
        let values: Result<_> = room.into_iter().zip(&buffers.outputs).map(filled).collect();
        values.inspect_err(|_| *damage = Some(OUTPUTS_LOST))
    }

    fn is_captured(&self) -> bool {
        matches!(self.stage, Stage::Captured(..))
    }
}

/// `slice_set` for every dtype, layout and rank. The targets are buffers that no source shares.
fn assign(targets: &[Tensor], sources: &[Tensor]) -> Result<()> {
    let mut pairs = targets.iter().zip(sources);
    pairs
        .try_for_each(|(target, source)| dispatch::edit(OP, target, |room| copy_into(room, source)))
}

fn copy_into(target: Target, source: &Tensor) -> Result<()> {
    let (storage, layout) = source.storage_and_layout();
    let storage = gpu::as_cuda(&storage)?;
    with_element!(storage.dtype(), OP, T => {
        let values = gpu::contiguous::<T>(storage, layout)?;
        let mut target = target.gpu_values::<T>(&Layout::contiguous(source.shape()))?;
        if !target.is_empty() {
            let stream = storage.device.cuda_stream();
            stream.memcpy_dtod(&values.view(), &mut target).during("cuMemcpyDtoDAsync")?;
        }
        Ok(())
    })
}
