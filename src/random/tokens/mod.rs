//! Choosing a language model's next token.
//!
//! A token's weight is the integer `2^30 e^((logit - largest) / temperature)`. Sums of integers do not
//! depend on their order, so every device finds the same cut-offs and the same token, and none has to sort.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{DType, Tensor};

use super::philox::blocks_for;
use super::{Generator, default_generator};
use crate::dispatch::{checked_len, kernel, tensor_from};
use crate::error::{Error, Result};
use crate::runtime::Finding;

const OP: &str = Finding::BadLogits.op();

/// Draws a token from each row of logits, with a temperature, then top-k, then top-p, as transformers does.
///
/// It never waits for a GPU, and draws afresh in each replay of a [`Graph`](crate::Graph). The same logits
/// and seed give the same tokens on every device. Tokens whose logits equal that of the last one to be kept
/// are kept too. One that is less than 2⁻³⁰ times as likely as the likeliest is never drawn.
///
/// ```
/// use candle_accelerator::candle_core::{Device, Tensor};
/// use candle_accelerator::random::TokenSampler;
///
/// let logits = Tensor::new(&[[0.1f32, 3.0, 2.9, -1.0]], &Device::Cpu)?;
/// let token = TokenSampler::new(0.8).top_k(2).sample(&logits)?.to_vec1::<u32>()?[0];
/// assert!(token == 1 || token == 2);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct TokenSampler {
    temperature: f64,
    top_k: Option<usize>,
    top_p: Option<f64>,
}

impl TokenSampler {
    /// The logits are divided by `temperature`. At zero it takes the first of the likeliest tokens, and
    /// draws nothing.
    pub const fn new(temperature: f64) -> Self {
        Self {
            temperature,
            top_k: None,
            top_p: None,
        }
    }

    /// Keeps only the `k` likeliest tokens.
    pub fn top_k(self, k: impl Into<Option<usize>>) -> Self {
        Self {
            top_k: k.into(),
            ..self
        }
    }

    /// Keeps only the fewest likeliest tokens whose probabilities add up to `p`.
    pub fn top_p(self, p: impl Into<Option<f64>>) -> Self {
        Self {
            top_p: p.into(),
            ..self
        }
    }

    /// Checks the settings before any logits are at hand. Sampling does so too.
    ///
    /// # Errors
    /// If the temperature is negative or not finite, `k` is zero, or `p` is not above 0 and at most 1.
    pub fn validate(&self) -> Result<()> {
        let reason = match *self {
            Self { temperature, .. } if !(0.0..=f64::MAX).contains(&temperature) => {
                format!("the temperature must be finite and not negative, but is {temperature}")
            }
            Self { top_k: Some(0), .. } => "top-k must keep at least one token".into(),
            Self { top_p: Some(p), .. } if !(p > 0.0 && p <= 1.0) => {
                format!("top-p must be above 0 and at most 1, but is {p}")
            }
            _ => return Ok(()),
        };
        Err(Error::argument(OP, reason))
    }

    /// A U32 token for each row along the last axis, from the default generator of the logits' device.
    /// They are F32, F16 or BF16. Minus infinity rules a token out.
    ///
    /// # Errors
    /// If the settings are not [valid](Self::validate), or a row is empty, holds NaN or infinity, or rules
    /// out every token. A GPU cannot say so of the values at once: that row's token is `u32::MAX`, and this
    /// crate's next call on that GPU fails, once the kernel has run.
    pub fn sample(&self, logits: &Tensor) -> candle_core::Result<Tensor> {
        self.sample_with(logits, &mut default_generator(logits.device().location())?)
    }

    /// As [`sample`](Self::sample), from any generator.
    ///
    /// # Errors
    /// As `sample`.
    pub fn sample_with(
        &self,
        logits: &Tensor,
        generator: &mut Generator,
    ) -> candle_core::Result<Tensor> {
        self.validate()?;
        let Some((&count @ 1..0xffff_ffff, outer)) = logits.dims().split_last() else {
            let reason = format!(
                "the last axis must hold 1 to 2^32 - 2 logits, but the shape is {:?}",
                logits.dims()
            );
            return Err(Error::argument(OP, reason).into());
        };
        let coldness = (self.temperature.recip() as f32).clamp(f32::MIN_POSITIVE, f32::MAX);
        let choice = Choice {
            settings: Settings {
                top_p: self.top_p.unwrap_or(1.0),
                top_k: self.top_k.map_or(count, |k| k.min(count)) as u32,
                coldness: if self.temperature == 0.0 {
                    0.0
                } else {
                    coldness
                },
            },
            rows: checked_len(logits.shape(), DType::F64)? / count,
            count,
            generator,
        };
        Ok(tensor_from(
            kernel!(OP, with_narrow_float, choose(&choice; logits))?,
            outer,
        ))
    }
}

/// `Settings` in `random_tokens.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Settings {
    top_p: f64,
    top_k: u32,
    /// The temperature's reciprocal, or zero for the likeliest token.
    coldness: f32,
}

const _: () = assert!(size_of::<Settings>() == 16);

struct Choice<'a> {
    settings: Settings,
    rows: usize,
    /// The logits of a row.
    count: usize,
    generator: &'a Generator,
}

impl Choice<'_> {
    /// Each row takes 64 bits, unless nothing is drawn.
    fn blocks(&self) -> u64 {
        if self.settings.coldness == 0.0 {
            0
        } else {
            blocks_for::<u64>(self.rows)
        }
    }
}
