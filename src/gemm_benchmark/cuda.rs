//! The benchmark itself. A column-major matrix is a tensor with one row for each of its columns.

use std::time::Duration;

use candle_core::{CudaDevice, CudaStorage, DType, Device, Storage, Tensor};
use cudarc::cublaslt::sys::cublasComputeType_t::{
    CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_FAST_TF32,
};
use cudarc::driver::sys::CUevent_flags;

use super::{GemmConfig, GemmPrecision, GemmReport, OP};
use crate::dispatch;
use crate::dispatch::Element;
use crate::dispatch::gpu::{self, as_cuda};
use crate::error::{During, Error, Result};
use crate::fp8::{Format, Quantizer, Scaling};
use crate::ops::scaled_matmul::fp8_types;
use crate::random::Generator;
use crate::runtime;
use crate::runtime::blas::float_type;
use crate::runtime::blas::lt::{self, Inputs, Lt, Problem, ScaleMode};

const SAMPLE_SIDE: usize = 32;

impl GemmPrecision {
    fn capability(self) -> (i32, i32) {
        match self {
            Self::F32 | Self::F16 => (0, 0),
            Self::TF32 | Self::BF16 => (8, 0),
            Self::E4M3 | Self::E4M3E5M2 => lt::FP8_CAPABILITY,
        }
    }

    /// Of the result, and of operands that are not FP8.
    fn dtype(self) -> DType {
        match self {
            Self::F32 | Self::TF32 => DType::F32,
            Self::F16 => DType::F16,
            Self::BF16 | Self::E4M3 | Self::E4M3E5M2 => DType::BF16,
        }
    }

    fn formats(self) -> Option<[Format; 2]> {
        match self {
            Self::E4M3 => Some([Format::E4M3, Format::E4M3]),
            Self::E4M3E5M2 => Some([Format::E4M3, Format::E5M2]),
            _ => None,
        }
    }
}

pub(super) fn benchmark(config: &GemmConfig, handle: &CudaDevice) -> Result<GemmReport> {
    let precision = config.precision;
    let (has, needs) = (lt::capability(handle)?, precision.capability());
    if has < needs {
        let reason = format!(
            "{precision} needs compute capability {}.{}, but cuda:{} has {}.{}",
            needs.0,
            needs.1,
            runtime::ordinal(handle),
            has.0,
            has.1
        );
        return Err(Error::unsupported(OP, reason));
    }
    let problem = problem_of(config).ok_or_else(|| no_algorithm(config))?;
    let workspace = Lt::lock(handle)?
        .prepare(&problem)?
        .ok_or_else(|| no_algorithm(config))?;

    let device = Device::Cuda(handle.clone());
    let Problem {
        m,
        n,
        k,
        leading: [lda, ldb, _],
        ..
    } = problem;
    let mut generator = Generator::new(0);
    let (a, a_sample) = operand(config, 0, &generator.randn((m, lda), DType::F32, &device)?)?;
    let (b, b_sample) = operand(config, 1, &generator.randn((n, ldb), DType::F32, &device)?)?;

    let time = match (a.values.dtype(), precision.dtype()) {
        (DType::U8, _) => time::<u8, half::bf16>,
        (_, DType::BF16) => time::<half::bf16, half::bf16>,
        (_, DType::F16) => time::<half::f16, half::f16>,
        _ => time::<f32, f32>,
    };
    let (d, mut seconds) = time(config, &problem, [&a, &b], handle)?;

    let d_sample = sample_rows(&d)?.index_select(&spread(m, &Device::Cpu)?, 1)?;
    let expected = b_sample.matmul(&a_sample.t()?)?;
    let largest = |values: Tensor| -> Result<f64> {
        // `total_cmp` ranks NaN highest, where `max` would hide it.
        let magnitudes = values.abs()?.flatten_all()?.to_vec1::<f64>()?;
        Ok(magnitudes.into_iter().max_by(f64::total_cmp).unwrap_or(0.0))
    };
    let relative_error = largest((d_sample - &expected)?)? / largest(expected)?;

    seconds.sort_by(f64::total_cmp);
    let count = seconds.len();
    let median = f64::midpoint(seconds[(count - 1) / 2], seconds[count / 2]);
    let mean = seconds.iter().sum::<f64>() / count as f64;
    let variance = seconds
        .iter()
        .map(|time| (time - mean).powi(2))
        .sum::<f64>()
        / count as f64;
    let duration = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default();
    Ok(GemmReport {
        min: duration(seconds[0]),
        median: duration(median),
        mean: duration(mean),
        max: duration(seconds[count - 1]),
        std_dev: duration(variance.sqrt()),
        tflops: 2e-12 * m as f64 * n as f64 * k as f64 / median,
        workspace,
        relative_error,
    })
}

fn problem_of(config: &GemmConfig) -> Option<Problem> {
    let ([m, n, k], formats) = (config.sizes, config.precision.formats());
    let d = float_type(config.precision.dtype())?;
    let [a, b] = formats.map_or(Some([d, d]), fp8_types)?;
    Some(Problem {
        m,
        n,
        k,
        leading: config.leading(),
        types: [a, b, d],
        compute: match config.precision {
            GemmPrecision::TF32 => CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => CUBLAS_COMPUTE_32F,
        },
        scales: formats.map(|_| [ScaleMode::Scalar; 2]),
        bias: false,
        fast_accumulation: config.fast_accumulation && formats.is_some(),
    })
}

fn no_algorithm(config: &GemmConfig) -> Error {
    let reason = format!(
        "cuBLASLt has no {} algorithm for sizes {:?} with leading dimensions {:?}",
        config.precision,
        config.sizes,
        config.leading()
    );
    Error::unsupported(OP, reason)
}

/// A or B as the library reads it. Each tensor is the whole of a new allocation.
struct Operand {
    values: Tensor,
    scale: Option<Tensor>,
}

/// Rounds A (`side` 0) or B (1), and keeps a sample of it as it was.
fn operand(config: &GemmConfig, side: usize, exact: &Tensor) -> Result<(Operand, Tensor)> {
    let sample = sample_rows(exact)?
        .narrow(1, 0, config.sizes[2])?
        .contiguous()?;
    let (values, scale) = match config.precision.formats() {
        Some(formats) => {
            let rounded = Quantizer::new(formats[side])
                .scaling(Scaling::Tensor)
                .quantize(exact)?;
            (rounded.codes().clone(), Some(rounded.scale_inv().clone()))
        }
        None => (exact.to_dtype(config.precision.dtype())?, None),
    };
    Ok((Operand { values, scale }, sample))
}

/// Gives D, and the seconds that each product took.
fn time<In: Element, Out: Element>(
    config: &GemmConfig,
    problem: &Problem,
    operands: [&Operand; 2],
    device: &CudaDevice,
) -> Result<(Tensor, Vec<f64>)> {
    let [a, b] = operands.map(|operand| operand.values.storage_and_layout().0);
    let scales = operands.map(|operand| operand.scale.as_ref().map(Tensor::storage_and_layout));
    let scales = match &scales {
        [Some(a), Some(b)] => Some([
            as_cuda(&a.0)?.as_cuda_slice()?.slice(a.1.start_offset()..),
            as_cuda(&b.0)?.as_cuda_slice()?.slice(b.1.start_offset()..),
        ]),
        _ => None,
    };
    let inputs = Inputs::<In, Out> {
        a: as_cuda(&a)?.as_cuda_slice()?.as_view(),
        b: as_cuda(&b)?.as_cuda_slice()?.as_view(),
        scales,
        bias: None,
    };
    let shape = (problem.n, problem.leading[2]);
    let mut d = gpu::filled(device, Out::from_f64(0.0), shape.0 * shape.1)?;

    // An event follows each product, and the first product is the warm-up. Nothing waits in
    // between, so the GPU does not idle while the host queues the next.
    let stream = device.cuda_stream();
    let mut events = Vec::with_capacity(config.repetitions + 1);
    for _ in 0..=config.repetitions {
        // SAFETY: the matrices were allocated with the problem's sizes.
        if !unsafe { Lt::lock(device)?.multiply(device, problem, &inputs, &mut d) }? {
            return Err(no_algorithm(config));
        }
        events.push(
            stream
                .record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))
                .during("cuEventRecord")?,
        );
    }
    let seconds = events
        .windows(2)
        .map(|pair| Ok(f64::from(pair[0].elapsed_ms(&pair[1]).during("cuEventElapsedTime")?) / 1e3))
        .collect::<Result<_>>()?;
    let d = CudaStorage::wrap_cuda_slice(d, device.clone());
    Ok((dispatch::tensor_from(Storage::Cuda(d), shape), seconds))
}

/// Evenly spaced indices below `len`, the first and the last among them.
fn spread(len: usize, device: &Device) -> candle_core::Result<Tensor> {
    let count = len.min(SAMPLE_SIDE);
    let indices = (0..count).map(|index| (index * (len - 1) / (count - 1).max(1)) as u32);
    Tensor::from_iter(indices, device)
}

fn sample_rows(matrix: &Tensor) -> candle_core::Result<Tensor> {
    let rows = matrix.index_select(&spread(matrix.dim(0)?, matrix.device())?, 0)?;
    rows.to_device(&Device::Cpu)?.to_dtype(DType::F64)
}
