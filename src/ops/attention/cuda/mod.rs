//! Launching the kernels of `kernels/attention.cuh`.

mod arguments;
mod plan;

use candle_core::{CudaDevice, DType, Storage, Tensor};

use super::problem::Problem;
use crate::dispatch::gpu::{self, Rows};
use crate::dispatch::{Float, View};
use crate::error::Result;
use crate::runtime::{self, Module, module};
pub(super) use arguments::Arguments;
use arguments::Strided;
use plan::{Pass, Plan};

static F32: Module = module!("attention_f32");
static F16: Module = module!("attention_f16");
static BF16: Module = module!("attention_bf16");

/// The floats of `Softmax` and of `SoftmaxGradient`, of which the kernels keep one for each query.
const SOFTMAX: usize = 2;
const SOFTMAX_GRADIENT: usize = 4;

pub(super) fn forward<T: Float>(
    device: &CudaDevice,
    (problem, _is_tracked): (&Problem, bool),
    q: View,
    k: View,
    v: View,
    bias: Option<View>,
) -> Result<(Storage, Storage, Option<Storage>)> {
    let inputs = [aligned::<T>(q)?, aligned(k)?, aligned(v)?];
    let rows = problem.batch * problem.heads * problem.queries;
    let mut output = runtime::alloc::<T>(device, rows * problem.head_size)?;
    let mut softmax = runtime::alloc::<f32>(device, rows * SOFTMAX)?;

    let plan = Plan::new::<T>(Pass::Forward, problem, bias, device)?;
    kernels::<T>()
        .kernel_for(device, &plan.name, T::DTYPE)?
        .arg(&Arguments::new(problem, &inputs, bias)?)
        .arg(&plan.schedule)
        .arg(&mut output)
        .arg(&mut softmax)
        .launch(plan.grid)?;
    Ok((
        gpu::storage(output, device),
        gpu::storage(softmax, device),
        None,
    ))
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
    _remainder: Option<View>,
) -> Result<[Option<Storage>; 3]> {
    let (inputs, grad) = (
        [aligned::<T>(q)?, aligned(k)?, aligned(v)?],
        aligned::<T>(grad)?,
    );
    let arguments = Arguments::new(problem, &inputs, bias)?;
    let mut rows =
        runtime::alloc::<f32>(device, softmax.elem_count() / SOFTMAX * SOFTMAX_GRADIENT)?;
    let room = |wanted, input: View| gpu::room_if::<T>(wanted, device, input.elem_count());
    let gradients = [
        room(wanted[0], q)?,
        room(wanted[1], k)?,
        room(wanted[2], v)?,
    ];
    let [grad_q, grad_k, grad_v] = gradients.each_ref().map(|room| gpu::or_null(room.as_ref()));

    let plan = Plan::new::<T>(Pass::Queries, problem, bias, device)?;
    kernels::<T>()
        .kernel_for(device, &plan.name, T::DTYPE)?
        .arg(&arguments)
        .arg(&plan.schedule)
        .arg(&Strided::of(&grad))
        .arg(&output.address::<T>()?)
        .arg(&softmax.address::<f32>()?)
        .arg(&mut rows)
        .arg(&grad_q)
        .launch(plan.grid)?;
    if wanted[1] || wanted[2] {
        let plan = Plan::new::<T>(Pass::Keys, problem, bias, device)?;
        kernels::<T>()
            .kernel_for(device, &plan.name, T::DTYPE)?
            .arg(&arguments)
            .arg(&plan.schedule)
            .arg(&Strided::of(&grad))
            .arg(&rows)
            .arg(&grad_k)
            .arg(&grad_v)
            .launch(plan.grid)?;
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

/// Dense rows that start on 16 bytes, and whose stride fits in an `int`. Only an input that is not so
/// already is copied.
fn aligned<T: Float>(input: View) -> Result<Rows<T>> {
    let rows = input.gpu_rows::<T>()?;
    let strides @ [_, _, row] = rows.layout.strides;
    let is_aligned = |stride: &usize| (stride * size_of::<T>()).is_multiple_of(16);
    let fits = i32::try_from(row).is_ok();
    match fits && rows.address().is_multiple_of(16) && strides.iter().all(is_aligned) {
        true => Ok(rows),
        false => input.gpu_rows_copied(),
    }
}

/// A contiguous bias whose rows are whole packets of 16 bytes. Its last column is repeated to fill them.
pub(super) fn in_packets(bias: Tensor) -> Result<Tensor> {
    const PACKET: usize = 16 / size_of::<f32>();
    let columns = bias.dim(3)?;
    Ok(match columns.next_multiple_of(PACKET) - columns {
        0 if bias.layout().start_offset().is_multiple_of(PACKET) => bias,
        0 => bias.force_contiguous()?,
        missing => bias.pad_with_same(3, 0, missing)?.contiguous()?,
    })
}
