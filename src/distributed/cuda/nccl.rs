//! The few functions of NCCL that we call, loaded at run time.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, OnceLock};
use std::time::Instant;
use std::{mem, ptr};

use candle_core::DType;
use cudarc::driver::CudaStream;
use cudarc::driver::sys::{CUdeviceptr, CUstream};
use libloading::Library;
use parking_lot::Mutex;

use super::message::{ID_BYTES, UniqueId};
use super::poller::back_off;
use super::worker::Shared;
use crate::distributed::Reduction;
use crate::distributed::collective::Collective;
use crate::env::{Environment, Process};
use crate::error::{Error, Result};

const LIBRARY: &str = "libnccl.so.2";
const UINT8: c_int = 1;
/// `ncclInProgress`, which any call on a communicator may give under `NCCL_COMM_BLOCKING=0`.
const IN_PROGRESS: Status = 7;

type Handle = *mut c_void;
type Buffer = *mut c_void;
/// Not an enum, because a newer library may return a code that we do not know.
type Status = c_int;

#[repr(C)]
struct RawId(UniqueId);

/// Declares the table of functions, with the signatures of `nccl.h`.
macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)+) => {
        #[expect(non_snake_case)]
        pub(super) struct Nccl {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)+
            _library: Library,
        }

        impl Nccl {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: NCCL's initialisers have no preconditions, the signatures are those of
                // its header, and the table keeps the library loaded.
                unsafe {
                    let library = Library::new(LIBRARY)?;
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)+
                        _library: library,
                    })
                }
            }
        }
    };
}

functions! {
    ncclGetErrorString(Status) -> *const c_char;
    ncclGetLastError(Handle) -> *const c_char;
    ncclGetVersion(*mut c_int) -> Status;
    ncclGetUniqueId(*mut RawId) -> Status;
    ncclCommInitRank(*mut Handle, c_int, RawId, c_int) -> Status;
    ncclCommGetAsyncError(Handle, *mut Status) -> Status;
    ncclCommAbort(Handle) -> Status;
    ncclCommDestroy(Handle) -> Status;
    ncclAllReduce(Buffer, Buffer, usize, c_int, c_int, Handle, CUstream) -> Status;
    ncclReduceScatter(Buffer, Buffer, usize, c_int, c_int, Handle, CUstream) -> Status;
    ncclBroadcast(Buffer, Buffer, usize, c_int, c_int, Handle, CUstream) -> Status;
    ncclAllGather(Buffer, Buffer, usize, c_int, Handle, CUstream) -> Status;
    ncclSend(Buffer, usize, c_int, c_int, Handle, CUstream) -> Status;
    ncclRecv(Buffer, usize, c_int, c_int, Handle, CUstream) -> Status;
    ncclGroupStart() -> Status;
    ncclGroupEnd() -> Status;
}

/// Calls a function of the table, and names it in the error.
macro_rules! call {
    ($nccl:expr, $name:ident($($argument:expr),*)) => {
        $nccl.check(stringify!($name), ($nccl.$name)($($argument),*))
    };
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Done,
    UnderWay,
}

impl Nccl {
    pub(super) fn get() -> Result<&'static Self> {
        static NCCL: OnceLock<Result<Nccl, libloading::Error>> = OnceLock::new();
        NCCL.get_or_init(Self::load).as_ref().map_err(|cause| {
            let reason = format!(
                "several ranks need NCCL 2.13 or later; install it, or put the folder of \
                 {LIBRARY} on LD_LIBRARY_PATH ({cause})"
            );
            Error::unsupported("Communicator", reason)
        })
    }

    pub(super) fn unique_id(&self) -> Result<UniqueId> {
        let mut id = RawId([0; ID_BYTES]);
        // SAFETY: the result is a live local.
        unsafe { call!(self, ncclGetUniqueId(&mut id)) }?;
        Ok(id.0)
    }

    /// To be called for each rank before it joins. Refuses a second one in this process, if this
    /// version of NCCL cannot serve it.
    pub(super) fn admit(&self, id: UniqueId) -> Result<()> {
        static JOINED: Mutex<Vec<UniqueId>> = Mutex::new(Vec::new());
        let mut joined = JOINED.lock();
        if !joined.contains(&id) {
            joined.push(id);
            return Ok(());
        }
        let mut version = 0;
        // SAFETY: the result is a live local.
        unsafe { call!(self, ncclGetVersion(&mut version)) }?;
        ensure_serves_threads(version, &Process)
    }

    /// Blocks until every rank has called it. The rank's GPU is that of the current context.
    pub(super) fn join(
        &'static self,
        id: UniqueId,
        rank: usize,
        world_size: usize,
        shared: Arc<Shared>,
    ) -> Result<Comm> {
        let mut comm = Comm {
            nccl: self,
            handle: ptr::null_mut(),
            world_size,
            shared,
        };
        let (rank, size) = (rank as c_int, world_size as c_int);
        // SAFETY: the result is a live local. A failure leaves it null, or for `drop` to abort.
        let progress = unsafe {
            call!(
                self,
                ncclCommInitRank(&mut comm.handle, size, RawId(id), rank)
            )
        }?;
        comm.complete("ncclCommInitRank", progress)?;
        Ok(comm)
    }

    fn check(&self, call: &'static str, code: Status) -> Result<Progress> {
        match code {
            0 => return Ok(Progress::Done),
            IN_PROGRESS => return Ok(Progress::UnderWay),
            _ => {}
        }
        // SAFETY: each returns a string in static memory, and the second ignores its argument.
        let texts = unsafe {
            [
                (self.ncclGetErrorString)(code),
                (self.ncclGetLastError)(ptr::null_mut()),
            ]
            .map(|text| CStr::from_ptr(text).to_string_lossy().into_owned())
        };
        let message = match texts[1].trim() {
            "" => texts[0].clone(),
            warning => format!("{}; its last warning was: {warning}", texts[0]),
        };
        Err(Error::Library {
            library: "NCCL",
            call,
            code,
            message,
        })
    }
}

/// Before 2.23.4, NCCL writes straight into the buffers of a rank in the same process. The memory of
/// a pool, which tensors have, is closed to other GPUs.
fn ensure_serves_threads(version: c_int, env: &impl Environment) -> Result<()> {
    let is_on = |name| env.raw(name).is_some_and(|value| value.trim() == "1");
    if version >= 22304 || is_on("NCCL_P2P_DIRECT_DISABLE") || is_on("NCCL_P2P_DISABLE") {
        return Ok(());
    }
    let reason = format!(
        "ranks in one process need NCCL 2.23.4 or later, but this is {}.{}.{}; update it, set \
         NCCL_P2P_DIRECT_DISABLE=1, or start a process for each GPU",
        version / 10000,
        version / 100 % 100,
        version % 100
    );
    Err(Error::unsupported("Communicator", reason))
}

/// A collective on `len` contiguous input values.
#[derive(Clone, Copy, Debug)]
pub(super) struct Call {
    pub(super) collective: Collective,
    pub(super) input: CUdeviceptr,
    pub(super) output: CUdeviceptr,
    pub(super) len: usize,
    pub(super) dtype: DType,
}

/// An `ncclComm_t`. It is not `Send`, so one thread makes all its calls. Dropping it aborts it,
/// which ends its kernels without waiting for other ranks.
pub(super) struct Comm {
    nccl: &'static Nccl,
    handle: Handle,
    world_size: usize,
    shared: Arc<Shared>,
}

impl Comm {
    /// # Safety
    /// Both buffers must be on this rank's GPU, have the sizes that the collective needs, and be
    /// freed no earlier than in the order of `stream`.
    pub(super) unsafe fn enqueue(&self, call: Call, stream: &CudaStream) -> Result<()> {
        let (nccl, comm, stream) = (self.nccl, self.handle, stream.cu_stream());
        let (input, output) = (call.input as Buffer, call.output as Buffer);
        // What only moves values moves bytes, so it takes dtypes that NCCL lacks.
        let bytes = call.len * call.dtype.size_in_bytes();
        // SAFETY: the communicator is live, and the caller vouches for the buffers.
        let progress = unsafe {
            match call.collective {
                Collective::AllReduce(reduction) => {
                    let (dtype, op) = codes(call, reduction)?;
                    call!(
                        nccl,
                        ncclAllReduce(input, output, call.len, dtype, op, comm, stream)
                    )
                }
                Collective::ReduceScatter(reduction) => {
                    let ((dtype, op), part) = (codes(call, reduction)?, call.len / self.world_size);
                    call!(
                        nccl,
                        ncclReduceScatter(input, output, part, dtype, op, comm, stream)
                    )
                }
                Collective::Broadcast { root } => {
                    call!(
                        nccl,
                        ncclBroadcast(input, output, bytes, UINT8, root as c_int, comm, stream)
                    )
                }
                Collective::AllGather => call!(
                    nccl,
                    ncclAllGather(input, output, bytes, UINT8, comm, stream)
                ),
                // Only recent versions have a function for it.
                Collective::AllToAll => {
                    let part = bytes / self.world_size;
                    call!(nccl, ncclGroupStart())?;
                    let queued = (0..self.world_size).try_for_each(|peer| {
                        let [from, to] =
                            [input, output].map(|at| at.wrapping_byte_add(peer * part));
                        call!(
                            nccl,
                            ncclSend(from, part, UINT8, peer as c_int, comm, stream)
                        )?;
                        call!(nccl, ncclRecv(to, part, UINT8, peer as c_int, comm, stream))
                            .map(drop)
                    });
                    queued.and(call!(nccl, ncclGroupEnd()))
                }
            }
        }?;
        self.complete(call.collective.name(), progress)
    }

    /// Until a call is done, its work is not on the stream, and no other call may be made.
    fn complete(&self, call: &'static str, mut progress: Progress) -> Result<()> {
        let start = Instant::now();
        while progress == Progress::UnderWay {
            self.shared.check()?;
            back_off(start);
            progress = self.state(call)?;
        }
        Ok(())
    }

    /// What NCCL's own threads have met, such as a broken connection.
    pub(super) fn check_health(&self) -> Result<()> {
        self.state("a collective").map(drop)
    }

    fn state(&self, call: &'static str) -> Result<Progress> {
        let mut status = 0;
        // SAFETY: the communicator is live, and so is the result.
        unsafe { call!(self.nccl, ncclCommGetAsyncError(self.handle, &mut status)) }?;
        self.nccl.check(call, status)
    }

    /// Unlike an abort, this lets data that has left the GPU reach the other ranks.
    pub(super) fn destroy(mut self) {
        let handle = mem::replace(&mut self.handle, ptr::null_mut());
        // SAFETY: the communicator is live, and is not used again.
        unsafe { (self.nccl.ncclCommDestroy)(handle) };
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: the communicator is live, and is not used again.
            unsafe { (self.nccl.ncclCommAbort)(self.handle) };
        }
    }
}

/// The `ncclDataType_t` and the `ncclRedOp_t`.
fn codes(call: Call, reduction: Reduction) -> Result<(c_int, c_int)> {
    let dtype = match call.dtype {
        DType::U8 => UINT8,
        DType::I32 => 2,
        DType::U32 => 3,
        DType::I64 => 4,
        DType::F16 => 6,
        DType::F32 => 7,
        DType::F64 => 8,
        DType::BF16 => 9,
        other => {
            return Err(Error::unsupported(
                call.collective.name(),
                format!("cannot reduce {other:?}"),
            ));
        }
    };
    let op = match reduction {
        Reduction::Sum => 0,
        Reduction::Max => 2,
        Reduction::Min => 3,
        Reduction::Mean => 4,
    };
    Ok((dtype, op))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_need_a_version_that_leaves_their_buffers_alone() {
        let serves = |version, env: &[(&str, &str)]| ensure_serves_threads(version, &env);
        assert!(serves(22304, &[]).is_ok());
        assert!(serves(21304, &[("NCCL_P2P_DIRECT_DISABLE", "1")]).is_ok());
        let refusal = serves(22203, &[("NCCL_P2P_DIRECT_DISABLE", "0")]).unwrap_err();
        assert!(refusal.to_string().contains("this is 2.22.3"), "{refusal}");
    }
}
