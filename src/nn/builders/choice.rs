//! Changing the linear layers that a user chooses by name.
//!
//! A `VarBuilder` gives out only tensors, and many models call `Linear::new` on them. So while a model
//! is being built, each chosen weight has a *note* under its tensor's id, which `Linear::new` claims.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ThreadId};

use candle_core::{Tensor, TensorId};
use candle_nn::VarBuilder;
use parking_lot::{Mutex, RwLock};

use crate::dispatch::Precision;
use crate::error::Error;
use crate::ops::linear::Adapter;

/// Those of every model that is being built, oldest first.
static NOTES: RwLock<Vec<Arc<Note>>> = RwLock::new(Vec::new());

pub(in crate::nn) enum Change {
    Pin(Precision),
    /// With the id of the tensor whose place it takes.
    Adapt(Arc<Adapter>, TensorId),
}

struct Note {
    layer: String,
    weight: TensorId,
    /// Another thread may be building another model from the same tensors.
    thread: ThreadId,
    change: Change,
    is_claimed: AtomicBool,
    has_other_use: AtomicBool,
}

impl Note {
    fn is_for(&self, weight: TensorId) -> bool {
        self.weight == weight && self.thread == thread::current().id()
    }

    fn is_honoured(&self) -> bool {
        // A tied head can be pinned through its embedding, but the embedding would miss an adapter.
        let is_bypassed =
            matches!(self.change, Change::Adapt(..)) && self.has_other_use.load(Ordering::Relaxed);
        self.is_claimed.load(Ordering::Relaxed) && !is_bypassed
    }
}

/// Calls `apply` with each change to the layer that has this weight, from the innermost builder out.
pub(in crate::nn) fn claim_changes(mut weight: TensorId, mut apply: impl FnMut(&Change)) {
    let mut is_adapted = false;
    for note in NOTES.read().iter().rev() {
        match &note.change {
            _ if !note.is_for(weight) => continue,
            Change::Adapt(..) if is_adapted => continue,
            Change::Adapt(_, replaced) => (weight, is_adapted) = (*replaced, true),
            Change::Pin(_) => {}
        }
        note.is_claimed.store(true, Ordering::Relaxed);
        apply(&note.change);
    }
}

/// Tells of a weight that something else than a linear layer reads.
pub(in crate::nn) fn note_other_use(weight: &Tensor) {
    for note in NOTES.read().iter().filter(|note| note.is_for(weight.id())) {
        note.has_other_use.store(true, Ordering::Relaxed);
    }
}

/// Layers by name.
#[derive(Clone, Debug)]
pub(super) struct Choice {
    pub names: Vec<String>,
    /// Otherwise a name also chooses each layer whose name ends in a dot and that, as in PEFT.
    pub exact: bool,
}

impl Choice {
    pub(super) fn by_endings(names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self {
            names: names.into_iter().map(Into::into).collect(),
            exact: false,
        }
    }

    fn matches(&self, name: &str, layer: &str) -> bool {
        layer
            .strip_suffix(name)
            .is_some_and(|start| start.is_empty() || !self.exact && start.ends_with('.'))
    }

    /// Runs `build` with each chosen layer's weight passed through `change`.
    pub(super) fn build<Model>(
        &self,
        op: &'static str,
        vb: VarBuilder,
        change: impl Fn(&str, &Tensor) -> candle_core::Result<(Tensor, Option<Change>)> + Sync,
        build: impl FnOnce(VarBuilder) -> candle_core::Result<Model>,
    ) -> candle_core::Result<Model> {
        if self.names.is_empty() {
            return Err(Error::argument(op, "no layer is chosen").into());
        }
        let log = Mutex::new(Log::default());
        let model = build(super::wrap(vb, |name, tensor| {
            let Some(layer) = name
                .strip_suffix(".weight")
                .or((name == "weight").then_some(""))
            else {
                return Ok(tensor);
            };
            log.lock().layers.push(layer.to_owned());
            if !self.names.iter().any(|name| self.matches(name, layer)) {
                return Ok(tensor);
            }
            let changed = change(layer, &tensor);
            Ok(log.lock().file(layer, changed).unwrap_or(tensor))
        }));
        let mut log = log.into_inner();
        let model = log.failure.take().map_or(model, Err)?;
        self.check(&log)
            .map_err(|reason| Error::argument(op, reason))?;
        Ok(model)
    }

    fn check(&self, Log { layers, notes, .. }: &Log) -> Result<(), String> {
        let is_unused = |name: &&String| !layers.iter().any(|layer| self.matches(name, layer));
        if let Some(name) = self.names.iter().find(is_unused) {
            let mut endings: Vec<_> = layers
                .iter()
                .filter_map(|layer| layer.rsplit('.').next())
                .collect();
            endings.sort_unstable();
            endings.dedup();
            endings.truncate(20);
            return Err(format!(
                "the model has no layer named {name:?}; its layers' names end in {endings:?}"
            ));
        }
        match notes.iter().find(|note| !note.is_honoured()) {
            Some(note) => Err(format!(
                "the model does not hand the weight of {:?} to this crate's Linear alone, and unchanged; \
                 choose only linear layers, of a model that uses candle-accelerator-nn",
                note.layer
            )),
            None => Ok(()),
        }
    }
}

/// What the building of one model has done.
#[derive(Default)]
struct Log {
    /// All that have a weight.
    layers: Vec<String>,
    notes: Vec<Arc<Note>>,
    /// It is held back until the end, because some stock models unwrap what the builder gives.
    failure: Option<candle_core::Error>,
}

impl Log {
    fn file(
        &mut self,
        layer: &str,
        changed: candle_core::Result<(Tensor, Option<Change>)>,
    ) -> Option<Tensor> {
        let (weight, change) = changed
            .map_err(|error| self.failure.get_or_insert(error))
            .ok()?;
        if let Some(change) = change {
            let note = Arc::new(Note {
                layer: layer.to_owned(),
                weight: weight.id(),
                thread: thread::current().id(),
                change,
                is_claimed: AtomicBool::new(false),
                has_other_use: AtomicBool::new(false),
            });
            NOTES.write().push(note.clone());
            self.notes.push(note);
        }
        Some(weight)
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        NOTES
            .write()
            .retain(|note| !self.notes.iter().any(|own| Arc::ptr_eq(own, note)));
    }
}
