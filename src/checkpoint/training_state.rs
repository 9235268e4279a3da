//! Stopping a training run and resuming it.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::PoisonError;

use candle_core::{DType, Device, Tensor};
use candle_nn::VarMap;

use crate::error::{Error, Result};
use crate::exec::{copied, moved};
use crate::fp8::{self, Checkpoint, Stored};
use crate::nn::AdamW;
use crate::random::State;

const FORMAT_VERSION: u64 = 1;
const PREFIX: &str = "training.";
const VERSION: &str = "training.version";
const STEPS: &str = "training.optimizer.steps";
const MOMENTS: [&str; 2] = [
    "training.optimizer.first_moment.",
    "training.optimizer.second_moment.",
];
const GENERATOR: &str = "training.generator.";
const COUNTER: &str = "training.counter.";

/// All that a run needs to go on exactly where it stopped, on any device: the weights, the
/// optimiser's moments and step count, generators, and counters such as the epoch.
///
/// It is stored as one safetensors file. The weights keep their names, so the file also loads as a
/// plain model. Hyperparameters are the program's, and are not stored.
///
/// ```
/// use candle_accelerator::candle_core::{DType, Device};
/// use candle_accelerator::nn::{self, AdamW, TrainingState};
/// use candle_accelerator::{candle_nn, random};
///
/// let (device, variables) = (Device::Cpu, candle_nn::VarMap::new());
/// let model = candle_nn::linear(4, 2, nn::var_builder(&variables, DType::F32, &device))?;
/// let mut optimiser = AdamW::new_lr(variables.all_vars(), 0.01)?;
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("run.safetensors");
///
/// TrainingState::of(&variables, &optimiser)?
///     .with_generator("default", random::state(&device)?)
///     .with_counter("epochs", 3)
///     .save(&path)?;
///
/// let saved = TrainingState::load(&path)?;
/// saved.restore(&variables, &mut optimiser)?;
/// random::set_state(&device, saved.generator("default")?)?;
/// assert_eq!(saved.counter("epochs")?, 3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct TrainingState {
    /// The weights and moments, on the host.
    tensors: BTreeMap<String, Tensor>,
    /// Everything else, each stored as a U8 tensor.
    records: BTreeMap<String, Vec<u8>>,
}

impl TrainingState {
    /// Copies the variables and their optimiser's state to the host.
    ///
    /// # Errors
    /// If the optimiser has a parameter that `variables` lacks, a name starts with `training.`, or
    /// a copy fails.
    pub fn of(variables: &VarMap, optimiser: &AdamW) -> Result<Self> {
        let snapshot = |(name, tensor): (String, Tensor)| match tensor.device() {
            Device::Cpu => Ok((name, copied(&tensor, &Device::Cpu)?)),
            _ => Ok((name, moved(&tensor, &Device::Cpu)?)),
        };
        let tensors = live_tensors(variables, optimiser)?
            .into_iter()
            .map(snapshot)
            .collect::<Result<_>>()?;
        let numbers = [(VERSION, FORMAT_VERSION), (STEPS, optimiser.steps()?)];
        let records =
            numbers.map(|(name, number)| (name.to_owned(), number.to_le_bytes().to_vec()));
        Ok(Self {
            tensors,
            records: records.into(),
        })
    }

    /// Adds a generator's state.
    #[must_use]
    pub fn with_generator(mut self, name: &str, state: State) -> Self {
        self.records
            .insert(format!("{GENERATOR}{name}"), state.to_bytes());
        self
    }

    /// Adds a number of the program's own.
    #[must_use]
    pub fn with_counter(mut self, name: &str, value: u64) -> Self {
        self.records
            .insert(format!("{COUNTER}{name}"), value.to_le_bytes().to_vec());
        self
    }

    /// Writes the file atomically: after a crash, `path` holds the old state or the new one.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut all = self.tensors.clone();
        for (name, bytes) in &self.records {
            all.insert(name.clone(), Tensor::new(&bytes[..], &Device::Cpu)?);
        }
        fp8::save(path, all)
    }

    /// Reads what [`save`](Self::save) wrote, in this release or an earlier one.
    ///
    /// # Errors
    /// If the file cannot be read, is truncated, holds no training state, or is of a newer format.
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
        let mut state = Self {
            tensors: BTreeMap::new(),
            records: BTreeMap::new(),
        };
        for name in file.names() {
            let Stored::Plain(tensor) = file.load(name, &Device::Cpu)? else {
                return Err(blame(format!("tensor {name:?} is quantised")));
            };
            if !name.starts_with(PREFIX) || MOMENTS.iter().any(|moment| name.starts_with(moment)) {
                state.tensors.insert(name.to_owned(), tensor);
            } else if (tensor.dtype(), tensor.rank()) == (DType::U8, 1) {
                state.records.insert(name.to_owned(), tensor.to_vec1()?);
            } else {
                return Err(blame(format!("{name:?} must be bytes, but is {tensor:?}")));
            }
        }
        match state.number(VERSION)? {
            FORMAT_VERSION => Ok(state),
            other => Err(blame(format!(
                "its format is version {other}; this release reads {FORMAT_VERSION}"
            ))),
        }
    }

    /// Overwrites the variables and the optimiser's state in place, so a model or a graph that
    /// uses them stays valid.
    ///
    /// # Errors
    /// If the model or the optimised parameters differ from those saved, in names, shapes or
    /// dtypes. Nothing has changed then.
    pub fn restore(&self, variables: &VarMap, optimiser: &mut AdamW) -> Result<()> {
        let (live, steps) = (live_tensors(variables, optimiser)?, self.number(STEPS)?);
        let describe = |tensor: Option<&Tensor>| {
            tensor.map_or("missing".to_owned(), |tensor| {
                format!("{:?} {:?}", tensor.dtype(), tensor.dims())
            })
        };
        for name in live.keys().chain(self.tensors.keys()) {
            let (saved, wanted) = (describe(self.tensors.get(name)), describe(live.get(name)));
            if saved != wanted {
                return Err(invalid(format!(
                    "{name:?} is {saved} there, but {wanted} in this run"
                )));
            }
        }
        for (target, saved) in live.values().zip(self.tensors.values()) {
            if target.elem_count() > 0 {
                target.flatten_all()?.slice_set(
                    &moved(&saved.flatten_all()?, target.device())?,
                    0,
                    0,
                )?;
            }
        }
        optimiser.set_steps(steps)
    }

    /// The state that was added by this name.
    ///
    /// # Errors
    /// If there is none, or it is damaged.
    pub fn generator(&self, name: &str) -> Result<State> {
        State::from_bytes(self.record(&format!("{GENERATOR}{name}"))?)
    }

    /// The number that was added by this name.
    ///
    /// # Errors
    /// If there is none.
    pub fn counter(&self, name: &str) -> Result<u64> {
        self.number(&format!("{COUNTER}{name}"))
    }

    fn record(&self, key: &str) -> Result<&[u8]> {
        let bytes = self
            .records
            .get(key)
            .ok_or_else(|| invalid(format!("it has no {key:?}")))?;
        Ok(bytes)
    }

    fn number(&self, key: &str) -> Result<u64> {
        let bytes = self.record(key)?.try_into();
        bytes
            .map(u64::from_le_bytes)
            .map_err(|_| invalid(format!("{key:?} must be eight bytes")))
    }
}

fn invalid(reason: String) -> Error {
    Error::data("training state", reason)
}

/// The run's own weights and moments, by their names in the file.
fn live_tensors(variables: &VarMap, optimiser: &AdamW) -> Result<BTreeMap<String, Tensor>> {
    const OP: &str = "TrainingState";
    let variables = variables
        .data()
        .lock()
        .unwrap_or_else(PoisonError::into_inner);
    let (mut tensors, mut names) = (BTreeMap::new(), HashMap::new());
    // In order, so that a variable with two names always files its moments under the same one.
    for (name, variable) in variables.iter().collect::<BTreeMap<_, _>>() {
        if name.starts_with(PREFIX) {
            return Err(Error::argument(
                OP,
                format!("the name {name:?} must not start with {PREFIX:?}"),
            ));
        }
        tensors.insert(name.clone(), variable.as_detached_tensor());
        names.insert(variable.id(), name);
    }
    for slot in optimiser.slots() {
        let name = names.get(&slot.parameter.id()).ok_or_else(|| {
            Error::argument(
                OP,
                format!("the optimiser's {:?} is not in the VarMap", slot.parameter),
            )
        })?;
        tensors.extend(
            MOMENTS
                .map(|moment| format!("{moment}{name}"))
                .into_iter()
                .zip(slot.moments.clone()),
        );
    }
    Ok(tensors)
}
