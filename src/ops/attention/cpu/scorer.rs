//! Which keys a query sees, and with what bias.

use std::array::from_fn;
use std::ops::Range;

use super::block::Head;
use super::panel::{self, LANES, Lanes};
use crate::dispatch::View;
use crate::dispatch::simd::vectorised;
use crate::error::Result;
use crate::ops::attention::problem::{Problem, strides};

/// Turns dot products into scores, which are minus infinity where they are hidden.
pub(super) struct Scorer<'a> {
    problem: &'a Problem,
    bias: Option<(&'a [f32], [usize; 4])>,
}

impl<'a> Scorer<'a> {
    pub(super) fn new(problem: &'a Problem, bias: Option<View<'a>>) -> Result<Self> {
        let values = bias.map(View::onwards).transpose()?;
        let bias = values.zip(bias.map(|bias| strides(bias.layout())));
        Ok(Self { problem, bias })
    }

    /// Whether any of `keys` can be hidden from any of `queries`.
    pub(super) fn may_hide(&self, queries: &Range<usize>, keys: &Range<usize>) -> bool {
        let seen_by = |query: usize| self.problem.keys_for(query..query + 1);
        self.bias.is_some()
            || seen_by(queries.start).end < keys.end
            || seen_by(queries.end - 1).start > keys.start
    }

    /// Scales queries, which are far fewer values than their dot products.
    pub(super) fn scale(&self, queries: &mut [f32]) {
        let scale = self.problem.scale as f32;
        vectorised!(for value in queries {
            *value *= scale;
        })
    }

    /// With a cap, applies it, and `slopes` gets its slopes if there is room for any.
    pub(super) fn cap(&self, scores: &mut [Lanes], slopes: &mut [Lanes]) {
        if let Some(cap) = self.problem.softcap {
            panel::cap(scores, (cap as f32).recip(), slopes);
            panel::scale(scores, cap as f32);
        }
    }

    /// The `lanes` of `scores` are queries and its `columns` keys, or the reverse if `BY_KEY`.
    pub(super) fn mask<const BY_KEY: bool>(
        &self,
        scores: &mut [Lanes],
        head: Head,
        lanes: Range<usize>,
        columns: Range<usize>,
    ) {
        if let Some((bias, [batch, index, query, key])) = self.bias {
            let (lane_stride, column_stride) = if BY_KEY { (key, query) } else { (query, key) };
            let bias = &bias[head.batch * batch + head.index * index..];
            // Spare lanes repeat the last row.
            let starts: [usize; LANES] =
                from_fn(|lane| (lanes.start + lane).min(lanes.end - 1) * lane_stride);
            vectorised!(
                for (scores, column) in scores.iter_mut().zip(columns.clone()) {
                    let bias = &bias[column * column_stride..];
                    let mut values = [bias[0]; LANES];
                    if lane_stride != 0 {
                        for (value, &start) in values.iter_mut().zip(&starts) {
                            *value = bias[start];
                        }
                    }
                    for (score, value) in scores.0.iter_mut().zip(values) {
                        *score = biased(*score, value);
                    }
                }
            );
        }
        let visible = |column: usize| match BY_KEY {
            true => self.problem.keys_for(column..column + 1),
            false => self.problem.queries_for(column..column + 1),
        };
        // Both ends of a column's visible lanes only rise, so the outer columns speak for all.
        if visible(columns.end - 1).start > lanes.start
            || visible(columns.start).end < lanes.start + LANES
        {
            let lane_of = |position: usize| position.saturating_sub(lanes.start).min(LANES) as u32;
            vectorised!(for (scores, column) in scores.iter_mut().zip(columns) {
                let (first, end) = (lane_of(visible(column).start), lane_of(visible(column).end));
                for (lane, score) in (0..).zip(&mut scores.0) {
                    *score = if lane >= first && lane < end {
                        *score
                    } else {
                        f32::NEG_INFINITY
                    };
                }
            });
        }
    }
}

/// A bias of minus infinity hides even NaN.
#[inline(always)]
pub(in crate::ops::attention) fn biased(score: f32, bias: f32) -> f32 {
    if bias == f32::NEG_INFINITY {
        bias
    } else {
        score + bias
    }
}
