//! The fused passes on the CPU. Each task owns a block of rows of a result, held as panels, and
//! walks over the other sequence a tile at a time. The tasks depend only on the shapes, so the bits
//! do not depend on the number of threads.

mod backward;
mod block;
mod panel;
mod scorer;

use std::array::from_fn;

use candle_core::Storage;

use super::problem::Problem;
use crate::dispatch::simd::math::power_of_two;
use crate::dispatch::simd::{self, split};
use crate::dispatch::{Float, View, cpu_storage};
use crate::error::Result;
pub(super) use backward::backward;
pub(super) use block::mean_of;
use block::{BLOCK, Rows, blocks, is_worth_threads, make_finite, overlap, store, take};
use panel::{LANES, Lanes, OnlineSoftmax};
use scorer::Scorer;
pub(super) use scorer::biased;

/// The rows of a passing tile.
const STEP: usize = 96;

/// The output, each query's shift and factor, and what rounding took from the output.
pub(super) fn forward<T: Float>(
    (problem, is_tracked): (&Problem, bool),
    q: View,
    k: View,
    v: View,
    bias: Option<View>,
) -> Result<(Storage, Storage, Option<Storage>)> {
    let (q, k, v) = (Rows::<T>::new(q)?, Rows::<T>::new(k)?, Rows::<T>::new(v)?);
    let scorer = Scorer::new(problem, bias)?;
    let (size, rows) = (
        problem.head_size,
        problem.batch * problem.heads * problem.queries,
    );
    let (mut output, mut softmax) = (
        simd::filled(T::zero(), rows * size)?,
        simd::filled(0f32, 2 * rows)?,
    );
    let has_remainder = is_tracked && size_of::<T>() < size_of::<f32>();
    let mut remainder = simd::filled(T::zero(), if has_remainder { rows * size } else { 0 })?;
    let headroom = problem.headroom();

    let mut rest = (&mut output[..], &mut softmax[..], &mut remainder[..]);
    let tasks = blocks(problem, problem.heads, problem.queries).map(|block| {
        let rows = block.rows.len();
        (
            block,
            take(&mut rest.0, rows * size),
            take(&mut rest.1, 2 * rows),
            take(&mut rest.2, rows * size),
        )
    });
    simd::map(
        tasks,
        is_worth_threads(problem),
        |(block, output, softmax, remainder)| {
            let kv_head = block.head.shared_by(problem.group());
            let mut queries = q.panels(block.head, block.rows.clone());
            scorer.scale(bytemuck::cast_slice_mut(&mut queries));
            let mut sums = vec![Lanes::default(); queries.len()];
            let mut online = [OnlineSoftmax::EMPTY; BLOCK / LANES];
            let (mut k_tile, mut v_tile) = (Vec::new(), Vec::new());
            let mut scores = [Lanes::default(); STEP];

            for keys in split(problem.keys_for(block.rows.clone()), STEP) {
                let k = k.tile(kv_head, keys.clone(), &mut k_tile);
                let v = v.tile(kv_head, keys.clone(), &mut v_tile);
                let spoiled = match scorer.may_hide(&block.rows, &keys) {
                    true => make_finite(v, size),
                    false => Vec::new(),
                };
                for ((rows, columns), online) in block.panels(size).zip(&mut online) {
                    let Some(seen) = overlap(&keys, problem.keys_for(rows.clone())) else {
                        continue;
                    };
                    let (scores, skipped) =
                        (&mut scores[..seen.len()], (seen.start - keys.start) * size);
                    panel::dots::<false>(scores, &k[skipped..], &queries[columns.clone()]);
                    scorer.cap(scores, &mut []);
                    scorer.mask::<false>(scores, block.head, rows, seen.clone());
                    let spoiled = spoiled.iter().map(|index| keys.start + index);
                    for key in spoiled.filter(|key| seen.contains(key)) {
                        panel::spoil(&mut scores[key - seen.start]);
                    }
                    online.absorb(scores, &mut sums[columns.clone()], headroom);
                    panel::add_weighted(&mut sums[columns], &v[skipped..], scores);
                }
            }
            let factors: [f32; BLOCK] = from_fn(|row| online[row / LANES].factor(row % LANES));
            for (row, saved) in softmax.as_chunks_mut().0.iter_mut().enumerate() {
                let shift = online[row / LANES].shift.0[row % LANES];
                *saved = [shift, factors[row] * power_of_two(-headroom)];
            }
            let mean = |row: usize, sum| mean_of::<T>(sum, factors[row]);
            store(output, &sums, size, mean);
            store(remainder, &sums, size, |row, sum| {
                let exact = mean(row, sum);
                exact - T::narrow(exact).widen()
            });
        },
    );
    let remainder = has_remainder.then(|| cpu_storage(remainder));
    Ok((cpu_storage(output), cpu_storage(softmax), remainder))
}
