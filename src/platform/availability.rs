//! Whether this build can use this machine's GPUs, and if not, why.
//!
//! Only the driver can say that it will start, so this asks it, and NVML not at all.

use std::sync::OnceLock;

use candle_core::DType;

use super::build::{Build, Target};
use super::driver::{LibCuda, as_reason};
use super::source::Driver;
use super::{Capability, fork, load_library, no_such_gpu, visible};
use crate::env::{Environment, Process};
use crate::error::{Error, Result, Unavailable};

/// Says why no GPU can be used. After the first call it asks the driver nothing.
pub(crate) fn availability() -> Result<()> {
    Usable::current()?;
    Ok(())
}

/// The number of visible GPUs, or 0 if CUDA is not available. As cheap as [`availability`].
pub(crate) fn usable_count() -> usize {
    Usable::cached().map_or(0, |usable| usable.gpus.len())
}

/// Says why this GPU cannot be opened. As cheap as [`availability`].
pub(crate) fn gpu_availability(ordinal: usize) -> Result<()> {
    Usable::current()?.gpu(ordinal).map(drop)
}

/// Says why this GPU cannot compute in `dtype`. As cheap as [`availability`].
pub(crate) fn dtype_availability(ordinal: usize, dtype: DType) -> Result<()> {
    Usable::current()?.dtype(ordinal, dtype)
}

/// Says why this GPU cannot run the kernels that candle has only as machine code. Their launchers
/// would not notice, and give memory that was never written.
pub(crate) fn machine_code_availability(ordinal: usize) -> Result<()> {
    Usable::current()?.machine_code(ordinal)
}

/// The visible GPUs, of which at least one can run the target.
#[derive(Debug)]
pub(super) struct Usable {
    target: Target,
    gpus: Vec<Capability>,
}

impl Usable {
    fn cached() -> Result<&'static Self, &'static Unavailable> {
        static OUTCOME: OnceLock<Result<Usable, Unavailable>> = OnceLock::new();
        if !cfg!(feature = "cuda") {
            return Err(&Unavailable::NotCompiled);
        }
        fork::once(&OUTCOME, || {
            let build = Build::current().ok_or(Unavailable::NotCompiled)?;
            let usable = Self::find(&build, &LibCuda, &Process, |name| load_library(name).err())?;
            #[cfg(feature = "cuda")]
            if usable.lacks_machine_code() {
                super::quantized::always_use_ptx();
            }
            Ok(usable)
        })
    }

    fn current() -> Result<&'static Self> {
        Self::cached().map_err(|reason| reason.clone().into())
    }

    /// The toolkit's libraries are hundreds of megabytes, so they are tried last.
    pub(super) fn find(
        build: &Build,
        driver: &dyn Driver,
        env: &impl Environment,
        load_error: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, Unavailable> {
        // Compatibility between minor versions does not extend to PTX.
        let version = driver.version()?;
        if version < build.toolkit {
            return Err(Unavailable::DriverTooOld {
                driver: version.into(),
                toolkit: build.toolkit.into(),
            });
        }

        let gpus = (0..driver.start()?).map(|ordinal| driver.capability(ordinal));
        let found = Self {
            target: build.target,
            gpus: gpus.collect::<Result<_>>().map_err(as_reason)?,
        };
        if found.gpus.is_empty() {
            return Err(visible::why_none(env));
        }
        if !found.gpus.iter().any(|&gpu| build.target.runs_on(gpu)) {
            return Err(found.wrong_target(0));
        }

        let names = build.lazy_libraries.iter().flatten();
        let missing = names.filter_map(|&name| Some((name, load_error(name)?)));
        let (libraries, causes): (Vec<_>, Vec<_>) = missing.unzip();
        match causes.into_iter().next() {
            Some(cause) => Err(Unavailable::MissingLibraries { libraries, cause }),
            None => Ok(found),
        }
    }

    pub(super) fn gpu(&self, ordinal: usize) -> Result<Capability> {
        match self.gpus.get(ordinal) {
            None => Err(no_such_gpu(ordinal, self.gpus.len())),
            Some(&gpu) if self.target.runs_on(gpu) => Ok(gpu),
            Some(_) => Err(self.wrong_target(ordinal).into()),
        }
    }

    pub(super) fn machine_code(&self, ordinal: usize) -> Result<()> {
        match self.target.machine_code_runs_on(self.gpu(ordinal)?) {
            true => Ok(()),
            false => Err(self.wrong_target(ordinal).into()),
        }
    }

    /// Whether some GPU runs only the PTX.
    #[cfg(any(feature = "cuda", test))]
    pub(super) fn lacks_machine_code(&self) -> bool {
        (self.gpus.iter())
            .any(|&gpu| self.target.runs_on(gpu) && !self.target.machine_code_runs_on(gpu))
    }

    pub(super) fn dtype(&self, ordinal: usize, dtype: DType) -> Result<()> {
        let (capability, built_for) = (self.gpu(ordinal)?, self.target.capability);
        let needed = match dtype {
            DType::F16 => Capability::new(5, 3),
            DType::BF16 => Capability::new(8, 0),
            DType::F8E4M3 => Capability::new(8, 9),
            _ => return Ok(()),
        };
        let reason = if capability < needed {
            Unavailable::CapabilityTooLow {
                dtype,
                needed: needed.into(),
                ordinal,
                capability: capability.into(),
            }
        } else if built_for < needed && dtype != DType::F8E4M3 {
            // F8E4M3 is spared: its casts are ours and its products cuBLASLt's, for any target.
            Unavailable::TargetTooLow {
                dtype,
                needed: needed.into(),
                built_for: built_for.into(),
            }
        } else {
            return Ok(());
        };
        Err(Error::Unavailable(reason))
    }

    fn wrong_target(&self, ordinal: usize) -> Unavailable {
        Unavailable::WrongTarget {
            ordinal,
            capability: self.gpus[ordinal].into(),
            built_for: self.target.capability.into(),
            target: self.target.to_string(),
        }
    }
}
