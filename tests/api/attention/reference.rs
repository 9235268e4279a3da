//! Attention and its gradients from their definitions, in F64 and without candle's ops.

use candle_accelerator::nn::AttentionOptions;
use candle_core::{Device, Tensor};

use crate::support::{Result, values};

#[derive(Clone, Debug)]
pub struct Case {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    /// The gradient of the output.
    pub grad: Tensor,
    pub scale: Option<f64>,
    pub causal: bool,
    pub window: Option<usize>,
    pub cap: Option<f64>,
    /// If it holds integers, they are non-zero where a key is visible.
    pub mask: Option<Tensor>,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add(sum: &mut [f64], factor: f64, row: &[f64]) {
    sum.iter_mut()
        .zip(row)
        .for_each(|(sum, value)| *sum += factor * value);
}

fn rows(tensor: &Tensor) -> Vec<Vec<f64>> {
    values(tensor)
        .chunks(tensor.dims()[3])
        .map(<[f64]>::to_vec)
        .collect()
}

impl Case {
    pub fn options(&self) -> AttentionOptions {
        let mut options = AttentionOptions::new()
            .causal(self.causal)
            .sliding_window(self.window)
            .softcap(self.cap);
        if let Some(scale) = self.scale {
            options = options.scale(scale);
        }
        match &self.mask {
            Some(mask) if mask.dtype().is_int() => options.visible_where(mask),
            Some(mask) => options.mask(mask),
            None => options,
        }
    }

    /// The output, then the gradients of the queries, keys and values.
    pub fn reference(&self) -> Result<[Tensor; 4]> {
        let (batch, heads, queries, size) = self.q.dims4()?;
        let (_, kv_heads, keys, _) = self.k.dims4()?;
        let scale = self.scale.unwrap_or(1.0 / (size as f64).sqrt());
        let mut bias = vec![0.0; batch * heads * queries * keys];
        if let Some(mask) = &self.mask {
            bias = values(&mask.broadcast_as((batch, heads, queries, keys))?);
            if mask.dtype().is_int() {
                bias = bias.into_iter().map(|kept| kept.min(1.0).ln()).collect();
            }
        }
        let like = [&self.grad, &self.q, &self.k, &self.v];
        let [grad, q, k, v] = like.map(rows);
        let mut results = [&grad, &q, &k, &v].map(|x| vec![vec![0.0; x[0].len()]; x.len()]);
        let [output, grad_q, grad_k, grad_v] = &mut results;

        for (i, bias) in bias.chunks(keys).enumerate() {
            let first = i / queries / (heads / kv_heads) * keys;
            let own = i % queries + keys;
            let capped = |j: usize| {
                let score = scale * dot(&q[i], &k[j]);
                self.cap.map_or(score, |cap| cap * (score / cap).tanh())
            };
            let mut weights: Vec<(usize, f64)> = (0..keys)
                .filter(|&key| !self.causal || key + queries <= own)
                .filter(|&key| {
                    self.window
                        .is_none_or(|size| own.abs_diff(key + queries) < size)
                })
                .filter(|&key| bias[key] > f64::NEG_INFINITY)
                .map(|key| (first + key, capped(first + key) + bias[key]))
                .collect();
            let largest = weights
                .iter()
                .map(|(_, score)| *score)
                .fold(f64::MIN, f64::max);
            let total: f64 = weights
                .iter()
                .map(|(_, score)| (score - largest).exp())
                .sum();
            for (j, weight) in &mut weights {
                *weight = (*weight - largest).exp() / total;
                add(&mut output[i], *weight, &v[*j]);
            }
            let mean = dot(&grad[i], &output[i]);
            for (j, weight) in weights {
                let slope = self.cap.map_or(1.0, |cap| 1.0 - (capped(j) / cap).powi(2));
                let grad_dot = scale * slope * weight * (dot(&grad[i], &v[j]) - mean);
                add(&mut grad_q[i], grad_dot, &k[j]);
                add(&mut grad_k[j], grad_dot, &q[i]);
                add(&mut grad_v[j], weight, &grad[i]);
            }
        }
        Ok(std::array::from_fn(|index| {
            Tensor::from_vec(results[index].concat(), like[index].shape(), &Device::Cpu).unwrap()
        }))
    }
}
