//! The structs of `kernels/attention_problem.cuh`.

use std::f32::consts::LOG2_E;

use candle_core::DType;
use cudarc::driver::DeviceRepr;
use cudarc::driver::sys::CUdeviceptr;

use crate::dispatch::gpu::Rows;
use crate::dispatch::{Float, View};
use crate::error::Result;
use crate::ops::attention::problem::{Problem, strides};

/// `View`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Strided {
    pub address: CUdeviceptr,
    pub strides: [usize; 3],
}

const _: () = assert!(size_of::<Strided>() == 32);

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Strided {}

impl Strided {
    pub(super) fn of<T>(rows: &Rows<T>) -> Self {
        Self {
            address: rows.address(),
            strides: rows.layout.strides,
        }
    }
}

#[repr(C)]
struct Units {
    gain: f32,
    bias_gain: f32,
    to_log_2: f32,
}

const _: () = assert!(size_of::<Units>() == 12);

impl Units {
    fn of(problem: &Problem) -> Self {
        const SIGN_AND_EXPONENT: u32 = 0xff80_0000;
        let (gain, unit) = match (problem.softcap, problem.scale as f32) {
            (Some(cap), _) => (cap as f32, 1.0),
            (None, scale) if scale.is_normal() => {
                let power = f32::from_bits(scale.to_bits() & SIGN_AND_EXPONENT);
                (power, scale / power)
            }
            (None, scale) => (scale, 1.0),
        };
        Self {
            gain,
            bias_gain: unit.recip(),
            to_log_2: unit * LOG2_E,
        }
    }
}

/// `Problem`.
#[repr(C)]
pub(in crate::ops::attention) struct Arguments {
    inputs: [Strided; 3],
    bias: Strided,
    bias_columns: i32,
    heads: i32,
    group: i32,
    queries: i32,
    keys: i32,
    size: i32,
    trail: i32,
    lead: i32,
    scale: f32,
    softcap: f32,
    headroom: f32,
    units: Units,
}

const _: () = assert!(size_of::<Arguments>() == 184);

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Arguments {}

impl Arguments {
    pub(in crate::ops::attention) fn new<T: Float>(
        problem: &Problem,
        inputs: &[Rows<T>; 3],
        bias: Option<View>,
    ) -> Result<Self> {
        let strided = |bias: View| {
            let [batch, head, row, _] = strides(bias.layout());
            let strides = [batch, head, row];
            bias.address::<f32>()
                .map(|address| Strided { address, strides })
        };
        // `Problem` bounds the heads and the lengths.
        Ok(Self {
            inputs: inputs.each_ref().map(Strided::of),
            bias: bias.map(strided).transpose()?.unwrap_or_default(),
            bias_columns: bias.map_or(0, |bias| bias.dims()[3] as i32),
            heads: problem.heads as i32,
            group: problem.group() as i32,
            queries: problem.queries as i32,
            keys: problem.keys as i32,
            size: problem.head_size as i32,
            trail: problem.trail as i32,
            lead: problem.lead as i32,
            scale: problem.scale as f32,
            softcap: problem.softcap.unwrap_or(0.0) as f32,
            // Small weights would vanish in F16, whose values cannot overflow an F32 sum.
            headroom: if T::DTYPE == DType::F16 {
                0.0
            } else {
                problem.headroom()
            },
            units: Units::of(problem),
        })
    }
}
