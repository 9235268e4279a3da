//! A frozen matrix that stays in its codes, and the products and look-ups that read them.
//!
//! Each weight has the value that `Quantized::dequantize` gives it in the dtype of the operands.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod pack;

use std::sync::OnceLock;

use candle_core::{DType, Device, Storage, Tensor};

use super::embedding::Embedding;
use super::product::{Form, Job};
use crate::dispatch::{self, kernel, tensor_from};
use crate::error::Result;
use crate::exec::{HoldsTensors, moved, visit_broadcast};
use crate::fp8::{Format, Quantized, Scaling};
use crate::runtime::refuse_in_capture;
use crate::tensor::{full_on, zeros_on};
use pack::{Arrangement, Parts};

const OP: &str = "narrow weight";

#[derive(Clone, Debug)]
pub(crate) struct Narrow {
    arrangement: Arrangement,
    format: Format,
    scaling: Scaling,
    codes: Tensor,
    scales: Tensor,
    picks: Option<Tensor>,
    outline: Tensor,
    wide: OnceLock<Tensor>,
}

impl HoldsTensors for Narrow {
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        let before = self.codes.id();
        visit(&mut self.codes);
        visit(&mut self.scales);
        self.picks.visit_tensors(visit);
        visit_broadcast(&mut self.outline, visit);
        if self.codes.id() != before {
            self.wide.take();
        }
    }
}

impl Narrow {
    /// Whether a tensor with these properties can be kept narrow.
    pub(crate) fn takes(dims: &[usize], dtype: DType, device: &Device) -> bool {
        matches!(dims, [(1..), 1..=pack::MAX_COLS])
            && matches!(dtype, DType::F32 | DType::F16 | DType::BF16)
            && dispatch::runs_kernels(device.location())
            && !dispatch::keeps_second_order()
    }

    /// A matrix that it [takes](Self::takes). It is arranged on the host, so this waits for a GPU.
    pub(crate) fn new(source: &Quantized, dtype: DType, device: &Device) -> Result<Self> {
        let Parts {
            arrangement,
            format,
            codes,
            scales,
            picks,
        } = dispatch::with_narrow_float!(dtype, OP, T => pack::pack::<T>(&source.to_device(&Device::Cpu)?))?;
        let nan = dispatch::with_narrow_float!(dtype, OP, T => {
            full_on(device, <T as dispatch::Float>::narrow(f32::NAN), ().into())
        })?;
        Ok(Self {
            arrangement,
            format,
            scaling: source.scaling(),
            codes: moved(&codes, device)?,
            scales: moved(&scales, device)?,
            picks: picks.map(|picks| moved(&picks, device)).transpose()?,
            outline: nan.broadcast_as(source.codes().shape())?,
            wide: OnceLock::new(),
        })
    }

    /// A tensor with the matrix's shape, dtype and device, whose values are NaN.
    pub(crate) fn outline(&self) -> &Tensor {
        &self.outline
    }

    /// The values, in a new tensor.
    pub(crate) fn widened(&self) -> Result<Tensor> {
        let (codes, scales, picks) = (&self.codes, &self.scales, self.picks.as_ref());
        let values = kernel!(OP, with_narrow_float(self.outline.dtype()), widen(&self.arrangement; codes, scales, picks))?;
        Ok(tensor_from(values, self.outline.shape()))
    }

    /// The values, which are kept from the first call on.
    pub(crate) fn wide(&self) -> Result<&Tensor> {
        if let Some(wide) = self.wide.get() {
            return Ok(wide);
        }
        refuse_in_capture("widening a weight for the first time")?;
        let wide = self.widened()?;
        Ok(self.wide.get_or_init(|| wide))
    }

    /// The rows that `indices` name, as an embedding gives them.
    pub(crate) fn look_up(&self, indices: &Tensor) -> Result<Tensor> {
        let (op, shape) = Embedding::checked(&self.outline, indices)?;
        let dtype = self.outline.dtype();
        if dispatch::checked_len(&shape, DType::F64)? == 0 {
            return Ok(zeros_on(self.outline.device(), shape, dtype)?);
        }
        let (codes, scales, picks) = (&self.codes, &self.scales, self.picks.as_ref());
        let rows = kernel!(OP, with_narrow_float(dtype), look_up(&self.arrangement, op; codes, scales, picks, indices))?;
        Ok(tensor_from(rows, shape))
    }

    /// `x wᵀ + bias` or `x w`, where `x` is not empty. The weights are rounded to its dtype, and `dtype`
    /// is that or F32.
    pub(super) fn product(
        &self,
        form: Form,
        x: &Tensor,
        bias: Option<&Tensor>,
        dtype: DType,
    ) -> Result<Storage> {
        let job = Job {
            form,
            output: None,
            widens: dtype != x.dtype(),
        };
        let (codes, scales, picks) = (&self.codes, &self.scales, self.picks.as_ref());
        kernel!(OP, with_narrow_float, product(job, &self.arrangement; x, codes, scales, picks, bias))
    }

    /// The same codes and scales, if cuBLASLt may be able to multiply them.
    pub(super) fn for_tensor_cores(&self) -> Result<Option<Quantized>> {
        let Arrangement {
            cols, block_cols, ..
        } = self.arrangement;
        let has_wide_blocks = block_cols >= cols || block_cols.is_multiple_of(128);
        let is_candidate =
            self.codes.device().is_cuda() && matches!(self.format, Format::E4M3 | Format::E5M2);
        let parts = || {
            Quantized::from_parts(
                self.codes.narrow(1, 0, cols)?,
                self.scales.clone(),
                self.format,
                self.scaling,
            )
        };
        Ok((is_candidate && has_wide_blocks).then(parts).transpose()?)
    }
}
