//! The ops' definitions, in F64 and without candle.

use candle_accelerator::nn::loss::Reduction;
use candle_core::{DType, Device, Tensor};

use crate::support::Result;

#[derive(Clone)]
pub struct Array {
    pub dims: Vec<usize>,
    pub values: Vec<f64>,
}

impl Array {
    pub fn new(dims: &[usize], value: impl FnMut(usize) -> f64) -> Self {
        let values = (0..dims.iter().product()).map(value).collect();
        Self {
            dims: dims.to_vec(),
            values,
        }
    }

    pub fn tensor(&self, dtype: DType, device: &Device) -> Result<Tensor> {
        if self.values.is_empty() {
            return Ok(Tensor::zeros(&self.dims[..], dtype, device)?);
        }
        let on_host = Tensor::from_slice(&self.values, &self.dims[..], &Device::Cpu)?;
        Ok(on_host.to_dtype(dtype)?.to_device(device)?)
    }

    /// The element at a place on every axis.
    pub fn at(&self, place: &[usize]) -> f64 {
        self.values[place
            .iter()
            .zip(&self.dims)
            .fold(0, |index, (at, len)| index * len + at)]
    }

    /// From each element's place on every axis.
    pub fn from_places<const N: usize>(
        dims: [usize; N],
        value: impl Fn([usize; N]) -> f64,
    ) -> Self {
        Self::new(&dims, |index| {
            value(std::array::from_fn(|axis| {
                index / dims[axis + 1..].iter().product::<usize>() % dims[axis]
            }))
        })
    }

    pub fn width(&self) -> usize {
        self.dims[self.dims.len() - 1]
    }

    pub fn row(&self, index: usize) -> &[f64] {
        &self.values[index * self.width()..][..self.width()]
    }

    /// Each row, by its number, becomes one of `width` values.
    pub fn map_rows(&self, width: usize, row: impl Fn(usize, &[f64]) -> Vec<f64>) -> Self {
        let leading = &self.dims[..self.dims.len() - 1];
        let rows = 0..leading.iter().product();
        Self {
            dims: [leading, &[width]].concat(),
            values: rows.flat_map(|index| row(index, self.row(index))).collect(),
        }
    }

    pub fn map(&self, value: impl Fn(f64) -> f64) -> Self {
        Self::new(&self.dims, |index| value(self.values[index]))
    }

    /// With two neighbouring axes swapped.
    pub fn swapped(&self, axis: usize) -> Self {
        let mut dims = self.dims.clone();
        dims.swap(axis, axis + 1);
        let (a, b, inner) = (
            dims[axis],
            dims[axis + 1],
            dims[axis + 2..].iter().product::<usize>(),
        );
        Self::new(&dims, |index| {
            let (outer, i, j) = (
                index / (a * b * inner),
                index / (b * inner) % a,
                index / inner % b,
            );
            self.values[((outer * b + j) * a + i) * inner + index % inner]
        })
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn silu(x: f64) -> f64 {
    x * sigmoid(x)
}

/// From the series of the normal distribution function, whose terms all have one sign.
pub fn gelu(x: f64) -> f64 {
    let terms = (0..80).scan(x, |term, n| {
        Some(std::mem::replace(
            term,
            *term * x * x / f64::from(2 * n + 3),
        ))
    });
    x * (0.5 + terms.sum::<f64>() * (-0.5 * x * x).exp() / std::f64::consts::TAU.sqrt())
}

pub fn gelu_tanh(x: f64) -> f64 {
    0.5 * x * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
}

pub fn linear(x: &Array, weight: &Array, bias: Option<&Array>) -> Array {
    let outputs = weight.dims[0];
    x.map_rows(outputs, |_, x| {
        let output =
            |index| dot(x, weight.row(index)) + bias.map_or(0.0, |bias| bias.values[index]);
        (0..outputs).map(output).collect()
    })
}

pub fn norm(x: &Array, weight: &Array, bias: Option<&Array>, centres: bool, eps: f64) -> Array {
    x.map_rows(x.width(), |_, x| {
        let centre = if centres { mean(x) } else { 0.0 };
        let spread =
            (mean(&x.iter().map(|x| (x - centre).powi(2)).collect::<Vec<_>>()) + eps).sqrt();
        let output = |at: usize| {
            (x[at] - centre) / spread * weight.values[at] + bias.map_or(0.0, |bias| bias.values[at])
        };
        (0..x.len()).map(output).collect()
    })
}

fn logs_of(row: &[f64]) -> Vec<f64> {
    let largest = row.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = row.iter().map(|x| (x - largest).exp()).sum();
    row.iter().map(|x| x - largest - total.ln()).collect()
}

pub fn log_softmax(x: &Array) -> Array {
    x.map_rows(x.width(), |_, row| logs_of(row))
}

/// `x` is `(batch, heads, length, size)`.
pub fn rope(x: &Array, cos: &Array, sin: &Array, interleaved: bool) -> Array {
    let (heads, length, pairs) = (x.dims[1], x.dims[2], x.width() / 2);
    x.map_rows(2 * pairs, |row, x| {
        let batch_start = if cos.dims.len() == 3 {
            row / (heads * length) * cos.dims[1]
        } else {
            0
        };
        let (cos, sin) = (
            cos.row(batch_start + row % length),
            sin.row(batch_start + row % length),
        );
        let mut y = x.to_vec();
        for pair in 0..pairs {
            let (a, b) = if interleaved {
                (2 * pair, 2 * pair + 1)
            } else {
                (pair, pairs + pair)
            };
            (y[a], y[b]) = (
                x[a] * cos[pair] - x[b] * sin[pair],
                x[a] * sin[pair] + x[b] * cos[pair],
            );
        }
        y
    })
}

/// Of log-probabilities.
pub fn nll(
    logs: &Array,
    targets: &Array,
    ignored: f64,
    smoothing: f64,
    reduction: Reduction,
) -> Array {
    let losses = Array::new(&targets.dims, |row| match targets.values[row] {
        target if target == ignored => 0.0,
        target => {
            -(1.0 - smoothing) * logs.row(row)[target as usize] - smoothing * mean(logs.row(row))
        }
    });
    let count = match reduction {
        Reduction::Mean => targets
            .values
            .iter()
            .filter(|&&target| target != ignored)
            .count(),
        Reduction::Sum => 1,
        _ => return losses,
    };
    Array::new(&[], |_| losses.values.iter().sum::<f64>() / count as f64)
}

pub fn attention(
    [q, k, v]: [&Array; 3],
    causal: bool,
    window: Option<usize>,
    cap: Option<f64>,
) -> Array {
    let (group, queries, keys, size) = (q.dims[1] / k.dims[1], q.dims[2], k.dims[2], q.width());
    q.map_rows(size, |row, q| {
        let (first, own) = (
            row / queries / group * keys,
            (row % queries + keys) as i64 - queries as i64,
        );
        let sees = |&key: &usize| {
            let back = own - key as i64;
            (back >= 0 || !causal) && window.is_none_or(|window| back.abs() < window as i64)
        };
        let seen: Vec<_> = (0..keys).filter(sees).map(|key| first + key).collect();
        let scores = seen
            .iter()
            .map(|&key| dot(q, k.row(key)) / (size as f64).sqrt());
        let scores: Vec<_> = scores
            .map(|s| cap.map_or(s, |cap| cap * (s / cap).tanh()))
            .collect();
        let weights: Vec<_> = logs_of(&scores).into_iter().map(f64::exp).collect();
        let output = |at: usize| {
            seen.iter()
                .zip(&weights)
                .map(|(&key, weight)| weight * v.row(key)[at])
                .sum()
        };
        (0..size).map(output).collect()
    })
}
