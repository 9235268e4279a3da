//! Counting the host's live bytes, and their peak.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

/// A benchmark makes this its global allocator.
pub struct Counting<A>(pub A);

// SAFETY: every request goes to the other allocator unchanged.
unsafe impl<A: GlobalAlloc> GlobalAlloc for Counting<A> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(
            LIVE.fetch_add(layout.size(), Relaxed) + layout.size(),
            Relaxed,
        );
        // SAFETY: the caller's contract is the same.
        unsafe { self.0.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { self.0.dealloc(pointer, layout) }
    }
}

#[allow(dead_code, reason = "not every benchmark needs it")]
pub fn live_bytes() -> usize {
    LIVE.load(Relaxed)
}

/// The most that `work` holds at once.
pub fn peak_bytes<E>(work: impl FnOnce() -> Result<(), E>) -> Result<usize, E> {
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    work()?;
    Ok(PEAK.load(Relaxed) - before)
}
