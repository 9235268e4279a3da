//! The errors of calls whose signatures cannot return one.

use std::cell::Cell;

use crate::error::{Error, Result};

thread_local!(static DEFERRED: Cell<Option<Box<Error>>> = const { Cell::new(None) });

/// Makes this thread's next op, or `synchronize`, fail with `error`.
pub(crate) fn defer(error: Error) {
    let _ = DEFERRED.try_with(|deferred| deferred.set(Some(Box::new(error))));
}

/// Fails, once, with what has been [deferred](defer).
pub(crate) fn report_deferred() -> Result<()> {
    let deferred = DEFERRED.try_with(Cell::take).ok().flatten();
    deferred.map_or(Ok(()), |error| Err(*error))
}
