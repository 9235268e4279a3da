//! Keeps calls that a graph cannot hold away from a capture.
//!
//! This is a reader-writer lock per GPU, with the capture as the writer. It is not `RwLock`
//! because readers nest, and a nested read of that deadlocks once a writer waits.

use std::cell::Cell;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use super::PerGpu;
use crate::error::{Error, Result};
use crate::platform;

static GATES: PerGpu<Gate> = PerGpu::new();

thread_local! {
    static CAPTURING: Cell<bool> = const { Cell::new(false) };
    static REFUSED: Cell<Option<&'static str>> = const { Cell::new(None) };
}

#[derive(Default)]
struct Gate {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    capturing: bool,
    readers: usize,
}

impl Gate {
    fn of(ordinal: usize) -> Result<&'static Self> {
        GATES.get_or_try_init(ordinal, || Ok(Self::default()))
    }

    fn lock_unless(&self, blocked: impl FnMut(&mut State) -> bool) -> MutexGuard<'_, State> {
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        self.changed
            .wait_while(state, blocked)
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn release(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.lock_unless(|_| false));
        self.changed.notify_all();
    }
}

pub(crate) fn is_capturing() -> bool {
    CAPTURING.get()
}

/// Refuses `op` by name if this thread is capturing a graph.
pub(crate) fn refuse_in_capture(op: &'static str) -> Result<()> {
    match CAPTURING.get() {
        true => Err(Error::Capturing { op }),
        false => Ok(()),
    }
}

/// For a call that cannot return an error: if this thread is capturing, the capture is refused in
/// its place, and this is true.
pub(crate) fn spoils_capture(op: &'static str) -> bool {
    REFUSED.set(CAPTURING.get().then_some(op));
    CAPTURING.get()
}

/// As [`refuse_in_capture`], and also waits for another thread's capture on this GPU. None starts
/// while the result lives.
pub(crate) fn outside_capture(op: &'static str, ordinal: usize) -> Result<NoCapture> {
    refuse_in_capture(op)?;
    platform::ensure_not_forked()?;
    let gate = Gate::of(ordinal)?;
    gate.lock_unless(|state| state.capturing).readers += 1;
    Ok(NoCapture(gate))
}

/// Holds captures off one GPU.
#[must_use]
pub(crate) struct NoCapture(&'static Gate);

impl Drop for NoCapture {
    fn drop(&mut self) {
        self.0.release(|state| state.readers -= 1);
    }
}

/// Marks this thread as capturing on one GPU.
#[must_use]
pub(super) struct Capturing(&'static Gate);

#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
impl Capturing {
    pub(super) fn new(op: &'static str, ordinal: usize) -> Result<Self> {
        refuse_in_capture(op)?;
        let gate = Gate::of(ordinal)?;
        gate.lock_unless(|state| state.capturing || state.readers > 0)
            .capturing = true;
        CAPTURING.set(true);
        REFUSED.set(None);
        Ok(Self(gate))
    }

    /// Names the last call that [spoilt](spoils_capture) this capture, if any did.
    pub(super) fn refusal(&self) -> Result<()> {
        REFUSED
            .get()
            .map_or(Ok(()), |op| Err(Error::Capturing { op }))
    }
}

impl Drop for Capturing {
    fn drop(&mut self) {
        CAPTURING.set(false);
        self.0.release(|state| state.capturing = false);
    }
}
