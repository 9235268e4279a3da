//! Stream capture and replay.

use std::ptr;

use candle_core::CudaDevice;
use cudarc::driver::result;
use cudarc::driver::sys::{self, CUdeviceptr};

use super::alloc::with_trimming;
use super::candle_state::LiveGraph;
use super::recording::{MAX_GENERATORS, Notes, RECORDING, Recording, slot};
use super::{COPY_KERNELS, Grid, Scratch, ordinal};
use crate::error::{During, Error, Result};
use crate::runtime::Position;
use crate::runtime::gate::Capturing;

const OP: &str = "Graph::run";

/// Why a capture failed. None of its work has run.
pub(crate) struct CaptureError {
    pub cause: Error,
    /// Whether the host may now hold what takes that work for done, such as a tensor that it made.
    pub left_traces: bool,
}

impl CaptureError {
    fn clean(cause: Error) -> Self {
        Self {
            cause,
            left_traces: false,
        }
    }

    fn with_traces(cause: Error) -> Self {
        Self {
            cause,
            left_traces: true,
        }
    }
}

/// An executable graph.
pub(crate) struct Captured {
    device: CudaDevice,
    executable: sys::CUgraphExec,
    slots: Scratch,
    notes: Notes,
    _live: LiveGraph,
}

impl Captured {
    /// Captures what `work` queues on `device`, without running it. It is called twice, and must
    /// queue the same both times.
    ///
    /// # Safety
    /// No other thread may use the stream meanwhile, and all memory that the work uses but does
    /// not allocate must outlive the last launch.
    pub(crate) unsafe fn record(
        device: &CudaDevice,
        mut work: impl FnMut() -> Result<()>,
    ) -> Result<Self, CaptureError> {
        let live = LiveGraph::on(device);
        let slots = Scratch::zeroed(device, MAX_GENERATORS * size_of::<Position>())
            .map_err(CaptureError::clean)?;
        let (_, first) = record_once(device, slots.address(), &mut work)?;
        let (graph, notes) = record_once(device, slots.address(), &mut work)
            .map_err(|error| CaptureError::with_traces(error.cause))?;
        if notes.outline != first.outline {
            let reason = "the step queued other work in a second capture than in its first, so a replay \
                would be wrong: it counts on the host, as candle's AdamW and a growing cache do. Use \
                this crate's AdamW and DecodeCache, and pass what changes as an input";
            return Err(CaptureError::with_traces(Error::argument(OP, reason)));
        }

        let instantiate = || {
            let mut executable = ptr::null_mut();
            // SAFETY: the graph is live, and the result is a live local.
            unsafe { sys::cuGraphInstantiateWithFlags(&mut executable, graph.0, 0) }.result()?;
            Ok(executable)
        };
        let executable = with_trimming(&device.cuda_stream(), instantiate)
            .and_then(|outcome| outcome.during("cuGraphInstantiate"))
            .map_err(CaptureError::clean)?;
        Ok(Self {
            device: device.clone(),
            executable,
            slots,
            notes,
            _live: live,
        })
    }

    /// If this fails, it has drawn nothing.
    pub(crate) fn launch(&self) -> Result<()> {
        let Notes {
            needs,
            preparations,
            ..
        } = &self.notes;
        preparations.iter().try_for_each(|each| each.prepare())?;
        let starts = Vec::from_iter(needs.iter().map(|(from, blocks)| from.reserve(*blocks)));
        self.launch_from(&starts).inspect_err(|_| {
            for ((sequence, blocks), &start) in needs.iter().zip(&starts) {
                sequence.give_back(start, *blocks);
            }
        })
    }

    fn launch_from(&self, starts: &[Position]) -> Result<()> {
        for (index, Position { seed, offset }) in starts.iter().enumerate() {
            // A kernel writes the slot in stream order, without making the host wait.
            COPY_KERNELS
                .kernel(&self.device, "set_pair")?
                .arg(&slot(self.slots.address(), index))
                .arg(seed)
                .arg(offset)
                .launch(Grid::new(1, 1))?;
        }
        super::bind(&self.device)?;
        let stream = self.device.cuda_stream();
        // SAFETY: the executable is live, and the caller of `record` keeps its memory alive.
        let launch = || unsafe { result::graph::launch(self.executable, stream.cu_stream()) };
        // The graph's temporaries are outside the pool, and cannot use its cache.
        with_trimming(&stream, launch)?.during("cuGraphLaunch")
    }
}

fn record_once(
    device: &CudaDevice,
    slots: CUdeviceptr,
    work: impl FnOnce() -> Result<()>,
) -> Result<(RawGraph, Notes), CaptureError> {
    let capture = Capture::begin(device, slots).map_err(CaptureError::clean)?;
    let outcome = work();
    // A destructor that failed during the capture left its error here.
    let swallowed = device.cuda_stream().context().check_err();
    let mut notes = RECORDING.take().map(|done| done.notes).unwrap_or_default();
    let refusal = capture.capturing.refusal();
    let inspected = capture.end().and_then(|graph| {
        // SAFETY: we own the graph, and its capture has just ended.
        let kept = unsafe { notes.outline.add_graph(graph.0) }?;
        swallowed.during("a destructor")?;
        let reason = "the step keeps a tensor that it made, as a growing cache does; return it, \
            or copy it into an older one with `slice_set` or `Var::set`";
        match kept {
            0 => Ok(graph),
            _ => Err(Error::argument(OP, reason)),
        }
    });
    // After a refusal the step went on, as if the call had worked.
    refusal.map_err(CaptureError::with_traces)?;
    match (outcome, inspected) {
        (Ok(()), Ok(graph)) => Ok((graph, notes)),
        (Err(cause), Ok(_)) if !is_invalid_value(&cause) => Err(CaptureError::clean(cause)),
        (Err(cause), _) | (_, Err(cause)) => Err(CaptureError::with_traces(explain(cause))),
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

/// What the driver says to the free of an older tensor. cudarc reports it from whichever call comes next.
fn is_invalid_value(error: &Error) -> bool {
    const CODE: i32 = sys::CUresult::CUDA_ERROR_INVALID_VALUE as i32;
    matches!(
        error,
        Error::Library {
            library: "CUDA driver",
            code: CODE,
            ..
        }
    )
}

fn explain(error: Error) -> Error {
    let hint = "most likely the closure dropped a tensor that was made before this run";
    match is_invalid_value(&error) {
        true => Error::argument(OP, format!("{error}; {hint}")),
        false => error,
    }
}

/// A capture in progress. Dropping it, as a panic does, ends it.
struct Capture<'a> {
    /// `None` once it has ended.
    device: Option<&'a CudaDevice>,
    capturing: Capturing,
}

impl<'a> Capture<'a> {
    fn begin(device: &'a CudaDevice, slots: CUdeviceptr) -> Result<Self> {
        let capturing = Capturing::new(OP, ordinal(device))?;
        // In the global mode, threads that work on other GPUs would break the capture.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        device
            .cuda_stream()
            .begin_capture(mode)
            .during("cuStreamBeginCapture")?;
        RECORDING.set(Some(Recording {
            device: device.clone(),
            slots,
            notes: Notes::default(),
        }));
        Ok(Self {
            device: Some(device),
            capturing,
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
