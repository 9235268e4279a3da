//! The product that every device can do.
//!
//! It works on storage, not tensors, so that an op can return the result without a copy.

use candle_core::backend::BackendStorage;
use candle_core::{DType, Layout, Storage, Tensor};

use super::Product;
use crate::error::Result;
use crate::fp8::Quantized;
use crate::tensor::zeros_on;

/// The operands of a product whose result is not empty.
pub(super) struct Dequantized {
    x: Tensor,
    w_transposed: Tensor,
    bias: Option<Tensor>,
    dtype: DType,
}

impl Dequantized {
    pub(super) fn new(product: &Product) -> Result<Self> {
        let dtype = product.options.dtype;
        // Sixteen bits would round the operands a second time.
        let wide = if dtype == DType::F64 {
            dtype
        } else {
            DType::F32
        };
        let matrix = |operand: &Quantized, rows: usize| -> Result<Tensor> {
            match product.depth {
                // A column of zeros gives the same sums as no column, and candle can multiply it.
                0 => Ok(zeros_on(operand.codes().device(), (rows, 1).into(), wide)?),
                depth => Ok(operand.dequantize(wide)?.reshape((rows, depth))?),
            }
        };
        Ok(Self {
            x: matrix(product.x, product.rows)?,
            w_transposed: matrix(product.w, product.cols)?.t()?,
            bias: product.bias()?,
            dtype,
        })
    }

    pub(super) fn multiply<S: BackendStorage>(
        &self,
        view: fn(&Storage) -> Result<&S>,
    ) -> Result<S> {
        let ((rows, depth), cols) = (self.x.dims2()?, self.w_transposed.dim(1)?);
        let _hidden = crate::dispatch::unscoped();
        let (x, x_layout) = self.x.storage_and_layout();
        let (w, w_layout) = self.w_transposed.storage_and_layout();
        let mut result = view(&x)?.matmul(view(&w)?, (1, rows, cols, depth), x_layout, w_layout)?;
        let layout = Layout::contiguous((rows, cols));
        if result.dtype() != self.dtype {
            result = result.to_dtype(&layout, self.dtype)?;
        }
        match &self.bias {
            Some(bias) => add_bias(&result, &layout, bias, view),
            None => Ok(result),
        }
    }
}

pub(super) fn add_bias<S: BackendStorage>(
    matrix: &S,
    layout: &Layout,
    bias: &Tensor,
    view: fn(&Storage) -> Result<&S>,
) -> Result<S> {
    let (bias, bias_layout) = bias.storage_and_layout();
    let bias_layout = bias_layout.broadcast_as(layout.shape())?;
    Ok(matrix.binary_impl::<candle_core::op::Add>(view(&bias)?, layout, &bias_layout)?)
}
