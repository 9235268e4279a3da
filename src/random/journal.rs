//! Taking back the draws of a call that fails, so that a retry gives the seeded run.

use std::cell::RefCell;
use std::sync::Arc;

use super::generator::Cursor;
use crate::runtime::{Position, Sequence};

/// A generator, where some of its draws started, and their blocks.
type Entry = (Arc<Cursor>, Position, u64);

thread_local!(static JOURNAL: RefCell<Option<Vec<Entry>>> = const { RefCell::new(None) });

/// Runs `body`. If it fails, each generator that this thread has drawn from meanwhile goes back,
/// unless another thread has drawn from it since.
pub(crate) fn undoing_draws_on_error<T, E>(body: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    let outer = Outer(replace(Some(Vec::new())));
    let outcome = body();
    let entries = replace(None).unwrap_or_default();
    drop(outer);
    match outcome {
        Ok(_) => entries
            .iter()
            .for_each(|(cursor, start, blocks)| note(cursor, *start, *blocks)),
        Err(_) => entries
            .iter()
            .rev()
            .for_each(|(cursor, start, blocks)| cursor.give_back(*start, *blocks)),
    }
    outcome
}

pub(super) fn note(cursor: &Arc<Cursor>, start: Position, blocks: u64) {
    // A destructor may draw while its thread ends.
    let _ = JOURNAL.try_with(|journal| {
        let Some(entries) = &mut *journal.borrow_mut() else {
            return;
        };
        match entries.last_mut() {
            Some((last, first, so_far))
                if Arc::ptr_eq(last, cursor) && first.after(*so_far) == start =>
            {
                *so_far = so_far.wrapping_add(blocks);
            }
            _ => entries.push((cursor.clone(), start, blocks)),
        }
    });
}

fn replace(entries: Option<Vec<Entry>>) -> Option<Vec<Entry>> {
    JOURNAL.try_with(|journal| journal.replace(entries)).ok()?
}

/// Brings the journal of an outer call back, also after a panic.
struct Outer(Option<Vec<Entry>>);

impl Drop for Outer {
    fn drop(&mut self) {
        replace(self.0.take());
    }
}
