//! Each device's default generator. They live on the host, so nothing here opens a GPU.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};

use candle_core::DeviceLocation;
use parking_lot::Mutex;

use super::generator::Cursor;
use super::{Generator, State, philox, sharing};
use crate::device::{self, IntoDevice};
use crate::error::{Error, Result};
use crate::platform;
use crate::runtime::{refuse_in_capture, seed_candle, spoils_capture};

thread_local!(static FORK: RefCell<Fork> = const { RefCell::new(Fork(None)) });

/// Lends the default generators that this thread sees: those of its fork, or else the process's.
pub(super) fn with<R>(body: impl FnOnce(&mut Snapshot) -> R) -> R {
    static SHARED: LazyLock<Mutex<Snapshot>> = LazyLock::new(|| {
        Mutex::new(Snapshot {
            cpu: State::seeded(rand::random()),
            gpus: BTreeMap::new(),
            gpu_seed: GpuSeed::Unseeded(rand::random()),
        })
    });
    body(&mut Fork::current().0.as_deref().unwrap_or(&SHARED).lock())
}

/// Where a GPU's generator starts.
#[derive(Clone, Copy, Debug)]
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

/// Seeds the default generator of every device: the CPU, and all GPUs whether open or not.
///
/// They all start the same sequence, so a run gives the same draws wherever it runs. For draws that
/// differ between ranks, see [`Generator::derive`]. It also seeds candle's own `Tensor::rand` on
/// each GPU's [handle](crate::device()). Inside a graph capture it does nothing, and the capture
/// fails with an error that names it.
pub fn manual_seed(seed: u64) {
    reseed(None, seed, |all| {
        all.cpu = State::seeded(seed);
        all.seed_gpus(seed);
        if Fork::current().0.is_none() {
            sharing::forget_masks_everywhere();
        }
    });
}

pub(crate) fn seed_gpu(ordinal: usize, seed: u64) {
    reseed(Some(ordinal), seed, |all| {
        all.gpus.insert(ordinal, State::seeded(seed));
    });
}

pub(crate) fn seed_all_gpus(seed: u64) {
    reseed(None, seed, |all| all.seed_gpus(seed));
}

fn reseed(only_gpu: Option<usize>, seed: u64, change: impl FnOnce(&mut Snapshot)) {
    // A replay would draw on from the last one, where the eager step would start again.
    if spoils_capture("manual_seed") {
        return;
    }
    with(change);
    sharing::forget_masks();
    // candle's generator could not be put back after a fork.
    if Fork::current().0.is_none() {
        seed_candle(only_gpu, seed);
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
    // Graphs and recomputed blocks know a generator by the address of its cursor.
    static CURSORS: LazyLock<Mutex<HashMap<DeviceLocation, Arc<Cursor>>>> =
        LazyLock::new(Mutex::default);
    let location = device::locate(spec)?;
    match location {
        DeviceLocation::Cpu => {}
        DeviceLocation::Cuda { gpu_id } => platform::gpu_availability(gpu_id)?,
        DeviceLocation::Metal { .. } => {
            let reason = "draws run on the CPU and on CUDA, not on Metal";
            return Err(Error::unsupported("random::default_generator", reason));
        }
    }
    let new = || Arc::new(Cursor::Default(location));
    Ok(Generator::at(
        CURSORS.lock().entry(location).or_insert_with(new).clone(),
    ))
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
    let location = device::locate(spec)?;
    default_generator(location)?.set_state(state);
    sharing::forget_masks_unless_rewound(location, state.0.seed);
    Ok(())
}

/// Runs `body` with copies of the default generators, so that its draws and seeds leave the run as
/// it was, also after an error or a panic.
///
/// The copies are this thread's, and other threads draw on undisturbed. To take them to a thread
/// that `body` starts, use [`Scopes`](crate::Scopes).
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
    let fork = Fork(Some(Arc::new(Mutex::new(Snapshot::take()))));
    let _scopes = (fork.enter(), sharing::keep_masks());
    body()
}

/// The default generators of a [`fork_rng`], or `None` for the process's.
#[derive(Clone, Debug, Default)]
pub(crate) struct Fork(Option<Arc<Mutex<Snapshot>>>);

impl Fork {
    pub(crate) fn current() -> Self {
        // A destructor may draw while its thread ends.
        FORK.try_with(|fork| fork.borrow().clone())
            .unwrap_or_default()
    }

    /// Makes them this thread's while the result lives.
    pub(crate) fn enter(self) -> impl Sized {
        struct Outer(Fork);

        impl Drop for Outer {
            fn drop(&mut self) {
                let _ = FORK.try_with(|fork| fork.replace(std::mem::take(&mut self.0)));
            }
        }

        Outer(FORK.try_with(|fork| fork.replace(self)).unwrap_or_default())
    }
}

/// Where all default generators are.
#[derive(Clone, Debug)]
pub(crate) struct Snapshot {
    pub cpu: State,
    /// Those that have been used. The others start from `gpu_seed`.
    pub gpus: BTreeMap<usize, State>,
    pub gpu_seed: GpuSeed,
}

impl Snapshot {
    pub(crate) fn take() -> Self {
        with(|all| all.clone())
    }

    pub(crate) fn restore(&self) {
        with(|all| all.clone_from(self));
        sharing::forget_masks();
    }

    fn seed_gpus(&mut self, seed: u64) {
        self.gpu_seed = GpuSeed::Manual(seed);
        self.gpus.clear();
    }

    /// That of the generator which serves a device. On Metal that is the CPU's.
    pub(crate) fn of(&mut self, location: DeviceLocation) -> &mut State {
        match location {
            DeviceLocation::Cuda { gpu_id } => self
                .gpus
                .entry(gpu_id)
                .or_insert_with(|| self.gpu_seed.start(gpu_id)),
            _ => &mut self.cpu,
        }
    }
}
