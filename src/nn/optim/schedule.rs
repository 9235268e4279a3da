//! Learning rates that follow the step.

use std::f64::consts::PI;

/// A learning rate that rises in a straight line from zero, and then falls.
///
/// The rates are those of transformers' `get_cosine_schedule_with_warmup` and its linear twin.
///
/// ```
/// use candle_accelerator::nn::optim::Schedule;
///
/// let schedule = Schedule::linear(0.5, 10, 110);
/// assert_eq!([0, 5, 10, 60, 110].map(|step| schedule.rate(step)), [0.0, 0.25, 0.5, 0.25, 0.0]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Schedule {
    peak: f64,
    last: f64,
    warm_up: u64,
    total: u64,
    is_cosine: bool,
}

impl Schedule {
    /// Reaches `peak` after `warm_up` steps, and falls in a straight line to zero after `total`.
    pub fn linear(peak: f64, warm_up: u64, total: u64) -> Self {
        Self {
            peak,
            last: 0.0,
            warm_up,
            total,
            is_cosine: false,
        }
    }

    /// As [`linear`](Self::linear), but it falls along half a cosine.
    pub fn cosine(peak: f64, warm_up: u64, total: u64) -> Self {
        Self {
            is_cosine: true,
            ..Self::linear(peak, warm_up, total)
        }
    }

    /// Falls to this rate in place of zero.
    pub fn final_rate(self, last: f64) -> Self {
        Self { last, ..self }
    }

    /// The rate for a step that has `step` others before it. Past the end it stays the final one.
    pub fn rate(&self, step: u64) -> f64 {
        let Some(falling) = step.checked_sub(self.warm_up) else {
            return self.peak * (step as f64 / self.warm_up as f64);
        };
        if step >= self.total {
            return self.last;
        }
        let progress = falling as f64 / (self.total - self.warm_up) as f64;
        let left = match self.is_cosine {
            true => 0.5 * (1.0 + (PI * progress).cos()),
            false => 1.0 - progress,
        };
        self.last + (self.peak - self.last) * left
    }
}
