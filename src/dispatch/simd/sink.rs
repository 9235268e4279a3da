//! Filling new vectors on all cores, without zeroing them first.

use std::mem::{self, MaybeUninit};
use std::ops::Range;

use super::parallel::{self, TASKS_FROM, for_each_chunk};
use crate::dispatch::Float;
use crate::error::{Error, Result};

/// Makes a vector without first zeroing it. `body` is called as by [`for_each_chunk`], and must
/// fill its sink.
pub(crate) fn collect<T: Copy + Send>(
    len: usize,
    granule: usize,
    body: impl Fn(usize, &mut Sink<T>) + Sync,
) -> Result<Vec<T>> {
    collect_after(len, granule, || (), |(), start, sink| body(start, sink))
}

/// As [`collect`], with what `prepare` gives. That runs on this thread, once nothing can fail,
/// and only if there is something to fill.
pub(crate) fn collect_after<T: Copy + Send, P: Copy + Sync>(
    len: usize,
    granule: usize,
    prepare: impl FnOnce() -> P,
    body: impl Fn(P, usize, &mut Sink<T>) + Sync,
) -> Result<Vec<T>> {
    if len == 0 {
        return Ok(Vec::new());
    }
    let mut values = allocate(len)?;
    let prepared = prepare();
    for_each_chunk(
        &mut values.spare_capacity_mut()[..len],
        granule,
        |start, rest| {
            let mut sink = Sink { rest };
            body(prepared, start, &mut sink);
            assert_eq!(sink.remaining(), 0, "a chunk was left unfilled");
        },
    );
    // SAFETY: the chunks cover `..len`, and a sink only shrinks by writing what it leaves behind.
    unsafe { values.set_len(len) };
    Ok(values)
}

/// Makes `N` matrices of `rows` rows and the given `widths`, of which any may be zero. `body` fills
/// `band` rows of each at a time, and what it returns is kept in order.
///
/// The bands do not depend on the number of threads, so neither do sums over their results.
pub(crate) fn collect_rows<T: Copy + Send, R: Send, const N: usize>(
    rows: usize,
    band: usize,
    widths: [usize; N],
    body: impl Fn(Range<usize>, &mut [Sink<T>; N]) -> R + Sync,
) -> Result<([Vec<T>; N], Vec<R>)> {
    let mut matrices = [const { Vec::new() }; N];
    for (matrix, width) in matrices.iter_mut().zip(widths) {
        *matrix = allocate(rows * width)?;
    }
    let mut wholes = matrices.each_mut().map(|matrix| Sink {
        rest: matrix.spare_capacity_mut(),
    });
    let tasks = parallel::split(0..rows, band).map(|rows| {
        let part = |index: usize| Sink {
            rest: wholes[index].take(rows.len() * widths[index]),
        };
        let sinks = std::array::from_fn(part);
        (rows, sinks)
    });
    let results = parallel::map(tasks, rows / band >= TASKS_FROM, |(rows, mut sinks)| {
        let result = body(rows, &mut sinks);
        let filled = sinks.iter().all(|sink| sink.remaining() == 0);
        assert!(filled, "a band was left unfilled");
        result
    });
    for (matrix, width) in matrices.iter_mut().zip(widths) {
        // SAFETY: the bands cover every row, and a sink only shrinks by writing what it leaves behind.
        unsafe { matrix.set_len(rows * width) };
    }
    Ok((matrices, results))
}

/// `len` copies of `value`, or an error where `Vec` would abort.
pub(crate) fn filled<T: Copy + Send + Sync>(value: T, len: usize) -> Result<Vec<T>> {
    collect(len, 1, |_, sink| sink.generate(sink.remaining(), |_| value))
}

/// An empty vector with room for `len` values, or an error where `Vec` would abort.
pub(crate) fn allocate<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values
        .try_reserve_exact(len)
        .map_err(|_| Error::host_out_of_memory(len.saturating_mul(size_of::<T>())))?;
    #[cfg(target_os = "linux")]
    prefer_huge_pages(values.spare_capacity_mut());
    Ok(values)
}

/// Without huge pages, page faults take most of the time of a pass over a large new buffer.
#[cfg(target_os = "linux")]
fn prefer_huge_pages<T>(buffer: &mut [MaybeUninit<T>]) {
    const HUGE_PAGE: usize = 2 << 20;
    let bytes = size_of_val(buffer);
    if bytes >= 4 * HUGE_PAGE {
        let start = buffer.as_mut_ptr().cast::<u8>();
        let skipped = start.addr().next_multiple_of(HUGE_PAGE) - start.addr();
        let len = (bytes - skipped) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range lies inside `buffer`, and this advice leaves its contents alone.
        unsafe { libc::madvise(start.add(skipped).cast(), len, libc::MADV_HUGEPAGE) };
    }
}

/// The part of an output that is still to be written, front to back.
pub(crate) struct Sink<'a, T> {
    rest: &'a mut [MaybeUninit<T>],
}

impl<'a, T: Copy> Sink<'a, T> {
    pub(crate) fn remaining(&self) -> usize {
        self.rest.len()
    }

    /// Appends `value(i)` for each `i` below `len`.
    #[inline(always)]
    pub(crate) fn generate(&mut self, len: usize, mut value: impl FnMut(usize) -> T) {
        for (index, slot) in self.take(len).iter_mut().enumerate() {
            slot.write(value(index));
        }
    }

    /// Appends `convert(x)` for each `x` of `input`.
    #[inline(always)]
    pub(crate) fn map<S: Copy>(&mut self, input: &[S], mut convert: impl FnMut(S) -> T) {
        for (slot, &value) in self.take(input.len()).iter_mut().zip(input) {
            slot.write(convert(value));
        }
    }

    #[inline(always)]
    pub(crate) fn copy(&mut self, values: &[T]) {
        self.take(values.len()).write_copy_of_slice(values);
    }

    /// Appends two runs of `len` values, which `body` must fill.
    pub(crate) fn in_halves(&mut self, len: usize, body: impl FnOnce(&mut Self, &mut Self)) {
        let [mut first, mut second] = [(); 2].map(|()| Sink {
            rest: self.take(len),
        });
        body(&mut first, &mut second);
        assert_eq!(
            first.remaining() + second.remaining(),
            0,
            "a half was left unfilled"
        );
    }

    #[inline(always)]
    fn take(&mut self, len: usize) -> &'a mut [MaybeUninit<T>] {
        let (head, rest) = mem::take(&mut self.rest).split_at_mut(len);
        self.rest = rest;
        head
    }
}

impl<T: Float> Sink<'_, T> {
    /// Appends `value` of each column of some rows of one length, which it gets and gives in F32.
    #[inline(always)]
    pub(crate) fn combine<const N: usize>(
        &mut self,
        mut rows: [&[T]; N],
        value: impl Fn([f32; N]) -> f32,
    ) {
        let len = rows[0].len();
        for row in &mut rows {
            *row = &row[..len];
        }
        let target = self.take(len);
        for index in 0..len {
            let mut column = [0.0; N];
            for row in 0..N {
                column[row] = rows[row][index].widen();
            }
            target[index].write(T::narrow(value(column)));
        }
    }
}
