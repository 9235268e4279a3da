//! BatchNorm and GroupNorm on the CPU. Runs are summed in F32, and sets of them in F64.

use std::borrow::Cow;

use candle_core::Storage;

use super::Sets;
use crate::dispatch::simd::reduce::{dot, total, wide};
use crate::dispatch::simd::{self, Sink, vectorised};
use crate::dispatch::{Float, View, cpu_storage};
use crate::error::Result;

impl Sets {
    fn set_of(self, run: usize) -> usize {
        run.checked_div(self.group).unwrap_or(run % self.channels)
    }

    /// The mean of `value` over a set's runs.
    fn mean_over(self, set: usize, value: impl Fn(usize) -> f64) -> f64 {
        let run = |member| {
            if self.group == 0 {
                member * self.channels + set
            } else {
                set * self.group + member
            }
        };
        (0..self.members()).map(run).map(value).sum::<f64>() / self.members() as f64
    }

    /// `body` fills each run's part of `N` outputs, and has room to work in.
    #[inline(always)]
    fn for_each_run<T: Copy + Send, const N: usize>(
        self,
        widths: [usize; N],
        body: impl Fn(usize, &mut [Sink<T>; N], &mut [Vec<f32>; 2]) + Sync,
    ) -> Result<[Vec<T>; N]> {
        let (outputs, _) =
            simd::collect_rows(self.runs(), simd::band(self.len), widths, |runs, sinks| {
                let mut buffers = Default::default();
                vectorised!(for run in runs {
                    body(run, sinks, &mut buffers);
                });
            })?;
        Ok(outputs)
    }

    #[inline(always)]
    fn run<T>(self, values: &[T], run: usize) -> &[T] {
        &values[run * self.len..][..self.len]
    }

    /// Each set's mean, and the reciprocal of its spread.
    fn scales(self, mean: View, variance: View) -> Result<Vec<(f32, f32)>> {
        let scale =
            |(&mean, &variance): (&f32, &f32)| (mean, 1.0 / (variance + self.eps as f32).sqrt());
        Ok(mean
            .values()?
            .iter()
            .zip(&*variance.values()?)
            .map(scale)
            .collect())
    }

    fn or_all(self, parameter: Option<View<'_>>, value: f32) -> Result<Cow<'_, [f32]>> {
        parameter.map_or_else(|| Ok(vec![value; self.channels].into()), View::values)
    }
}

#[inline(always)]
fn less<'a, T: Float>(run: &[T], mean: f32, buffer: &'a mut Vec<f32>) -> &'a [f32] {
    buffer.resize(run.len(), 0.0);
    for (difference, value) in buffer.iter_mut().zip(run) {
        *difference = value.widen() - mean;
    }
    buffer
}

pub(super) fn statistics<T: Float>(sets: Sets, x: View) -> Result<[Storage; 2]> {
    let (x, len) = (x.values::<T>()?, sets.len as f32);
    let [means, variances] = sets.for_each_run(
        [1, 1],
        #[inline(always)]
        |run, [means, variances], [buffer, _]| {
            let x = sets.run(&x, run);
            let mean = if sets.centres == 1 {
                total(wide(x, buffer)) / len
            } else {
                0.0
            };
            let centred = less(x, mean, buffer);
            means.copy(&[mean]);
            variances.copy(&[dot(centred, centred) / len]);
        },
    )?;
    let of_set = |set| {
        let mean = sets.mean_over(set, |run| means[run].into());
        let variance = sets.mean_over(set, |run| {
            f64::from(variances[run]) + (f64::from(means[run]) - mean).powi(2)
        });
        (mean as f32, variance as f32)
    };
    let (means, variances) = (0..sets.count()).map(of_set).unzip();
    Ok([means, variances].map(cpu_storage::<f32>))
}

pub(super) fn normalise<T: Float>(
    sets: Sets,
    x: View,
    mean: View,
    variance: View,
    weight: Option<View>,
    bias: Option<View>,
) -> Result<Storage> {
    let (x, scales) = (x.values::<T>()?, sets.scales(mean, variance)?);
    let (weight, bias) = (sets.or_all(weight, 1.0)?, sets.or_all(bias, 0.0)?);
    let [output] = sets.for_each_run(
        [sets.len],
        #[inline(always)]
        |run, [output], _| {
            let ((mean, scale), channel) = (scales[sets.set_of(run)], run % sets.channels);
            let (factor, bias) = (scale * weight[channel], bias[channel]);
            output.combine([sets.run(&x, run)], |[x]| (x - mean).mul_add(factor, bias));
        },
    )?;
    Ok(cpu_storage(output))
}

pub(super) fn run_sums<T: Float>(
    sets: Sets,
    grad: View,
    x: Option<View>,
    mean: Option<View>,
    variance: Option<View>,
) -> Result<Storage> {
    let (grad, x) = (grad.values::<T>()?, x.map(View::values::<T>).transpose()?);
    let scales = mean
        .zip(variance)
        .map(|(mean, variance)| sets.scales(mean, variance))
        .transpose()?;
    let both = sets.for_each_run(
        [1, 1],
        #[inline(always)]
        |run, [plain, along], [first, second]| {
            let grad = wide(sets.run(&grad, run), first);
            plain.copy(&[total(grad)]);
            along.copy(&[match (&x, &scales) {
                (Some(x), Some(scales)) => {
                    let (mean, scale) = scales[sets.set_of(run)];
                    dot(grad, less(sets.run(x, run), mean, second)) * scale
                }
                _ => 0.0,
            }]);
        },
    )?;
    Ok(cpu_storage(both.concat()))
}

pub(super) fn backward<T: Float>(
    sets: Sets,
    x: View,
    grad: View,
    mean: View,
    variance: View,
    weight: Option<View>,
    sums: Option<View>,
) -> Result<Storage> {
    let (x, grad, scales) = (
        x.values::<T>()?,
        grad.values::<T>()?,
        sets.scales(mean, variance)?,
    );
    let (weight, sums) = (
        sets.or_all(weight, 1.0)?,
        sums.map(View::values::<f32>).transpose()?,
    );
    let weighted_mean = |set, sums: &[f32]| {
        (sets.mean_over(set, |run| (sums[run] * weight[run % sets.channels]).into())
            / sets.len as f64) as f32
    };
    let means = sums.map(|sums| {
        let of_set = |set| {
            (
                weighted_mean(set, &sums) * sets.centres as f32,
                weighted_mean(set, &sums[sets.runs()..]),
            )
        };
        Vec::from_iter((0..sets.count()).map(of_set))
    });
    let [grad_x] = sets.for_each_run(
        [sets.len],
        #[inline(always)]
        |run, [grad_x], _| {
            let (set, grad) = (sets.set_of(run), sets.run(&grad, run));
            let (mean, scale) = scales[set];
            let factor = scale * weight[run % sets.channels];
            match &means {
                Some(means) => {
                    let (shift, slope) = (-means[set].0 * scale, -means[set].1 * scale * scale);
                    grad_x.combine([sets.run(&x, run), grad], |[x, g]| {
                        g.mul_add(factor, (x - mean).mul_add(slope, shift))
                    });
                }
                None => grad_x.combine([grad], |[g]| g * factor),
            }
        },
    )?;
    Ok(cpu_storage(grad_x))
}
