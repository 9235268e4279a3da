//! Launching the kernels of `kernels/attention.cuh`.

use candle_core::{CudaDevice, DType, Storage};
use cudarc::driver::DeviceRepr;
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
use cudarc::driver::sys::CUdeviceptr;

use super::problem::{Problem, strides};
use crate::dispatch::gpu::{self, Rows};
use crate::dispatch::{Float, View};
use crate::error::{During, Result};
use crate::runtime::{self, Grid, Module, module};

static F32: Module = module!("attention_f32");
static F16: Module = module!("attention_f16");
static BF16: Module = module!("attention_bf16");

pub(super) fn forward<T: Float>(
    device: &CudaDevice,
    problem: &Problem,
    q: View,
    k: View,
    v: View,
    bias: Option<View>,
) -> Result<(Storage, Storage)> {
    let inputs = [aligned::<T>(q)?, aligned(k)?, aligned(v)?];
    let rows = problem.batch * problem.heads * problem.queries;
    let mut output = runtime::alloc::<T>(device, rows * problem.head_size)?;
    let mut softmax = runtime::alloc::<f32>(device, 2 * rows)?;

    let (name, grid) = Pass::Forward.plan::<T>(problem, device)?;
    kernels::<T>()
        .kernel_for(device, &name, T::DTYPE)?
        .arg(&Arguments::new(problem, &inputs, bias)?)
        .arg(&mut output)
        .arg(&mut softmax)
        .launch(grid)?;
    Ok((gpu::storage(output, device), gpu::storage(softmax, device)))
}

#[expect(clippy::too_many_arguments, reason = "each input of `kernel!` is one")]
pub(super) fn backward<T: Float>(
    device: &CudaDevice,
    (problem, wanted): (&Problem, [bool; 3]),
    q: View,
    k: View,
    v: View,
    bias: Option<View>,
    grad: View,
    output: View,
    softmax: View,
) -> Result<[Option<Storage>; 3]> {
    let (inputs, grad) = (
        [aligned::<T>(q)?, aligned(k)?, aligned(v)?],
        aligned::<T>(grad)?,
    );
    let arguments = Arguments::new(problem, &inputs, bias)?;
    let mut rows = runtime::alloc::<f32>(device, 2 * softmax.elem_count())?;
    let room = |wanted, input: View| gpu::room_if::<T>(wanted, device, input.elem_count());
    let gradients = [
        room(wanted[0], q)?,
        room(wanted[1], k)?,
        room(wanted[2], v)?,
    ];
    let [grad_q, grad_k, grad_v] = gradients.each_ref().map(|room| gpu::or_null(room.as_ref()));

    let (name, grid) = Pass::Queries.plan::<T>(problem, device)?;
    kernels::<T>()
        .kernel_for(device, &name, T::DTYPE)?
        .arg(&arguments)
        .arg(&Strided::of(&grad))
        .arg(&output.address::<T>()?)
        .arg(&softmax.address::<f32>()?)
        .arg(&mut rows)
        .arg(&grad_q)
        .launch(grid)?;
    if wanted[1] || wanted[2] {
        let (name, grid) = Pass::Keys.plan::<T>(problem, device)?;
        kernels::<T>()
            .kernel_for(device, &name, T::DTYPE)?
            .arg(&arguments)
            .arg(&Strided::of(&grad))
            .arg(&rows)
            .arg(&grad_k)
            .arg(&grad_v)
            .launch(grid)?;
    }
    Ok(gradients.map(|values| values.map(|values| gpu::storage(values, device))))
}

fn kernels<T: Float>() -> &'static Module {
    match T::DTYPE {
        DType::F16 => &F16,
        DType::BF16 => &BF16,
        _ => &F32,
    }
}

/// `KEY_COLUMNS` in `attention.cuh`.
const KEY_COLUMNS: usize = 128;

#[derive(Clone, Copy)]
enum Pass {
    Forward,
    Queries,
    Keys,
}

impl Pass {
    /// The kernel's name, and a grid of the largest blocks whose tiles fit in shared memory.
    fn plan<T>(self, problem: &Problem, device: &CudaDevice) -> Result<(String, Grid)> {
        // Each kernel takes any smaller head size too, which it pads with zeros.
        let padded = problem.head_size.next_power_of_two().max(32);
        // `STEP`, `FORWARD_R` and `BACKWARD_R`.
        let (step, forward_rows, backward_rows) = match padded {
            ..=128 => (128 / size_of::<T>(), 64 / size_of::<T>(), 16),
            _ => (
                64 / size_of::<T>(),
                32 / size_of::<T>(),
                32 / size_of::<T>(),
            ),
        };
        let (name, rows_per_warp, owned_tiles, extra_bytes) = match self {
            Self::Forward => ("forward", forward_rows, 1, 0),
            Self::Queries => ("backward_queries", backward_rows, 2, 0),
            Self::Keys => ("backward_keys", backward_rows, 2, 16 * step),
        };
        let (heads, length) = match self {
            Self::Forward | Self::Queries => (problem.heads, problem.queries),
            Self::Keys => (
                problem.kv_heads * padded.div_ceil(KEY_COLUMNS),
                problem.keys,
            ),
        };
        let row_bytes = padded * size_of::<T>() + 16;
        let bytes =
            |warps| (2 * step + owned_tiles * warps * rows_per_warp) * row_bytes + extra_bytes;
        let limit = (device.cuda_stream().context())
            .attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
            .during("cuDeviceGetAttribute")?;
        let warps = (2..=4)
            .rfind(|&warps| bytes(warps) <= limit as usize)
            .unwrap_or(1);

        let blocks = problem.batch * heads * length.div_ceil(warps * rows_per_warp);
        let grid = Grid::new(blocks, 32 * warps as u32).shared_bytes(bytes(warps) as u32);
        Ok((format!("attention_{name}_{padded}"), grid))
    }
}

/// `View` in `attention_problem.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Strided {
    address: CUdeviceptr,
    strides: [usize; 3],
}

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Strided {}

impl Strided {
    fn of<T>(rows: &Rows<T>) -> Self {
        Self {
            address: rows.address(),
            strides: rows.layout.strides,
        }
    }
}

/// Dense rows that start on 16 bytes. Only an input that is not so already is copied.
fn aligned<T: Float>(input: View) -> Result<Rows<T>> {
    let rows = input.gpu_rows::<T>()?;
    let is_aligned = |stride: &usize| (stride * size_of::<T>()).is_multiple_of(16);
    match rows.address().is_multiple_of(16) && rows.layout.strides.iter().all(is_aligned) {
        true => Ok(rows),
        false => input.gpu_rows_copied(),
    }
}

/// `Problem` in `attention_problem.cuh`.
#[repr(C)]
pub(super) struct Arguments {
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
}

const _: () = assert!(size_of::<Arguments>() == 168);

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Arguments {}

impl Arguments {
    pub(super) fn new<T>(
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
        })
    }
}
