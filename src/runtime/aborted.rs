//! Whether a collective was aborted after the program had been given its result.
//!
//! What was computed from that result cannot be told from the rest, on any device. So the whole
//! process takes no step and saves no tensor until it starts over.

use parking_lot::Mutex;

use crate::error::{Error, Result};

static CAUSE: Mutex<Option<String>> = Mutex::new(None);

#[cfg(feature = "cuda")]
pub(crate) fn record(cause: String) {
    CAUSE.lock().get_or_insert(cause);
}

pub(crate) fn forget() {
    *CAUSE.lock() = None;
}

/// A read waits for the collectives before it, so call this after reading what is to be saved.
pub(crate) fn refuse(op: &str) -> Result<()> {
    match &*CAUSE.lock() {
        None => Ok(()),
        Some(cause) => Err(Error::Distributed {
            reason: format!(
                "{op} is refused, because a collective was aborted and its result is void \
                 ({cause}); start a new Communicator, and restore the last checkpoint"
            ),
        }),
    }
}
