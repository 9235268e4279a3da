//! The scopes that act through our layers and ops.

use candle_core::Result;

use super::HoldsTensors;
use crate::device::Selection;
use crate::dispatch::{Modes, Precision};
use crate::random::Fork;
use crate::runtime::Tape;

/// Runs `body` with this crate's layers and ops recording no gradients on this thread.
///
/// candle's own ops on a `Var` still record, so the tensors that `body` returns are detached too.
///
/// ```
/// use candle_accelerator::candle_core::{DType, Device, Module, Var};
/// use candle_accelerator::{self as accel, nn::Linear};
///
/// let weight = Var::ones((3, 2), DType::F32, &Device::Cpu)?;
/// let layer = Linear::new(weight.as_tensor().clone(), None);
/// let y = accel::no_grad(|| layer.forward(&accel::ones((4, 2), DType::F32)?))?;
/// assert!(!y.track_op());
/// # Ok::<(), accel::Error>(())
/// ```
///
/// # Errors
/// That of `body`.
pub fn no_grad<T: HoldsTensors>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let modes = Modes {
        records: false,
        ..Modes::current()
    };
    let _scope = modes.enter();
    let mut result = body()?;
    result.visit_tensors(&mut |tensor| *tensor = tensor.detach());
    Ok(result)
}

/// Runs `body` with this crate's products rounding their operands to `precision` on this thread.
///
/// Sums stay in F32, and every tensor keeps its dtype. An op's backward pass rounds as its forward
/// pass did, whatever scope is open by then. Scopes nest, so [`Precision::F32`] keeps a part of a
/// model exact, as does [`nn::pin_precision`](crate::nn::pin_precision).
///
/// ```
/// use candle_accelerator::candle_core::{DType, Module};
/// use candle_accelerator::nn::{Fp8Recipe, Linear};
/// use candle_accelerator::{self as accel, Precision};
///
/// let layer = Linear::new(accel::tensor(&[[1f32, 0.301]])?, None);
/// let x = accel::tensor(&[[0f32, 1.]])?;
/// let y = accel::autocast(Precision::Fp8(Fp8Recipe::Rowwise), || layer.forward(&x))?;
/// assert_eq!(y.to_vec2::<f32>()?, [[0.3125]]);
/// # Ok::<(), accel::Error>(())
/// ```
///
/// # Errors
/// That of `body`.
pub fn autocast<T>(precision: Precision, body: impl FnOnce() -> Result<T>) -> Result<T> {
    let modes = Modes {
        precision,
        ..Modes::current()
    };
    let _scope = modes.enter();
    body()
}

/// A thread's device, [`autocast`], [`no_grad`] and [`fork_rng`](crate::random::fork_rng) scopes, to
/// carry to another thread.
///
/// ```
/// use candle_accelerator::{self as accel, Precision, Scopes};
///
/// accel::autocast(Precision::BF16, || {
///     let scopes = Scopes::current();
///     let worker = std::thread::spawn(move || scopes.run(|| Scopes::current().precision()));
///     assert_eq!(worker.join().unwrap(), Precision::BF16);
///     Ok(())
/// })?;
/// # Ok::<(), accel::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Scopes {
    selection: Selection,
    modes: Modes,
    fork: Fork,
}

impl Scopes {
    /// Those that are open on this thread.
    pub fn current() -> Self {
        Self {
            selection: Selection::current(),
            modes: Modes::current(),
            fork: Fork::current(),
        }
    }

    /// That of the innermost [`autocast`].
    pub fn precision(&self) -> Precision {
        self.modes.precision
    }

    /// Runs `body` in these scopes, in place of this thread's own.
    pub fn run<T>(&self, body: impl FnOnce() -> T) -> T {
        let _scopes = (
            self.selection.clone().enter(),
            self.modes.enter(),
            self.fork.clone().enter(),
        );
        // This may be a task that rayon runs while a recomputed block waits.
        let _block = Tape::set_aside();
        body()
    }
}
