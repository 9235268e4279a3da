//! The running statistics of [`BatchNorm`](super::BatchNorm) layers, and which `VarMap` each belongs to.
//!
//! A `VarMap` is all that a training state and a communicator see of a model. Statistics that came as
//! plain tensors are in none, and nor are the F32 copies of 16-bit ones, until [`adopt`] adds them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, PoisonError, Weak};

use candle_core::{DType, Tensor, TensorId, Var};
use candle_nn::VarMap;
use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::exec::HoldsTensors;
use crate::ops::channel_norm::running;

pub(super) const NAMES: [&str; 2] = ["running_mean", "running_var"];
const MASTER_NAMES: [&str; 2] = ["running_mean_f32", "running_var_f32"];

static LAYERS: Mutex<Vec<Weak<Statistics>>> = Mutex::new(Vec::new());

thread_local!(static THREAD: Arc<()> = Arc::new(()));

/// Tells this thread from others, and dies with it.
fn this_thread() -> Weak<()> {
    THREAD.try_with(Arc::downgrade).unwrap_or_default()
}

/// One layer's.
#[derive(Debug)]
pub(super) struct Statistics {
    /// The mean and the variance.
    pub values: [Var; 2],
    /// For each of those that has 16 bits, in which small updates would be lost.
    masters: [Option<Var>; 2],
    weight: Option<TensorId>,
    stray: Mutex<Option<Stray>>,
}

/// What is known of a layer that has no variable to tie it to a `VarMap`.
#[derive(Clone, Debug)]
struct Stray {
    /// What its names start with, if a builder made it.
    prefix: Option<String>,
    builder: Weak<()>,
    /// The thread that last trained it.
    trainer: Option<Weak<()>>,
}

impl Stray {
    /// Models of other threads are theirs, as long as one of those lives.
    fn is_this_threads(&self) -> bool {
        let mut users = self.trainer.iter().chain([&self.builder]);
        users.clone().all(|thread| thread.strong_count() == 0)
            || users.any(|thread| thread.ptr_eq(&this_thread()))
    }
}

impl Statistics {
    pub(super) fn new(
        [mean, variance]: [&Tensor; 2],
        weight: Option<&Tensor>,
        prefix: Option<String>,
    ) -> Result<Arc<Self>> {
        let master = |like: &Tensor| {
            let is_narrow = matches!(like.dtype(), DType::F16 | DType::BF16);
            is_narrow
                .then(|| Var::zeros(like.shape(), DType::F32, like.device()))
                .transpose()
        };
        let is_stray = !mean.is_variable() && !weight.is_some_and(Tensor::is_variable);
        let stray = Stray {
            prefix,
            builder: this_thread(),
            trainer: None,
        };
        let layer = Self {
            values: [Var::from_tensor(mean)?, Var::from_tensor(variance)?],
            masters: [master(mean)?, master(variance)?],
            weight: weight.map(Tensor::id),
            stray: Mutex::new(is_stray.then_some(stray)),
        };
        Ok(layer.registered())
    }

    fn registered(self) -> Arc<Self> {
        let (layer, mut all) = (Arc::new(self), LAYERS.lock());
        if all.len() == all.capacity() {
            all.retain(|layer| layer.strong_count() > 0);
        }
        all.push(Arc::downgrade(&layer));
        layer
    }

    /// These statistics or, if `visit` moves them, new ones for the layer that now has `weight`.
    pub(super) fn visited(
        self: &Arc<Self>,
        weight: Option<&Tensor>,
        visit: &mut dyn FnMut(&mut Tensor),
    ) -> Arc<Self> {
        let mut parts = (self.values.clone(), self.masters.clone());
        parts.visit_tensors(visit);
        let (values, masters) = parts;
        if values[0].id() == self.values[0].id() {
            return self.clone();
        }
        let moved = Self {
            values,
            masters,
            weight: weight.map(Tensor::id),
            stray: Mutex::new(self.stray.lock().clone()),
        };
        moved.registered()
    }

    pub(super) fn note_training(&self) {
        if let Some(stray) = &mut *self.stray.lock() {
            stray.trainer = Some(this_thread());
        }
    }

    /// Of the mean, which is 0, or of the variance.
    pub(super) fn update(&self, which: usize, batch: &Tensor, shares: [f64; 2]) -> Result<()> {
        running::update(
            &self.values[which],
            self.masters[which].as_deref(),
            batch,
            shares,
        )
    }

    fn named(&self) -> impl Iterator<Item = (&'static str, &Var)> {
        let masters = MASTER_NAMES.into_iter().zip(&self.masters);
        NAMES
            .into_iter()
            .zip(&self.values)
            .chain(masters.filter_map(|(name, master)| Some((name, master.as_ref()?))))
    }
}

fn living() -> Vec<Arc<Statistics>> {
    LAYERS.lock().iter().filter_map(Weak::upgrade).collect()
}

/// Those of every layer's statistics.
pub(crate) fn ids() -> HashSet<TensorId> {
    living()
        .iter()
        .flat_map(|layer| layer.named().map(|(_, var)| var.id()))
        .collect()
}

/// The F32 copy of each 16-bit statistic, by the id of that.
pub(crate) fn masters() -> HashMap<TensorId, Var> {
    let pair = |(value, master): (&Var, &Option<Var>)| Some((value.id(), master.clone()?));
    living()
        .iter()
        .flat_map(|layer| layer.values.iter().zip(&layer.masters).filter_map(pair))
        .collect()
}

/// Which of the statistics that belong to a `VarMap` to add to it.
#[derive(Clone, Copy)]
pub(crate) enum Wanted<'a> {
    /// Those that can have changed.
    Changed,
    /// Also the others, unless their names clash. Ranks then agree, whatever each has trained.
    All,
    /// Those that a file has.
    In(&'a BTreeMap<String, Tensor>),
}

/// A statistic belongs to `variables` if its layer has a variable there, or has none at all and is this thread's.
pub(crate) fn adopt(variables: &VarMap, wanted: Wanted) -> Result<()> {
    let (layers, living_ids) = (living(), ids());
    let mut all = variables
        .data()
        .lock()
        .unwrap_or_else(PoisonError::into_inner);
    let names: HashMap<_, _> = all.iter().map(|(name, var)| (var.id(), name)).collect();
    let beside = |id: TensorId, ending: &str| {
        let name = names.get(&id)?;
        Some(
            name.strip_suffix(ending)
                .map_or_else(|| format!("{name}."), str::to_owned),
        )
    };
    let strays = Vec::from_iter(
        layers
            .iter()
            .map(|layer| layer.stray.lock().clone().filter(Stray::is_this_threads)),
    );
    // With their number in each name, they never get the values of other such layers.
    let unnamed = strays
        .iter()
        .flatten()
        .filter(|stray| stray.prefix.is_none())
        .count();
    let mut numbered = (1..).map(|number| format!("batch_norm_{number}_of_{unnamed}."));

    let mut claims: BTreeMap<String, Vec<_>> = BTreeMap::new();
    for (layer, stray) in layers.iter().zip(strays) {
        let anchor =
            beside(layer.values[0].id(), NAMES[0]).or_else(|| beside(layer.weight?, "weight"));
        let (prefix, claim) = match (anchor, stray) {
            (Some(prefix), _) => (prefix, Claim::ByVariable),
            (
                None,
                Some(Stray {
                    prefix, trainer, ..
                }),
            ) => (
                prefix.or_else(|| numbered.next()).unwrap_or_default(),
                trainer.map_or(Claim::Built, |_| Claim::Trained),
            ),
            (None, None) => continue,
        };
        for (ending, var) in layer
            .named()
            .filter(|(_, var)| !names.contains_key(&var.id()))
        {
            let name = format!("{prefix}{ending}");
            let is_wanted = match wanted {
                Wanted::Changed => claim != Claim::Built,
                Wanted::All => true,
                Wanted::In(file) => file.contains_key(&name),
            };
            // A model that is built again takes the place of the one that is gone.
            if is_wanted
                && all
                    .get(&name)
                    .is_none_or(|old| !living_ids.contains(&old.id()))
            {
                claims.entry(name).or_default().push((claim, layer, var));
            }
        }
    }

    let mut adopted = Vec::new();
    for (name, mut rivals) in claims {
        rivals.sort_by_key(|(claim, ..)| *claim);
        match (&rivals[..], wanted) {
            ([(_, layer, var)] | [.., (Claim::ByVariable, layer, var)], _) => {
                adopted.push((name, *layer, *var))
            }
            ([.., (Claim::Built, ..)], Wanted::All) => {}
            _ => {
                let reason = format!(
                    "two layers without variables have a {name:?}, and either may be this model's; drop the other \
                     model, or select the running statistics in `as_variables`"
                );
                return Err(Error::argument("BatchNorm", reason));
            }
        }
    }
    for (name, layer, var) in adopted {
        *layer.stray.lock() = None;
        all.insert(name, var.clone());
    }
    Ok(())
}

/// Why a layer may belong to a `VarMap`, from the weakest reason to the surest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    Built,
    Trained,
    ByVariable,
}
