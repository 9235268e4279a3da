//! Codes with their scales.

use candle_core::{DType, Device, Result, Tensor};

use super::dequantize::dequantize;
use super::pack::{pack, packed_dims};
use super::{Format, Scaling, invalid};
use crate::dispatch;
use crate::exec;

/// A tensor in a narrow format: `value = decode(code) * scale_inv`, with one scale to a block.
///
/// Clones share their storage, as those of a [`Tensor`] do.
#[derive(Clone, Debug)]
pub struct Quantized {
    pub(crate) format: Format,
    pub(crate) scaling: Scaling,
    pub(crate) codes: Tensor,
    pub(crate) scale_inv: Tensor,
    /// NVFP4's upper level, where it is known. `scale_inv` already includes it.
    pub(crate) tensor_scale: Option<Tensor>,
}

impl Quantized {
    /// Joins codes and scales that were made elsewhere. Their shapes are those of
    /// [`codes`](Self::codes) and [`scale_inv`](Self::scale_inv). No value is read.
    ///
    /// # Errors
    /// If the scaling does not suit the format, `codes` is not U8, `scale_inv` is not F32 with
    /// one entry for each block, or the two are on different devices.
    pub fn from_parts(
        codes: Tensor,
        scale_inv: Tensor,
        format: Format,
        scaling: Scaling,
    ) -> Result<Self> {
        scaling.validate(format)?;
        dispatch::ensure_same_location("fp8", [&codes, &scale_inv])?;
        dispatch::checked_len(codes.shape(), DType::U8)?;
        let dtypes = (codes.dtype(), scale_inv.dtype());
        if dtypes != (DType::U8, DType::F32) {
            let (codes, scales) = dtypes;
            Err(invalid(format!(
                "expected U8 codes and F32 scales, not {codes:?} and {scales:?}"
            )))?;
        }
        let expected = scaling.scale_dims(codes.dims());
        if scale_inv.dims() != expected {
            Err(invalid(format!(
                "codes of shape {:?} with {scaling} scaling need scales of shape {expected:?}, not {:?}",
                codes.dims(),
                scale_inv.dims()
            )))?;
        }
        let contiguous = |part: Tensor| match part.is_contiguous() {
            true => Ok(part),
            false => exec::copied(&part, part.device()),
        };
        let (codes, scale_inv) = (contiguous(codes)?, contiguous(scale_inv.detach())?);
        Ok(Self {
            format,
            scaling,
            codes,
            scale_inv,
            tensor_scale: None,
        })
    }

    /// The format of the codes.
    pub fn format(&self) -> Format {
        self.format
    }

    /// Which elements share a scale.
    pub fn scaling(&self) -> Scaling {
        self.scaling
    }

    /// The rows and columns that share a scale. For one scale over the whole tensor, all axes but
    /// the last count as rows.
    pub fn block(&self) -> (usize, usize) {
        let (&cols, leading) = self.codes.dims().split_last().unwrap_or((&1, &[]));
        match self.scaling {
            Scaling::Row => (1, cols),
            other => other.tile().unwrap_or((leading.iter().product(), cols)),
        }
    }

    /// One code for each element, in the low bits of a contiguous U8 tensor of the input's shape.
    pub fn codes(&self) -> &Tensor {
        &self.codes
    }

    /// One scale for each block, as a contiguous F32 tensor of the input's rank. Each axis counts
    /// the blocks along it: for a 256 by 512 matrix that is `[1, 1]` with [`Scaling::Tensor`],
    /// `[256, 1]` with [`Scaling::Row`] and `[256, 16]` with [`Scaling::Mx`].
    pub fn scale_inv(&self) -> &Tensor {
        &self.scale_inv
    }

    /// The values, as F32, F64, F16 or BF16. They are computed in `f32` and converted last.
    ///
    /// # Errors
    /// For any other dtype, on Metal, or if memory runs out.
    pub fn dequantize(&self, dtype: DType) -> Result<Tensor> {
        Ok(dequantize(self, dtype)?)
    }

    /// The codes as a checkpoint stores them. E2M1 has two to a byte along the last axis, the
    /// first in the low bits, and a row of odd length ends with a zero. Other formats are as in
    /// [`codes`](Self::codes).
    ///
    /// # Errors
    /// On Metal, or if memory runs out.
    pub fn packed_codes(&self) -> Result<Tensor> {
        match self.format.is_packed() {
            true => Ok(pack(&self.codes)?),
            false => Ok(self.codes.clone()),
        }
    }

    /// The bytes that the codes and scales take in a checkpoint.
    pub fn size_in_bytes(&self) -> usize {
        let codes = match self.format.is_packed() {
            true => packed_dims(self.codes.dims()).iter().product(),
            false => self.codes.elem_count(),
        };
        let blocks = self.scale_inv.elem_count();
        codes
            + match (self.scaling, &self.tensor_scale) {
                (Scaling::Mx(_), _) => blocks,
                (_, Some(_)) => blocks + size_of::<f32>(),
                _ => blocks * size_of::<f32>(),
            }
    }

    /// The same codes and scales on another device.
    ///
    /// # Errors
    /// If a copy fails.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        let moved = |tensor| exec::moved(tensor, device);
        Ok(Self {
            codes: moved(&self.codes)?,
            scale_inv: moved(&self.scale_inv)?,
            tensor_scale: self.tensor_scale.as_ref().map(moved).transpose()?,
            ..*self
        })
    }
}
