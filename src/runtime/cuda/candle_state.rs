//! What candle keeps beside its tensors, and a graph could hold the address of: cuRAND's state, the
//! scratch of its quantised products, and its cache of small constants.

use candle_core::CudaDevice;
use candle_core::backend::BackendDevice;
use parking_lot::Mutex;

use super::{ordinal, registered};
use crate::error::Result;
use crate::platform;
use crate::runtime::per_gpu::MAX_GPUS;
use crate::runtime::{defer, outside_capture};

#[derive(Clone, Copy)]
struct Usage {
    /// A seed that candle's generator has yet to get.
    seed: Option<u64>,
    graphs: usize,
    has_cached_constants: bool,
}

static USAGE: Mutex<[Usage; MAX_GPUS]> = Mutex::new(
    [Usage {
        seed: None,
        graphs: 0,
        has_cached_constants: false,
    }; MAX_GPUS],
);

/// Seeds candle's own generator on one GPU or on all. One that is not open gets the seed when it
/// is opened, and one that has graphs when the last is dropped, since seeding frees cuRAND's state.
pub(crate) fn seed_candle(only: Option<usize>, seed: u64) {
    for ordinal in (0..MAX_GPUS).filter(|&ordinal| only.is_none_or(|only| only == ordinal)) {
        USAGE.lock()[ordinal].seed = Some(seed);
        pass_on_seed_if_open(ordinal);
    }
}

fn pass_on_seed_if_open(ordinal: usize) {
    if let Some(candle_core::Device::Cuda(device)) = registered(ordinal)
        && platform::ensure_not_forked().is_ok()
    {
        pass_on_seed(device).unwrap_or_else(defer);
    }
}

pub(super) fn pass_on_seed(device: &CudaDevice) -> Result<()> {
    let _no_capture = outside_capture("seeding candle's generator", ordinal(device))?;
    let usage = &mut USAGE.lock()[ordinal(device)];
    if let (Some(seed), 0) = (usage.seed, usage.graphs) {
        super::bind(device)?;
        device.set_seed(seed)?;
        usage.seed = None;
    }
    Ok(())
}

/// Counts a graph that has been, or is being, captured.
pub(super) struct LiveGraph(usize);

impl LiveGraph {
    pub(super) fn on(device: &CudaDevice) -> Self {
        USAGE.lock()[ordinal(device)].graphs += 1;
        Self(ordinal(device))
    }
}

impl Drop for LiveGraph {
    fn drop(&mut self) {
        let mut usage = USAGE.lock();
        usage[self.0].graphs -= 1;
        let has_seed = usage[self.0].seed.is_some();
        drop(usage);
        if has_seed {
            pass_on_seed_if_open(self.0);
        }
    }
}

/// candle never frees them.
pub(super) fn has_cached_constants(ordinal: usize) -> bool {
    USAGE.lock()[ordinal].has_cached_constants
}

/// While the result lives, candle's ops are fit for a graph: they cache what they upload, and use
/// no scratch that another call could free.
#[must_use]
pub(crate) fn graph_safe_ops(device: &CudaDevice) -> impl Sized + use<> {
    USAGE.lock()[ordinal(device)].has_cached_constants = true;
    (
        device.enable_cuda_graph_htod_cache(),
        platform::quantized::Plain::new(),
    )
}
