//! The layer's three products in FP8. With `q` for rounding, and G the output's gradient:
//!
//! ```text
//! output      = q(X)  q(W)ᵀ + bias
//! grad_input  = q(G)  q(Wᵀ)ᵀ
//! grad_weight = q(Gᵀ) q(Xᵀ)ᵀ
//! ```

use candle_core::{Storage, Tensor};

use crate::error::Result;
use crate::fp8::{Format, Quantized, Quantizer, ScaledMatmul, Scaling};
use crate::ops::transpose::transposed;

/// How [`Fp8Linear`](crate::nn::Fp8Linear) rounds. The names and the numbers are torchao's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fp8Recipe {
    /// One scale per operand. Inputs and weights are E4M3, and gradients E5M2. The faster.
    #[default]
    Tensorwise,
    /// One power-of-two scale for each row or column that is summed over, and E4M3 throughout.
    /// An outlier then costs only its own row precision.
    Rowwise,
}

impl Fp8Recipe {
    /// For inputs and weights.
    fn values(self) -> Quantizer {
        let e4m3 = Quantizer::new(Format::E4M3);
        match self {
            Self::Tensorwise => e4m3.scaling(Scaling::Tensor),
            Self::Rowwise => e4m3.scaling(Scaling::Row).power_of_two_scales(true),
        }
    }

    fn gradients(self) -> Quantizer {
        match self {
            Self::Tensorwise => Quantizer::new(Format::E5M2).scaling(Scaling::Tensor),
            Self::Rowwise => self.values(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rounding {
    pub recipe: Fp8Recipe,
    /// Whether to sum in F32 even where the GPU has FP8 products.
    pub emulated: bool,
}

/// The operands of a forward pass.
pub(super) struct Rounded {
    recipe: Fp8Recipe,
    matmul: ScaledMatmul,
    x: Quantized,
    weight: Quantized,
}

impl Rounded {
    pub(super) fn new(
        Rounding { recipe, emulated }: Rounding,
        x: &Tensor,
        weight: &Tensor,
    ) -> Result<Self> {
        Ok(Self {
            recipe,
            matmul: ScaledMatmul::new(x.dtype()).emulated(emulated),
            x: recipe.values().quantize(&as_matrix(x)?)?,
            weight: recipe.values().quantize(weight)?,
        })
    }

    pub(super) fn product(&self, bias: Option<&Tensor>) -> Result<Storage> {
        Ok(self
            .matmul
            .clone()
            .bias(bias)
            .storage(&self.x, &self.weight)?
            .0)
    }

    /// Those of the input and the weight.
    pub(super) fn gradients(
        &self,
        wanted: [bool; 2],
        x: &Tensor,
        weight: &Tensor,
        grad: &Tensor,
    ) -> Result<[Option<Tensor>; 2]> {
        let (values, gradients) = (self.recipe.values(), self.recipe.gradients());
        let grad = as_matrix(grad)?;
        let rounded_grad = gradients.quantize(&grad)?;
        let of_input = || {
            let weight = self.transposed(values, weight, &self.weight)?;
            self.matmul
                .forward(&rounded_grad, &weight)?
                .reshape(x.shape())
        };
        let of_weight = || {
            let grad = self.transposed(gradients, &grad, &rounded_grad)?;
            self.matmul
                .forward(&grad, &self.transposed(values, x, &self.x)?)
        };
        Ok([
            wanted[0].then(of_input).transpose()?,
            wanted[1].then(of_weight).transpose()?,
        ])
    }

    /// `q(Mᵀ)`, given M and `q(M)`.
    fn transposed(
        &self,
        quantizer: Quantizer,
        exact: &Tensor,
        rounded: &Quantized,
    ) -> candle_core::Result<Quantized> {
        match self.recipe {
            // One scale covers the matrix whichever way it lies, so only the codes move.
            Fp8Recipe::Tensorwise => Quantized::from_parts(
                transposed(rounded.codes())?,
                rounded.scale_inv().clone(),
                rounded.format(),
                rounded.scaling(),
            ),
            Fp8Recipe::Rowwise => quantizer.quantize(&transposed(&as_matrix(exact)?)?),
        }
    }
}

/// Joins the leading axes, and drops the history.
fn as_matrix(tensor: &Tensor) -> candle_core::Result<Tensor> {
    let (&cols, leading) = tensor.dims().split_last().unwrap_or((&1, &[]));
    tensor
        .detach()
        .reshape((leading.iter().product::<usize>(), cols))
}
