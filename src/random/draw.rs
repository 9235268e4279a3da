//! What a generator can draw.

use std::ops::{Range, RangeInclusive};

use candle_core::{DType, Device, Result, Shape, Storage, Tensor, WithDType};

use super::distribution::{
    Bernoulli, Integers, Normal, Permutation, TruncatedNormal, Uniform, sample, with_index,
    with_integer, with_mask,
};
use super::math::Sample;
use super::{Generator, bernoulli_each, dropout, multinomial, undoing_draws_on_error};
use crate::dispatch::tensor_from;
use crate::dispatch::with_float;

impl Generator {
    /// Uniform values in [0, 1).
    ///
    /// # Errors
    /// If `dtype` is not F32, F64, F16 or BF16, if the tensor does not fit in memory, or on Metal.
    pub fn rand(
        &mut self,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        self.uniform(0.0..1.0, shape, dtype, device)
    }

    /// Standard normal values.
    ///
    /// # Errors
    /// As [`rand`](Self::rand).
    pub fn randn(
        &mut self,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        self.normal(0.0, 1.0, shape, dtype, device)
    }

    /// Uniform values in `range`, which rounding never takes them out of. Equal bounds give that
    /// constant.
    ///
    /// # Errors
    /// As [`rand`](Self::rand), or if the range is reversed, is not finite in `dtype`, or holds no
    /// value of `dtype`.
    pub fn uniform(
        &mut self,
        range: Range<f64>,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let shape = shape.into();
        Ok(tensor_from(
            self.uniform_storage(range, &shape, dtype, device)?,
            shape,
        ))
    }

    /// Normal values with this mean and standard deviation. F16 and BF16 values are the F32 ones,
    /// rounded.
    ///
    /// # Errors
    /// As [`rand`](Self::rand), or if a parameter is not finite in `dtype` or `std` is negative.
    pub fn normal(
        &mut self,
        mean: f64,
        std: f64,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let shape = shape.into();
        Ok(tensor_from(
            self.normal_storage(mean, std, &shape, dtype, device)?,
            shape,
        ))
    }

    /// Values of a normal distribution, given that they lie in `range`.
    ///
    /// As in PyTorch, the bounds are values and not multiples of `std`. They may be infinite, or
    /// far out in a tail.
    ///
    /// # Errors
    /// As [`normal`](Self::normal), or if `std` is zero, or the range holds no value of `dtype`.
    pub fn truncated_normal(
        &mut self,
        mean: f64,
        std: f64,
        range: RangeInclusive<f64>,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let shape = shape.into();
        let storage: Result<_> = with_float!(dtype, "truncated_normal", T => {
            sample(TruncatedNormal::<T>::new(mean, std, range)?, self, &shape, device)
        });
        Ok(tensor_from(storage?, shape))
    }

    /// Integers in `range`, all exactly as likely. The values do not depend on `dtype`.
    ///
    /// # Errors
    /// If `dtype` is not an integer type, if the range is empty or does not fit in it, if the
    /// tensor does not fit in memory, or on Metal.
    pub fn randint(
        &mut self,
        range: Range<i64>,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let shape = shape.into();
        let storage: Result<_> = with_integer!(dtype, "randint", T => {
            sample(Integers::<T>::new(range)?, self, &shape, device)
        });
        Ok(tensor_from(storage?, shape))
    }

    /// Ones with probability `p`, and zeros otherwise. The values do not depend on `dtype`.
    ///
    /// # Errors
    /// If `p` is not in [0, 1], if `dtype` is neither U8 nor one of [`rand`](Self::rand)'s, if the
    /// tensor does not fit in memory, or on Metal.
    pub fn bernoulli(
        &mut self,
        p: f64,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let shape = shape.into();
        let storage: Result<_> = with_mask!(dtype, "bernoulli", T => {
            sample(Bernoulli::<T>::new(p)?, self, &shape, device)
        });
        Ok(tensor_from(storage?, shape))
    }

    /// A one or a zero for each probability, in its dtype and on its device.
    ///
    /// # Errors
    /// As [`rand`](Self::rand), or on the CPU if a probability is not in [0, 1]. A GPU cannot say
    /// so without making the host wait, and gives NaN there.
    pub fn bernoulli_each(&mut self, probabilities: &Tensor) -> Result<Tensor> {
        let (shape, device) = (probabilities.shape(), probabilities.device());
        undoing_draws_on_error(|| {
            bernoulli_each::sample(probabilities, |dtype| self.rand(shape, dtype, device))
        })
    }

    /// The integers below `n`, in a random order.
    ///
    /// # Errors
    /// If `dtype` is not U32 or I64 or cannot hold them, if the tensor does not fit in memory, or
    /// on Metal.
    pub fn randperm(&mut self, n: usize, dtype: DType, device: &Device) -> Result<Tensor> {
        let storage: Result<_> = with_index!(dtype, "randperm", T => {
            sample(Permutation::<T>::new(n)?, self, &n.into(), device)
        });
        Ok(tensor_from(storage?, n))
    }

    /// For each row of `weights`, `samples` U32 indices, each drawn in proportion to its weight.
    ///
    /// Rows run along the last axis, and need not sum to 1. Without replacement, no index repeats
    /// within a row, and they come in the order drawn. On a GPU the host waits for the check of the
    /// weights, so a graph cannot hold this call.
    ///
    /// # Errors
    /// If a weight is negative, NaN or infinite; if a row is all zeros or, without replacement, has
    /// fewer than `samples` positive weights; if the dtype is not one of [`rand`](Self::rand)'s;
    /// inside a graph capture; or on Metal.
    pub fn multinomial(
        &mut self,
        weights: &Tensor,
        samples: usize,
        replacement: bool,
    ) -> Result<Tensor> {
        undoing_draws_on_error(|| multinomial::sample(weights, samples, replacement, self))
    }

    /// Zeroes each element with probability `p`, and multiplies the rest by `1 / (1 - p)`.
    ///
    /// It is one pass, and stores no mask: the backward pass computes it again. The mask does not
    /// depend on the dtype or the layout. A `p` of 0 draws nothing.
    ///
    /// # Errors
    /// As [`rand`](Self::rand), or if `p` is not in [0, 1].
    pub fn dropout(&mut self, x: &Tensor, p: f64) -> Result<Tensor> {
        dropout::apply(x, p, self)
    }

    pub(crate) fn uniform_storage(
        &mut self,
        range: Range<f64>,
        shape: &Shape,
        dtype: DType,
        device: &Device,
    ) -> Result<Storage> {
        with_float!(dtype, "uniform", T => sample(Uniform::<T>::new(range)?, self, shape, device))
    }

    pub(crate) fn normal_storage(
        &mut self,
        mean: f64,
        std: f64,
        shape: &Shape,
        dtype: DType,
        device: &Device,
    ) -> Result<Storage> {
        with_float!(dtype, "normal", T => sample(Normal::<T>::new(mean, std)?, self, shape, device))
    }
}

/// The dtype in which values of a float dtype are computed.
pub(super) fn working_dtype(op: &'static str, dtype: DType) -> Result<DType> {
    with_float!(dtype, op, T => Ok(<<T as Sample>::Real as WithDType>::DTYPE))
}
