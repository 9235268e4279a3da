//! The activation functions and their slopes. At a kink the slope is PyTorch's.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use candle_core::{Result, Tensor};

use crate::dispatch::simd::math::{exp, polynomial, sigmoids};
use crate::dispatch::simd::vectorised;

/// In the order of `Shape` in `activation.cu`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Curve {
    Gelu,
    GeluTanh,
    Relu,
    ReluSquared,
    Relu6,
    Silu,
    Sigmoid,
    HardSigmoid,
    HardSwish,
    Mish,
    Elu(f64),
    LeakyRelu(f64),
    Softplus,
}

/// A function's value and slope.
type Point = (f32, f32);

/// Twice the factor inside the tanh of GELU's approximation, which makes it a sigmoid.
const GELU_GAIN: f32 = SQRT_2 * FRAC_2_SQRT_PI;
const GELU_CUBIC: f32 = 0.044715;
/// Beyond this, Mish is the identity.
const MISH_LIMIT: f32 = 20.0;

impl Curve {
    /// Writes the function of each of `inputs` to `values`, and the slopes if there is room for any.
    pub(super) fn evaluate(self, inputs: &[f32], values: &mut [f32], slopes: &mut [f32]) {
        macro_rules! each {
            (|$x:ident| $point:expr) => {
                vectorised!(if slopes.is_empty() {
                    for (value, &$x) in values.iter_mut().zip(inputs) {
                        *value = $point.0;
                    }
                } else {
                    for ((value, slope), &$x) in values.iter_mut().zip(slopes).zip(inputs) {
                        (*value, *slope) = $point;
                    }
                })
            };
        }
        match self {
            Self::Gelu => each!(|x| times(x, normal_distribution(x))),
            Self::GeluTanh => each!(|x| times(x, gelu_gate(x))),
            Self::Relu => each!(|x| if x <= 0.0 { (0.0, 0.0) } else { (x, 1.0) }),
            Self::ReluSquared => each!(|x| if x <= 0.0 {
                (0.0, 0.0)
            } else {
                (x * x, 2.0 * x)
            }),
            Self::Relu6 => each!(|x| ramp(x, 6.0)),
            Self::Silu => each!(|x| times(x, sigmoid(x))),
            Self::Sigmoid => each!(|x| sigmoid(x)),
            Self::HardSigmoid => each!(|x| hard_sigmoid(x)),
            Self::HardSwish => each!(|x| times(x, hard_sigmoid(x))),
            Self::Mish => each!(|x| times(x, mish_gate(x))),
            Self::Softplus => each!(|x| softplus(x)),
            Self::Elu(alpha) => each!(|x| elu(x, alpha as f32)),
            Self::LeakyRelu(slope) => each!(|x| if x > 0.0 {
                (x, 1.0)
            } else {
                (slope as f32 * x, slope as f32)
            }),
        }
    }

    /// The same from candle's ops, with no branch that overflows and the same slopes at the kinks.
    pub(super) fn composed(self, x: &Tensor) -> Result<Tensor> {
        let below =
            |x: &Tensor, limit: f64| x.ge(limit)?.where_cond(&(x.zeros_like()? + limit)?, x);
        let positive = |x: &Tensor| x.le(0.0)?.where_cond(&x.zeros_like()?, x);
        let sigmoid = || candle_nn::ops::sigmoid(x);
        let hard_sigmoid = || below(&positive(&(x + 3.0)?)?, 6.0)? / 6.0;
        match self {
            // candle's own GELUs round the constants of their gradients to six digits.
            Self::Gelu => {
                x * (x * std::f64::consts::FRAC_1_SQRT_2)?
                    .erf()?
                    .affine(0.5, 0.5)?
            }
            Self::GeluTanh => {
                let inner = (x * x.sqr()?.affine(0.044715, 1.0)?)?;
                x * candle_nn::ops::sigmoid(&(inner * (8.0 / std::f64::consts::PI).sqrt())?)?
            }
            Self::Relu => positive(x),
            Self::ReluSquared => positive(x)?.sqr(),
            Self::Relu6 => below(&positive(x)?, 6.0),
            Self::Silu => x * sigmoid()?,
            Self::Sigmoid => sigmoid(),
            Self::HardSigmoid => hard_sigmoid(),
            Self::HardSwish => x * hard_sigmoid()?,
            Self::Mish => x * (below(x, MISH_LIMIT.into())?.exp()? + 1.0)?.log()?.tanh()?,
            Self::Softplus => {
                // candle has no `ln_1p`, so a small power takes the series.
                let above = positive(x)?;
                let power = (x - (&above * 2.0)?)?.exp()?;
                let series = (&power * power.affine(-0.5, 1.0)?)?;
                power
                    .lt(1e-4)?
                    .where_cond(&series, &(&power + 1.0)?.log()?)?
                    + above
            }
            Self::Elu(alpha) => {
                let above = positive(x)?;
                (x - &above)?.exp()?.affine(alpha, -alpha)? + above
            }
            Self::LeakyRelu(slope) => x.gt(0.0)?.where_cond(x, &(x * slope)?),
        }
    }
}

/// `x` times a function of it.
#[inline(always)]
fn times(x: f32, (value, slope): Point) -> Point {
    (x * value, x.mul_add(slope, value))
}

#[inline(always)]
fn sigmoid(x: f32) -> Point {
    let (value, rest) = sigmoids(x);
    (value, value * rest)
}

/// By formula 7.1.26 of Abramowitz and Stegun, which is off by less than 1e-7.
#[inline(always)]
fn normal_distribution(x: f32) -> Point {
    // Half of its terms, which are for `erfc`.
    const SERIES: [f32; 5] = [
        0.127_414_8,
        -0.142_248_36,
        0.710_706_9,
        -0.726_576_03,
        0.530_702_7,
    ];
    let t = 1.0 / x.abs().mul_add(0.327_591_1 * FRAC_1_SQRT_2, 1.0);
    let bell = exp(-0.5 * (x * x));
    let tail = polynomial(t, SERIES) * t * bell;
    (
        if x < 0.0 { tail } else { 1.0 - tail },
        0.25 * GELU_GAIN * bell,
    )
}

#[inline(always)]
fn gelu_gate(x: f32) -> Point {
    // The gate is flat long before this limit, which keeps an infinity out of its slope.
    let square = if x * x < 1e4 { x * x } else { 1e4 };
    let (value, slope) = sigmoid(GELU_GAIN * x * square.mul_add(GELU_CUBIC, 1.0));
    (
        value,
        slope * GELU_GAIN * square.mul_add(3.0 * GELU_CUBIC, 1.0),
    )
}

/// `tanh(ln(1 + e^x))`, which is `n / (n + 2)` for `n = e^x (e^x + 2)`.
#[inline(always)]
fn mish_gate(x: f32) -> Point {
    let power = exp(if x > MISH_LIMIT { MISH_LIMIT } else { x });
    let n = power * (power + 2.0);
    let share = 1.0 / (n + 2.0);
    let slope = 4.0 * power * share * (power + 1.0) * share;
    (n * share, if x > MISH_LIMIT { 0.0 } else { slope })
}

/// `x`, held between zero and `top`.
#[inline(always)]
fn ramp(x: f32, top: f32) -> Point {
    match x {
        _ if x <= 0.0 => (0.0, 0.0),
        _ if x >= top => (top, 0.0),
        _ => (x, 1.0),
    }
}

#[inline(always)]
fn hard_sigmoid(x: f32) -> Point {
    let (value, slope) = ramp(x + 3.0, 6.0);
    (value * (1.0 / 6.0), slope * (1.0 / 6.0))
}

#[inline(always)]
fn elu(x: f32, alpha: f32) -> Point {
    let power = exp(-x.abs());
    if x > 0.0 {
        (x, 1.0)
    } else {
        (alpha * (power - 1.0), alpha * power)
    }
}

/// `ln(1 + e^x)`. With `p = e^-|x|`, `ln(1 + p)` is `2 atanh(p / (2 + p))`, whose series is short.
#[inline(always)]
fn softplus(x: f32) -> Point {
    const SERIES: [f32; 7] = [
        2.0,
        2.0 / 3.0,
        2.0 / 5.0,
        2.0 / 7.0,
        2.0 / 9.0,
        2.0 / 11.0,
        2.0 / 13.0,
    ];
    let power = exp(-x.abs());
    let ratio = power / (2.0 + power);
    let rest = ratio * polynomial(ratio * ratio, SERIES);
    (if x > 0.0 { x + rest } else { rest }, sigmoids(x).0)
}
