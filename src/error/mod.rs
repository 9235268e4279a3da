//! The crate's error, and its round trip through candle's.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(not(feature = "cuda"))]
mod cuda {
    pub(super) fn typed(_: &(dyn std::error::Error + 'static)) -> Option<super::Error> {
        None
    }
}
mod unavailable;

use std::fmt;
use std::path::PathBuf;

use candle_core::{DType, DeviceLocation};

#[cfg(feature = "cuda")]
pub(crate) use cuda::During;
pub use unavailable::Unavailable;

/// The result of whatever can fail without computing a tensor.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
///
/// `?` converts between this and [`candle_core::Error`] in both directions, and the variant
/// survives the round trip:
///
/// ```
/// use candle_accelerator::{self as accel, Error, candle_core::DType};
///
/// let error = accel::zeros((1 << 40, 1 << 40), DType::F32).unwrap_err();
/// assert!(matches!(Error::from(error), Error::TooLarge { .. }));
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// CUDA, or one GPU, cannot be used.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),

    /// A device was misspelt, does not exist, or is of the wrong kind.
    #[error("invalid device {input:?}: {reason}")]
    InvalidDevice {
        /// The device as it was given.
        input: String,
        /// What is wrong with it.
        reason: String,
    },

    /// An environment variable is missing or has an unusable value.
    #[error("environment variable {name} {reason}")]
    EnvironmentVariable {
        /// The variable.
        name: String,
        /// What is wrong with it.
        reason: String,
    },

    /// This process's local rank has no GPU of its own.
    #[error(
        "local rank {rank} has no device: {num_devices} of type {device_type} are visible; \
         start fewer processes on this machine, or show more GPUs in CUDA_VISIBLE_DEVICES"
    )]
    LocalRankOutOfRange {
        /// The local rank.
        rank: usize,
        /// How many devices are visible.
        num_devices: usize,
        /// Always `"cuda"`.
        device_type: &'static str,
    },

    /// An argument has a value that makes no sense.
    #[error("{op}: {reason}")]
    InvalidArgument {
        /// The call that refused it.
        op: &'static str,
        /// What is wrong with it.
        reason: String,
    },

    /// The request makes sense, but this device, dtype or machine cannot serve it.
    #[error("{op}: {reason}")]
    Unsupported {
        /// The call that refused it.
        op: &'static str,
        /// What is missing.
        reason: String,
    },

    /// A tensor's size in bytes overflows.
    #[error("a {dtype:?} tensor of shape {dims:?} is too large: its size in bytes overflows")]
    TooLarge {
        /// The shape asked for.
        dims: Vec<usize>,
        /// The dtype asked for.
        dtype: DType,
    },

    /// An allocation failed, even after the cache was emptied. A smaller one may work.
    #[error(
        "out of memory on {}: asked for {}{}",
        Location(*.device),
        Bytes(*.requested),
        OutOfMemoryDetail([*.allocated, *.reserved, *.free, *.limit])
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// Where it failed.
        device: DeviceLocation,
        /// The bytes asked for.
        requested: usize,
        /// The bytes that live tensors hold, where the device can tell.
        allocated: Option<usize>,
        /// The bytes that the pool holds, where the device can tell.
        reserved: Option<usize>,
        /// The bytes that the driver has left, where the device can tell.
        free: Option<usize>,
        /// The limit from [`set_memory_limit`](crate::cuda::set_memory_limit), if any.
        limit: Option<usize>,
    },

    /// A call that a graph cannot hold was made during a capture.
    #[error("{op} cannot be captured in a graph: call it outside the closure")]
    Capturing {
        /// The call.
        op: &'static str,
    },

    /// A call to the driver, NVML, cuBLASLt or NCCL failed.
    #[error("{library}: {call} failed: {message} (code {code})")]
    Library {
        /// The library, such as `"CUDA driver"`.
        library: &'static str,
        /// What it was asked to do.
        call: &'static str,
        /// Its status code.
        code: i32,
        /// Its name for that code.
        message: String,
    },

    /// A kernel faulted. The driver refuses all further work in this process.
    #[error(
        "the GPU faulted ({message}, seen in {call}) and CUDA cannot recover: \
         the process must restart; run it under compute-sanitizer to find the kernel"
    )]
    Fault {
        /// The call that saw the fault. An earlier one may have caused it.
        call: &'static str,
        /// The driver's name for the fault.
        message: String,
    },

    /// Stored bytes are truncated, altered, or of a newer format.
    #[error("invalid {what}: {reason}")]
    InvalidData {
        /// What was being read.
        what: String,
        /// What is wrong with it.
        reason: String,
    },

    /// A file could not be read or written.
    #[error("{}: {cause}", .path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// The system's error.
        #[source]
        cause: std::io::Error,
    },

    /// The ranks of a job could not meet, or do not agree.
    #[error("distributed: {reason}")]
    Distributed {
        /// What went wrong.
        reason: String,
    },

    /// Another variant, to which a context or a path was added. [`root`](Self::root) gives that one.
    #[error("{context}: {cause}")]
    #[non_exhaustive]
    Context {
        /// What was added.
        context: String,
        /// The error itself.
        cause: Box<Self>,
    },

    /// One of candle's own errors.
    #[error(transparent)]
    Candle(Box<candle_core::Error>),
}

impl Error {
    /// The error without any [`Context`](Self::Context) around it.
    pub fn root(&self) -> &Self {
        match self {
            Self::Context { cause, .. } => cause.root(),
            _ => self,
        }
    }

    /// Whether an allocation failed, be it ours or candle's.
    pub fn is_out_of_memory(&self) -> bool {
        match self.root() {
            Self::OutOfMemory { .. } => true,
            Self::Library { message, .. } => {
                message.ends_with("_OUT_OF_MEMORY") || message.ends_with("_ALLOC_FAILED")
            }
            _ => false,
        }
    }

    pub(crate) fn context(self, context: impl fmt::Display) -> Self {
        let (context, cause) = (context.to_string(), Box::new(self));
        Self::Context { context, cause }
    }

    pub(crate) fn argument(op: &'static str, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self::InvalidArgument { op, reason }
    }

    pub(crate) fn unsupported(op: &'static str, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self::Unsupported { op, reason }
    }

    pub(crate) fn variable(name: &str, reason: impl Into<String>) -> Self {
        let (name, reason) = (name.to_owned(), reason.into());
        Self::EnvironmentVariable { name, reason }
    }

    pub(crate) fn data(what: impl Into<String>, reason: impl fmt::Display) -> Self {
        let (what, reason) = (what.into(), reason.to_string());
        Self::InvalidData { what, reason }
    }

    pub(crate) fn io(path: impl Into<PathBuf>, cause: std::io::Error) -> Self {
        let path = path.into();
        Self::Io { path, cause }
    }

    pub(crate) fn host_out_of_memory(requested: usize) -> Self {
        Self::OutOfMemory {
            device: DeviceLocation::Cpu,
            requested,
            allocated: None,
            reserved: None,
            free: None,
            limit: None,
        }
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(inner) => *inner,
            // The only variant that keeps a foreign error's type and prints it unchanged.
            ours => Self::Cuda(Box::new(ours)).bt(),
        }
    }
}

impl From<candle_core::Error> for Error {
    fn from(mut error: candle_core::Error) -> Self {
        recover(&mut error).unwrap_or_else(|| Self::Candle(Box::new(error)))
    }
}

/// Takes a typed error out of `error`, with the contexts and paths that candle has wrapped it in.
fn recover(error: &mut (dyn std::error::Error + Send + Sync + 'static)) -> Option<Error> {
    use candle_core::Error::{Context, Cuda, WithBacktrace, WithPath, WrappedContext};
    if let Some(ours) = error.downcast_mut() {
        // `error` is dropped, so what takes its place is never seen.
        return Some(std::mem::replace(ours, Error::Capturing { op: "" }));
    }
    match error.downcast_mut() {
        Some(Cuda(cause)) => recover(&mut **cause),
        Some(WithBacktrace { inner, .. }) => recover(&mut **inner),
        Some(Context { inner, context }) => Some(recover(&mut **inner)?.context(context)),
        Some(WithPath { inner, path }) => Some(recover(&mut **inner)?.context(path.display())),
        Some(WrappedContext { wrapped, context }) => {
            Some(recover(&mut **wrapped)?.context(context))
        }
        Some(_) => None,
        None => cuda::typed(error),
    }
}

/// Prints a device as users write it: `cpu`, `cuda:1`.
pub(crate) struct Location(pub DeviceLocation);

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            DeviceLocation::Cpu => f.write_str("cpu"),
            DeviceLocation::Cuda { gpu_id } => write!(f, "cuda:{gpu_id}"),
            DeviceLocation::Metal { gpu_id } => write!(f, "metal:{gpu_id}"),
        }
    }
}

/// Prints a size in bytes, KiB, MiB or GiB.
pub(crate) struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 as f64 / f64::from(1 << 20) {
            _ if (1..1 << 10).contains(&self.0) => write!(f, "{} B", self.0),
            mib @ ..1.0 if self.0 > 0 => write!(f, "{:.2} KiB", mib * 1024.0),
            mib @ ..1024.0 => write!(f, "{mib:.2} MiB"),
            mib => write!(f, "{:.2} GiB", mib / 1024.0),
        }
    }
}

struct OutOfMemoryDetail([Option<usize>; 4]);

impl fmt::Display for OutOfMemoryDetail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let labels = ["allocated", "reserved", "free", "allowed by the limit"];
        for (bytes, label) in self.0.iter().zip(labels) {
            if let Some(bytes) = bytes {
                write!(f, ", {} {label}", Bytes(*bytes))?;
            }
        }
        f.write_str("; drop some tensors or ask for less")
    }
}
