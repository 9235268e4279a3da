//! Uploads on a side stream, through a few reused buffers of pinned memory.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::{CudaEvent, CudaSlice, CudaStream, DevicePtr, result, sys};

use crate::dispatch::Element;
use crate::dispatch::simd;
use crate::error::{During, Result};
use crate::runtime::{self, PerGpu};

/// A larger upload goes in pieces, so the host fills one buffer while the GPU reads another.
const BUFFER_BYTES: usize = 4 << 20;
const MAX_BUFFERS: usize = 16;

static UPLOADERS: PerGpu<Uploader> = PerGpu::new();

pub(super) struct Uploader {
    stream: Arc<CudaStream>,
    /// The buffers that no thread is filling, least recently used first.
    buffers: Mutex<VecDeque<Buffer>>,
}

/// It lives as long as the process, because freeing pinned memory stalls the GPU.
struct Buffer {
    memory: *mut c_void,
    /// Follows the last copy out of the buffer.
    read: CudaEvent,
}

// SAFETY: the memory is the buffer's alone, and any thread may write pinned memory.
unsafe impl Send for Buffer {}

impl Uploader {
    pub(super) fn of(ordinal: usize) -> Result<&'static Self> {
        UPLOADERS.get_or_try_init(ordinal, || {
            let main = runtime::open(ordinal)?.as_cuda_device()?.cuda_stream();
            let stream = main.context().new_stream().during("cuStreamCreate")?;
            Ok(Self {
                stream,
                buffers: Mutex::default(),
            })
        })
    }

    /// Starts a copy of `values`, which are not needed afterwards. The event follows it.
    pub(super) fn upload<T: Element>(&self, values: &[T]) -> Result<(CudaSlice<T>, CudaEvent)> {
        // Allocating on the main stream would put the copy behind that stream's work.
        let copy = runtime::alloc_on::<T>(&self.stream, values.len())?;
        let start = copy.device_ptr(&self.stream).0;
        let targets = (start..).step_by(BUFFER_BYTES);
        for (piece, target) in values.chunks(BUFFER_BYTES / size_of::<T>()).zip(targets) {
            let mut buffer = self.take_buffer()?;
            let sent = buffer.send(piece, target, &self.stream);
            if sent.is_err() {
                // The event may not cover a copy that was queued.
                let _ = self.stream.synchronize();
            }
            self.buffers().push_back(buffer);
            sent?;
        }
        Ok((
            copy,
            self.stream.record_event(None).during("cuEventRecord")?,
        ))
    }

    /// Never waits for another thread, which might itself be waiting for rayon's workers.
    fn take_buffer(&self) -> Result<Buffer> {
        let mut buffers = self.buffers();
        let full = buffers.len() >= MAX_BUFFERS;
        let reusable = buffers.pop_front_if(|oldest| full || oldest.read.is_complete());
        drop(buffers);
        reusable.map_or_else(|| Buffer::new(&self.stream), Ok)
    }

    fn buffers(&self) -> MutexGuard<'_, VecDeque<Buffer>> {
        self.buffers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Buffer {
    fn new(stream: &CudaStream) -> Result<Self> {
        let read = stream.context().new_event(None).during("cuEventCreate")?;
        // SAFETY: making the event made the context current. Only `send` touches the memory.
        let memory = unsafe { result::malloc_host(BUFFER_BYTES, 0) }.during("cuMemHostAlloc")?;
        Ok(Self { memory, read })
    }

    fn send<T: Element>(
        &mut self,
        piece: &[T],
        target: sys::CUdeviceptr,
        stream: &CudaStream,
    ) -> Result<()> {
        assert!(size_of_val(piece) <= BUFFER_BYTES);
        self.read.synchronize().during("cuEventSynchronize")?;
        // SAFETY: the buffer is page-aligned and large enough, and no copy reads it any more.
        let staged = unsafe {
            std::slice::from_raw_parts_mut(self.memory.cast::<MaybeUninit<T>>(), piece.len())
        };
        // One core cannot keep up with the bus.
        simd::for_each_chunk(staged, 1, |start, part| {
            part.write_copy_of_slice(&piece[start..start + part.len()]);
        });
        stream
            .context()
            .bind_to_thread()
            .during("cuCtxSetCurrent")?;
        // SAFETY: the target has room for the piece, and the event guards the buffer until the
        // copy is done.
        unsafe {
            sys::cuMemcpyHtoDAsync_v2(target, self.memory, size_of_val(piece), stream.cu_stream())
        }
        .during("cuMemcpyHtoDAsync")?;
        self.read.record(stream).during("cuEventRecord")
    }
}
