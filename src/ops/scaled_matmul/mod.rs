//! The product of two quantised matrices.

#[cfg(feature = "cuda")]
mod cuda;
mod dequantized;
mod path;
#[cfg(feature = "cuda")]
mod scales;

use candle_core::backend::BackendDevice;
use candle_core::cpu_backend::CpuDevice;
use candle_core::{CpuStorage, DType, Shape, Storage, Tensor};

use crate::dispatch::{self, on_device, simd};
use crate::error::{Error, Result};
use crate::fp8::Quantized;
use crate::ops::column_sums::column_sums;
use crate::ops::given::given_storage;
use crate::tensor::converted;
#[cfg(feature = "cuda")]
pub(crate) use cuda::fp8_types;
use dequantized::Dequantized;
pub use path::{Fallback, MatmulPath};

const OP: &str = "scaled matmul";

/// `x · wᵀ + bias` for two [`Quantized`] operands, like `torch._scaled_mm`.
///
/// `x` is `[..., k]` and `w` is `[n, k]`, as a linear layer stores it. The result is `[..., n]`.
/// The bias gets its gradient. Codes have none: [`Fp8Linear`](crate::nn::Fp8Linear) is the layer that trains.
///
/// Any shapes, formats and scalings give the right product. Where the GPU can, it is one FP8 call
/// to cuBLASLt; elsewhere the operands are dequantised to F32 first. [`path`](Self::path) says
/// which, and why. Inside a graph, the first product on each GPU belongs in the warm-up.
///
/// ```
/// use candle_accelerator::candle_core::{DType, Device, Tensor};
/// use candle_accelerator::fp8::{Fallback, Format, MatmulPath, Quantizer, ScaledMatmul, Scaling};
///
/// let e4m3 = Quantizer::new(Format::E4M3).scaling(Scaling::Row);
/// let x = e4m3.quantize(&Tensor::new(&[[1f32, 2.0]], &Device::Cpu)?)?;
/// let w = e4m3.quantize(&Tensor::new(&[[4f32, 1.0], [0.0, -3.0]], &Device::Cpu)?)?;
///
/// let matmul = ScaledMatmul::new(DType::BF16);
/// let y = matmul.forward(&x, &w)?;
/// assert_eq!(y.to_dtype(DType::F32)?.to_vec2::<f32>()?, [[6.0, -6.0]]);
/// assert_eq!(matmul.path(&x, &w)?, MatmulPath::Dequantized(Fallback::Cpu));
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ScaledMatmul {
    dtype: DType,
    bias: Option<Tensor>,
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    fast_accumulation: bool,
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    emulated: bool,
}

impl ScaledMatmul {
    /// A product whose result is in `dtype`: F32, BF16, F16 or F64.
    pub fn new(dtype: DType) -> Self {
        Self {
            dtype,
            bias: None,
            fast_accumulation: false,
            emulated: false,
        }
    }

    /// Adds `n` values to each row. They are rounded to the result's dtype first.
    pub fn bias<'a>(self, bias: impl Into<Option<&'a Tensor>>) -> Self {
        let bias = bias.into().cloned();
        Self { bias, ..self }
    }

    /// Lets cuBLASLt keep whole sums in the tensor cores' short accumulators, which is faster and
    /// less exact as `k` grows. It is off by default, and has no effect with block scales.
    pub fn fast_accumulation(self, fast_accumulation: bool) -> Self {
        Self {
            fast_accumulation,
            ..self
        }
    }

    /// Dequantises and multiplies in F32 even where cuBLASLt could do the product.
    pub fn emulated(self, emulated: bool) -> Self {
        Self { emulated, ..self }
    }

    /// Computes the product.
    ///
    /// # Errors
    /// If the shapes do not fit, the tensors are on different devices, the result or the bias is
    /// not of a float dtype, or the device fails.
    pub fn forward(&self, x: &Quantized, w: &Quantized) -> candle_core::Result<Tensor> {
        let (storage, shape) = self.storage(x, w)?;
        let Some(bias) = &self.bias else {
            return Ok(dispatch::tensor_from(storage, shape));
        };
        if shape.elem_count() == 0 {
            return dispatch::zeros_from(OP, &[bias], shape, self.dtype);
        }
        Ok(given_storage(OP, storage, &shape, &[bias], |pass| {
            let wide = if pass.grad.dtype() == DType::F64 {
                DType::F64
            } else {
                DType::F32
            };
            let sums = column_sums(pass.grad, wide)?;
            Ok(vec![Some(converted(&sums, pass.inputs[0].dtype())?)])
        })?)
    }

    /// How [`forward`](Self::forward) computes this product. It asks cuBLASLt, but launches nothing.
    ///
    /// # Errors
    /// As [`forward`](Self::forward).
    pub fn path(&self, x: &Quantized, w: &Quantized) -> Result<MatmulPath> {
        #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
        let product = Product::new(self, x, w)?;
        on_device!(
            OP,
            x.codes().device(),
            cpu => Ok(MatmulPath::Dequantized(Fallback::Cpu)),
            cuda(device) => cuda::path(&product, device),
        )
    }

    /// The product, before it is a tensor.
    pub(crate) fn storage(&self, x: &Quantized, w: &Quantized) -> Result<(Storage, Shape)> {
        let product = Product::new(self, x, w)?;
        let storage = on_device!(
            OP,
            x.codes().device(),
            cpu => product.on_cpu().map(Storage::Cpu),
            cuda(device) => cuda::multiply(&product, device).map(Storage::Cuda),
        )?;
        Ok((storage, product.shape))
    }
}

/// A call whose arguments fit each other.
struct Product<'a> {
    options: &'a ScaledMatmul,
    x: &'a Quantized,
    w: &'a Quantized,
    /// The rows of `x`, over all its leading axes.
    rows: usize,
    /// The rows of `w`.
    cols: usize,
    /// The length of each sum.
    depth: usize,
    shape: Shape,
}

impl<'a> Product<'a> {
    fn new(options: &'a ScaledMatmul, x: &'a Quantized, w: &'a Quantized) -> Result<Self> {
        let (x_dims, w_dims) = (x.codes().dims(), w.codes().dims());
        let (leading, cols, depth) = match (x_dims, w_dims) {
            ([leading @ .., k], [n, also_k]) if k == also_k => (leading, *n, *k),
            _ => {
                let reason = format!(
                    "x must be [..., k] and w [n, k], but they are {x_dims:?} and {w_dims:?}"
                );
                return Err(Error::argument(OP, reason));
            }
        };
        ensure_float("result", options.dtype)?;
        if let Some(bias) = &options.bias {
            ensure_float("bias", bias.dtype())?;
            if bias.dims() != [cols] {
                let reason = format!("the bias must be [{cols}], but is {:?}", bias.dims());
                return Err(Error::argument(OP, reason));
            }
        }
        dispatch::ensure_same_location(
            OP,
            [x.codes(), w.codes()].into_iter().chain(&options.bias),
        )?;
        let shape = Shape::from(leading).extend(&[cols]);
        dispatch::checked_len(&shape, DType::F64)?;
        Ok(Self {
            options,
            x,
            w,
            rows: leading.iter().product(),
            cols,
            depth,
            shape,
        })
    }

    fn on_cpu(&self) -> Result<CpuStorage> {
        let len = self.shape.elem_count();
        if len == 0 {
            return Ok(CpuDevice.zeros_impl(&self.shape, self.options.dtype)?);
        }
        // candle aborts the process if the sums, or their copy in the result's dtype, do not fit.
        let copies =
            1 + usize::from(self.options.dtype != DType::F32 || self.options.bias.is_some());
        let bytes = copies * self.options.dtype.size_in_bytes().max(size_of::<f32>());
        std::hint::black_box(simd::allocate::<u8>(len.saturating_mul(bytes))?);
        Dequantized::new(self)?.multiply(dispatch::as_cpu)
    }

    /// The bias, in the result's dtype.
    fn bias(&self) -> Result<Option<Tensor>> {
        let bias = self.options.bias.as_ref();
        Ok(bias
            .map(|bias| bias.detach().to_dtype(self.options.dtype))
            .transpose()?)
    }
}

fn ensure_float(what: &str, dtype: DType) -> Result<()> {
    match dtype {
        DType::F32 | DType::BF16 | DType::F16 | DType::F64 => Ok(()),
        _ => Err(Error::argument(
            OP,
            format!("the {what} must be F32, BF16, F16 or F64, not {dtype:?}"),
        )),
    }
}
