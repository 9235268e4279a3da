//! The product on a GPU.
//!
//! Row-major `x · wᵀ` is column-major `Aᵀ·B` with A = `w` and B = `x`, so nothing is transposed.

use candle_core::backend::BackendDevice;
use candle_core::{CudaDevice, CudaStorage, DType, Layout, Tensor};
use cudarc::cublaslt::sys::{cublasComputeType_t, cudaDataType};
use cudarc::driver::{CudaSlice, CudaView, DevicePtr};

use super::dequantized::{Dequantized, add_bias};
use super::scales::{self, Blocks, Table};
use super::{Fallback, MatmulPath, OP, Product};
use crate::backend::CudaBackend;
use crate::dispatch::gpu::{Contiguous, as_cuda};
use crate::dispatch::{Element, with_narrow_float};
use crate::error::{Error, Result};
use crate::fp8::Format;
use crate::runtime::blas::lt::{self, Inputs, Lt, Problem, ScaleMode};
use crate::runtime::blas::{ALIGNMENT, float_type};
use crate::runtime::{self, Grid, Module, module};

static MODULE: Module = module!("scaled_matmul");

/// The types of A and B, if the library multiplies those formats.
pub(crate) fn fp8_types(formats: [Format; 2]) -> Option<[cudaDataType; 2]> {
    use cudaDataType::{CUDA_R_8F_E4M3, CUDA_R_8F_E5M2};
    match formats {
        [Format::E4M3, Format::E4M3] => Some([CUDA_R_8F_E4M3, CUDA_R_8F_E4M3]),
        [Format::E4M3, Format::E5M2] => Some([CUDA_R_8F_E4M3, CUDA_R_8F_E5M2]),
        [Format::E5M2, Format::E4M3] => Some([CUDA_R_8F_E5M2, CUDA_R_8F_E4M3]),
        _ => None,
    }
}

pub(super) fn path(product: &Product, device: &CudaDevice) -> Result<MatmulPath> {
    Ok(match as_problem(product, device)? {
        Ok(_) => MatmulPath::CublasLt,
        Err(reason) => MatmulPath::Dequantized(reason),
    })
}

pub(super) fn multiply(product: &Product, device: &CudaDevice) -> Result<CudaStorage> {
    let dtype = product.options.dtype;
    if product.shape.elem_count() == 0 {
        return Ok(CudaBackend::of(device).zeros_impl(&product.shape, dtype)?);
    }
    if let Ok(problem) = as_problem(product, device)?
        && let Some(result) =
            with_narrow_float!(dtype, OP, T => in_fp8::<T>(product, &problem, device))?
    {
        return Ok(result);
    }
    ensure_candle_can_index(product)?;
    let operands = Dequantized::new(product)?;
    ordered(product, device, || operands.multiply(as_cuda))
}

/// The product as a problem that cuBLASLt has an algorithm for, or the reason that it is none.
fn as_problem(product: &Product, device: &CudaDevice) -> Result<Result<Problem, Fallback>> {
    let Product { options, x, w, .. } = *product;
    if options.emulated {
        return Ok(Err(Fallback::Requested));
    }
    if product.shape.elem_count() == 0 || product.depth == 0 {
        return Ok(Err(Fallback::Empty));
    }
    if lt::capability(device)? < lt::FP8_CAPABILITY {
        return Ok(Err(Fallback::Capability));
    }
    let Some([a, b]) = fp8_types([w.format(), x.format()]) else {
        return Ok(Err(Fallback::Formats));
    };
    let Some(d) = float_type(options.dtype) else {
        return Ok(Err(Fallback::ResultType));
    };
    let Some(modes) = scales::modes(&Blocks::of(w), &Blocks::of(x)) else {
        return Ok(Err(Fallback::BlockWidth));
    };
    if modes[0] != ScaleMode::Scalar && !lt::has_scale_modes(device)? {
        return Ok(Err(Fallback::ScaleSupport));
    }
    let in_blocks = modes[1] == ScaleMode::Vector128;
    let (m, k) = (
        product.cols.next_multiple_of(16),
        product.depth.next_multiple_of(16),
    );
    let problem = Problem {
        m,
        // The manual asks for a multiple of 4 with block scales; Transformer Engine found it to be 8.
        n: product.rows.next_multiple_of(if in_blocks { 8 } else { 1 }),
        k,
        leading: [k, k, m],
        types: [a, b, d],
        compute: cublasComputeType_t::CUBLAS_COMPUTE_32F,
        scales: Some(modes),
        // For an F32 result the library would take only a BF16 bias.
        bias: options.bias.is_some() && options.dtype != DType::F32,
        fast_accumulation: options.fast_accumulation && !in_blocks,
    };
    let workspace = Lt::lock(device)?.prepare(&problem)?;
    Ok(workspace.map(|_| problem).ok_or(Fallback::NoAlgorithm))
}

/// `None` if the library declines after all.
fn in_fp8<T: Element>(
    product: &Product,
    problem: &Problem,
    device: &CudaDevice,
) -> Result<Option<CudaStorage>> {
    let Product {
        x, w, rows, cols, ..
    } = *product;
    let [w_mode, x_mode] = problem.scales.unwrap_or([ScaleMode::Scalar; 2]);
    let (w_blocks, x_blocks) = (Blocks::of(w), Blocks::of(x));
    let bias = product.bias()?.map(|bias| bias.contiguous()).transpose()?;

    let (w_codes, x_codes) = (Held::new(w.codes()), Held::new(x.codes()));
    let (w_scales, x_scales) = (Held::new(w.scale_inv()), Held::new(x.scale_inv()));
    let fused_bias = bias.as_ref().filter(|_| problem.bias).map(Held::new);

    ordered(product, device, || {
        let a = padded::<u8>(device, w_codes.view()?, cols, [problem.m, problem.k])?;
        let b = padded::<u8>(device, x_codes.view()?, rows, [problem.n, problem.k])?;
        let a_scales = tabulated(
            device,
            w_scales.view()?,
            &w_blocks,
            w_mode,
            [problem.m, problem.k],
        )?;
        let b_scales = tabulated(
            device,
            x_scales.view()?,
            &x_blocks,
            x_mode,
            [problem.n, problem.k],
        )?;
        let fused_bias = fused_bias
            .as_ref()
            .map(|bias| padded::<T>(device, bias.view()?, 1, [1, problem.m]))
            .transpose()?;
        let inputs = Inputs {
            a: a.view(),
            b: b.view(),
            scales: Some([a_scales.view(), b_scales.view()]),
            bias: fused_bias.as_ref().map(Contiguous::view),
        };
        let mut d = runtime::alloc::<T>(device, problem.n.saturating_mul(problem.m))?;
        // SAFETY: each buffer was just checked against the problem's sizes and alignment, or made
        // to them.
        if !unsafe { Lt::lock(device)?.multiply(device, problem, &inputs, &mut d) }? {
            return Ok(None);
        }
        if d.len() != rows * cols {
            d = resized(device, &d.as_view(), problem.n, [rows, cols])?;
        }
        let result = CudaStorage::wrap_cuda_slice(d, device.clone());
        match &bias {
            Some(bias) if !problem.bias => {
                ensure_candle_can_index(product)?;
                add_bias(&result, &Layout::contiguous((rows, cols)), bias, as_cuda).map(Some)
            }
            _ => Ok(Some(result)),
        }
    })
}

/// Runs `work` in order with the handles of the other inputs.
fn ordered<R>(
    product: &Product,
    device: &CudaDevice,
    work: impl FnOnce() -> Result<R>,
) -> Result<R> {
    let inputs = [
        product.x.scale_inv(),
        product.w.codes(),
        product.w.scale_inv(),
    ];
    let inputs = inputs.into_iter().chain(&product.options.bias);
    runtime::ordered(
        device,
        inputs.filter_map(|input| input.device().as_cuda_device().ok()),
        work,
    )
}

fn ensure_candle_can_index(product: &Product) -> Result<()> {
    if i32::try_from(product.shape.elem_count().max(product.depth)).is_ok() {
        return Ok(());
    }
    let reason = format!(
        "a result of {:?}, summed over {}, is too large for candle's 32-bit kernels; split the product",
        product.shape.dims(),
        product.depth
    );
    Err(Error::unsupported(OP, reason))
}

/// A contiguous tensor whose storage is locked for reading.
struct Held<'a>(candle_core::StorageRef<'a>, &'a Layout);

impl<'a> Held<'a> {
    fn new(tensor: &'a Tensor) -> Self {
        let (storage, layout) = tensor.storage_and_layout();
        Self(storage, layout)
    }

    fn view<T: Element>(&self) -> Result<CudaView<'_, T>> {
        let (start, len) = (self.1.start_offset(), self.1.shape().elem_count());
        Ok(as_cuda(&self.0)?
            .as_cuda_slice::<T>()?
            .slice(start..start + len))
    }
}

fn is_aligned<T>(device: &CudaDevice, view: &CudaView<T>) -> bool {
    view.device_ptr(&device.cuda_stream())
        .0
        .is_multiple_of(ALIGNMENT)
}

/// A matrix of `rows` rows, grown to `size` with zeros and aligned. It is copied only if need be.
fn padded<'a, T: Element>(
    device: &CudaDevice,
    matrix: CudaView<'a, T>,
    rows: usize,
    size: [usize; 2],
) -> Result<Contiguous<'a, T>> {
    if matrix.len() == size[0] * size[1] && is_aligned(device, &matrix) {
        return Ok(Contiguous::Borrowed(matrix));
    }
    resized(device, &matrix, rows, size).map(Contiguous::Copied)
}

/// A copy of a matrix of `source_rows` rows, cropped or padded with zeros.
fn resized<T: Element>(
    device: &CudaDevice,
    source: &CudaView<T>,
    source_rows: usize,
    [rows, cols]: [usize; 2],
) -> Result<CudaSlice<T>> {
    let mut target = runtime::alloc::<T>(device, rows * cols)?;
    let (source_width, width) = (
        source.len() / source_rows * size_of::<T>(),
        cols * size_of::<T>(),
    );
    MODULE
        .kernel(device, "resize")?
        .arg(source)
        .arg(&source_rows)
        .arg(&source_width)
        .arg(&mut target)
        .arg(&rows)
        .arg(&width)
        .launch(Grid::threads(rows * width.div_ceil(16)))?;
    Ok(target)
}

/// The scales of an operand padded to `rows` by `cols`, as `mode` lays them out.
fn tabulated<'a>(
    device: &CudaDevice,
    scales: CudaView<'a, f32>,
    blocks: &Blocks,
    mode: ScaleMode,
    [rows, cols]: [usize; 2],
) -> Result<Contiguous<'a, f32>> {
    let table = Table::new(mode, rows, cols);
    if (mode == ScaleMode::Scalar || table.equals(blocks, scales.len()))
        && is_aligned(device, &scales)
    {
        return Ok(Contiguous::Borrowed(scales));
    }
    let mut target = runtime::alloc::<f32>(device, table.len())?;
    MODULE
        .kernel(device, "tabulate_scales")?
        .arg(&scales)
        .arg(blocks)
        .arg(&mut target)
        .arg(&table)
        .launch(Grid::threads(table.len()))?;
    Ok(Contiguous::Copied(target))
}
