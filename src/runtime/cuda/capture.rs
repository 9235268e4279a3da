//! Stream capture, and draws that stay fresh when it is replayed.
//!
//! A generator's position lives on the host. A captured kernel holds only its distance from the
//! graph's first draw, and the address of a slot. Each replay reserves the graph's whole need from
//! the generator and writes the start into that slot, so it draws what eager code would have.

use std::cell::RefCell;
use std::ptr;
use std::sync::Arc;

use candle_core::CudaDevice;
use candle_core::backend::BackendDevice;
use cudarc::driver::sys::{self, CUdeviceptr};
use cudarc::driver::{DeviceRepr, result};

use super::{COPY_KERNELS, Grid, Scratch, ordinal};
use crate::error::{During, Error, Result};
use crate::runtime::gate::Closed;
use crate::runtime::{Draw, Position, Sequence, Tape};

const OP: &str = "Graph::run";
const MAX_GENERATORS: usize = 1024;

thread_local!(static RECORDING: RefCell<Option<Recording>> = const { RefCell::new(None) });

struct Recording {
    device: CudaDevice,
    slots: CUdeviceptr,
    /// Each slot's generator, and the blocks that one run takes from it.
    needs: Vec<(Arc<dyn Sequence>, u64)>,
    preparations: Vec<Arc<dyn Preparation>>,
}

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Draw {}

/// What the host must do before a replay, such as bringing settings on the device up to date.
pub(crate) trait Preparation {
    fn prepare(&self) -> Result<()>;
}

/// If this thread is capturing, the graph keeps `preparation`. Otherwise it runs now.
pub(crate) fn before_each_replay(preparation: Arc<dyn Preparation>) -> Result<()> {
    RECORDING.with_borrow_mut(|recording| match recording {
        Some(recording) => {
            recording.preparations.push(preparation);
            Ok(())
        }
        None => preparation.prepare(),
    })
}

/// Takes `blocks` from `sequence` for a kernel on `device`: now, or at each replay if this thread
/// is capturing.
pub(crate) fn reserve<S: Sequence + 'static>(
    device: &CudaDevice,
    sequence: &Arc<S>,
    blocks: u64,
) -> Result<Draw> {
    Tape::draw(sequence, blocks, || {
        reserve_afresh(device, sequence, blocks)
    })
}

fn reserve_afresh<S: Sequence + 'static>(
    device: &CudaDevice,
    sequence: &Arc<S>,
    blocks: u64,
) -> Result<Draw> {
    RECORDING.with_borrow_mut(|recording| {
        let Some(Recording {
            device: captured,
            slots,
            needs,
            ..
        }) = recording
        else {
            return Ok(sequence.reserve(blocks).into());
        };
        if !captured.same_device(device) {
            return Err(Error::Capturing {
                op: "a draw on another device",
            });
        }
        let known = needs
            .iter()
            .position(|(other, _)| ptr::addr_eq(&**other, &**sequence));
        let index = known.unwrap_or(needs.len());
        if index == MAX_GENERATORS {
            let reason = format!("a graph may draw from at most {MAX_GENERATORS} generators");
            return Err(Error::unsupported(OP, reason));
        }
        if known.is_none() {
            needs.push((sequence.clone(), 0));
        }
        let offset = needs[index].1;
        needs[index].1 = offset.wrapping_add(blocks);
        Ok(Draw {
            position: Position { seed: 0, offset },
            replay: slot(*slots, index),
        })
    })
}

fn slot(slots: CUdeviceptr, index: usize) -> CUdeviceptr {
    slots + (index * size_of::<Position>()) as u64
}

/// An executable graph.
pub(crate) struct Captured {
    device: CudaDevice,
    executable: sys::CUgraphExec,
    slots: Scratch,
    needs: Vec<(Arc<dyn Sequence>, u64)>,
    preparations: Vec<Arc<dyn Preparation>>,
}

impl Captured {
    /// Captures what `work` queues on `device`, without running it.
    ///
    /// # Safety
    /// No other thread may use the stream meanwhile, and all memory that the work uses but does
    /// not allocate must outlive the last launch.
    pub(crate) unsafe fn record(
        device: &CudaDevice,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let slots = Scratch::zeroed(device, MAX_GENERATORS * size_of::<Position>())?;

        let capture = Capture::begin(device, slots.address())?;
        let outcome = work();
        // A destructor that failed during the capture left its error here.
        let swallowed = device.cuda_stream().context().check_err();
        let (needs, preparations) = RECORDING.take().map_or_else(Default::default, |recording| {
            (recording.needs, recording.preparations)
        });
        let refusal = capture.closed.refusal();
        let graph = capture.end();
        refusal?;
        outcome
            .and(swallowed.during("a destructor"))
            .map_err(explain)?;
        let graph = graph?;

        let mut executable = ptr::null_mut();
        // Without this flag, a tensor that escaped the closure would fail the second launch.
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        // SAFETY: the graph is live, and the result is a live local.
        unsafe { sys::cuGraphInstantiateWithFlags(&mut executable, graph.0, flags.0.into()) }
            .during("cuGraphInstantiate")?;
        Ok(Self {
            device: device.clone(),
            executable,
            slots,
            needs,
            preparations,
        })
    }

    pub(crate) fn launch(&mut self) -> Result<()> {
        for preparation in &self.preparations {
            preparation.prepare()?;
        }
        for (index, (sequence, blocks)) in self.needs.iter().enumerate() {
            let Position { seed, offset } = sequence.reserve(*blocks);
            // A kernel writes the slot in stream order, without making the host wait.
            COPY_KERNELS
                .kernel(&self.device, "set_pair")?
                .arg(&slot(self.slots.address(), index))
                .arg(&seed)
                .arg(&offset)
                .launch(Grid::new(1, 1))?;
        }
        let stream = self.device.cuda_stream();
        stream
            .context()
            .bind_to_thread()
            .during("cuCtxSetCurrent")?;
        // SAFETY: the executable is live, and the caller of `record` keeps its memory alive.
        unsafe { result::graph::launch(self.executable, stream.cu_stream()) }
            .during("cuGraphLaunch")
    }
}

impl Drop for Captured {
    fn drop(&mut self) {
        let stream = self.device.cuda_stream();
        let bound = stream.context().bind_to_thread();
        // SAFETY: we own the executable. The driver lets a launch in flight finish first.
        let destroyed = unsafe { result::graph::exec_destroy(self.executable) };
        stream.context().record_err(bound.and(destroyed));
    }
}

/// cudarc reports a destructor's failure from whichever call comes next.
fn explain(error: Error) -> Error {
    const INVALID_VALUE: i32 = sys::CUresult::CUDA_ERROR_INVALID_VALUE as i32;
    match error {
        Error::Library {
            library: "CUDA driver",
            code: INVALID_VALUE,
            ..
        } => {
            let hint = "most likely the closure dropped a tensor that was made before this run";
            Error::argument(OP, format!("{error}; {hint}"))
        }
        other => other,
    }
}

/// A capture in progress. Dropping it, as a panic does, ends it.
struct Capture<'a> {
    /// `None` once it has ended.
    device: Option<&'a CudaDevice>,
    closed: Closed,
}

impl<'a> Capture<'a> {
    fn begin(device: &'a CudaDevice, slots: CUdeviceptr) -> Result<Self> {
        let closed = Closed::new(OP, ordinal(device))?;
        // In the global mode, threads that work on other GPUs would break the capture.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        device
            .cuda_stream()
            .begin_capture(mode)
            .during("cuStreamBeginCapture")?;
        RECORDING.set(Some(Recording {
            device: device.clone(),
            slots,
            needs: Vec::new(),
            preparations: Vec::new(),
        }));
        Ok(Self {
            device: Some(device),
            closed,
        })
    }

    fn end(mut self) -> Result<RawGraph> {
        self.device
            .take()
            .map_or(Err(Error::Capturing { op: OP }), end_capture)
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        RECORDING.set(None);
        drop(self.device.take().map(end_capture));
    }
}

/// Unlike cudarc's, this ends the capture whatever has failed before.
fn end_capture(device: &CudaDevice) -> Result<RawGraph> {
    let stream = device.cuda_stream();
    let _ = stream.context().check_err();
    let _ = stream.context().bind_to_thread();
    // SAFETY: the stream is live, and this thread began the capture.
    let graph = unsafe { result::stream::end_capture(stream.cu_stream()) };
    graph.map(RawGraph).during("cuStreamEndCapture")
}

struct RawGraph(sys::CUgraph);

impl Drop for RawGraph {
    fn drop(&mut self) {
        // SAFETY: we own the graph, and an executable does not need the graph that it came from.
        let _ = unsafe { result::graph::destroy(self.0) };
    }
}
