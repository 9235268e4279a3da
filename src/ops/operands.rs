//! Rounding the operands of a product that never goes below BF16.

use candle_core::{Result, Tensor};

use crate::dispatch::Precision;
use crate::tensor::converted;

impl Precision {
    /// An operand for our kernels, without its history.
    pub(super) fn operand(self, tensor: &Tensor) -> Result<Tensor> {
        converted(&tensor.detach(), self.operands(tensor.dtype()))
    }

    /// The same values in the tensor's own dtype, for candle's products.
    pub(super) fn rounded(self, tensor: &Tensor) -> Result<Tensor> {
        tensor
            .to_dtype(self.operands(tensor.dtype()))?
            .to_dtype(tensor.dtype())
    }
}
