//! What GPUs the machine has. It works in every build, and creates no CUDA context.
//!
//! ```
//! let platform = candle_accelerator::platform::current();
//! for ordinal in 0..platform.device_count() {
//!     println!("{}: capability {}", platform.name(ordinal)?, platform.capability(ordinal)?);
//! }
//! let bf16 = platform.has_capability((8, 0), 0);
//! assert_eq!(bf16, platform.has_capability(80, 0));
//! # Ok::<(), candle_accelerator::Error>(())
//! ```
//!
//! GPUs are named by CUDA ordinal, so `i` here is `cuda:i` everywhere else. Each question goes to
//! NVML, and to the driver if NVML is missing or refuses it. Starting the driver fixes
//! `CUDA_VISIBLE_DEVICES` and bars forked children from CUDA, so the ordinals are worked out without
//! it wherever that is certain: without MIG, when all GPUs are of one model, `CUDA_DEVICE_ORDER` is
//! `PCI_BUS_ID`, or the list holds UUIDs.
//!
//! Whether this program can *use* the GPUs is a question for [`crate::cuda::availability`].

mod availability;
mod build;
mod driver;
mod fork;
mod numbering;
mod nvml;
#[cfg(feature = "cuda")]
pub(crate) mod quantized;
mod source;
#[cfg(test)]
mod tests;
mod version;
mod visible;
mod warnings;

use std::fmt;
use std::sync::OnceLock;

use crate::env::{Environment, Process};
use crate::error::{Error, Result};
use source::{Driver, Gpus, Nvml};

pub(crate) use availability::{
    availability, dtype_availability, gpu_availability, machine_code_availability, usable_count,
};
pub(crate) use build::Build;
pub(crate) use driver::DRIVER_LIBRARY;
pub(crate) use fork::ensure_not_forked;
pub(crate) use nvml::NVML_LIBRARY;
pub use source::MemoryInfo;
pub use version::{Capability, Version};
pub use visible::DEVICE_CONTROL_ENV_VAR;

/// The kind of device that the platform describes, as in `cuda:0`.
pub const DEVICE_TYPE: &str = "cuda";

/// This machine. The first call starts NVML, if it is there.
pub fn current() -> &'static Platform {
    static CURRENT: OnceLock<Platform> = OnceLock::new();
    CURRENT.get_or_init(|| {
        let nvml = nvml::LibNvml::start().map_err(|cause| cause.to_string());
        Platform::new(nvml, driver::LibCuda, |name| Process.raw(name))
    })
}

/// The library that a [`Platform`] asks first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// NVML, and the driver for what NVML refuses.
    Nvml,
    /// The driver alone, since NVML is missing or does not start.
    Driver,
    /// Neither is there, so the machine shows no GPU.
    None,
}

/// How two GPUs reach each other's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Link {
    /// Over NVLink, directly or through a switch.
    NvLink,
    /// Directly, over PCIe as far as is known.
    Peer,
    /// Through the host's memory.
    Host,
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NvLink => "NVLink",
            Self::Peer => "peer",
            Self::Host => "host",
        })
    }
}

/// The GPUs of a machine: see [`current`] and the [module](self).
pub struct Platform {
    /// Or why it did not start.
    nvml: Result<Box<dyn Nvml>, String>,
    driver: Box<dyn Driver>,
    env: Variables,
    cards: OnceLock<Option<Vec<numbering::Card>>>,
    /// The driver's numbering, once it has one.
    settled: OnceLock<Vec<Option<usize>>>,
}

impl Platform {
    fn new(
        nvml: Result<impl Nvml + 'static, String>,
        driver: impl Driver + 'static,
        variable: impl Fn(&str) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self {
            nvml: nvml.map(|nvml| Box::new(nvml) as _),
            driver: Box::new(driver),
            env: Variables(Box::new(variable)),
            cards: OnceLock::new(),
            settled: OnceLock::new(),
        }
    }

    /// The library that answers first.
    pub fn source(&self) -> Source {
        match self.nvml {
            Ok(_) => Source::Nvml,
            Err(_) if self.driver.version().is_ok() => Source::Driver,
            Err(_) => Source::None,
        }
    }

    /// The number of visible GPUs, whether or not this build can use them.
    pub fn device_count(&self) -> usize {
        self.numbering().map_or(0, |numbering| numbering.len())
    }

    /// The product's name, such as `NVIDIA H100 80GB HBM3`.
    ///
    /// # Errors
    /// If no such GPU is visible, or neither NVML nor the driver answers.
    pub fn name(&self, ordinal: usize) -> Result<String> {
        self.ask(ordinal, |source, index| source.name(index))
    }

    /// The UUID, as `CUDA_VISIBLE_DEVICES` takes it: `GPU-...`, or `MIG-...` for what NVML shows
    /// to be a MIG instance.
    ///
    /// # Errors
    /// As [`name`](Self::name).
    pub fn uuid(&self, ordinal: usize) -> Result<String> {
        let uuid = self.ask(ordinal, |source, index| source.uuid(index))?;
        let card = self.nvml().ok().zip(self.card_index(ordinal)?);
        Ok(match card.map(|(nvml, index)| nvml.is_partitioned(index)) {
            Some(Ok(true)) => uuid.replacen("GPU", "MIG", 1),
            _ => uuid,
        })
    }

    /// The bytes that CUDA can address. `nvidia-smi` shows more, as it counts the driver's reserve.
    ///
    /// # Errors
    /// As [`name`](Self::name).
    pub fn total_memory(&self, ordinal: usize) -> Result<usize> {
        self.ask(ordinal, |source, index| source.total_memory(index))
    }

    /// The compute capability.
    ///
    /// # Errors
    /// As [`name`](Self::name).
    pub fn capability(&self, ordinal: usize) -> Result<Capability> {
        self.ask(ordinal, |source, index| source.capability(index))
    }

    /// Whether the GPU is visible and has at least this capability, given as `(8, 0)` or `80`.
    pub fn has_capability(&self, least: impl Into<Capability>, ordinal: usize) -> bool {
        self.capability(ordinal)
            .is_ok_and(|its| its >= least.into())
    }

    /// Whether all these GPUs are visible, and NVLink joins every pair of them, directly or
    /// through a switch. Only NVML can tell, so without it no pair counts as joined.
    pub fn is_full_nvlink(&self, ordinals: &[usize]) -> bool {
        let count = self.device_count();
        let gpus: Vec<_> = (0..count).filter(|gpu| ordinals.contains(gpu)).collect();
        ordinals.iter().all(|&ordinal| ordinal < count)
            && (0..gpus.len()).all(|i| gpus[..i].iter().all(|&gpu| self.has_nvlink(gpu, gpus[i])))
    }

    /// How two GPUs reach each other. Unless it is by NVLink, this starts the driver.
    ///
    /// # Errors
    /// As [`name`](Self::name), and if they are the same GPU.
    pub fn link(&self, a: usize, b: usize) -> Result<Link> {
        self.nvml_index(a.max(b))?;
        if a == b {
            return Err(Error::argument("link", format!("both ends are cuda:{a}")));
        }
        Ok(if self.has_nvlink(a, b) {
            Link::NvLink
        } else if self.driver.can_access_peer(a, b)? {
            Link::Peer
        } else {
            Link::Host
        })
    }

    /// Whether a server may process one step's output while the next step runs. That needs a GPU,
    /// and pays only with graphs, which `enforce_eager` rules out.
    pub fn supports_async_output(&self, enforce_eager: Option<bool>) -> bool {
        enforce_eager != Some(true) && self.device_count() > 0
    }

    /// The newest CUDA that the driver supports.
    ///
    /// # Errors
    /// If there is no driver, or only the toolkit's stub.
    pub fn driver_version(&self) -> Result<Version> {
        Ok(self.driver.version()?)
    }

    /// The driver's own release, such as `580.95.05`, which only NVML knows.
    pub(crate) fn driver_release(&self) -> Option<String> {
        self.nvml().ok()?.driver_release().ok()
    }

    /// Why NVML did not start.
    pub(crate) fn nvml_failure(&self) -> Option<&str> {
        self.nvml().err()
    }

    /// Where NVML cannot answer, this needs a context for a moment.
    pub(crate) fn memory(&self, ordinal: usize) -> Result<MemoryInfo> {
        self.ask(ordinal, |source, index| source.memory(index))
    }

    /// This starts the driver, since NVML has no such question for a whole GPU.
    pub(crate) fn multiprocessors(&self, ordinal: usize) -> Result<usize> {
        self.nvml_index(ordinal)?;
        self.driver.multiprocessors(ordinal)
    }

    fn nvml(&self) -> Result<&dyn Nvml, &str> {
        self.nvml.as_deref().map_err(String::as_str)
    }

    fn ask<T>(&self, ordinal: usize, query: impl Fn(&dyn Gpus, usize) -> Result<T>) -> Result<T> {
        let known = self.nvml().ok().zip(self.nvml_index(ordinal)?);
        let answer = known.and_then(|(nvml, index)| query(nvml, index).ok());
        answer.map_or_else(|| query(&*self.driver, ordinal), Ok)
    }

    fn has_nvlink(&self, a: usize, b: usize) -> bool {
        match (self.nvml(), self.nvml_index(a), self.nvml_index(b)) {
            (Ok(nvml), Ok(Some(a)), Ok(Some(b))) => nvml.has_nvlink(a, b).unwrap_or(false),
            _ => false,
        }
    }
}

impl fmt::Debug for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut platform = f.debug_struct("Platform");
        platform
            .field("source", &self.source())
            .finish_non_exhaustive()
    }
}

/// An [`Environment`] behind a pointer, so that [`Platform`] has no type parameter.
struct Variables(Box<Lookup>);

type Lookup = dyn Fn(&str) -> Option<String> + Send + Sync;

impl Environment for Variables {
    fn raw(&self, name: &str) -> Option<String> {
        self.0(name)
    }
}

/// Loads one of NVIDIA's libraries for good, since they are not made to be unloaded.
pub(crate) fn load_library(name: &str) -> Result<&'static libloading::Library, String> {
    // SAFETY: these libraries run nothing at load time that they would not if they were linked.
    match unsafe { libloading::Library::new(name) } {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(cause) => Err(cause.to_string()),
    }
}

fn no_such_gpu(ordinal: usize, count: usize) -> Error {
    Error::InvalidDevice {
        input: format!("cuda:{ordinal}"),
        reason: match count {
            1 => "only 1 GPU is visible, cuda:0".into(),
            _ => format!("only {count} GPUs are visible, numbered from 0"),
        },
    }
}
