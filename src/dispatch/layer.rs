//! Ops that stand in for candle-nn's, and so must run wherever those do.

use std::sync::LazyLock;

use candle_core::backend::BackendDevice;
use candle_core::{DType, Device, DeviceLocation, Shape, Storage, Tensor, WithDType};

use super::{
    Backward, Gradients, Op, apply, as_recorded, checked_len, cpu_storage, ensure_same_dtype,
    ensure_same_location, needs_gradient, simd, unscoped, with_element,
};
use crate::error::{Error, Result};

/// An [`Op`] that can also be written with candle's own. Its kernels never see an empty output.
pub(crate) trait Layer: Op {
    /// The same function from candle's differentiable ops. Floats come [`widened`], if it [`widens`](Self::widens).
    fn composed(&self, inputs: &[Tensor]) -> candle_core::Result<Tensor>;

    /// Whether the kernels take these inputs, given that they take the device and the dtype.
    fn can_fuse(&self, _inputs: &[&Tensor]) -> bool {
        true
    }

    /// Whether the first input may hold integers, which take the composed form.
    fn takes_integers(&self) -> bool {
        false
    }

    /// False where the composed form loses nothing in 16 bits, and a wide copy of a weight would cost much.
    fn widens(&self, _inputs: &[&Tensor]) -> bool {
        true
    }

    fn output_dtype(&self, first_input: DType) -> DType {
        first_input
    }
}

/// Runs `layer`, whose output has `shape`: fused if it can be, and else composed.
pub(crate) fn apply_layer(
    layer: impl Layer,
    inputs: &[&Tensor],
    shape: impl Into<Shape>,
) -> candle_core::Result<Tensor> {
    let (name, shape) = (layer.name(), shape.into());
    let floats = inputs.iter().copied().filter(|x| x.dtype().is_float());
    if !inputs[0].dtype().is_float() && !layer.takes_integers() {
        let reason = format!("expected floats, but got {:?}", inputs[0].dtype());
        return Err(Error::argument(name, reason).into());
    }
    ensure_same_dtype(name, inputs.iter().copied().take(1).chain(floats))?;
    ensure_same_location(name, inputs.iter().copied())?;
    // A broadcast view can be far larger than its storage.
    for shape in inputs.iter().map(|input| input.shape()).chain([&shape]) {
        checked_len(shape, DType::F64)?;
    }
    let dtype = layer.output_dtype(inputs[0].dtype());
    if shape.elem_count() == 0 {
        zeros_from(name, inputs, shape, dtype)
    } else if has_kernels(inputs[0]) && layer.can_fuse(inputs) {
        Ok(apply(layer, inputs, shape)?)
    } else {
        let widens = layer.widens(inputs);
        let prepared = |input| if widens { widened(&input) } else { Ok(input) };
        let inputs = inputs.iter().copied().map(as_recorded).map(prepared);
        let inputs: Vec<_> = inputs.collect::<Result<_, _>>()?;
        let _hidden = unscoped();
        layer.composed(&inputs)?.to_dtype(dtype)
    }
}

/// Whether the layers have kernels for this tensor's device and dtype.
pub(crate) fn has_kernels(tensor: &Tensor) -> bool {
    is_fused(tensor) && !keeps_second_order()
}

/// As [`has_kernels`], for work that has no backward pass.
pub(crate) fn is_fused(tensor: &Tensor) -> bool {
    matches!(tensor.dtype(), DType::F32 | DType::F16 | DType::BF16)
        && runs_kernels(tensor.device().location())
}

/// candle may have been built for CUDA though this crate was not.
pub(crate) fn runs_kernels(location: DeviceLocation) -> bool {
    match location {
        DeviceLocation::Cpu => true,
        DeviceLocation::Cuda { .. } => cfg!(feature = "cuda"),
        DeviceLocation::Metal { .. } => false,
    }
}

/// Whether candle was told to record its backward passes, which a fused one would cut.
pub(crate) fn keeps_second_order() -> bool {
    static ASKED: LazyLock<bool> = LazyLock::new(|| {
        // Read exactly as candle reads it.
        std::env::var("CANDLE_GRAD_DO_NOT_DETACH").is_ok_and(|value| !matches!(&*value, "" | "0"))
    });
    *ASKED
}

/// The dtype in which values of `dtype` are summed.
pub(crate) fn sum_dtype(dtype: DType) -> DType {
    match dtype {
        DType::F64 => DType::F64,
        _ => DType::F32,
    }
}

/// Floats below 32 bits become F32, since candle would sum them in their own dtype.
pub(crate) fn widened(tensor: &Tensor) -> candle_core::Result<Tensor> {
    match tensor.dtype() {
        DType::F16 | DType::BF16 | DType::F8E4M3 => tensor.to_dtype(DType::F32),
        _ => Ok(tensor.clone()),
    }
}

/// Zeros that give their inputs gradients of zero: the result of a sum over nothing.
pub(crate) fn zeros_from(
    name: &'static str,
    inputs: &[&Tensor],
    shape: Shape,
    dtype: DType,
) -> candle_core::Result<Tensor> {
    Ok(apply(Zeros(name, shape.clone(), dtype), inputs, shape)?)
}

struct Zeros(&'static str, Shape, DType);

impl Op for Zeros {
    type Saved = ();

    fn name(&self) -> &'static str {
        self.0
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, ())> {
        let Self(_, shape, dtype) = self;
        let storage = match inputs[0].device() {
            Device::Cpu => with_element!(*dtype, self.0, T => {
                simd::filled(T::from_f64(0.0), shape.elem_count()).map(cpu_storage)
            })?,
            Device::Cuda(device) => Storage::Cuda(device.zeros_impl(shape, *dtype)?),
            Device::Metal(device) => Storage::Metal(device.zeros_impl(shape, *dtype)?),
        };
        Ok((storage, ()))
    }

    fn backward(&self, pass: Backward<()>) -> Result<Gradients> {
        let zeros = |input: &&Tensor| {
            needs_gradient(input)
                .then(|| input.zeros_like())
                .transpose()
        };
        Ok(pass.inputs.iter().map(zeros).collect::<Result<_, _>>()?)
    }
}
