//! PyTorch's CPU generator.

mod arithmetic;
mod engine;
mod twister;

use std::fmt;
use std::ops::Range;

use candle_core::{DType, Device, Result, Shape, Tensor, WithDType};

use super::bernoulli_each;
use super::distribution::{
    Integers, Normal, Uniform, check_probability, with_index, with_integer, with_mask,
};
use super::math::{Real, Sample};
use crate::dispatch::checked_len;
use crate::dispatch::simd;
use crate::dispatch::{Element, with_float};
use crate::error::Error;
use crate::runtime::refuse_in_capture;
use engine::Engine;

/// From this length on, `torch.randperm` shuffles in another way.
const RANDPERM_LIMIT: usize = u32::MAX as usize / 20;

/// The CPU generator of PyTorch 2.16, bit for bit, so that a ported model can start from PyTorch's
/// own numbers.
///
/// Make the same calls in the same order as the Python code does after `torch.manual_seed`. On
/// every machine, the results are those that PyTorch gives on x86-64 with AVX2 or AVX-512. The one
/// caveat is PyTorch's too: F64 normals, and draws of fewer than 16 normals, call the C library,
/// whose last bit may differ from glibc's.
///
/// **PyTorch's CUDA sequences are different**: this matches code that draws on the CPU. It also
/// draws on the host, and uploads the result, so a graph cannot hold its calls.
///
/// ```
/// use candle_accelerator::candle_core::{DType, Device};
/// use candle_accelerator::random::TorchGenerator;
///
/// // torch.manual_seed(0); torch.rand(2)
/// let values = TorchGenerator::new(0).rand(2, DType::F32, &Device::Cpu)?;
/// assert_eq!(values.to_vec1::<f32>()?, [0.4962566, 0.7682218]);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
#[derive(Clone)]
pub struct TorchGenerator {
    engine: Engine,
}

impl TorchGenerator {
    /// `torch.manual_seed(seed)`. As there, only the low 32 bits of the seed count.
    pub fn new(seed: u64) -> Self {
        Self {
            engine: Engine::new(seed as u32),
        }
    }

    /// `torch.rand`.
    ///
    /// # Errors
    /// If `dtype` is not F32, F64, F16 or BF16, if the tensor does not fit in memory, or inside a
    /// graph capture.
    pub fn rand(
        &mut self,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        self.uniform(0.0..1.0, shape, dtype, device)
    }

    /// `torch.randn`.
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

    /// `Tensor.uniform_`.
    ///
    /// # Errors
    /// As [`rand`](Self::rand), or if the range is reversed or not finite in `dtype`.
    pub fn uniform(
        &mut self,
        range: Range<f64>,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        with_float!(dtype, "uniform", T => {
            Uniform::<T>::check(&range)?;
            self.draw::<T>(shape.into(), device, |engine, values| engine.uniform(values, range))
        })
    }

    /// `Tensor.normal_`, on a contiguous tensor.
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
        with_float!(dtype, "normal", T => {
            Normal::<T>::check("normal", mean, std)?;
            self.draw::<T>(shape.into(), device, |engine, values| engine.normal(values, mean, std))
        })
    }

    /// `torch.randint`, with its modulo bias.
    ///
    /// # Errors
    /// If `dtype` is not an integer type, if the range is empty or does not fit in it, if the
    /// tensor does not fit in memory, or inside a graph capture.
    pub fn randint(
        &mut self,
        range: Range<i64>,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        with_integer!(dtype, "randint", T => {
            let count = Integers::<T>::count(&range)?;
            self.draw::<T>(shape.into(), device, |engine, values| {
                engine.integers(values, range.start, count);
            })
        })
    }

    /// `torch.randperm`.
    ///
    /// # Errors
    /// If `dtype` is not U32 or I64, if `n` is 214,748,364 or more, if the tensor does not fit in
    /// memory, or inside a graph capture.
    pub fn randperm(&mut self, n: usize, dtype: DType, device: &Device) -> Result<Tensor> {
        if n >= RANDPERM_LIMIT {
            let reason = format!(
                "PyTorch's order is reproduced below {RANDPERM_LIMIT} elements, not for {n}; \
                 use `Generator::randperm`"
            );
            return Err(Error::unsupported("randperm", reason).into());
        }
        with_index!(dtype, "randperm", T => self.draw::<T>(n.into(), device, Engine::permutation))
    }

    /// `Tensor.bernoulli_(p)`.
    ///
    /// # Errors
    /// As [`rand`](Self::rand), except that U8 is allowed, or if `p` is not in [0, 1].
    pub fn bernoulli(
        &mut self,
        p: f64,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        check_probability("bernoulli", p)?;
        with_mask!(dtype, "bernoulli", T => self.mask(p, T::from_f64(1.0), shape.into(), device))
    }

    /// `torch.bernoulli(probabilities)`.
    ///
    /// # Errors
    /// As [`Generator::bernoulli_each`](super::Generator::bernoulli_each).
    pub fn bernoulli_each(&mut self, probabilities: &Tensor) -> Result<Tensor> {
        let (shape, device) = (probabilities.shape(), probabilities.device());
        self.undoing_on_error(|generator| {
            bernoulli_each::sample(probabilities, |dtype| generator.rand(shape, dtype, device))
        })
    }

    /// `torch.nn.functional.dropout` in training, on a contiguous tensor.
    ///
    /// # Errors
    /// As [`rand`](Self::rand), or if `p` is not in [0, 1].
    pub fn dropout(&mut self, x: &Tensor, p: f64) -> Result<Tensor> {
        check_probability("dropout", p)?;
        let (keep, shape) = (1.0 - p, x.shape().clone());
        // On Arm, candle truncates a BF16 product. In F32 it is exact, and is then rounded once.
        let wide = |x: &Tensor| match x.dtype() {
            DType::BF16 => x.to_dtype(DType::F32),
            _ => Ok(x.clone()),
        };
        with_float!(x.dtype(), "dropout", T => match p {
            _ if p == 0.0 || x.elem_count() == 0 => Ok(x.clone()),
            1.0 => x.mul(&x.zeros_like()?),
            _ => self.undoing_on_error(|generator| {
                let mask = generator.mask(keep, reciprocal::<T>(keep), shape, x.device())?;
                wide(x)?.mul(&wide(&mask)?)?.to_dtype(x.dtype())
            }),
        })
    }

    /// The initial weight, of shape `(outputs, inputs)`, and bias of `torch.nn.Linear`.
    ///
    /// # Errors
    /// As [`rand`](Self::rand).
    pub fn linear(
        &mut self,
        inputs: usize,
        outputs: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<(Tensor, Tensor)> {
        // The two bounds are equal on paper, but PyTorch rounds them differently.
        let (root, slope) = ((inputs as f64).sqrt(), 5f64.sqrt());
        let gain = (2.0 / (1.0 + slope * slope)).sqrt();
        let [weight, bias] = if inputs == 0 {
            [0.0; 2]
        } else {
            [3f64.sqrt() * (gain / root), 1.0 / root]
        };
        self.undoing_on_error(|generator| {
            Ok((
                generator.uniform(-weight..weight, (outputs, inputs), dtype, device)?,
                generator.uniform(-bias..bias, outputs, dtype, device)?,
            ))
        })
    }

    /// A call that fails takes nothing from the sequence.
    fn undoing_on_error<T>(&mut self, body: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let before = self.engine.clone();
        body(self).inspect_err(|_| self.engine = before)
    }

    /// `value` with probability `p`, and otherwise zero.
    fn mask<T: Element>(
        &mut self,
        p: f64,
        value: T,
        shape: Shape,
        device: &Device,
    ) -> Result<Tensor> {
        let zero = T::zero();
        self.draw(shape, device, |engine, values| {
            engine.map_units(values, move |unit: f64| if unit < p { value } else { zero });
        })
    }

    fn draw<T: Element>(
        &mut self,
        shape: Shape,
        device: &Device,
        fill: impl FnOnce(&mut Engine, &mut [T]),
    ) -> Result<Tensor> {
        refuse_in_capture("a draw from a TorchGenerator")?;
        let len = checked_len(&shape, T::DTYPE)?;
        let mut values = simd::allocate(len)?;
        values.resize(len, T::zero());
        self.undoing_on_error(|generator| {
            fill(&mut generator.engine, &mut values);
            Tensor::from_vec(values, shape, device)
        })
    }
}

fn reciprocal<T: Sample>(value: f64) -> T {
    T::from_real(T::Real::of(1.0) / T::Real::of(value))
}

impl fmt::Debug for TorchGenerator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TorchGenerator").finish_non_exhaustive()
    }
}
