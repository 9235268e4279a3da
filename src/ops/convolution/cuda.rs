//! Convolutions on a GPU. The windows of some places at a time are copied out for cuBLAS, which has
//! the tensor cores. Thin groups would waste those, and have kernels of their own.

use std::ops::Range;

use candle_core::{CudaDevice, Storage};
use cudarc::driver::{CudaSlice, DeviceRepr};

use super::{Geometry, Pass, Passes};
use crate::dispatch::gpu::{self, Contiguous};
use crate::dispatch::{Float, View, simd};
use crate::error::Result;
use crate::ops::product::cuda::{Matrix, product_into};
use crate::runtime::{self, Grid, Module, module};

static MODULE: Module = module!("convolution");

/// The most elements in a matrix of windows, unless [`ALIGNMENT`] places have more.
const SCRATCH: usize = 1 << 24;
/// Rows are multiples of this long, as the tensor cores prefer.
const ALIGNMENT: usize = 8;
/// `WEIGHT_THREADS` in `convolution.cu`.
const WEIGHT_THREADS: u32 = 128;

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Pass {}

/// `Places` in `convolution.cu`: some of them, counted over the whole batch.
#[derive(Clone, Copy)]
#[repr(C)]
struct Places {
    first: usize,
    count: usize,
    /// The columns of their matrices, of which the last may be zeros.
    pitch: usize,
}

const _: () = assert!(size_of::<Places>() == 24);

// SAFETY: as above.
unsafe impl DeviceRepr for Places {}

impl Pass {
    fn is_direct(&self) -> bool {
        self.is_thin() && self.groups > 1 || self.terms() == 0
    }

    fn chunks(&self) -> Vec<Places> {
        let most = (SCRATCH / (self.groups * self.terms().max(self.outputs)))
            .max(1)
            .next_multiple_of(ALIGNMENT);
        let places = |range: Range<usize>| Places {
            first: range.start,
            count: range.len(),
            pitch: range.len().next_multiple_of(ALIGNMENT),
        };
        simd::split(0..self.batch * self.places(), most)
            .map(places)
            .collect()
    }

    /// A row for each term of each group, and a column for each place.
    fn windows<T: Float>(
        &self,
        device: &CudaDevice,
        places: Places,
        source: &Contiguous<T>,
    ) -> Result<Matrix<'static, T>> {
        let rows = self.groups * self.terms();
        let mut windows = runtime::alloc::<T>(device, rows * places.pitch)?;
        (MODULE.kernel_for(device, "convolution_unfold", T::DTYPE)?)
            .arg(self)
            .arg(&places)
            .arg(source)
            .arg(&mut windows)
            .launch(by_planes(self.groups * self.inputs, places.pitch))?;
        Ok(Matrix::owning(windows, rows, places.pitch))
    }
}

/// A thread for each of `pixels`, in each group of planes.
fn by_planes(planes: usize, pixels: usize) -> Grid {
    Grid::threads(planes.div_ceil(gpu::PLANES) * pixels)
}

/// A group's rows of a matrix that has `len` for each.
fn of_group<'a, T: Float>(matrix: &'a Matrix<T>, group: usize, len: usize) -> Matrix<'a, T> {
    matrix.rows(group * len..(group + 1) * len)
}

pub(super) fn convolve<T: Float>(
    device: &CudaDevice,
    passes: Passes,
    widens: bool,
    source: View,
    weight: View,
    bias: Option<View>,
) -> Result<Storage> {
    let (operands, bias) = (
        [source.gpu_values::<T>()?, weight.gpu_values::<T>()?],
        gpu::Rows::<f32>::or_null(bias)?,
    );
    match widens {
        true => run_all::<T, f32>(device, passes, &operands, &bias),
        false => run_all::<T, T>(device, passes, &operands, &bias),
    }
}

fn run_all<T: Float, Out: Float>(
    device: &CudaDevice,
    passes: Passes,
    [source, weight]: &[Contiguous<T>; 2],
    bias: &gpu::Rows<f32>,
) -> Result<Storage> {
    let mut target: CudaSlice<Out> = runtime::alloc(device, passes.target_len())?;
    let (bias, kind) = (bias.address(), gpu::kind(Out::DTYPE));
    for pass in passes.all() {
        let (outputs, terms) = (pass.groups * pass.outputs, pass.terms());
        if pass.is_direct() {
            (MODULE.kernel_for(device, "convolution_direct", T::DTYPE)?)
                .arg(&pass)
                .arg(source)
                .arg(weight)
                .arg(&bias)
                .arg(&kind)
                .arg(&mut target)
                .launch(by_planes(pass.batch, outputs * pass.places()))?;
            continue;
        }
        let mut weights = runtime::alloc::<T>(device, outputs * terms)?;
        (MODULE.kernel_for(device, "convolution_weights", T::DTYPE)?)
            .arg(&pass)
            .arg(weight)
            .arg(&mut weights)
            .launch(Grid::threads(outputs * terms))?;
        let weights = Matrix::owning(weights, outputs, terms);
        for places in pass.chunks() {
            let (windows, sums) = (
                pass.windows(device, places, source)?,
                runtime::alloc::<f32>(device, outputs * places.pitch)?,
            );
            let all = Matrix::dense(&sums, outputs, places.pitch);
            for group in 0..pass.groups {
                let [weights, windows] = [
                    of_group(&weights, group, pass.outputs),
                    of_group(&windows, group, terms),
                ];
                product_into(
                    device,
                    &of_group(&all, group, pass.outputs),
                    false,
                    &weights,
                    &windows,
                )?;
            }
            (MODULE.kernel(device, "convolution_place")?)
                .arg(&pass)
                .arg(&places)
                .arg(&sums)
                .arg(&bias)
                .arg(&kind)
                .arg(&mut target)
                .launch(by_planes(outputs, places.pitch))?;
        }
    }
    Ok(gpu::storage(target, device))
}

/// In F32.
pub(super) fn weigh<T: Float>(
    device: &CudaDevice,
    geometry: Geometry,
    image: View,
    maps: View,
) -> Result<Storage> {
    let (pass, image, maps) = (
        geometry.to_maps(),
        image.gpu_values::<T>()?,
        maps.gpu_values::<T>()?,
    );
    let (outputs, terms) = (pass.groups * pass.outputs, pass.terms());
    let mut sums = runtime::alloc::<f32>(device, outputs * terms)?;
    if pass.is_direct() {
        (MODULE.kernel_for(device, "convolution_weigh", T::DTYPE)?)
            .arg(&pass)
            .arg(&image)
            .arg(&maps)
            .arg(&mut sums)
            .launch(Grid::new(outputs * terms, WEIGHT_THREADS))?;
        return Ok(gpu::storage(sums, device));
    }
    for places in pass.chunks() {
        let (windows, maps) = (
            pass.windows(device, places, &image)?,
            geometry
                .of_maps()
                .to_maps()
                .windows(device, places, &maps)?,
        );
        let all = Matrix::dense(&sums, outputs, terms);
        for group in 0..pass.groups {
            let [maps, windows] = [
                of_group(&maps, group, pass.outputs),
                of_group(&windows, group, terms),
            ];
            product_into(
                device,
                &of_group(&all, group, pass.outputs),
                places.first > 0,
                &maps,
                &windows.t(),
            )?;
        }
    }
    Ok(gpu::storage(sums, device))
}
