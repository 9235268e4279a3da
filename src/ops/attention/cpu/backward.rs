//! The backward pass on the CPU, which finds each score once for all three gradients.
//!
//! A task owns some blocks of one head's keys and values. It also sums what those keys give to the
//! queries' gradient, and the sums of a head's tasks are added up at the end.

use candle_core::Storage;

use super::STEP;
use super::block::{
    BLOCK, Block, Head, Rows, blocks, is_worth_threads, make_finite, overlap, store, take,
};
use super::panel::{self, LANES, Lanes};
use super::scorer::Scorer;
use crate::dispatch::simd::reduce::{dot, wide};
use crate::dispatch::simd::{self, split, vectorised};
use crate::dispatch::{Float, View, cpu_storage};
use crate::error::Result;
use crate::ops::attention::problem::Problem;

/// With fewer heads than this, each is split among several tasks.
const LEAST_TASKS: usize = 16;

#[expect(clippy::too_many_arguments, reason = "each input of `kernel!` is one")]
pub(in crate::ops::attention) fn backward<T: Float>(
    (problem, wanted): (&Problem, [bool; 3]),
    q: View,
    k: View,
    v: View,
    bias: Option<View>,
    grad: View,
    output: View,
    softmax: View,
    remainder: Option<View>,
) -> Result<[Option<Storage>; 3]> {
    let room =
        |wanted, input: View| simd::filled(T::zero(), if wanted { input.elem_count() } else { 0 });
    let (mut grad_k, mut grad_v) = (room(wanted[1], k)?, room(wanted[2], v)?);
    let mut dots = row_dots::<T>(output, grad)?;
    if let Some(remainder) = remainder {
        for (dot, rest) in dots.iter_mut().zip(row_dots::<T>(remainder, grad)?) {
            *dot += rest;
        }
    }
    let pass = BackwardPass::<T> {
        problem,
        scorer: Scorer::new(problem, bias)?,
        q: Rows::new(q)?,
        k: Rows::new(k)?,
        v: Rows::new(v)?,
        grad: Rows::new(grad)?,
        softmax: softmax.onwards::<f32>()?.as_chunks().0,
        dots,
    };

    let (matrices, blocks_per_head) = (
        problem.batch * problem.kv_heads,
        problem.keys.div_ceil(BLOCK),
    );
    let parts = LEAST_TASKS.div_ceil(matrices).min(blocks_per_head);
    let mut tasks: Vec<Vec<_>> = (0..matrices * parts).map(|_| Vec::new()).collect();
    let mut rest = (&mut grad_k[..], &mut grad_v[..]);
    for (index, block) in blocks(problem, problem.kv_heads, problem.keys).enumerate() {
        // Dealing the blocks out evens the work under a causal mask.
        let task = index / blocks_per_head * parts + index % blocks_per_head % parts;
        let len = block.rows.len() * problem.head_size;
        tasks[task].push((block, take(&mut rest.0, len), take(&mut rest.1, len)));
    }
    let query_sums = simd::map(tasks, is_worth_threads(problem), |blocks| {
        let len = problem.group() * pass.strips() * problem.queries;
        let mut sums = simd::filled(Lanes::default(), if wanted[0] { len } else { 0 })?;
        for (block, grad_k, grad_v) in blocks {
            pass.block(&block, &mut sums, grad_k, grad_v);
        }
        Ok(sums)
    });
    let query_sums = query_sums.into_iter().collect::<Result<Vec<_>>>()?;
    let grad_q = wanted[0]
        .then(|| pass.gather(&query_sums, parts))
        .transpose()?;
    Ok([
        grad_q,
        wanted[1].then_some(grad_k),
        wanted[2].then_some(grad_v),
    ]
    .map(|values| values.map(cpu_storage)))
}

/// Each query's dot product of output and gradient.
fn row_dots<T: Float>(output: View, grad: View) -> Result<Vec<f32>> {
    let (output, grad) = (output.rows::<T>()?, grad.rows::<T>()?);
    let band = simd::band(output.width());
    let ([dots], _) = simd::collect_rows(output.count(), band, [1], |rows, [sink]| {
        let mut buffers = (Vec::new(), Vec::new());
        vectorised!(for place in output.places(rows) {
            sink.copy(&[dot(
                wide(output.at(place), &mut buffers.0),
                wide(grad.at(place), &mut buffers.1),
            )]);
        })
    })?;
    Ok(dots)
}

struct BackwardPass<'a, T: Float> {
    problem: &'a Problem,
    scorer: Scorer<'a>,
    q: Rows<'a, T>,
    k: Rows<'a, T>,
    v: Rows<'a, T>,
    grad: Rows<'a, T>,
    softmax: &'a [[f32; 2]],
    dots: Vec<f32>,
}

impl<T: Float> BackwardPass<'_, T> {
    /// A task's sums for the queries are cut into strips of `LANES` columns, and lie by head, then
    /// by strip, then by query.
    fn strips(&self) -> usize {
        self.problem.head_size.div_ceil(LANES)
    }

    /// The block's keys in strips, each as long as its panels. One that is not finite has
    /// already spoiled the queries that see it, and must not reach the others.
    fn key_strips(&self, block: &Block) -> Vec<Lanes> {
        let len = block.rows.len().next_multiple_of(LANES);
        let mut strips = vec![Lanes::default(); self.strips() * len];
        vectorised!(for (index, row) in block.rows.clone().enumerate() {
            for (strip, values) in self.k.row(block.head, row).chunks(LANES).enumerate() {
                for (target, value) in strips[strip * len + index].0.iter_mut().zip(values) {
                    *target = value.widen();
                }
            }
        });
        make_finite(bytemuck::cast_slice_mut(&mut strips), LANES);
        strips
    }

    /// A gradient that is not wanted has no room.
    fn block(&self, block: &Block, query_sums: &mut [Lanes], grad_k: &mut [T], grad_v: &mut [T]) {
        let (problem, size) = (self.problem, self.problem.head_size);
        let keys = self.k.panels(block.head, block.rows.clone());
        let values = self.v.panels(block.head, block.rows.clone());
        let key_strips = self.key_strips(block);
        let [mut key_sums, mut value_sums] = [(); 2].map(|()| vec![Lanes::default(); keys.len()]);
        let (mut q_tile, mut grad_tile) = (Vec::new(), Vec::new());
        let [mut weights, mut grad_scores, mut slopes] = [[Lanes::default(); STEP]; 3];

        for member in 0..problem.group() {
            let head = Head {
                index: block.head.index * problem.group() + member,
                ..block.head
            };
            let first_row = (head.batch * problem.heads + head.index) * problem.queries;
            for queries in split(problem.queries_for(block.rows.clone()), STEP) {
                let q = self.q.tile(head, queries.clone(), &mut q_tile);
                self.scorer.scale(q);
                let grad = self.grad.tile(head, queries.clone(), &mut grad_tile);
                for (rows, columns) in block.panels(size) {
                    let Some(seeing) = overlap(&queries, problem.queries_for(rows.clone())) else {
                        continue;
                    };
                    let skipped = (seeing.start - queries.start) * size;
                    let (q, grad) = (&q[skipped..], &grad[skipped..]);
                    let (weights, grad_scores) = (
                        &mut weights[..seeing.len()],
                        &mut grad_scores[..seeing.len()],
                    );
                    panel::dots::<false>(weights, q, &keys[columns.clone()]);
                    panel::dots::<false>(grad_scores, grad, &values[columns.clone()]);
                    self.scorer.cap(weights, &mut slopes);
                    self.scorer
                        .mask::<true>(weights, head, rows.clone(), seeing.clone());
                    let first = first_row + seeing.start;
                    panel::softmax_backward(
                        weights,
                        grad_scores,
                        &self.softmax[first..],
                        &self.dots[first..],
                    );
                    if problem.softcap.is_some() {
                        panel::multiply(grad_scores, &slopes);
                    }

                    if !grad_v.is_empty() {
                        panel::add_weighted(&mut value_sums[columns.clone()], grad, weights);
                    }
                    if !grad_k.is_empty() {
                        panel::add_weighted(&mut key_sums[columns], q, grad_scores);
                    }
                    let sums = query_sums
                        .chunks_exact_mut(problem.queries)
                        .skip(member * self.strips());
                    for (sums, keys) in
                        sums.zip(key_strips.chunks_exact(key_strips.len() / self.strips()))
                    {
                        let keys = &keys[rows.start - block.rows.start..][..LANES];
                        panel::dots::<true>(
                            &mut sums[seeing.clone()],
                            bytemuck::cast_slice::<_, f32>(grad_scores),
                            keys,
                        );
                    }
                }
            }
        }
        store(grad_k, &key_sums, size, |_, sum| sum);
        store(grad_v, &value_sums, size, |_, sum| sum);
    }

    /// The queries' gradient, from the sums of each head's `parts` tasks.
    fn gather(&self, sums: &[Vec<Lanes>], parts: usize) -> Result<Vec<T>> {
        let Problem {
            queries,
            head_size: size,
            scale,
            ..
        } = *self.problem;
        let (heads, group) = (
            self.problem.batch * self.problem.heads,
            self.problem.group(),
        );
        let ([grad_q], _) =
            simd::collect_rows(heads * queries, simd::band(size), [size], |rows, [sink]| {
                vectorised!(for row in rows {
                    let (head, query) = (row / queries, row % queries);
                    for (strip, columns) in split(0..size, LANES).enumerate() {
                        let at = (head % group * self.strips() + strip) * queries + query;
                        let mut total = [0.0; LANES];
                        for part in &sums[head / group * parts..][..parts] {
                            for (total, sum) in total.iter_mut().zip(part[at].0) {
                                *total += sum;
                            }
                        }
                        sink.map(&total[..columns.len()], |total| {
                            T::narrow(total * scale as f32)
                        });
                    }
                })
            })?;
        Ok(grad_q)
    }
}
