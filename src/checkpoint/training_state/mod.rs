//! Stopping a training run and resuming it.

mod generators;
mod optimiser;
mod overwrite;
mod records;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use candle_core::{DType, Device, DeviceLocation, Tensor};
use candle_nn::VarMap;
use safetensors::View;

use super::write::stage_tensors;
use super::{Checkpoint, Stored};
use crate::error::{Error, Result};
use crate::exec::{copied, moved};
use crate::nn::by_name;
use crate::nn::optim::OptimizerState;
use crate::nn::statistics::{self, Wanted};
use crate::random::State;
use crate::runtime::{aborted, refuse_in_capture};
use optimiser::Names;
use overwrite::overwrite;
use records::{Records, invalid};

const OP: &str = "TrainingState";
const FORMAT_VERSION: u64 = 2;
const PREFIX: &str = "training.";
const VERSION: &str = "training.version";
const CHECKSUM: &str = "training.checksum";
const GENERATOR: &str = "training.generator.";
const COUNTER: &str = "training.counter.";

/// All that a run needs to go on exactly where it stopped, on any device.
///
/// That is the weights and running statistics; the optimiser's moments, master weights, counts, rates and other settings;
/// the default generators; and generators and counters of your own, such as the epoch. It is stored
/// as one safetensors file with a checksum. The weights keep their names, so the file also loads as
/// a plain model.
///
/// ```
/// use candle_accelerator::candle_core::{DType, Device};
/// use candle_accelerator::nn::{self, AdamW, TrainingState};
///
/// let (device, variables) = (Device::Cpu, nn::VarMap::new());
/// let model = nn::linear(4, 2, nn::var_builder(&variables, DType::F32, &device))?;
/// let mut optimiser = AdamW::new_lr(variables.all_vars(), 0.01)?;
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("run.safetensors");
///
/// TrainingState::of(&variables, &optimiser)?.with_counter("epochs", 3).save(&path)?;
///
/// let saved = TrainingState::load(&path)?;
/// saved.restore(&variables, &mut optimiser)?;
/// assert_eq!(saved.counter("epochs")?, 3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct TrainingState {
    /// The weights, the moments and the master copies, on the host.
    tensors: BTreeMap<String, Tensor>,
    records: Records,
}

impl TrainingState {
    /// Copies the variables, the state of their [`AdamW`](crate::nn::AdamW) or [`SGD`](crate::nn::SGD), and the
    /// default generators to the host. Running statistics that were in no `VarMap` join `variables`.
    ///
    /// # Errors
    /// If the optimiser has a parameter that `variables` lacks or a setting out of range, a name
    /// starts with `training.`, a copy fails, or a collective [was aborted](crate::distributed::Communicator#failure).
    pub fn of(variables: &VarMap, optimiser: &impl AsRef<OptimizerState>) -> Result<Self> {
        statistics::adopt(variables, Wanted::Changed)?;
        let optimiser = optimiser.as_ref();
        let (live, mut records) = (Live::new(variables, optimiser)?, Records::default());
        live.names.store(&mut records, optimiser)?;
        generators::store(&mut records, live.device);
        let snapshot = |(name, tensor): (String, Tensor)| match tensor.device() {
            Device::Cpu => Ok((name, copied(&tensor, &Device::Cpu)?)),
            _ => Ok((name, moved(&tensor, &Device::Cpu)?)),
        };
        let tensors = live
            .tensors
            .into_iter()
            .map(snapshot)
            .collect::<Result<_>>()?;
        aborted::refuse("saving a training state")?;
        Ok(Self { tensors, records })
    }

    /// Adds the state of a generator of your own.
    #[must_use]
    pub fn with_generator(mut self, name: &str, state: State) -> Self {
        self.records
            .set(format!("{GENERATOR}{name}"), state.to_bytes());
        self
    }

    /// Adds a number of your own.
    #[must_use]
    pub fn with_counter(mut self, name: &str, value: u64) -> Self {
        self.records.set_number(format!("{COUNTER}{name}"), value);
        self
    }

    /// Writes the file as [`save_file`](crate::save_file) does: after a crash, `path` holds the old state or the new one.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let bytes = |bytes: &[u8]| Tensor::new(bytes, &Device::Cpu);
        let mut all = self.tensors.clone();
        for (name, record) in &self.records.0 {
            all.insert(name.clone(), bytes(record)?);
        }
        all.insert(VERSION.into(), bytes(&FORMAT_VERSION.to_le_bytes())?);
        all.insert(CHECKSUM.into(), bytes(&checksum(&all).to_le_bytes())?);
        let all = Vec::from_iter(all.into_iter().map(|(name, tensor)| (name, tensor.into())));
        // The state was sound when it was taken, whatever has been aborted since.
        stage_tensors(path.as_ref(), &all)?.commit()
    }

    /// Reads what [`save`](Self::save) wrote, in this release or an earlier one.
    ///
    /// # Errors
    /// If the file cannot be read, is truncated or altered, holds no training state, or is of a
    /// newer format.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let file = Checkpoint::open(&path)?;
        let blame = |reason: String| {
            Error::data(
                format!("training state {}", path.as_ref().display()),
                reason,
            )
        };
        if !file.contains(VERSION) {
            return Err(blame(format!(
                "it has no {VERSION:?}, so it holds at most weights"
            )));
        }
        let mut all = BTreeMap::new();
        for name in file.names() {
            let Stored::Plain(tensor) = file.load(name, &Device::Cpu)? else {
                return Err(blame(format!("tensor {name:?} is quantised")));
            };
            all.insert(name.to_owned(), tensor);
        }
        let actual = checksum(&all);
        let (mut tensors, mut records) = (BTreeMap::new(), Records::default());
        for (name, tensor) in all {
            if !name.starts_with(PREFIX)
                || optimiser::TENSORS.iter().any(|kind| name.starts_with(kind))
            {
                tensors.insert(name, tensor);
            } else if (tensor.dtype(), tensor.rank()) == (DType::U8, 1) {
                records.set(name, tensor.to_vec1()?);
            } else {
                return Err(blame(format!("{name:?} must be bytes, but is {tensor:?}")));
            }
        }
        match (records.number(VERSION)?, records.number(CHECKSUM).ok()) {
            (1, None) => optimiser::migrate_version_1(&mut tensors, &mut records)?,
            (FORMAT_VERSION, stored) if stored == Some(actual) => {}
            (1 | FORMAT_VERSION, _) => {
                return Err(blame(
                    "its checksum does not match, so it is altered".into(),
                ));
            }
            (other, _) => {
                return Err(blame(format!(
                    "its format is version {other}; this release reads 1 to {FORMAT_VERSION}"
                )));
            }
        }
        records.0.remove(CHECKSUM);
        Ok(Self { tensors, records })
    }

    /// Overwrites the variables, the optimiser's state and settings, and the default generators. It
    /// works in place, so a model or a graph that uses them stays valid.
    ///
    /// The model's device gets the generator that it had when it was saved, whichever device that was.
    ///
    /// # Errors
    /// If the model, the optimised parameters or their groups differ from those saved, in names,
    /// shapes or dtypes. No value has changed then. It needs no memory on a GPU, so only a failure of the
    /// driver can stop it halfway, and that error says so.
    pub fn restore(
        &self,
        variables: &VarMap,
        optimiser: &mut impl AsMut<OptimizerState>,
    ) -> Result<()> {
        statistics::adopt(variables, Wanted::In(&self.tensors))?;
        let optimiser = optimiser.as_mut();
        let live = Live::new(variables, optimiser)?;
        // In version 1 running statistics had moments too, which stayed zero.
        let ids = statistics::ids();
        let running = by_name(variables)
            .into_iter()
            .filter(|(_, var)| ids.contains(&var.id()));
        let idle = HashSet::<String>::from_iter(
            running.flat_map(|(name, _)| optimiser::TENSORS.map(|kind| format!("{kind}{name}"))),
        );
        self.ensure_fit(&live.tensors, |name| !idle.contains(*name))?;
        let (counts, rates) = (
            live.names.counts(&self.records)?,
            live.names.rates(&self.records, optimiser)?,
        );
        let generators = generators::read(&self.records, live.device)?;

        self.copy_to(&live.tensors)?;
        optimiser.restore(counts, rates).map_err(halfway)?;
        if let Some(generators) = generators {
            generators.restore();
        }
        Ok(())
    }

    /// Overwrites only the variables and running statistics: to evaluate a run, or to go on from it with
    /// another optimiser.
    ///
    /// # Errors
    /// If the model differs from that saved, in names, shapes or dtypes. Nothing has changed then.
    pub fn restore_weights(&self, variables: &VarMap) -> Result<()> {
        refuse_in_capture(OP)?;
        statistics::adopt(variables, Wanted::In(&self.tensors))?;
        let live = by_name(variables)
            .into_iter()
            .map(|(name, variable)| (name, variable.as_detached_tensor()))
            .collect();
        self.ensure_fit(&live, |name| !name.starts_with(PREFIX))?;
        self.copy_to(&live)
    }

    /// `live` must have each saved tensor that `is_needed`, and no other.
    fn ensure_fit(
        &self,
        live: &BTreeMap<String, Tensor>,
        is_needed: impl Fn(&&String) -> bool,
    ) -> Result<()> {
        let describe = |tensor: Option<&Tensor>| {
            tensor.map_or("missing".to_owned(), |tensor| {
                format!("{:?} {:?}", tensor.dtype(), tensor.dims())
            })
        };
        for name in live.keys().chain(self.tensors.keys().filter(is_needed)) {
            let (saved, wanted) = (describe(self.tensors.get(name)), describe(live.get(name)));
            if saved != wanted {
                return Err(invalid(format!(
                    "{name:?} is {saved} there, but {wanted} in this run"
                )));
            }
        }
        Ok(())
    }

    fn copy_to(&self, live: &BTreeMap<String, Tensor>) -> Result<()> {
        for (name, target) in live {
            overwrite(target, &self.tensors[name]).map_err(halfway)?;
        }
        Ok(())
    }

    /// The state that was added by this name.
    ///
    /// # Errors
    /// If there is none, or it is damaged.
    pub fn generator(&self, name: &str) -> Result<State> {
        State::from_bytes(self.records.bytes(&format!("{GENERATOR}{name}"))?)
    }

    /// The number that was added by this name.
    ///
    /// # Errors
    /// If there is none.
    pub fn counter(&self, name: &str) -> Result<u64> {
        self.records.number(&format!("{COUNTER}{name}"))
    }
}

fn halfway(cause: Error) -> Error {
    cause.context("the state is only partly restored, so restore it again before the run goes on")
}

/// The CRC-32 of each entry but the checksum itself, in order: its name, dtype, shape and bytes.
fn checksum(entries: &BTreeMap<String, Tensor>) -> u64 {
    let mut hasher = crc32fast::Hasher::new();
    for (name, tensor) in entries.iter().filter(|(name, _)| *name != CHECKSUM) {
        hasher.update(name.as_bytes());
        hasher.update(View::dtype(tensor).to_string().as_bytes());
        for &size in tensor.dims() {
            hasher.update(&(size as u64).to_le_bytes());
        }
        if tensor.elem_count() > 0 {
            hasher.update(&tensor.data());
        }
    }
    hasher.finalize().into()
}

/// The run's own tensors.
struct Live {
    /// By their names in the file.
    tensors: BTreeMap<String, Tensor>,
    names: Names,
    /// That of the first variable.
    device: DeviceLocation,
}

impl Live {
    fn new(variables: &VarMap, optimiser: &OptimizerState) -> Result<Self> {
        refuse_in_capture(OP)?;
        let variables = by_name(variables);
        if let Some((name, _)) = variables.iter().find(|(name, _)| name.starts_with(PREFIX)) {
            return Err(Error::argument(
                OP,
                format!("the name {name:?} must not start with {PREFIX:?}"),
            ));
        }
        let device = variables
            .first()
            .map_or(DeviceLocation::Cpu, |(_, variable)| {
                variable.device().location()
            });
        let names = Names::new(&variables, optimiser)?;
        let mut tensors = names.tensors(optimiser)?;
        tensors.extend(
            variables
                .into_iter()
                .map(|(name, variable)| (name, variable.as_detached_tensor())),
        );
        Ok(Self {
            tensors,
            names,
            device,
        })
    }
}
