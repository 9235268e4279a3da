//! Moving a running statistic towards a batch's.

use candle_core::{DType, Tensor};

use crate::error::Result;
use crate::ops::gradients::overwrite;
use crate::runtime::refuse_in_capture;

/// Sets `statistic` to `keep` times itself and `take` times `batch`, except where that is not finite:
/// the optimiser skips such a step, and so the model must outlive it.
///
/// A 16-bit statistic has an F32 `master`, which counts wherever it rounds to the statistic.
pub(crate) fn update(
    statistic: &Tensor,
    master: Option<&Tensor>,
    batch: &Tensor,
    [keep, take]: [f64; 2],
) -> Result<()> {
    #[cfg(feature = "cuda")]
    if let candle_core::Device::Cuda(device) = statistic.device()
        && crate::dispatch::is_fused(statistic)
        && batch.dtype() == DType::F32
    {
        return super::cuda::update(device, statistic, master, batch, [keep, take]);
    }
    refuse_in_capture("training a BatchNorm in F64, or one on the CPU")?;
    let host = |tensor: &Tensor| tensor.detach().to_device(&candle_core::Device::Cpu);
    let wide = |tensor: &Tensor| host(tensor)?.to_dtype(DType::F64);
    let mut before = wide(statistic)?;
    if let Some(master) = master {
        before = wide(&host(master)?.to_dtype(statistic.dtype())?)?
            .eq(&before)?
            .where_cond(&wide(master)?, &before)?;
    }
    let after = ((&before * keep)? + (wide(batch)? * take)?)?;
    let mut after = after
        .abs()?
        .lt(f64::INFINITY)?
        .where_cond(&after, &before)?;
    for target in master.into_iter().chain([statistic]) {
        after = after.to_dtype(target.dtype())?;
        overwrite(&target.detach(), &after.to_device(target.device())?)?;
    }
    Ok(())
}
