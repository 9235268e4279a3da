//! The layer's three products in FP8. With `q` for rounding, and G the output's gradient:
//!
//! ```text
//! output      = q(X)  q(W)ᵀ + bias
//! grad_input  = q(G)  q(Wᵀ)ᵀ
//! grad_weight = q(Gᵀ) q(Xᵀ)ᵀ
//! ```

use candle_core::{Storage, Tensor};

use crate::dispatch::Fp8Recipe;
use crate::error::Result;
use crate::fp8::{Format, MatmulPath, Quantized, Quantizer, ScaledMatmul, Scaling};
use crate::ops::transpose::transposed;

impl Fp8Recipe {
    /// For inputs and weights.
    fn values(self) -> Quantizer {
        let e4m3 = Quantizer::new(Format::E4M3);
        match self {
            Self::Tensorwise => e4m3.scaling(Scaling::Tensor),
            Self::Rowwise => e4m3.scaling(Scaling::Row).power_of_two_scales(true),
        }
    }

    pub(super) fn gradients(self) -> Quantizer {
        match self {
            Self::Tensorwise => Quantizer::new(Format::E5M2).scaling(Scaling::Tensor),
            Self::Rowwise => self.values(),
        }
    }
}

pub(super) struct Products {
    recipe: Fp8Recipe,
    matmul: ScaledMatmul,
}

impl Products {
    pub(super) fn new(recipe: Fp8Recipe, emulated: bool, x: &Tensor) -> Self {
        let matmul = ScaledMatmul::new(x.dtype()).emulated(emulated);
        Self { recipe, matmul }
    }

    /// With `q(X)`, if the backward pass can use it. It rounds the weight again: codes that were
    /// kept would add up over the calls of one layer.
    pub(super) fn output(
        self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<(Storage, Option<Quantized>)> {
        let (x, weight) = (
            self.rounded_input(x)?,
            self.recipe.values().quantize(weight)?,
        );
        let (output, _) = self.matmul.bias(bias).storage(&x, &weight)?;
        Ok((output, (self.recipe == Fp8Recipe::Tensorwise).then_some(x)))
    }

    pub(super) fn rounded_input(&self, x: &Tensor) -> Result<Quantized> {
        Ok(self.recipe.values().quantize(&as_matrix(x)?)?)
    }

    /// The output for a weight that is in codes already, unless that would have to be widened.
    pub(super) fn on_tensor_cores(
        self,
        x: &Quantized,
        weight: &Quantized,
        bias: Option<&Tensor>,
    ) -> Result<Option<Storage>> {
        let matmul = self.matmul.bias(bias);
        match matmul.path(x, weight)? {
            MatmulPath::CublasLt => Ok(Some(matmul.storage(x, weight)?.0)),
            MatmulPath::Dequantized(_) => Ok(None),
        }
    }

    /// Those of the input and the weight.
    pub(super) fn gradients(
        &self,
        wanted: [bool; 2],
        [x, weight, grad]: [&Tensor; 3],
        rounded_x: Option<&Quantized>,
    ) -> Result<[Option<Storage>; 2]> {
        let (values, gradients) = (self.recipe.values(), self.recipe.gradients());
        let grad = as_matrix(grad)?;
        let rounded_grad = gradients.quantize(&grad)?;
        let of_input = || -> Result<_> {
            let weight = self.transposed(values, weight, None)?;
            Ok(self.matmul.storage(&rounded_grad, &weight)?.0)
        };
        let of_weight = || -> Result<_> {
            let grad = self.transposed(gradients, &grad, Some(&rounded_grad))?;
            Ok(self
                .matmul
                .storage(&grad, &self.transposed(values, x, rounded_x)?)?
                .0)
        };
        Ok([
            wanted[0].then(of_input).transpose()?,
            wanted[1].then(of_weight).transpose()?,
        ])
    }

    /// `q(Mᵀ)`, given M and perhaps `q(M)`.
    fn transposed(
        &self,
        quantizer: Quantizer,
        exact: &Tensor,
        rounded: Option<&Quantized>,
    ) -> candle_core::Result<Quantized> {
        if self.recipe == Fp8Recipe::Rowwise {
            return quantizer.quantize(&transposed(&as_matrix(exact)?)?);
        }
        // One scale covers the matrix whichever way it lies, so only the codes move.
        let rounded = rounded
            .cloned()
            .map_or_else(|| quantizer.quantize(&as_matrix(exact)?), Ok)?;
        Quantized::from_parts(
            transposed(rounded.codes())?,
            rounded.scale_inv().clone(),
            rounded.format(),
            rounded.scaling(),
        )
    }
}

/// Joins the leading axes, and drops the history.
fn as_matrix(tensor: &Tensor) -> candle_core::Result<Tensor> {
    let (&cols, leading) = tensor.dims().split_last().unwrap_or((&1, &[]));
    tensor
        .detach()
        .reshape((leading.iter().product::<usize>(), cols))
}
