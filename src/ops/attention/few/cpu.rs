//! A few queries on the CPU. A task has some keys of one head, and all the queries that share them.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use candle_core::Storage;

use super::MAX_HEAD_SIZE;
use crate::dispatch::simd::math::{power_of_two, tanh};
use crate::dispatch::simd::vector::{LANES, Vector, VectorWork, with_vectors};
use crate::dispatch::simd::{self, reduce, vectorised};
use crate::dispatch::{Float, Rows, View, cpu_storage};
use crate::error::Result;
use crate::ops::attention::cpu::{biased, mean_of};
use crate::ops::attention::problem::{Problem, strides};

/// The keys of a task: few enough to stay in the first-level cache from one query to the next.
const SHARE: usize = 64;
/// Below this many values in the keys, waking other threads costs more than they save.
const PARALLEL_FROM: usize = 1 << 13;
/// The vectors of a row that are worked on at once.
const WIDTH: usize = 4;

pub(super) fn attend<T: Float>(
    problem: &Problem,
    q: View,
    k: View,
    v: View,
    bias: Option<View>,
    positions: Option<View>,
) -> Result<Storage> {
    let inputs = Inputs {
        problem,
        q: q.rows::<T>()?,
        k: k.rows()?,
        v: v.rows()?,
        bias: bias
            .map(View::onwards)
            .transpose()?
            .zip(bias.map(|bias| strides(bias.layout()))),
    };
    let (size, rows, positions) = (
        problem.head_size,
        problem.group() * problem.queries,
        positions.map(View::values::<u32>).transpose()?,
    );
    let length = |batch: usize| {
        positions.as_ref().map_or(problem.keys, |all| {
            all[batch * problem.queries] as usize + problem.queries
        })
    };
    let seen = |matrix: usize| match length(matrix / problem.kv_heads) {
        lost if lost > problem.keys => 0..0,
        length => problem.keys_within(length, 0..problem.queries),
    };

    let matrices = 0..problem.batch * problem.kv_heads;
    let shares = || {
        matrices
            .clone()
            .flat_map(|matrix| simd::split(seen(matrix), SHARE).map(move |keys| (matrix, keys)))
    };
    let (count, pitch) = (shares().count(), rows * (size + 2));
    let mut partials = simd::filled(0f32, count * pitch)?;
    let mut tasks = shares()
        .zip(partials.chunks_mut(pitch))
        .map(|((matrix, keys), partials)| {
            let (batch, kv_head) = (matrix / problem.kv_heads, matrix % problem.kv_heads);
            Task {
                inputs: &inputs,
                batch,
                kv_head,
                length: length(batch),
                keys,
                partials,
            }
        });
    // Each thread takes neighbours, since a task fetches the keys of the next.
    let threads = if count * SHARE * size < PARALLEL_FROM {
        1
    } else {
        simd::threads()
    };
    let runs = (0..threads).map(|_| Vec::from_iter(tasks.by_ref().take(count.div_ceil(threads))));
    simd::map(runs, threads > 1, |run| {
        run.into_iter().for_each(with_vectors)
    });

    let (mut output, mut partials) = (
        simd::filled(T::narrow(f32::NAN), q.elem_count())?,
        &partials[..],
    );
    vectorised!(
        for (matrix, output) in output.chunks_mut(rows * size).enumerate() {
            let own;
            (own, partials) = partials.split_at(seen(matrix).len().div_ceil(SHARE) * pitch);
            if length(matrix / problem.kv_heads) <= problem.keys {
                for (row, output) in output.chunks_mut(size).enumerate() {
                    join(own.chunks(size + 2).skip(row).step_by(rows), output);
                }
            }
        }
    );
    Ok(cpu_storage(output))
}

/// Each part has the weighted values, then a shift and the total of the weights, which are
/// `e^(score - shift)` times the same power of two.
#[inline(always)]
fn join<'a, T: Float>(parts: impl Iterator<Item = &'a [f32]> + Clone, output: &mut [T]) {
    let size = output.len();
    let shift = parts
        .clone()
        .map(|part| part[size])
        .fold(f32::MIN, f32::max);
    let (mut sums, mut total) = ([0f32; MAX_HEAD_SIZE], 0f32);
    for part in parts {
        let decay = power_of_two((part[size] - shift) * LOG2_E);
        total = part[size + 1].mul_add(decay, total);
        for (sum, value) in sums.iter_mut().zip(&part[..size]) {
            *sum = value.mul_add(decay, *sum);
        }
    }
    let factor = if total == 0.0 { 0.0 } else { total.recip() };
    for (target, sum) in output.iter_mut().zip(&sums) {
        *target = T::narrow(mean_of::<T>(*sum, factor));
    }
}

struct Inputs<'a, T: Float> {
    problem: &'a Problem,
    q: Rows<'a, T>,
    k: Rows<'a, T>,
    v: Rows<'a, T>,
    bias: Option<(&'a [f32], [usize; 4])>,
}

struct Task<'a, T: Float> {
    inputs: &'a Inputs<'a, T>,
    batch: usize,
    kv_head: usize,
    /// Of the whole sequence.
    length: usize,
    keys: Range<usize>,
    /// For each query, as [`join`] reads them.
    partials: &'a mut [f32],
}

impl<T: Float> VectorWork for Task<'_, T> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let Self {
            inputs,
            batch,
            kv_head,
            length,
            keys,
            partials,
        } = self;
        let (problem, size) = (inputs.problem, inputs.problem.head_size);
        let ceiling = power_of_two(-problem.headroom());
        let (mut k, mut v) = ([&[][..]; SHARE], [&[][..]; SHARE]);
        for (at, key) in keys.clone().enumerate() {
            (k[at], v[at]) = (
                inputs.k.at([batch, kv_head, key]),
                inputs.v.at([batch, kv_head, key]),
            );
        }
        for (row, partial) in partials.chunks_mut(size + 2).enumerate() {
            let (head, query) = (
                kv_head * problem.group() + row / problem.queries,
                row % problem.queries,
            );
            let seen = problem.keys_within(length, query..query + 1);
            let first = seen.start.clamp(keys.start, keys.end);
            let seen = first..seen.end.clamp(first, keys.end);
            let places = seen.start - keys.start..seen.end - keys.start;

            let mut scores = [0f32; SHARE];
            for left in (0..size).step_by(WIDTH * LANES) {
                let q = vectors::<V, T>(&inputs.q.at([batch, head, query])[left..]);
                for (score, at) in scores.iter_mut().zip(places.clone()) {
                    if row == 0 {
                        fetch(v[at].as_ptr().wrapping_add(left));
                    }
                    let k = vectors::<V, T>(&k[at][left..]);
                    let mut products = q[0].mul(k[0]);
                    for part in 1..WIDTH {
                        products = q[part].mul_add(k[part], products);
                    }
                    *score += products.sum();
                }
            }
            inputs.scale_and_mask(&mut scores, [batch, head, query], seen);
            let (shift, mut weights) = (reduce::largest(&scores).max(f32::MIN), scores);
            for weight in &mut weights {
                *weight = power_of_two((*weight - shift) * LOG2_E) * ceiling;
            }

            let (sums, rest) = partial.split_at_mut(size);
            rest.copy_from_slice(&[shift, reduce::total(&weights)]);
            for (targets, left) in sums
                .chunks_mut(WIDTH * LANES)
                .zip((0..).step_by(WIDTH * LANES))
            {
                let mut sums = [V::splat(0.0); WIDTH];
                for ((&score, &weight), at) in scores.iter().zip(&weights).zip(places.clone()) {
                    // In a cache, the next task's keys follow these.
                    if row + 1 == problem.group() * problem.queries {
                        fetch(k[at].as_ptr().wrapping_add(SHARE * size + left));
                    }
                    // A hidden value may be anything.
                    if score != f32::NEG_INFINITY {
                        let v = vectors::<V, T>(&v[at][left..]);
                        for part in 0..WIDTH {
                            sums[part] = v[part].mul_add(V::splat(weight), sums[part]);
                        }
                    }
                }
                for (targets, sums) in targets.chunks_mut(LANES).zip(sums) {
                    match targets.first_chunk_mut() {
                        Some(whole) => *whole = sums.to_array(),
                        None => targets.copy_from_slice(&sums.to_array()[..targets.len()]),
                    }
                }
            }
        }
    }
}

impl<T: Float> Inputs<'_, T> {
    /// Turns the dot products with `keys` into scores, and hides the places after them.
    #[inline(always)]
    fn scale_and_mask(
        &self,
        scores: &mut [f32; SHARE],
        [batch, head, query]: [usize; 3],
        keys: Range<usize>,
    ) {
        let Problem { scale, softcap, .. } = *self.problem;
        if let Some(cap) = softcap {
            for score in &mut *scores {
                *score = tanh(*score * (scale as f32 / cap as f32));
            }
        }
        for (at, score) in scores.iter_mut().enumerate() {
            *score = if at < keys.len() {
                *score * softcap.unwrap_or(scale) as f32
            } else {
                f32::NEG_INFINITY
            };
        }
        if let Some((bias, strides)) = self.bias {
            let row = &bias[batch * strides[0] + head * strides[1] + query * strides[2]..];
            for (score, key) in scores.iter_mut().zip(keys) {
                *score = biased(*score, row[key * strides[3]]);
            }
        }
    }
}

/// The start of a row, and zeros where it has ended.
#[inline(always)]
fn vectors<V: Vector, T: Float>(row: &[T]) -> [V; WIDTH] {
    let mut vectors = [V::splat(0.0); WIDTH];
    if let Some(whole) = row.first_chunk::<{ WIDTH * LANES }>() {
        for (vector, part) in vectors.iter_mut().zip(whole.as_chunks().0) {
            *vector = V::load(part);
        }
        return vectors;
    }
    for (vector, part) in vectors.iter_mut().zip(row.chunks(LANES)) {
        *vector = V::load_padded(part);
    }
    vectors
}

/// Asks early for what [`vectors`] will read.
#[inline(always)]
fn fetch<T>(first: *const T) {
    simd::prefetch(first, WIDTH * LANES);
}
