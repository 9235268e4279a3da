//! Dropout that follows the seed.

use candle_core::{Device, ModuleT, Result, Tensor};

use crate::dispatch::{as_recorded, runs_kernels, widened};
use crate::exec::holds_tensors;
use crate::random;

/// [`Generator::dropout`](random::Generator::dropout), with the default generator of `x`'s device.
/// On Metal, the CPU's draws the mask. The masks that one thread draws on several devices are
/// independent, even if those have one seed.
///
/// # Errors
/// If `p` is not in [0, 1], if `x` is not F32, F64, F16 or BF16.
pub fn dropout(x: &Tensor, p: impl Into<f64>) -> Result<Tensor> {
    if runs_kernels(x.device().location()) {
        return random::mask_generator(x.device().location())?.dropout(x, p.into());
    }
    let wide = widened(&as_recorded(x))?;
    let ones = Tensor::ones(x.shape(), wide.dtype(), &Device::Cpu)?;
    let factors = random::mask_generator(Device::Cpu.location())?.dropout(&ones, p.into())?;
    (wide * factors.to_device(x.device())?)?.to_dtype(x.dtype())
}

/// A dropout layer, in place of candle-nn's: seeded, fused, and fresh at each replay of a graph.
///
/// ```
/// use candle_accelerator::{self as accel, candle_core::DType, nn::Dropout};
///
/// let layer = Dropout::new(0.5);
/// let x = accel::ones(8, DType::F32)?;
/// let dropped = layer.forward(&x, true)?.to_vec1::<f32>()?;
/// assert!(dropped.iter().all(|&value| value == 0.0 || value == 2.0));
/// assert_eq!(layer.forward(&x, false)?.to_vec1::<f32>()?, [1.0; 8]);
/// # Ok::<(), accel::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    p: f64,
}

holds_tensors!(Dropout {});

impl Dropout {
    /// A layer that zeroes each element with probability `p`.
    pub fn new(p: impl Into<f64>) -> Self {
        Self { p: p.into() }
    }

    /// Applies [`dropout`] if `train` is set, and otherwise passes `x` on.
    ///
    /// # Errors
    /// As [`dropout`].
    pub fn forward(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        if train {
            dropout(x, self.p)
        } else {
            Ok(as_recorded(x))
        }
    }
}

impl ModuleT for Dropout {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.forward(x, train)
    }
}
