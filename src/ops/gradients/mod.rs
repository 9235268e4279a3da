//! Work on all of a model's gradients at once: their norm, clipping, and sums.
//!
//! Every gradient that these take is [`dense`]. A GPU serves 80 in each launch, and is not waited
//! for. F64 and Metal take candle's ops.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{DType, Device, Tensor};

use crate::dispatch::{is_fused, on_device, widened};
use crate::error::Result;
use crate::exec::{detached_copy, moved};
use crate::runtime::Finding;

const OP: &str = "gradients";

/// Contiguous, and without the history that would keep its graph alive.
pub(crate) fn dense(gradient: &Tensor) -> Result<Tensor> {
    match gradient.is_contiguous() {
        true => Ok(gradient.detach()),
        false => detached_copy(gradient),
    }
}

/// The indices of the gradients that one kernel can serve, for each device, and those of the rest.
fn batches(gradients: &[Tensor]) -> (Vec<(&Device, Vec<usize>)>, Vec<usize>) {
    let (mut batches, mut rest) = (Vec::<(&Device, Vec<usize>)>::new(), Vec::new());
    for (index, gradient) in gradients
        .iter()
        .enumerate()
        .filter(|(_, gradient)| gradient.elem_count() > 0)
    {
        match batches
            .iter_mut()
            .find(|(device, _)| device.same_device(gradient.device()))
        {
            _ if !is_fused(gradient) => rest.push(index),
            Some((_, indices)) => indices.push(index),
            None => batches.push((gradient.device(), vec![index])),
        }
    }
    (batches, rest)
}

fn picked<'a>(tensors: &'a [Tensor], indices: &[usize]) -> Vec<&'a Tensor> {
    indices.iter().map(|&index| &tensors[index]).collect()
}

/// The Euclidean norm of all the values, as an F32 scalar on `device`.
pub(crate) fn norm(gradients: &[Tensor], device: &Device) -> Result<Tensor> {
    let (batches, rest) = batches(gradients);
    let fused = batches.iter().map(|(device, indices)| {
        let batch = picked(gradients, indices);
        on_device!(OP, *device, cpu => cpu::norm(&batch), cuda(device) => cuda::norm(device, &batch))
    });
    let composed = rest
        .iter()
        .map(|&index| Ok(composed_norm(&gradients[index])?));
    let parts = fused.chain(composed).map(|part| moved(&part?, device));
    Ok(match &parts.collect::<Result<Vec<_>>>()?[..] {
        [] => Tensor::zeros((), DType::F32, device)?,
        [only] => only.clone(),
        parts => composed_norm(&Tensor::stack(parts, 0)?)?,
    })
}

fn composed_norm(tensor: &Tensor) -> candle_core::Result<Tensor> {
    widened(tensor)?
        .sqr()?
        .sum_all()?
        .sqrt()?
        .to_dtype(DType::F32)
}

/// PyTorch's. It is NaN if the norm is.
fn clipping_factor(norm: f32, limit: f32) -> f32 {
    let ratio = limit / (norm + 1e-6);
    if ratio > 1.0 { 1.0 } else { ratio }
}

/// The gradients, whose norm is `norm`, scaled so that it is at most `limit`.
pub(crate) fn clipped(gradients: &[Tensor], norm: &Tensor, limit: f32) -> Result<Vec<Tensor>> {
    let (mut results, (batches, rest)) = (gradients.to_vec(), batches(gradients));
    for (device, indices) in batches {
        let (batch, norm) = (picked(gradients, &indices), moved(norm, device)?);
        let scaled = on_device!(
            OP,
            device,
            cpu => cpu::scaled(&batch, clipping_factor(norm.to_scalar()?, limit)),
            cuda(device) => cuda::clipped(device, &batch, &norm, limit),
        )?;
        for (index, gradient) in indices.into_iter().zip(scaled) {
            results[index] = gradient;
        }
    }
    for index in rest {
        let factor = f64::from(clipping_factor(norm.to_scalar()?, limit));
        results[index] =
            (widened(&gradients[index])? * factor)?.to_dtype(gradients[index].dtype())?;
    }
    Ok(results)
}

/// Adds each gradient to its sum, which is contiguous, has the [`sum_dtype`](crate::dispatch::sum_dtype) and shares no storage.
pub(crate) fn add_to(sums: &[Tensor], gradients: &[Tensor]) -> Result<()> {
    let (batches, rest) = batches(gradients);
    // Whatever needs memory comes first, so that running out of it changes no sum.
    let added = |&index: &usize| Ok((&sums[index] + widened(&gradients[index])?)?);
    let totals = rest.iter().map(added).collect::<Result<Vec<_>>>()?;
    for (device, indices) in batches {
        let [sums, batch] = [sums, gradients].map(|tensors| picked(tensors, &indices));
        on_device!(OP, device, cpu => cpu::add_to(&sums, &batch), cuda(device) => cuda::add_to(device, &sums, &batch))?;
    }
    for (index, total) in rest.into_iter().zip(totals) {
        overwrite(&sums[index], &total)?;
    }
    Ok(())
}

/// Sets a contiguous tensor in place, whatever its rank.
pub(crate) fn overwrite(target: &Tensor, values: &Tensor) -> candle_core::Result<()> {
    match target.elem_count() {
        0 => Ok(()),
        _ => target
            .flatten_all()?
            .slice_set(&values.flatten_all()?, 0, 0),
    }
}

/// `gradient`, if a block's two outputs are equal. Otherwise an error, or on a GPU NaN and a fault.
pub(super) fn if_repeated(gradient: &Tensor, [first, second]: [&Tensor; 2]) -> Result<Tensor> {
    let device = gradient.device();
    if first.dims() != second.dims() || first.dtype() != second.dtype() {
        return Err(Finding::OtherOutput.error(0, 0));
    }
    if first.elem_count() == 0 {
        return Ok(gradient.clone());
    }
    // Unlike a subtraction, this passes over NaN and infinities that both have.
    let differences = (first.detach().lt(second)? + first.detach().gt(second)?)?;
    let distance = norm(&[differences.to_dtype(DType::F32)?.detach()], device)?;
    #[cfg(feature = "cuda")]
    if let Device::Cuda(device) = device {
        cuda::pass_verdict(device, &distance)?;
        return Ok(clipped(&[dense(gradient)?], &distance, 1.0)?.remove(0));
    }
    match distance.to_scalar::<f32>()? > 0.0 {
        true => Err(Finding::OtherOutput.error(0, 0)),
        false => Ok(gradient.clone()),
    }
}
