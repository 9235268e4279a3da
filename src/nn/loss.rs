//! Losses. All of them sum in at least F32.

use candle_core::{DType, Result, Tensor};

use crate::dispatch::{as_recorded, ensure_same_dtype, widened};
use crate::error::Error;
use crate::ops::activation::{Curve, gate};
use crate::ops::cross_entropy::Loss;
pub use crate::ops::cross_entropy::Reduction;

/// Cross-entropy, with the results of PyTorch's.
///
/// The classes are the last axis, and the targets are U8, U32 or I64 with the axes before it. The
/// result is F32. A target that is neither a class nor ignored is an error. A GPU cannot say so at
/// once: the loss is NaN, and this crate's next op, optimiser step or `synchronize` on that GPU
/// fails, once the kernel has run.
///
/// ```
/// use candle_accelerator::candle_core::{DType, Device, Tensor};
/// use candle_accelerator::nn::loss::CrossEntropy;
///
/// let hidden = Tensor::zeros((2, 3, 16), DType::F32, &Device::Cpu)?;
/// let head = Tensor::ones((100, 16), DType::F32, &Device::Cpu)?;
/// let next = Tensor::new(&[[7i64, 1, 99], [4, -100, -100]], &Device::Cpu)?;
/// let loss = CrossEntropy::new().of_linear(&hidden, &head, &next)?;
/// assert!((loss.to_scalar::<f32>()? - 100f32.ln()).abs() < 1e-6);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct CrossEntropy(Loss);

impl Default for CrossEntropy {
    fn default() -> Self {
        Self::new()
    }
}

impl CrossEntropy {
    /// The mean over the targets that are not -100, with no smoothing.
    pub fn new() -> Self {
        Self(Loss {
            ignored: [-100; 2],
            smoothing: 0.0,
            reduction: Reduction::Mean,
            normalises: true,
            dtype: DType::F32,
        })
    }

    /// The target whose rows count for nothing, in place of -100.
    pub fn ignore_index(self, index: i64) -> Self {
        Self(Loss {
            ignored: [index; 2],
            ..self.0
        })
    }

    /// The share of each target, from 0 to 1, that is spread evenly over all classes.
    pub fn label_smoothing(self, smoothing: f64) -> Self {
        Self(Loss {
            smoothing,
            ..self.0
        })
    }

    /// What to make of the rows' losses.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self(Loss {
            reduction,
            ..self.0
        })
    }

    /// The loss of `logits`.
    ///
    /// # Errors
    /// If the shapes, dtypes or devices do not fit, or the smoothing or a target is out of range.
    pub fn of(&self, logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.0.of(logits, targets)
    }

    /// The loss of `hidden weightᵀ`, for a weight of `[classes, width]`.
    ///
    /// It holds the logits of `width` rows at a time, but at least 256 and at most 2048. For a sum or
    /// a mean it finds the wanted gradients at once, so evaluate under [`no_grad`](crate::no_grad).
    /// Under [`autocast`](crate::autocast) its products are BF16, also for FP8. For F64, and on Metal,
    /// it holds all the logits.
    ///
    /// # Errors
    /// As [`of`](Self::of).
    pub fn of_linear(&self, hidden: &Tensor, weight: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.0.of_linear(hidden, weight, targets)
    }
}

/// The mean [`CrossEntropy`] of logits, in their dtype.
///
/// It ignores -100, and also the largest value of the targets' type, which candle takes as padding.
///
/// # Errors
/// As [`CrossEntropy::of`].
pub fn cross_entropy(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    mean_over_classes(inp, target, true)
}

/// As [`cross_entropy`], for log-probabilities.
///
/// # Errors
/// As [`CrossEntropy::of`].
pub fn nll(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    mean_over_classes(inp, target, false)
}

fn mean_over_classes(input: &Tensor, targets: &Tensor, normalises: bool) -> Result<Tensor> {
    let dtype = if input.dtype() == DType::F64 {
        DType::F64
    } else {
        DType::F32
    };
    let loss = Loss {
        normalises,
        dtype,
        ..CrossEntropy::new().0
    };
    loss.with_padding(input, targets)?
        .of(input, targets)?
        .to_dtype(input.dtype())
}

/// The mean of the squared differences.
///
/// # Errors
/// If the shapes, dtypes or devices differ.
pub fn mse(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    in_f32("mse", inp, target, candle_nn::loss::mse)
}

/// The mean of half the squared differences, which grow only linearly beyond `delta`.
///
/// # Errors
/// If the shapes, dtypes or devices differ.
pub fn huber(inp: &Tensor, target: &Tensor, delta: f64) -> Result<Tensor> {
    in_f32("huber", inp, target, |x, target| {
        candle_nn::loss::huber(x, target, delta)
    })
}

/// The mean cross-entropy of `sigmoid(inp)` against probabilities. It is finite for any finite logit.
///
/// # Errors
/// If the shapes, dtypes or devices differ.
pub fn binary_cross_entropy_with_logit(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    in_f32(
        "binary_cross_entropy_with_logit",
        inp,
        target,
        |x, target| {
            let if_true = gate(Curve::Softplus, &x.neg()?, target)?;
            let if_false = gate(Curve::Softplus, x, &target.affine(-1.0, 1.0)?)?;
            (if_true + if_false)?.mean_all()
        },
    )
}

fn in_f32(
    op: &'static str,
    input: &Tensor,
    target: &Tensor,
    loss: impl FnOnce(&Tensor, &Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    ensure_same_dtype(op, [input, target])?;
    if input.dims() != target.dims() {
        let reason = format!(
            "the input is {:?}, but the target is {:?}",
            input.dims(),
            target.dims()
        );
        return Err(Error::argument(op, reason).into());
    }
    if input.elem_count() == 0 {
        return crate::dispatch::zeros_from(op, &[input, target], ().into(), input.dtype())?
            + f64::NAN;
    }
    loss(
        &widened(&as_recorded(input))?,
        &widened(&as_recorded(target))?,
    )?
    .to_dtype(input.dtype())
}
