//! The draws of a block that runs twice.
//!
//! Inside a capture a generator can be neither read nor set, and other threads may share it. So the
//! first pass notes where each draw fell, and the second takes those places and moves no generator.

use std::cell::RefCell;
use std::sync::Arc;

use super::{Draw, Sequence};

thread_local!(static OPEN_TAPES: RefCell<Vec<Mode>> = const { RefCell::new(Vec::new()) });

#[derive(Clone, Default)]
pub(crate) struct Tape(Vec<Entry>);

#[derive(Clone)]
struct Entry {
    sequence: Arc<dyn Sequence>,
    blocks: u64,
    draw: Draw,
}

/// What a pass through a block does with its tape.
enum Mode {
    Recording(Tape),
    Replaying(std::vec::IntoIter<Entry>),
}

/// Ends the innermost pass, also after a panic.
struct Open;

impl Open {
    fn new(pass: Mode) -> Self {
        OPEN_TAPES.with_borrow_mut(|passes| passes.push(pass));
        Self
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        OPEN_TAPES.with_borrow_mut(Vec::pop);
    }
}

/// Brings the passes back when it is dropped.
struct Aside(Vec<Mode>);

impl Drop for Aside {
    fn drop(&mut self) {
        let _ = OPEN_TAPES.try_with(|passes| passes.replace(std::mem::take(&mut self.0)));
    }
}

impl Tape {
    /// While the result lives, this thread is in no block.
    pub(crate) fn set_aside() -> impl Sized {
        Aside(OPEN_TAPES.try_with(RefCell::take).unwrap_or_default())
    }

    pub(crate) fn record<R>(block: impl FnOnce() -> R) -> (R, Self) {
        let _open = Open::new(Mode::Recording(Self::default()));
        let result = block();
        let tape = OPEN_TAPES.with_borrow_mut(|passes| match passes.last_mut() {
            Some(Mode::Recording(tape)) => std::mem::take(tape),
            _ => Self::default(),
        });
        (result, tape)
    }

    pub(crate) fn replay<R>(&self, block: impl FnOnce() -> R) -> R {
        let _open = Open::new(Mode::Replaying(self.0.clone().into_iter()));
        block()
    }

    /// Whether this thread is in either pass of a block.
    pub(crate) fn is_running() -> bool {
        OPEN_TAPES.with_borrow(|passes| !passes.is_empty())
    }

    /// Whether what this thread does now has been done before.
    pub(crate) fn is_replaying() -> bool {
        OPEN_TAPES
            .with_borrow(|passes| passes.iter().any(|pass| matches!(pass, Mode::Replaying(_))))
    }

    /// The place of a draw of `blocks`: that of the first pass, or else a `fresh` one.
    pub(crate) fn draw<S: Sequence + 'static, E>(
        sequence: &Arc<S>,
        blocks: u64,
        fresh: impl FnOnce() -> Result<Draw, E>,
    ) -> Result<Draw, E> {
        // A destructor may draw after the thread's passes are gone.
        if !OPEN_TAPES
            .try_with(|passes| !passes.borrow().is_empty())
            .unwrap_or(false)
        {
            return fresh();
        }
        let sequence: Arc<dyn Sequence> = sequence.clone();
        OPEN_TAPES.with_borrow_mut(|passes| innermost_draw(passes, sequence, blocks, fresh))
    }
}

fn innermost_draw<E>(
    passes: &mut [Mode],
    sequence: Arc<dyn Sequence>,
    blocks: u64,
    fresh: impl FnOnce() -> Result<Draw, E>,
) -> Result<Draw, E> {
    match passes.split_last_mut() {
        None => fresh(),
        Some((Mode::Recording(tape), outer)) => {
            let draw = innermost_draw(outer, sequence.clone(), blocks, fresh)?;
            tape.0.push(Entry {
                sequence,
                blocks,
                draw,
            });
            Ok(draw)
        }
        // A generator that the block makes is a new one, and repeats its draws by itself.
        Some((Mode::Replaying(entries), _)) => entries
            .next()
            .filter(|entry| Arc::ptr_eq(&entry.sequence, &sequence) && entry.blocks == blocks)
            .map_or_else(fresh, |entry| Ok(entry.draw)),
    }
}
