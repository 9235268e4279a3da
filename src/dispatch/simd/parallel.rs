//! The parallel loops.
//!
//! They run on candle's barrier pool, not on rayon's. An op waits for its workers while it holds its
//! inputs' locks, and a thread that waits in rayon runs other tasks meanwhile, which may want those
//! locks. candle's element-wise ops use the same pool, so no second set of threads competes with it.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::utils::barrier_pool;
use parking_lot::Mutex;

/// The elements that one thread takes at a time.
const CHUNK: usize = 1 << 15;
/// With fewer chunks than this, waking other threads costs more than they save.
pub(super) const TASKS_FROM: usize = 4;
const PARALLEL_FROM: usize = TASKS_FROM * CHUNK;

thread_local!(static IN_LOOP: Cell<bool> = const { Cell::new(false) });

/// How many threads a loop may use. A rayon pool that the caller has installed sets a limit.
pub(crate) fn threads() -> usize {
    match rayon::current_num_threads() {
        // The pool runs one loop at a time, so a nested one would wait for itself.
        _ if IN_LOOP.get() => 1,
        1 => 1,
        limit => limit.min(barrier_pool().n_workers() + 1),
    }
}

/// Calls `body` on each task, on all cores if that is `worthwhile`. The results are in order.
pub(crate) fn map<Task: Send, R: Send>(
    tasks: impl IntoIterator<Item = Task>,
    worthwhile: bool,
    body: impl Fn(Task) -> R + Sync,
) -> Vec<R> {
    let threads = if worthwhile { threads() } else { 1 };
    if threads == 1 {
        return tasks.into_iter().map(body).collect();
    }
    let slots: Vec<_> = (tasks.into_iter())
        .map(|task| Mutex::new((Some(task), None)))
        .collect();
    let (pool, next) = (barrier_pool(), AtomicUsize::new(0));
    pool.execute(|worker| {
        // The caller is the last worker.
        if worker + threads <= pool.n_workers() {
            return;
        }
        IN_LOOP.set(true);
        while let Some(slot) = slots.get(next.fetch_add(1, Ordering::Relaxed)) {
            let (task, result) = &mut *slot.lock();
            *result = task.take().map(&body);
        }
        IN_LOOP.set(false);
    });
    let results = slots.into_iter().filter_map(|slot| slot.into_inner().1);
    results.collect()
}

/// The length of the chunks into which to cut `len` elements, a multiple of `granule`, or `None`
/// if the calling thread should do it all.
#[inline]
pub(crate) fn parallel_chunk(len: usize, granule: usize) -> Option<usize> {
    let worthwhile = len >= PARALLEL_FROM && granule < len && threads() > 1;
    worthwhile.then(|| CHUNK.next_multiple_of(granule.max(1)))
}

/// How many rows of `width` elements one thread takes at a time.
pub(crate) fn band(width: usize) -> usize {
    CHUNK.div_ceil(width.max(1))
}

/// Calls `body` on each chunk of `data`, with the index of its first element, which is a multiple
/// of `granule`. Large slices use all cores, and small ones only this thread.
pub(crate) fn for_each_chunk<T: Send>(
    data: &mut [T],
    granule: usize,
    body: impl Fn(usize, &mut [T]) + Sync,
) {
    match parallel_chunk(data.len(), granule) {
        Some(chunk) => {
            let parts = data.chunks_mut(chunk).enumerate();
            map(parts, true, |(index, part)| body(index * chunk, part));
        }
        None if data.is_empty() => {}
        None => body(0, data),
    }
}

/// Cuts a range into pieces of `step`, the last of which may be shorter.
pub(crate) fn split(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range
        .step_by(step)
        .map(move |start| start..end.min(start + step))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dispatch::simd::collect;

    #[test]
    fn chunks_start_on_granules_and_cover_everything() {
        for len in [0, 5, PARALLEL_FROM + 11] {
            let values = collect(len, 7, |start, sink| {
                assert_eq!(start % 7, 0);
                sink.generate(sink.remaining(), |index| start + index);
            });
            assert!(values.unwrap().into_iter().eq(0..len));
        }
    }

    #[test]
    fn small_work_stays_on_the_calling_thread() {
        let caller = std::thread::current().id();
        for_each_chunk(&mut vec![0u8; PARALLEL_FROM - 1], 1, |_, _| {
            assert_eq!(std::thread::current().id(), caller);
        });
    }

    #[test]
    fn a_loop_inside_a_loop_runs_in_place() {
        let inner = |outer: usize| map(0..3, true, |inner| 3 * outer + inner);
        assert!(map(0..50, true, inner).concat().into_iter().eq(0..150));
    }
}
