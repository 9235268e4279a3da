//! Cross-entropy on a GPU.

use candle_core::{CudaDevice, Storage};
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaSlice, DeviceRepr};

use super::of_linear::{Chunked, Job, chunk_rows};
use super::{Loss, Reduced, Reduction};
use crate::dispatch::gpu::{self, Rows};
use crate::dispatch::{Float, View, simd};
use crate::error::Result;
use crate::ops::indices::OnGpu;
use crate::ops::product::cuda::{Matrix, product_into};
use crate::runtime::{self, Grid, Module, module};
use crate::tensor::cast::cuda::to_bf16;

static MODULE: Module = module!("cross_entropy");

/// `Rule` in `cross_entropy.cu`.
#[repr(C)]
struct Rule {
    ignored: [i64; 2],
    smoothing: f32,
    normalises: u32,
}

const _: () = assert!(size_of::<Rule>() == 24);

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Rule {}

/// The launches of one call.
struct Launches<'a> {
    device: &'a CudaDevice,
    rule: Rule,
    targets: OnGpu,
}

impl<'a> Launches<'a> {
    fn new(device: &'a CudaDevice, op: &Loss, targets: View) -> Result<Self> {
        runtime::must_repeat((op.ignored, op.smoothing.to_bits()));
        let rule = Rule {
            ignored: op.ignored,
            smoothing: op.smoothing as f32,
            normalises: op.normalises.into(),
        };
        let targets = OnGpu::new(targets)?;
        Ok(Self {
            device,
            rule,
            targets,
        })
    }

    /// Writes the losses of the rows from `first` on, and gives their softmaxes.
    fn losses<T: Float>(
        &self,
        logits: &Rows<T>,
        first: usize,
        losses: &mut CudaSlice<f32>,
    ) -> Result<CudaSlice<f32>> {
        let mut softmax = runtime::alloc::<f32>(self.device, 2 * logits.layout.count())?;
        MODULE
            .kernel_for(self.device, "cross_entropy", T::DTYPE)?
            .arg(&logits.teams())
            .arg(&self.rule)
            .arg(logits)
            .arg(&self.targets.from(first))
            .arg(&runtime::fault_address(self.device)?)
            .arg(&mut losses.slice_mut(first..))
            .arg(&mut softmax)
            .launch(logits.teams().grid())?;
        Ok(softmax)
    }

    fn gradient<T: Float>(
        &self,
        logits: &Rows<T>,
        first: usize,
        softmax: CUdeviceptr,
        weights: &Rows<f32>,
        output: &mut CudaSlice<T>,
    ) -> Result<()> {
        let (rows, width) = (logits.layout.count(), logits.layout.width);
        MODULE
            .kernel_for(self.device, "cross_entropy_backward", T::DTYPE)?
            .arg(&rows)
            .arg(&width)
            .arg(&self.rule)
            .arg(logits)
            .arg(&self.targets.from(first))
            .arg(&softmax)
            .arg(weights)
            .arg(output)
            .launch(Grid::row_packets::<T>(rows, width))
    }

    fn reduce(&self, reduction: Reduction, losses: CudaSlice<f32>) -> Result<Reduced> {
        let device = self.device;
        if reduction == Reduction::None {
            return Ok(Reduced {
                loss: gpu::storage(losses, device),
                portion: None,
            });
        }
        let (mut loss, mut portion) = (
            runtime::alloc::<f32>(device, 1)?,
            runtime::alloc::<f32>(device, 1)?,
        );
        MODULE
            .kernel(device, "cross_entropy_total")?
            .arg(&self.rule)
            .arg(&u32::from(reduction == Reduction::Mean))
            .arg(&losses)
            .arg(&self.targets.from(0))
            .arg(&losses.len())
            .arg(&mut loss)
            .arg(&mut portion)
            .launch(Grid::new(1, 512))?;
        Ok(Reduced {
            loss: gpu::storage(loss, device),
            portion: Some(gpu::storage(portion, device)),
        })
    }
}

pub(super) fn forward<T: Float>(
    device: &CudaDevice,
    op: &Loss,
    logits: View,
    targets: View,
) -> Result<(Reduced, Storage)> {
    let launches = Launches::new(device, op, targets)?;
    let mut losses = runtime::alloc(device, targets.elem_count())?;
    let softmax = launches.losses(&logits.gpu_rows::<T>()?, 0, &mut losses)?;
    Ok((
        launches.reduce(op.reduction, losses)?,
        gpu::storage(softmax, device),
    ))
}

pub(super) fn backward<T: Float>(
    device: &CudaDevice,
    op: &Loss,
    logits: View,
    targets: View,
    softmax: View,
    weights: View,
) -> Result<Storage> {
    let mut gradient = runtime::alloc::<T>(device, logits.elem_count())?;
    let (logits, softmax, weights) = (
        logits.gpu_rows()?,
        softmax.address::<f32>()?,
        weights.gpu_rows()?,
    );
    Launches::new(device, op, targets)?.gradient(&logits, 0, softmax, &weights, &mut gradient)?;
    Ok(gpu::storage(gradient, device))
}

pub(super) fn in_chunks<T: Float>(
    device: &CudaDevice,
    job: Job,
    hidden: View,
    weight: View,
    targets: View,
    weights: Option<View>,
) -> Result<Chunked> {
    let inputs = [hidden, weight, targets];
    if job.is_autocast {
        with_logits(
            device,
            job,
            inputs,
            weights,
            |device, values, [rows, cols]| {
                let rounded = to_bf16(device, &values.slice(..rows * cols))?;
                Ok(Matrix::owning(rounded, rows, cols))
            },
        )
    } else {
        with_logits::<T, T>(device, job, inputs, weights, |_, values, [rows, cols]| {
            Ok(Matrix::dense(values, rows, cols))
        })
    }
}

/// Makes an operand of the logits' gradient.
type AsOperand<Logit, T> =
    for<'a> fn(&CudaDevice, &'a CudaSlice<Logit>, [usize; 2]) -> Result<Matrix<'a, T>>;

fn with_logits<T: Float, Logit: Float>(
    device: &CudaDevice,
    job: Job,
    [hidden, weight, targets]: [View; 3],
    weights: Option<View>,
    as_operand: AsOperand<Logit, T>,
) -> Result<Chunked> {
    let (op, wanted) = (job.loss, job.wanted);
    let launches = Launches::new(device, op, targets)?;
    let (hidden, weight) = (Matrix::<T>::of(hidden)?, Matrix::<T>::of(weight)?);
    let (count, classes, width) = (hidden.layout.rows, weight.layout.rows, weight.layout.cols);
    let weights = weights.map(View::gpu_rows_copied::<f32>).transpose()?;
    let of_hidden = gpu::room_if::<f32>(wanted[0], device, count * width)?;
    let of_weight = gpu::room_if::<f32>(wanted[1], device, classes * width)?;
    let mut buffer = runtime::alloc::<Logit>(device, chunk_rows(width).min(count) * classes)?;
    let mut losses = runtime::alloc(device, count)?;

    for chunk in simd::split(0..count, chunk_rows(width)) {
        let (first, rows, hidden) = (chunk.start, chunk.len(), hidden.rows(chunk.clone()));
        product_into(
            device,
            &Matrix::dense(&buffer, rows, classes),
            false,
            &hidden,
            &weight.t(),
        )?;
        let logits = Rows::<Logit>::at(gpu::or_null(Some(&buffer)), rows, classes);
        let softmax = launches.losses(&logits, first, &mut losses)?;
        if wanted == [false; 2] {
            continue;
        }
        let skipped = (first * size_of::<f32>()) as CUdeviceptr;
        let weights = Rows::at(
            weights.as_ref().map_or(0, |all| all.address() + skipped),
            rows,
            1,
        );
        launches.gradient(
            &logits,
            first,
            gpu::or_null(Some(&softmax)),
            &weights,
            &mut buffer,
        )?;

        let grad = as_operand(device, &buffer, [rows, classes])?;
        if let Some(sums) = &of_hidden {
            product_into(
                device,
                &Matrix::dense(sums, count, width).rows(chunk),
                false,
                &grad,
                &weight,
            )?;
        }
        if let Some(sums) = &of_weight {
            product_into(
                device,
                &Matrix::dense(sums, classes, width),
                first > 0,
                &grad.t(),
                &hidden,
            )?;
        }
    }
    Ok(Chunked {
        reduced: launches.reduce(op.reduction, losses)?,
        gradients: [of_hidden, of_weight].map(|sums| sums.map(|sums| gpu::storage(sums, device))),
    })
}
