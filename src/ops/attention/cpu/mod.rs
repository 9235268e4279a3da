//! The fused passes on the CPU. Each task owns a block of rows of a result, held as panels, and
//! walks over the other sequence a tile at a time. The tasks depend only on the shapes, so the bits
//! do not depend on the number of threads.

mod backward;
mod block;
mod panel;
mod scorer;

use candle_core::Storage;

use super::problem::Problem;
use crate::dispatch::simd::{self, split};
use crate::dispatch::{Float, View, cpu_storage};
use crate::error::Result;
pub(super) use backward::backward;
use block::{BLOCK, Rows, blocks, is_worth_threads, overlap, store, take};
use panel::{LANES, Lanes, OnlineSoftmax};
use scorer::Scorer;
pub(super) use scorer::in_units_of_log_2;

/// The rows of a passing tile.
const STEP: usize = 96;

pub(super) fn forward<T: Float>(
    problem: &Problem,
    q: View,
    k: View,
    v: View,
    bias: Option<View>,
) -> Result<(Storage, Storage)> {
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

    let mut rest = (&mut output[..], &mut softmax[..]);
    let tasks = blocks(problem, problem.heads, problem.queries).map(|block| {
        let rows = block.rows.len();
        (
            block,
            take(&mut rest.0, rows * size),
            take(&mut rest.1, 2 * rows),
        )
    });
    simd::map(
        tasks,
        is_worth_threads(problem),
        |(block, output, softmax)| {
            let kv_head = block.head.shared_by(problem.group());
            let queries = q.panels(block.head, block.rows.clone());
            let mut sums = vec![Lanes::default(); queries.len()];
            let mut online = [OnlineSoftmax::EMPTY; BLOCK / LANES];
            let (mut k_tile, mut v_tile) = (Vec::new(), Vec::new());
            let mut scores = [Lanes::default(); STEP];

            for keys in split(problem.keys_for(block.rows.clone()), STEP) {
                let k = k.tile(kv_head, keys.clone(), &mut k_tile);
                let v = v.tile(kv_head, keys.clone(), &mut v_tile);
                for ((rows, columns), online) in block.panels(size).zip(&mut online) {
                    let Some(seen) = overlap(&keys, problem.keys_for(rows.clone())) else {
                        continue;
                    };
                    let (scores, skipped) =
                        (&mut scores[..seen.len()], (seen.start - keys.start) * size);
                    panel::dots::<false>(scores, &k[skipped..], &queries[columns.clone()]);
                    scorer.scale(scores, &mut []);
                    scorer.mask::<false>(scores, block.head, rows, seen);
                    online.absorb(scores, &mut sums[columns.clone()]);
                    panel::add_weighted(&mut sums[columns], &v[skipped..], scores);
                }
            }
            for (row, saved) in softmax.as_chunks_mut().0.iter_mut().enumerate() {
                let (online, lane) = (&online[row / LANES], row % LANES);
                *saved = [online.shift.0[lane], online.factor(lane)];
            }
            store(output, &sums, size, |row| softmax[2 * row + 1]);
        },
    );
    Ok((cpu_storage(output), cpu_storage(softmax)))
}
