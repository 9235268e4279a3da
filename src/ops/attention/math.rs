//! Attention from candle's own ops, which hold the whole matrix of scores.

use candle_core::{D, Result, Tensor};

use super::problem::{Problem, bias_of, ensure_candle_can_index};
use crate::dispatch::sum_dtype;

pub(super) fn attend(problem: &Problem, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
    let shape = problem.scores_shape();
    ensure_candle_can_index("the math backend's scores", &shape, q.device())?;
    // F16 scores overflow easily, and candle has no BF16 product on the CPU.
    let dtype = sum_dtype(q.dtype());
    let widen = |x: &Tensor| x.to_dtype(dtype)?.contiguous();
    // Stacking the query heads of a group spares a copy of the keys and values for each.
    let rows = problem.group() * problem.queries;
    let stack = |x: Tensor| x.reshape((problem.batch, problem.kv_heads, rows, ()));

    let mut scores = stack((widen(q)? * problem.scale)?)?
        .matmul(&widen(k)?.t()?)?
        .reshape(shape)?;
    if let Some(cap) = problem.softcap {
        scores = ((scores / cap)?.tanh()? * cap)?;
    }
    if let Some(bias) = &problem.bias {
        scores = scores.broadcast_add(bias)?;
    }
    if problem.is_banded() {
        let positions = |first: isize, count: usize| {
            Tensor::arange(first as i64, first as i64 + count as i64, q.device())
        };
        let bound = |offset| positions(offset, problem.queries)?.unsqueeze(1);
        let keys = positions(0, problem.keys)?;
        let visible = (keys.broadcast_ge(&bound(problem.trail)?)?
            * keys.broadcast_le(&bound(problem.lead)?)?)?;
        scores = scores.broadcast_add(&bias_of(&visible, dtype)?)?;
    }
    // candle's one-pass softmax has no gradient, and turns a row without keys into NaN.
    let weights = if scores.track_op() || problem.bias.is_some() || problem.lead < 0 {
        softmax_or_zeros(&scores)?
    } else {
        candle_nn::ops::softmax_last_dim(&scores)?
    };
    stack(weights)?
        .matmul(&widen(v)?)?
        .reshape(problem.output_shape())?
        .to_dtype(q.dtype())
}

/// A row that is all minus infinity gives zeros, and so does its gradient.
fn softmax_or_zeros(scores: &Tensor) -> Result<Tensor> {
    let largest = scores.detach().max_keepdim(D::Minus1)?;
    let empty = largest.eq(f64::NEG_INFINITY)?;
    let shift = empty.where_cond(&largest.zeros_like()?, &largest)?;
    let powers = scores.broadcast_sub(&shift)?.exp()?;
    let totals = (powers.sum_keepdim(D::Minus1)? + empty.to_dtype(scores.dtype())?)?;
    powers.broadcast_div(&totals)
}
