//! Each device's default generator. They live on the host, so nothing here opens a GPU.

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use candle_core::DeviceLocation;

use super::{Generator, State, philox};
use crate::device::{self, IntoDevice};
use crate::error::{Error, Result};
use crate::platform;
use crate::runtime::{refuse_in_capture, spoils_capture};

struct Defaults {
    cpu: Generator,
    /// Those of the GPUs that have been asked for so far.
    gpus: BTreeMap<usize, Generator>,
    gpu_seed: GpuSeed,
}

/// Where a GPU's generator starts.
#[derive(Clone, Copy)]
pub(crate) enum GpuSeed {
    /// Nobody has seeded all GPUs, so each gets its own seed from this entropy.
    Unseeded(u64),
    Manual(u64),
}

impl GpuSeed {
    fn start(self, ordinal: usize) -> State {
        State::seeded(match self {
            Self::Unseeded(entropy) => philox::derive_key(entropy, ordinal as u64),
            Self::Manual(seed) => seed,
        })
    }
}

impl Defaults {
    fn lock() -> MutexGuard<'static, Self> {
        static DEFAULTS: LazyLock<Mutex<Defaults>> = LazyLock::new(|| {
            Mutex::new(Defaults {
                cpu: Generator::new(rand::random()),
                gpus: BTreeMap::new(),
                gpu_seed: GpuSeed::Unseeded(rand::random()),
            })
        });
        DEFAULTS.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn gpu(&mut self, ordinal: usize) -> &mut Generator {
        let fresh = || Generator::from_state(self.gpu_seed.start(ordinal));
        self.gpus.entry(ordinal).or_insert_with(fresh)
    }

    /// Moves each GPU's generator to its entry in `states`, or else to the start of `seed`.
    fn reset_gpus(&mut self, seed: GpuSeed, states: &BTreeMap<usize, State>) {
        self.gpu_seed = seed;
        for (&ordinal, generator) in &mut self.gpus {
            generator.set_state(states.get(&ordinal).copied().unwrap_or(seed.start(ordinal)));
        }
    }
}

/// Seeds the default generator of every device: the CPU, and all GPUs whether open or not.
///
/// They all start the same sequence, so a run gives the same draws wherever it runs. For draws that
/// differ between ranks, see [`Generator::derive`]. Inside a graph capture it does nothing, and
/// the capture fails with an error that names it.
pub fn manual_seed(seed: u64) {
    reseed(|defaults| {
        defaults.cpu.set_state(State::seeded(seed));
        defaults.reset_gpus(GpuSeed::Manual(seed), &BTreeMap::new());
    });
}

pub(crate) fn seed_gpu(ordinal: usize, seed: u64) {
    reseed(|defaults| defaults.gpu(ordinal).set_state(State::seeded(seed)));
}

pub(crate) fn seed_all_gpus(seed: u64) {
    reseed(|defaults| defaults.reset_gpus(GpuSeed::Manual(seed), &BTreeMap::new()));
}

/// A replay would draw on from the last one, where the eager step would start again.
fn reseed(change: impl FnOnce(&mut Defaults)) {
    if !spoils_capture("manual_seed") {
        change(&mut Defaults::lock());
    }
}

/// The generator behind a device's `rand`, `randn`, dropout and initial weights.
///
/// This is that generator itself, not a copy: draws from it move the device's state on. Threads
/// that draw from it at once never get overlapping numbers.
///
/// # Errors
/// If `spec` is neither the CPU nor a GPU that can be used.
pub fn default_generator(spec: impl IntoDevice) -> Result<Generator> {
    match device::locate(spec)? {
        DeviceLocation::Cpu => Ok(Defaults::lock().cpu.share()),
        DeviceLocation::Cuda { gpu_id } => {
            platform::gpu_availability(gpu_id)?;
            Ok(Defaults::lock().gpu(gpu_id).share())
        }
        DeviceLocation::Metal { .. } => Err(Error::unsupported(
            "random::default_generator",
            "draws run on the CPU and on CUDA, not on Metal",
        )),
    }
}

/// The seed of a device's default generator: the last one given, or the one that was chosen.
///
/// # Errors
/// As [`default_generator`].
pub fn initial_seed(spec: impl IntoDevice) -> Result<u64> {
    Ok(default_generator(spec)?.initial_seed())
}

/// The state of a device's default generator.
///
/// # Errors
/// As [`default_generator`], or inside a graph capture.
pub fn state(spec: impl IntoDevice) -> Result<State> {
    refuse_in_capture("random::state")?;
    Ok(default_generator(spec)?.state())
}

/// Moves a device's default generator to `state`, which may come from any device or generator.
///
/// # Errors
/// As [`default_generator`], or inside a graph capture.
pub fn set_state(spec: impl IntoDevice, state: State) -> Result<()> {
    refuse_in_capture("random::set_state")?;
    default_generator(spec)?.set_state(state);
    Ok(())
}

/// Runs `body`, then puts every device's default generator back as it was, also after an error or
/// a panic.
///
/// All threads share those generators, so this also undoes what others drew meanwhile.
///
/// ```
/// use candle_accelerator::candle_core::{DType, Device};
/// use candle_accelerator::random;
///
/// let before = random::state("cpu")?;
/// let preview = random::fork_rng(|| {
///     random::manual_seed(0);
///     random::default_generator("cpu")?.randn(4, DType::F32, &Device::Cpu)
/// })?;
/// assert_eq!(random::state("cpu")?, before);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
///
/// # Errors
/// That of `body`, or inside a graph capture.
pub fn fork_rng<T>(body: impl FnOnce() -> candle_core::Result<T>) -> candle_core::Result<T> {
    refuse_in_capture("random::fork_rng")?;
    let _restore = RestoreOnDrop(Snapshot::take());
    body()
}

struct RestoreOnDrop(Snapshot);

impl Drop for RestoreOnDrop {
    fn drop(&mut self) {
        self.0.restore();
    }
}

/// Where all default generators are.
pub(crate) struct Snapshot {
    pub cpu: State,
    pub gpus: BTreeMap<usize, State>,
    pub gpu_seed: GpuSeed,
}

impl Snapshot {
    pub(crate) fn take() -> Self {
        let defaults = Defaults::lock();
        let gpus = defaults.gpus.iter();
        Self {
            cpu: defaults.cpu.state(),
            gpus: gpus
                .map(|(&ordinal, generator)| (ordinal, generator.state()))
                .collect(),
            gpu_seed: defaults.gpu_seed,
        }
    }

    pub(crate) fn restore(&self) {
        let mut defaults = Defaults::lock();
        defaults.cpu.set_state(self.cpu);
        for &ordinal in self.gpus.keys() {
            defaults.gpu(ordinal);
        }
        defaults.reset_gpus(self.gpu_seed, &self.gpus);
    }

    /// That of the generator which serves a device. On Metal that is the CPU's.
    pub(crate) fn of(&mut self, location: DeviceLocation) -> &mut State {
        match location {
            DeviceLocation::Cuda { gpu_id } => self
                .gpus
                .entry(gpu_id)
                .or_insert(self.gpu_seed.start(gpu_id)),
            _ => &mut self.cpu,
        }
    }
}
