//! What the build script compiled and linked.

use std::fmt;

use super::{Capability, Version};

/// The facts of a CUDA build.
#[derive(Clone, Debug)]
pub(crate) struct Build {
    pub toolkit: Version,
    pub target: Target,
    /// What candle needs beside the driver. `None` if the loader has linked it already.
    pub lazy_libraries: Option<Vec<&'static str>>,
}

impl Build {
    /// `None` without the `cuda` feature.
    pub(crate) fn current() -> Option<Self> {
        if !cfg!(feature = "cuda") {
            return None;
        }
        let (major, minor) = option_env!("BUILD_TOOLKIT")?.split_once('.')?;
        let libraries = option_env!("BUILD_LAZY_LIBRARIES");
        Some(Self {
            toolkit: Version::new(major.parse().ok()?, minor.parse().ok()?),
            target: Target::parse(option_env!("BUILD_TARGET")?)?,
            lazy_libraries: libraries.map(|names| names.split(' ').collect()),
        })
    }
}

/// The architecture that the PTX is for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub capability: Capability,
    suffix: &'static str,
}

impl Target {
    /// From nvcc's name without `sm_`, such as `90a`.
    pub(super) fn parse(name: &'static str) -> Option<Self> {
        let (number, suffix) = name.split_at(name.trim_end_matches(['a', 'f']).len());
        let capability = number.parse::<u32>().ok()?.into();
        Some(Self { capability, suffix })
    }

    /// PTX runs on every later GPU, unless it uses one architecture's features (`a`) or one
    /// family's (`f`).
    pub(super) fn runs_on(self, gpu: Capability) -> bool {
        match self.suffix {
            "a" => gpu == self.capability,
            "f" => gpu >= self.capability && gpu.major == self.capability.major,
            _ => gpu >= self.capability,
        }
    }

    /// candle's fast GGUF products and its MoE kernels are not PTX but machine code, which runs only
    /// within its generation.
    pub(super) fn machine_code_runs_on(self, gpu: Capability) -> bool {
        self.runs_on(gpu) && gpu.major == self.capability.major
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Capability { major, minor } = self.capability;
        write!(f, "sm_{major}{minor}{}", self.suffix)
    }
}

/// Whether a call through the stubs, such as that of a stock `Device::new_cuda`, has started the
/// driver.
pub(super) fn stubs_started_driver() -> bool {
    #[cfg(lazy_linking)]
    {
        // SAFETY: `build/resolve.c` defines it so, and it only reads an atomic flag.
        unsafe extern "C" {
            safe fn candle_accelerator_init_called() -> bool;
        }
        candle_accelerator_init_called()
    }
    #[cfg(not(lazy_linking))]
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suffix_narrows_the_gpus_that_a_target_runs_on() {
        let gpus = [75, 80, 89, 90, 100, 103, 120, 121];
        let cases: [(_, &[u32]); 4] = [
            ("80", &gpus[1..]),
            ("90a", &[90]),
            ("100f", &[100, 103]),
            ("121f", &[121]),
        ];
        for (name, expected) in cases {
            let target = Target::parse(name).unwrap();
            let able = gpus.into_iter().filter(|&gpu| target.runs_on(gpu.into()));
            assert_eq!(able.collect::<Vec<_>>(), expected);
            assert_eq!(target.to_string(), format!("sm_{name}"));
        }
    }

    #[test]
    fn a_cuda_build_knows_its_facts() {
        assert_eq!(Build::current().is_some(), cfg!(feature = "cuda"));
    }
}
