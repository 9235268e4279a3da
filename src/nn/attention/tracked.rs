//! What candle-nn's attention functions compute, in terms of ours.

use candle_core::{DType, Device, Result, Tensor};

use crate::dispatch::wants_gradient;
use crate::error::Error;
use crate::nn::{AttentionOptions, attention};
use crate::ops::attention::ensure_room;

const OP: &str = "flash_attn";

pub(super) fn any_tracked<'a>(inputs: impl IntoIterator<Item = &'a Tensor>) -> bool {
    inputs.into_iter().any(wants_gradient)
}

/// Which keys each query sees, and how they are weighed by their distance.
#[derive(Default)]
pub(super) struct Pattern {
    /// The position of the first query among the keys, if they are not the last.
    pub offset: Option<usize>,
    /// How far a query sees back, and ahead.
    pub reach: [Option<usize>; 2],
    /// ALiBi's, one for each head.
    pub slopes: Option<Tensor>,
    /// Of `(queries, keys)`. It is added to the scores, in place of the distances if there are slopes.
    pub mask: Option<Tensor>,
}

impl Pattern {
    /// The inputs are `(batch, length, heads, size)`, and the result `(batch, heads, length, size)`.
    pub(super) fn attend(
        &self,
        [q, k, v]: [&Tensor; 3],
        scale: f32,
        softcap: Option<f32>,
    ) -> Result<Tensor> {
        let softcap = softcap.filter(|&cap| cap != 0.0).map(f64::from);
        let options = AttentionOptions::new().scale(scale.into()).softcap(softcap);
        let (queries, keys) = (q.dim(1)?, k.dim(1)?);
        let last = keys as i64 - queries as i64;
        let offset = self.offset.map_or(last, |offset| offset as i64);
        let options = match (self.reach, &self.slopes, &self.mask) {
            ([None, None], None, None) => options,
            ([back, Some(0)], None, None) if offset == last => options
                .causal(true)
                .sliding_window(back.map(|back| back.saturating_add(1))),
            _ => options.mask(&self.bias(offset, queries, keys, q.device())?),
        };
        attention(
            &q.transpose(1, 2)?,
            &k.transpose(1, 2)?,
            &v.transpose(1, 2)?,
            &options,
        )
    }

    fn bias(&self, offset: i64, queries: usize, keys: usize, device: &Device) -> Result<Tensor> {
        let heads = self.slopes.as_ref().map_or(1, Tensor::elem_count);
        let shape = (heads, queries, keys).into();
        ensure_room("the mask", &shape, 3 * size_of::<f32>(), device)?;
        let sloped = |values: Tensor| match &self.slopes {
            Some(slopes) => {
                values.broadcast_mul(&slopes.to_dtype(DType::F32)?.reshape(((), 1, 1))?)
            }
            None => Ok(values),
        };
        if let Some(mask) = &self.mask {
            return sloped(mask.to_dtype(DType::F32)?.reshape((queries, keys))?);
        }
        let own = Tensor::arange(offset, offset + queries as i64, device)?.unsqueeze(1)?;
        let ahead = Tensor::arange(0, keys as i64, device)?
            .broadcast_sub(&own)?
            .to_dtype(DType::F32)?;
        let [back, front] = self
            .reach
            .map(|reach| reach.map_or(f64::INFINITY, |reach| reach as f64));
        let visible = (ahead.ge(-back)? * ahead.le(front)?)?
            .to_dtype(DType::F32)?
            .log()?;
        match self.slopes {
            Some(_) => sloped(ahead.abs()?.neg()?)?.broadcast_add(&visible),
            None => Ok(visible),
        }
    }
}

/// ALiBi's slopes as candle-nn spaces them, if `max_bias` asks for any.
pub(super) fn slopes(q: &Tensor, max_bias: Option<f32>) -> Result<Option<Tensor>> {
    let heads = q.dim(2)?;
    let slopes = |max_bias: f32| {
        let step = max_bias / heads.next_power_of_two() as f32;
        Tensor::from_iter(
            (1..=heads).map(|head| (-step * head as f32).exp2()),
            q.device(),
        )
    };
    max_bias.filter(|&bias| bias > 0.0).map(slopes).transpose()
}

/// The inputs and the result are `(positions, heads, size)`, with one sequence after another.
pub(super) fn packed(
    [q, k, v]: [&Tensor; 3],
    lengths: [&Tensor; 2],
    slopes: Option<&Tensor>,
    scale: f32,
    causal: bool,
    window: [Option<usize>; 2],
) -> Result<Tensor> {
    let refuse = |reason: &str| Err(Error::argument(OP, reason).into());
    let ahead = match window {
        [None, Some(_)] => return refuse("a right window needs a left one"),
        [Some(_), None] => Some(0),
        [_, right] => {
            if causal {
                Some(0)
            } else {
                right
            }
        }
    };
    let pattern = Pattern {
        reach: [window[0], ahead],
        slopes: slopes.cloned(),
        ..Pattern::default()
    };
    let (of_queries, of_keys) = (lengths[0].to_vec1::<u32>()?, lengths[1].to_vec1::<u32>()?);
    if of_queries.len() != of_keys.len() {
        return refuse("the queries and the keys must have as many sequences");
    }
    let (mut outputs, mut starts) = (Vec::new(), [0, 0]);
    for (queries, keys) in of_queries.into_iter().zip(of_keys) {
        let sizes = [queries as usize, keys as usize];
        let part = |x: &Tensor, side: usize| x.narrow(0, starts[side], sizes[side])?.unsqueeze(0);
        if queries > 0 {
            let output = pattern.attend([&part(q, 0)?, &part(k, 1)?, &part(v, 1)?], scale, None)?;
            outputs.push(output.squeeze(0)?.transpose(0, 1)?);
        }
        starts = [starts[0] + sizes[0], starts[1] + sizes[1]];
    }
    if starts != [q.dim(0)?, k.dim(0)?] {
        return refuse("the lengths must add up to the positions of the queries and the keys");
    }
    if outputs.is_empty() {
        q.narrow(0, 0, 0)
    } else {
        Tensor::cat(&outputs, 0)
    }
}
