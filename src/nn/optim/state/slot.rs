//! One parameter, with what the optimiser keeps for it.

use candle_core::{DType, Tensor, Var};

use super::Rule;
use crate::dispatch::{sum_dtype, with_float};
use crate::error::{Error, Result};
use crate::tensor::zeros_on;

/// Each row of a state starts on 16 bytes. `ROW_ALIGNMENT` in `optimiser.cu`.
const ROW_ALIGNMENT: usize = 4;

#[derive(Debug)]
pub(crate) struct Slot {
    pub parameter: Var,
    /// A row for each moment and, if the parameter has 16 bits, one for its master copy.
    ///
    /// Wherever that copy does not round to the parameter, as at first, a step takes the parameter.
    pub(super) state: Tensor,
}

impl Slot {
    pub(super) fn new(parameter: Var, rule: &Rule) -> Result<Self> {
        with_float!(parameter.dtype(), rule.name(), _T => Ok::<_, Error>(()))?;
        let rows =
            rule.moments() + usize::from(matches!(parameter.dtype(), DType::F16 | DType::BF16));
        let shape = (rows, parameter.elem_count().next_multiple_of(ROW_ALIGNMENT));
        let state = zeros_on(
            parameter.device(),
            shape.into(),
            sum_dtype(parameter.dtype()),
        )?;
        Ok(Self { parameter, state })
    }

    /// Views of the state's rows, in the parameter's shape.
    pub(crate) fn parts(&self) -> candle_core::Result<Vec<Tensor>> {
        let (len, shape) = (self.parameter.elem_count(), self.parameter.shape());
        let part = |row| self.state.get(row)?.narrow(0, 0, len)?.reshape(shape);
        (0..self.state.dim(0)?).map(part).collect()
    }
}
