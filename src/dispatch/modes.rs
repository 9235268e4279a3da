//! What a thread's scopes ask of its ops: whether to record gradients, and in what precision.

use std::cell::Cell;
use std::marker::PhantomData;

use candle_core::{DType, Tensor};

use crate::device::Selection;
use crate::runtime::Tape;

thread_local!(static MODES: Cell<Modes> = const { Cell::new(Modes::PLAIN) });

/// What [`autocast`](crate::autocast) rounds the operands of products to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    /// No rounding: products take their operands as they are.
    #[default]
    F32,
    /// BF16, in linear layers and in attention.
    BF16,
    /// FP8 in linear layers, and BF16 in attention.
    Fp8(Fp8Recipe),
}

impl Precision {
    /// What operands of `dtype` become in a product that never goes below BF16.
    pub(crate) fn operands(self, dtype: DType) -> DType {
        match self {
            Self::F32 => dtype,
            Self::BF16 | Self::Fp8(_) => DType::BF16,
        }
    }

    pub(crate) fn at_least_bf16(self) -> Self {
        match self {
            Self::Fp8(_) => Self::BF16,
            other => other,
        }
    }
}

/// How a linear layer rounds to FP8. The names and the numbers are torchao's.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Modes {
    pub records: bool,
    pub precision: Precision,
}

impl Modes {
    /// Those outside every scope.
    pub(crate) const PLAIN: Self = Self {
        records: true,
        precision: Precision::F32,
    };

    pub(crate) fn current() -> Self {
        MODES.get()
    }

    pub(crate) fn enter(self) -> ModesGuard {
        ModesGuard(MODES.replace(self), PhantomData)
    }
}

/// Brings the outer modes back when it is dropped.
#[must_use]
pub(crate) struct ModesGuard(Modes, PhantomData<*const ()>);

impl Drop for ModesGuard {
    fn drop(&mut self) {
        MODES.set(self.0);
    }
}

/// Hides this thread's scopes, for work that may wait in rayon and so run the tasks of others.
#[must_use]
pub(crate) fn unscoped() -> impl Sized {
    (
        Modes::PLAIN.enter(),
        Selection::NONE.enter(),
        Tape::set_aside(),
    )
}

/// An input for candle's own ops, which know nothing of [`no_grad`](crate::no_grad).
pub(crate) fn as_recorded(tensor: &Tensor) -> Tensor {
    match Modes::current().records {
        true => tensor.clone(),
        false => tensor.detach(),
    }
}
