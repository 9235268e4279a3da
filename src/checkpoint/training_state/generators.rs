//! The default generators in a training state.

use candle_core::DeviceLocation;

use super::records::{Records, invalid};
use crate::error::Result;
use crate::random::{GpuSeed, Snapshot, State};

const CPU: &str = "training.default_generator.cpu";
/// Followed by an ordinal.
const GPU: &str = "training.default_generator.cuda:";
/// Whether all GPUs were seeded by hand, and the seed of those that have no state yet.
const GPU_SEED: &str = "training.default_generator.gpu_seed";
/// The state of the model's own device once more, which follows the model to another.
const OWN: &str = "training.default_generator.own";

pub(super) fn store(records: &mut Records, device: DeviceLocation) {
    let mut snapshot = Snapshot::take();
    records.set(OWN, snapshot.of(device).to_bytes());
    records.set(CPU, snapshot.cpu.to_bytes());
    for (ordinal, state) in snapshot.gpus {
        records.set(format!("{GPU}{ordinal}"), state.to_bytes());
    }
    let words = match snapshot.gpu_seed {
        GpuSeed::Unseeded(entropy) => [0, entropy],
        GpuSeed::Manual(seed) => [1, seed],
    };
    records.set(GPU_SEED, words.map(u64::to_le_bytes).concat());
}

/// `None` for a state of version 1.
pub(super) fn read(records: &Records, device: DeviceLocation) -> Result<Option<Snapshot>> {
    if !records.has(OWN) {
        return Ok(None);
    }
    let state = |key: &str| State::from_bytes(records.bytes(key)?);
    let gpu = |ordinal: &str| {
        let number = ordinal
            .parse()
            .map_err(|_| invalid(format!("{ordinal:?} is not the number of a GPU")));
        Ok((number?, state(&format!("{GPU}{ordinal}"))?))
    };
    let mut snapshot = Snapshot {
        cpu: state(CPU)?,
        gpus: records.after(GPU).map(gpu).collect::<Result<_>>()?,
        gpu_seed: match records.words(GPU_SEED)? {
            [0, entropy] => GpuSeed::Unseeded(entropy),
            [_, seed] => GpuSeed::Manual(seed),
        },
    };
    *snapshot.of(device) = state(OWN)?;
    Ok(Some(snapshot))
}
