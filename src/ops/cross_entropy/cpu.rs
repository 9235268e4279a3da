//! Cross-entropy on the CPU.

use candle_core::Storage;
use half::bf16;

use super::of_linear::{Chunked, Job, chunk_rows};
use super::{Loss, Reduced, Reduction};
use crate::dispatch::simd::math::exp;
use crate::dispatch::simd::reduce::{total, wide};
use crate::dispatch::simd::{self, vectorised};
use crate::dispatch::{Float, View, cpu_storage};
use crate::error::Result;
use crate::ops::indices;
use crate::ops::product::cpu::{Matrix, product_into};
use crate::ops::softmax::cpu::exponentiate;
use crate::tensor::cast::cpu::rounded;

/// A row's loss and softmax, with which a probability is `exp(logit - shift) * factor`.
#[derive(Clone, Copy)]
struct Row {
    loss: f32,
    shift: f32,
    factor: f32,
}

impl Row {
    /// All of its probabilities are zero.
    const IGNORED: Self = Self {
        loss: 0.0,
        shift: f32::INFINITY,
        factor: 0.0,
    };

    /// It leaves each `exp(logit - shift)` in `scratch.powers`.
    #[inline(always)]
    fn new<T: Float>(op: &Loss, logits: &[T], class: usize, scratch: &mut Scratch) -> Self {
        let (chosen, smoothing) = (logits[class].widen(), op.smoothing as f32);
        if !op.normalises {
            return Self {
                loss: -chosen,
                ..Self::IGNORED
            };
        }
        let logits = wide(logits, &mut scratch.logits);
        let (shift, sum) = exponentiate(logits, &mut scratch.powers);
        let mut gap = shift - chosen;
        if smoothing > 0.0 {
            gap =
                (1.0 - smoothing) * gap + smoothing * (shift - total(logits) / logits.len() as f32);
        }
        Self {
            loss: gap + sum.ln(),
            shift,
            factor: 1.0 / sum,
        }
    }
}

#[derive(Default)]
struct Scratch {
    logits: Vec<f32>,
    powers: Vec<f32>,
}

/// The gradient of a logit, from `exp(logit - shift)`.
#[derive(Clone, Copy)]
struct Slope {
    factor: f32,
    /// The smoothed target of every other class, and of the right one.
    wanted: [f32; 2],
    weight: f32,
}

impl Slope {
    fn new(op: &Loss, classes: usize, factor: f32, weight: f32) -> Self {
        let spread = op.smoothing as f32 / classes as f32;
        let wanted = [spread, spread + (1.0 - op.smoothing as f32)];
        Self {
            factor,
            wanted,
            weight,
        }
    }

    #[inline(always)]
    fn of(self, power: f32, is_target: bool) -> f32 {
        power.mul_add(self.factor, -self.wanted[usize::from(is_target)]) * self.weight
    }
}

pub(super) fn forward<T: Float>(
    op: &Loss,
    logits: View,
    targets: View,
) -> Result<(Reduced, Storage)> {
    let logits = logits.rows::<T>()?;
    let classes = op.classes_of(indices::on_cpu(targets)?, logits.width())?;
    let band = simd::band(logits.width());
    let ([losses, softmax], _) =
        simd::collect_rows(classes.len(), band, [1, 2], |rows, [losses, softmax]| {
            let mut scratch = Scratch::default();
            vectorised!(for index in rows {
                let row = match classes[index] {
                    Some(class) => Row::new(op, logits.row(index), class, &mut scratch),
                    None => Row::IGNORED,
                };
                losses.copy(&[row.loss]);
                softmax.copy(&[row.shift, row.factor]);
            })
        })?;
    Ok((reduce(op, losses, &classes), cpu_storage(softmax)))
}

pub(super) fn backward<T: Float>(
    op: &Loss,
    logits: View,
    targets: View,
    softmax: View,
    weights: View,
) -> Result<Storage> {
    let (logits, softmax, weights) = (
        logits.rows::<T>()?,
        softmax.values::<f32>()?,
        weights.rows::<f32>()?,
    );
    let width = logits.width();
    let classes = op.classes_of(indices::on_cpu(targets)?, width)?;
    let ([gradient], _) =
        simd::collect_rows(classes.len(), simd::band(width), [width], |rows, [sink]| {
            vectorised!(for index in rows {
                let Some(class) = classes[index] else {
                    sink.generate(width, |_| T::zero());
                    continue;
                };
                let (logits, shift) = (logits.row(index), softmax[2 * index]);
                let slope = Slope::new(op, width, softmax[2 * index + 1], weights.row(index)[0]);
                for (part, is_target) in [
                    (0..class, false),
                    (class..class + 1, true),
                    (class + 1..width, false),
                ] {
                    sink.combine(
                        [&logits[part]],
                        #[inline(always)]
                        |[x]| slope.of(exp(x - shift), is_target),
                    );
                }
            })
        })?;
    Ok(cpu_storage::<T>(gradient))
}

pub(super) fn in_chunks<T: Float>(
    job: Job,
    hidden: View,
    weight: View,
    targets: View,
    weights: Option<View>,
) -> Result<Chunked> {
    match job.is_autocast {
        true => with_logits::<bf16, f32>(job, [hidden, weight, targets], weights),
        false => with_logits::<T, T>(job, [hidden, weight, targets], weights),
    }
}

fn with_logits<T: Float, Logit: Float>(
    job: Job,
    [hidden, weight, targets]: [View; 3],
    weights: Option<View>,
) -> Result<Chunked> {
    let (op, wanted) = (job.loss, job.wanted);
    let (hidden, weight) = (Matrix::<T>::of(hidden)?, Matrix::<T>::of(weight)?);
    let (count, class_count, width) = (hidden.layout.rows, weight.layout.rows, weight.layout.cols);
    let classes = op.classes_of(indices::on_cpu(targets)?, class_count)?;
    let weights = weights.map(View::values::<f32>).transpose()?;
    let room =
        |wanted: bool, rows: usize| wanted.then(|| simd::filled(0f32, rows * width)).transpose();
    let (mut of_hidden, mut of_weight) = (room(wanted[0], count)?, room(wanted[1], class_count)?);
    let mut buffer = simd::filled(Logit::zero(), chunk_rows(width).min(count) * class_count)?;
    let mut losses = simd::allocate(count)?;

    for chunk in simd::split(0..count, chunk_rows(width)) {
        let (hidden, logits) = (
            hidden.rows(chunk.clone()),
            &mut buffer[..chunk.len() * class_count],
        );
        product_into(logits, false, &hidden, &weight.t());
        let band = simd::band(class_count);
        let bands = logits
            .chunks_mut(band * class_count)
            .zip(simd::split(chunk.clone(), band));
        let of_bands = simd::map(bands, chunk.len() > band, |(logits, rows)| {
            let mut scratch = Scratch::default();
            let of_row = |(logits, index): (&mut [Logit], usize)| {
                let weight = weights.as_ref().map_or(1.0, |weights| weights[index]);
                vectorised!(replace_by_gradient(
                    op,
                    logits,
                    classes[index],
                    weight,
                    &mut scratch
                ))
            };
            logits
                .chunks_exact_mut(class_count)
                .zip(rows)
                .map(of_row)
                .collect::<Vec<_>>()
        });
        losses.extend(of_bands.into_iter().flatten());

        if wanted == [false; 2] {
            continue;
        }
        let grad = rounded::<Logit, T>(logits)?;
        let grad = Matrix::dense(&grad, chunk.len(), class_count);
        if let Some(sums) = &mut of_hidden {
            product_into(
                &mut sums[chunk.start * width..chunk.end * width],
                false,
                &grad,
                &weight,
            );
        }
        if let Some(sums) = &mut of_weight {
            product_into(sums, true, &grad.t(), &hidden);
        }
    }
    Ok(Chunked {
        reduced: reduce(op, losses, &classes),
        gradients: [of_hidden, of_weight].map(|sums| sums.map(cpu_storage)),
    })
}

/// Gives the row's loss. It takes each exponential once.
#[inline(always)]
fn replace_by_gradient<T: Float>(
    op: &Loss,
    logits: &mut [T],
    class: Option<usize>,
    weight: f32,
    scratch: &mut Scratch,
) -> f32 {
    let Some(class) = class else {
        logits.fill(T::zero());
        return 0.0;
    };
    let row = Row::new(op, logits, class, scratch);
    let slope = Slope::new(op, logits.len(), row.factor, weight);
    for (logit, &power) in logits.iter_mut().zip(&scratch.powers) {
        *logit = T::narrow(slope.of(power, false));
    }
    logits[class] = T::narrow(slope.of(scratch.powers[class], true));
    row.loss
}

fn reduce(op: &Loss, losses: Vec<f32>, classes: &[Option<usize>]) -> Reduced {
    let count = match op.reduction {
        Reduction::Mean => classes.iter().flatten().count() as f64,
        Reduction::Sum => 1.0,
        Reduction::None => {
            return Reduced {
                loss: cpu_storage(losses),
                portion: None,
            };
        }
    };
    let total: f64 = losses.into_iter().map(f64::from).sum();
    let scalar = |value: f64| cpu_storage(vec![value as f32]);
    Reduced {
        loss: scalar(total / count),
        portion: Some(scalar(if count > 0.0 { 1.0 / count } else { 0.0 })),
    }
}
