//! One pass that finds the scales and rounds, and the three ops that differ in what they keep of
//! it: the values, the codes and scales, or the error.

mod amax;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod input;
mod loops;
mod scale;
#[cfg(test)]
mod tests;

use candle_core::{DeviceLocation, Storage, Tensor};

use super::codec::Codec;
use super::pack::{pack, packed_dims};
use super::report::Tally;
use super::tiling::Tiling;
use super::{Overflow, Quantized, Quantizer, Rounding};
use crate::dispatch::{self, Backward, Gradients, Op, Target, kernel, tensor_from, with_float};
use crate::runtime::{outside_capture, refuse_in_capture};
use crate::{Error, Result};
use scale::{Kind, ScaleRule};

/// The Philox stream of stochastic rounding, which no generator reaches.
const STREAM: u64 = u64::MAX;

#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
enum Direction {
    Nearest,
    TowardZero,
    Stochastic,
}

/// A valid [`Quantizer`], as the CPU's loops and the kernels read it.
#[derive(Clone, Copy)]
#[repr(C)]
struct Recipe {
    seed: u64,
    direction: Direction,
    codec: Codec,
    rule: ScaleRule,
}

const _: () = assert!(size_of::<Recipe>() == 120);

/// A recipe, and the blocks of the tensor that it is for.
#[derive(Clone, Copy)]
struct Cast {
    recipe: Recipe,
    tiling: Tiling,
}

impl Cast {
    /// Blocks are laid out as if `x` had the shape `dims`.
    fn new(quantizer: &Quantizer, x: &Tensor, dims: &[usize]) -> Result<Self> {
        quantizer.validate()?;
        dispatch::checked_len(x.shape(), x.dtype())?;
        let Quantizer {
            format,
            scaling,
            rounding,
            overflow,
            power_of_two_scales,
        } = *quantizer;
        let rule = ScaleRule::new(scaling, format, power_of_two_scales);
        // Such a scale fits the block into the format, but may miss by an ulp, and stochastic
        // rounding must not turn that into an overflow.
        let overflow = if rule.kind == Kind::Amax {
            Overflow::Saturate
        } else {
            overflow
        };
        let (direction, seed) = match rounding {
            Rounding::NearestEven => (Direction::Nearest, 0),
            Rounding::TowardZero => (Direction::TowardZero, 0),
            Rounding::Stochastic { seed } => {
                // Every replay would have this seed, and their errors would add up.
                if x.device().is_cuda() {
                    refuse_in_capture("stochastic rounding")?;
                }
                (Direction::Stochastic, seed)
            }
        };
        let recipe = Recipe {
            seed,
            direction,
            codec: Codec::new(format, overflow),
            rule,
        };
        Ok(Self {
            recipe,
            tiling: Tiling::new(scaling, dims),
        })
    }
}

pub(super) struct Emulate(Cast);

impl Emulate {
    const NAME: &str = "fp8::emulate";
    const IN_PLACE: &str = "fp8::emulate_in_place";

    /// Blocks are laid out as if `x` had the shape `dims`.
    pub(super) fn new(quantizer: &Quantizer, x: &Tensor, dims: &[usize]) -> Result<Self> {
        Cast::new(quantizer, x, dims).map(Self)
    }

    pub(super) fn apply(self, x: &Tensor) -> candle_core::Result<Tensor> {
        Ok(dispatch::apply(self, &[x], x.shape())?)
    }

    pub(super) fn apply_in_place(self, x: &Tensor) -> candle_core::Result<()> {
        let reason = if x.track_op() && !x.is_variable() {
            "a backward pass may need this tensor's values; use emulate"
        } else if x.elem_count() > 0 && x.layout().has_internal_overlap() {
            "this view's elements overlap, as after a broadcast; use emulate"
        } else if x.elem_count() == 0 {
            return self.apply(x).map(drop);
        } else {
            return Ok(self.overwrite(x)?);
        };
        Err(Error::argument(Self::IN_PLACE, reason).into())
    }

    fn overwrite(&self, x: &Tensor) -> Result<()> {
        dispatch::edit(Self::IN_PLACE, x, |target| {
            with_float!(x.dtype(), Self::IN_PLACE, T => match target {
                Target::Cpu(storage) => cpu::emulate_in_place::<T>(&self.0, storage, x.layout()),
                #[cfg(feature = "cuda")]
                Target::Cuda(storage) => cuda::emulate_in_place::<T>(&self.0, storage, x.layout()),
            })
        })
    }
}

impl Op for Emulate {
    type Saved = ();

    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, ())> {
        let x = inputs[0];
        Ok((kernel!(Self::NAME, with_float, emulated(&self.0; x))?, ()))
    }

    fn backward(&self, pass: Backward<()>) -> Result<Gradients> {
        Ok(vec![Some(pass.grad.clone())])
    }
}

/// What quantising makes.
struct Parts {
    codes: Storage,
    are_packed: bool,
    scale_inv: Storage,
    /// NVFP4's upper level.
    tensor_scale: Option<Storage>,
}

fn parts(quantizer: &Quantizer, x: &Tensor, may_pack: bool) -> Result<Parts> {
    let cast = Cast::new(quantizer, x, x.dims())?;
    kernel!("fp8::quantize", with_float, parts(&cast, may_pack; x))
}

pub(super) fn quantize(quantizer: &Quantizer, x: &Tensor) -> Result<Quantized> {
    let parts = parts(quantizer, x, false)?;
    Ok(Quantized {
        format: quantizer.format,
        scaling: quantizer.scaling,
        codes: tensor_from(parts.codes, x.shape()),
        scale_inv: tensor_from(parts.scale_inv, quantizer.scaling.scale_dims(x.dims())),
        tensor_scale: parts.tensor_scale.map(|scale| tensor_from(scale, ())),
    })
}

/// The codes as a checkpoint stores them, and the inverse scales.
pub(super) fn quantize_packed(quantizer: &Quantizer, x: &Tensor) -> Result<(Tensor, Tensor)> {
    let parts = parts(quantizer, x, true)?;
    let codes = match (parts.are_packed, quantizer.format.is_packed()) {
        (true, _) => tensor_from(parts.codes, packed_dims(x.dims())),
        (false, true) => pack(&tensor_from(parts.codes, x.shape()))?,
        (false, false) => tensor_from(parts.codes, x.shape()),
    };
    Ok((
        codes,
        tensor_from(parts.scale_inv, quantizer.scaling.scale_dims(x.dims())),
    ))
}

pub(super) fn measure(quantizer: &Quantizer, x: &Tensor) -> Result<Tally> {
    const OP: &str = "fp8::error_report";
    let cast = Cast::new(quantizer, x, x.dims())?;
    let _pass = match x.device().location() {
        DeviceLocation::Cuda { gpu_id } => Some(outside_capture(OP, gpu_id)?),
        _ => None,
    };
    kernel!(OP, with_float, measured(&cast; x))
}
