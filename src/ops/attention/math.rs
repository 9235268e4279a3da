//! Attention from candle's own ops, which hold the whole matrix of scores.

use candle_core::{D, Device, Result, Tensor};

use super::ensure_room;
use super::mask::{Masks, kept_where};
use super::problem::Problem;
use crate::dispatch::sum_dtype;

pub(super) fn attend(problem: &Problem, masks: &Masks, [q, k, v]: [&Tensor; 3]) -> Result<Tensor> {
    // F16 scores overflow easily, and candle has no BF16 product on the CPU.
    let (shape, dtype) = (problem.scores_shape(), sum_dtype(q.dtype()));
    let is_tracked = [q, k, v]
        .into_iter()
        .chain(masks.learned())
        .any(Tensor::track_op);
    let hides = problem.is_banded() || masks.all().next().is_some();
    let bytes =
        copies_of_scores(is_tracked, hides, problem.softcap.is_some()) * dtype.size_in_bytes();
    ensure_room("the math backend's scores", &shape, bytes, q.device())?;

    let bias = masks.bias(dtype)?;
    let visible = visible(problem, bias.as_ref(), q.device())?;
    let widen = |x: &Tensor| x.to_dtype(dtype)?.contiguous();
    // Stacking the query heads of a group spares a copy of the keys and values for each.
    let rows = problem.group() * problem.queries;
    let stack = |x: Tensor| x.reshape((problem.batch, problem.kv_heads, rows, ()));
    let (q, k, v, output_dtype) = (
        stack((widen(q)? * problem.scale)?)?,
        widen(k)?,
        widen(v)?,
        q.dtype(),
    );

    let (mut scores, v) = if hides {
        // A product cannot skip what is hidden, and zero times NaN is NaN. So what is not finite
        // leaves the products, and spoils its key's scores instead.
        let ((k, of_keys), (v, of_values)) = (made_finite(&k)?, made_finite(&v)?);
        let spoiled = (of_keys + of_values)?.unsqueeze(2)?;
        (
            capped(q.matmul(&k.t()?)?, problem)?.broadcast_add(&spoiled)?,
            v,
        )
    } else {
        (capped(q.matmul(&k.t()?)?, problem)?, v)
    };
    scores = scores.reshape(shape)?;
    if let Some(bias) = &bias {
        scores = scores.broadcast_add(bias)?;
    }
    if let Some(visible) = &visible {
        scores = kept_where(visible, &scores, f32::NEG_INFINITY)?;
    }
    // candle's one-pass softmax has no gradient, and turns a row without keys into NaN.
    let mut weights = if scores.track_op() || bias.is_some() || problem.lead < 0 {
        softmax_or_zeros(&scores)?
    } else {
        candle_nn::ops::softmax_last_dim(&scores)?
    };
    // A spoiled row's weights are all NaN, and must not reach the gradient of values that it cannot see.
    if let Some(visible) = visible.filter(|_| v.track_op()) {
        weights = kept_where(&visible, &weights, 0.0)?;
    }
    stack(weights)?
        .matmul(&v)?
        .reshape(problem.output_shape())?
        .to_dtype(output_dtype)
}

/// About how many tensors of the scores' size live at once. A graph keeps each step's result, and
/// its backward pass makes three more.
fn copies_of_scores(is_tracked: bool, hides: bool, is_capped: bool) -> usize {
    match is_tracked {
        true => 7 + 3 * usize::from(hides) + 3 * usize::from(is_capped),
        false => 2 + usize::from(hides),
    }
}

fn capped(scores: Tensor, problem: &Problem) -> Result<Tensor> {
    match problem.softcap {
        Some(cap) => (scores / cap)?.tanh()? * cap,
        None => Ok(scores),
    }
}

/// Non-zero where a query sees a key, unless nothing can be hidden.
fn visible(problem: &Problem, bias: Option<&Tensor>, device: &Device) -> Result<Option<Tensor>> {
    let by_mask = bias
        .map(|bias| bias.detach().ne(f64::NEG_INFINITY))
        .transpose()?;
    if !problem.is_banded() {
        return Ok(by_mask);
    }
    let positions = |first: isize, count: usize| {
        Tensor::arange(first as i64, first as i64 + count as i64, device)
    };
    let bound = |offset| positions(offset, problem.queries)?.unsqueeze(1);
    let keys = positions(0, problem.keys)?;
    let in_band =
        (keys.broadcast_ge(&bound(problem.trail)?)? * keys.broadcast_le(&bound(problem.lead)?)?)?;
    Ok(Some(match by_mask {
        Some(by_mask) => by_mask.broadcast_mul(&in_band)?,
        None => in_band,
    }))
}

/// `x` with zeros for NaN and infinities; and for each row, NaN if it had any and else zero.
fn made_finite(x: &Tensor) -> Result<(Tensor, Tensor)> {
    let zero_or_nan = x.detach().sub(&x.detach())?;
    let finite = kept_where(&zero_or_nan.eq(0.0)?, x, 0.0)?;
    Ok((finite, zero_or_nan.sum(D::Minus1)?))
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
