//! Products on the CPU. The result is cut into tiles, each of which one thread gives to `gemm`.

use std::borrow::Cow;
use std::mem::MaybeUninit;
use std::ops::{Range, RangeInclusive};

use candle_core::{DType, Layout, Storage};

use super::{Form, Job, MatrixLayout, few_rows, weights};
use crate::dispatch::simd::{self, vectorised};
use crate::dispatch::{Float, View, cpu_storage, cpu_values_mut};
use crate::error::Result;

/// Below this many multiplications, waking other threads costs more than they save.
const PARALLEL_FROM: usize = 1 << 18;
/// The sides of a tile of 16-bit operands, which are widened a block at a time.
const NARROW_SIDE: usize = 384;
pub(super) const NARROW_DEPTH: usize = 256;
/// With so few rows, rearranging a large `b` would take as long as the sums. The kernels read their
/// left operand as it lies, so such a product is found as `(bᵀ aᵀ)ᵀ`.
const TURNED_ROWS: RangeInclusive<usize> = few_rows::MAX_ROWS + 1..=64;

#[derive(Clone)]
pub(in crate::ops) struct Matrix<'a, T: Float> {
    values: Cow<'a, [T]>,
    pub layout: MatrixLayout,
}

impl<'a, T: Float> Matrix<'a, T> {
    /// A tensor with its leading axes joined. It is copied only if it must be.
    pub(in crate::ops) fn of(view: View<'a>) -> Result<Self> {
        let (values, layout) = match MatrixLayout::of(view.layout()) {
            Some(layout) => (view.onwards()?.into(), layout),
            None => (view.values()?, MatrixLayout::contiguous(view.dims())),
        };
        Ok(Self { values, layout })
    }

    pub(in crate::ops) fn dense(values: &'a [T], rows: usize, cols: usize) -> Self {
        assert_eq!(values.len(), rows * cols);
        Self {
            values: values.into(),
            layout: MatrixLayout::dense(rows, cols),
        }
    }

    /// Rows that start `pitch` apart.
    pub(in crate::ops) fn spaced(values: &'a [T], [rows, cols]: [usize; 2], pitch: usize) -> Self {
        assert!(cols <= pitch && rows * pitch <= values.len() + (pitch - cols));
        let layout = MatrixLayout {
            pitch,
            ..MatrixLayout::dense(rows, cols)
        };
        Self {
            values: values.into(),
            layout,
        }
    }

    pub(in crate::ops) fn t(&self) -> Matrix<'_, T> {
        Matrix {
            values: (*self.values).into(),
            layout: self.layout.transposed(),
        }
    }

    pub(in crate::ops) fn transposed_if(mut self, transposed: bool) -> Self {
        if transposed {
            self.layout = self.layout.transposed();
        }
        self
    }

    pub(in crate::ops) fn rows(&self, rows: Range<usize>) -> Matrix<'_, T> {
        self.block(rows, 0..self.layout.cols)
    }

    fn block(&self, rows: Range<usize>, cols: Range<usize>) -> Matrix<'_, T> {
        assert!(rows.end <= self.layout.rows && cols.end <= self.layout.cols);
        let (down, layout) = self.layout.narrowed(rows);
        let (across, layout) = layout.transposed().narrowed(cols);
        Matrix {
            values: self.values.get(down + across..).unwrap_or_default().into(),
            layout: layout.transposed(),
        }
    }

    /// Its rows, or its columns if it lies by columns.
    pub(super) fn lines(&self) -> impl Iterator<Item = &[T]> {
        let MatrixLayout {
            rows,
            cols,
            by_columns,
            ..
        } = self.layout;
        (0..if by_columns { cols } else { rows }).map(|index| self.line(index))
    }

    #[inline(always)]
    pub(super) fn line(&self, index: usize) -> &[T] {
        let MatrixLayout {
            rows,
            cols,
            pitch,
            by_columns,
        } = self.layout;
        &self.values[index * pitch..][..if by_columns { rows } else { cols }]
    }

    fn widened<'b>(&'b self, buffer: &'b mut Vec<f32>) -> Matrix<'b, f32> {
        if let Some(values) = T::as_slice_of(&self.values) {
            return Matrix {
                values: values.into(),
                layout: self.layout,
            };
        }
        let MatrixLayout {
            rows,
            cols,
            by_columns,
            ..
        } = self.layout;
        let pitch = if by_columns { rows } else { cols };
        buffer.resize(rows * cols, 0.0);
        vectorised!(
            for (wide, line) in buffer.chunks_exact_mut(pitch).zip(self.lines()) {
                for (wide, value) in wide.iter_mut().zip(line) {
                    *wide = value.widen();
                }
            }
        );
        Matrix {
            values: buffer[..].into(),
            layout: MatrixLayout {
                pitch,
                ..self.layout
            },
        }
    }
}

/// The right side of a product.
pub(in crate::ops) trait Panels<T: Float>: Sync {
    /// The rows and the columns.
    fn sides(&self) -> [usize; 2];

    /// A part of it, which may be made in `room`.
    fn panel<'a>(
        &'a self,
        rows: Range<usize>,
        cols: Range<usize>,
        room: &'a mut Vec<T>,
    ) -> Matrix<'a, T>;

    /// Whether a panel takes no room.
    fn is_stored(&self) -> bool {
        false
    }
}

impl<T: Float> Panels<T> for Matrix<'_, T> {
    fn sides(&self) -> [usize; 2] {
        [self.layout.rows, self.layout.cols]
    }

    fn panel<'a>(
        &'a self,
        rows: Range<usize>,
        cols: Range<usize>,
        _: &'a mut Vec<T>,
    ) -> Matrix<'a, T> {
        self.block(rows, cols)
    }

    fn is_stored(&self) -> bool {
        true
    }
}

pub(super) fn of_views<T: Float>(
    job: Job,
    a: View,
    b: View,
    bias: Option<View>,
) -> Result<Storage> {
    let (a, b) = (Matrix::<T>::of(a)?, Matrix::<T>::of(b)?);
    let a = a.transposed_if(job.form == Form::LeftTransposed);
    let b = b.transposed_if(job.form == Form::RightTransposed);
    if job.output.is_none()
        && a.layout.is_input_to(&b.layout)
        && let Some(result) = weights::product(job.widens, &a, &&b.t(), bias)
    {
        return result;
    }
    of_panels(job, &a, &b, bias)
}

pub(in crate::ops) fn of_panels<T: Float>(
    job: Job,
    a: &Matrix<T>,
    b: &dyn Panels<T>,
    bias: Option<View>,
) -> Result<Storage> {
    match job.widens {
        true => product::<T, f32>(job.output, a, b, bias),
        false => product::<T, T>(job.output, a, b, bias),
    }
}

fn product<T: Float, Out: Float>(
    output: Option<Storage>,
    a: &Matrix<T>,
    b: &dyn Panels<T>,
    bias: Option<View>,
) -> Result<Storage> {
    let len = a.layout.rows * b.sides()[1];
    if let Some(Storage::Cpu(mut output)) = output {
        let sums = cpu_values_mut::<Out>(&mut output, &Layout::contiguous(len))?;
        product_into(sums, true, a, b);
        return Ok(Storage::Cpu(output));
    }
    let bias = bias.map(View::values::<Out>).transpose()?;
    let mut result = simd::allocate::<Out>(len)?;
    // SAFETY: there is room for the result, and from these starts all of it is written and none read.
    unsafe {
        multiply(
            result.as_mut_ptr(),
            bias.as_deref().map_or(Start::Zero, Start::Bias),
            a,
            b,
        );
        result.set_len(len);
    }
    Ok(cpu_storage(result))
}

/// `result = a b`, or `result += a b`.
pub(in crate::ops) fn product_into<T: Float, Out: Float>(
    result: &mut [Out],
    accumulate: bool,
    a: &Matrix<T>,
    b: &dyn Panels<T>,
) {
    assert_eq!(result.len(), a.layout.rows * b.sides()[1]);
    let start = if accumulate {
        Start::Present
    } else {
        Start::Zero
    };
    // SAFETY: the slice is the whole result, and is initialised.
    unsafe { multiply(result.as_mut_ptr(), start, a, b) }
}

/// What the sums start from.
#[derive(Clone, Copy)]
enum Start<'a, T> {
    Zero,
    Bias(&'a [T]),
    Present,
}

/// The rows and columns of the result that one task has to itself.
struct Tile<Out> {
    first: *mut Out,
    pitch: usize,
    rows: Range<usize>,
    cols: Range<usize>,
}

// SAFETY: tiles do not overlap, and each is only used while the result is borrowed.
unsafe impl<Out: Send> Send for Tile<Out> {}

/// # Safety
/// `result` has room for the product, and is initialised if the sums start from what is present.
unsafe fn multiply<T: Float, Out: Float>(
    result: *mut Out,
    start: Start<Out>,
    a: &Matrix<T>,
    b: &dyn Panels<T>,
) {
    let (rows, [depth, cols]) = (a.layout.rows, b.sides());
    assert_eq!(depth, a.layout.cols);
    let worthwhile = (rows * cols).saturating_mul(depth) >= PARALLEL_FROM;
    let turned = TURNED_ROWS.contains(&rows) && cols.min(depth) >= 2 * GRAIN;
    let in_place =
        (T::DTYPE, Out::DTYPE) == (DType::F32, DType::F32) && depth > 0 && !turned && b.is_stored();
    let threads = if worthwhile { simd::threads() } else { 1 };
    let [down, across] = parts(
        [rows, cols],
        if in_place { usize::MAX } else { NARROW_SIDE },
        threads,
    );
    let tiles = cut(rows, down).flat_map(|rows| {
        cut(cols, across).map(move |part| Tile {
            first: result.wrapping_add(rows.start * cols + part.start),
            pitch: cols,
            rows: rows.clone(),
            cols: part,
        })
    });
    simd::map(tiles, threads > 1 && down * across > 1, |tile| {
        let (a, cols) = (a.rows(tile.rows.clone()), tile.cols.clone());
        let start = match start {
            Start::Bias(bias) => Start::Bias(&bias[tile.cols.clone()]),
            other => other,
        };
        // SAFETY: the tile lies within the result, and the caller's promise covers its part.
        unsafe {
            match in_place {
                true => tile.fill_in_place(start, &a, &b.panel(0..depth, cols, &mut Vec::new())),
                false => tile.store(start, &sums_of(&a, b, cols, turned)),
            }
        }
    });
}

/// `gemm` takes other paths, which sum in another order, for results of up to 64 by 64 or of 256
/// elements. Parts stay clear of those, so the bits do not depend on how the result is cut.
const GRAIN: usize = 96;
const LEAST_AREA: usize = 512;

/// Into how many parts to cut each side, so that none is much over `limit` and all threads have work.
fn parts(sides: [usize; 2], limit: usize, threads: usize) -> [usize; 2] {
    let mut parts = sides.map(|side| side.div_ceil(limit).max(1));
    let wanted = match threads {
        1 => 1,
        // With spare tiles, a thread that is held up does not hold up the rest.
        _ => 2 * threads,
    };
    while parts[0] * parts[1] < wanted {
        let sizes = [0, 1].map(|axis| sides[axis] / parts[axis]);
        let axis = usize::from(sizes[1] > sizes[0]);
        if sizes[axis] < 2 * GRAIN || sizes[0] * sizes[1] < 2 * LEAST_AREA {
            break;
        }
        parts[axis] *= 2;
    }
    parts
}

/// Near-equal parts, which start on multiples of a whole number of vectors.
fn cut(side: usize, parts: usize) -> impl Iterator<Item = Range<usize>> {
    let bound = move |part: usize| {
        if part == parts {
            side
        } else {
            side * part / parts / 16 * 16
        }
    };
    (0..parts)
        .map(move |part| bound(part)..bound(part + 1))
        .filter(|part| !part.is_empty())
}

impl<Out: Float> Tile<Out> {
    /// # Safety
    /// As for [`multiply`]. Both types are `f32`.
    unsafe fn fill_in_place<T: Float>(&self, start: Start<Out>, a: &Matrix<T>, b: &Matrix<T>) {
        // SAFETY: each row of the tile is as long as its part of the bias, and the caller answers
        // for the memory.
        unsafe {
            if let Start::Bias(bias) = start {
                for row in 0..self.rows.len() {
                    self.first
                        .add(row * self.pitch)
                        .copy_from(bias.as_ptr(), bias.len());
                }
            }
            gemm(
                self.first.cast(),
                self.pitch,
                !matches!(start, Start::Zero),
                a,
                b,
            );
        }
    }

    /// # Safety
    /// As for [`multiply`].
    unsafe fn store(&self, start: Start<Out>, sums: &[f32]) {
        vectorised!(
            for (row, sums) in sums.chunks_exact(self.cols.len()).enumerate() {
                let first = self
                    .first
                    .wrapping_add(row * self.pitch)
                    .cast::<MaybeUninit<Out>>();
                // SAFETY: the row is in the tile.
                let targets = unsafe { std::slice::from_raw_parts_mut(first, sums.len()) };
                let pairs = targets.iter_mut().zip(sums);
                match start {
                    Start::Zero => {
                        for (target, &sum) in pairs {
                            target.write(Out::narrow(sum));
                        }
                    }
                    Start::Bias(bias) => {
                        for ((target, sum), bias) in pairs.zip(bias) {
                            target.write(Out::narrow(bias.widen() + sum));
                        }
                    }
                    Start::Present => {
                        for (target, sum) in pairs {
                            // SAFETY: from this start the result is initialised.
                            target
                                .write(Out::narrow(unsafe { target.assume_init() }.widen() + sum));
                        }
                    }
                }
            }
        );
    }
}

/// Some columns of `a b`, in F32.
fn sums_of<T: Float>(
    a: &Matrix<T>,
    b: &dyn Panels<T>,
    cols: Range<usize>,
    turned: bool,
) -> Vec<f32> {
    let rows = a.layout.rows;
    let mut sums = vec![0.0; rows * cols.len()];
    let (mut room, mut buffers) = (Vec::new(), (Vec::new(), Vec::new()));
    #[cfg(target_arch = "x86_64")]
    let mut packed = super::bf16::Packed::default();
    for depth in simd::split(0..a.layout.cols, NARROW_DEPTH) {
        let (a, b) = (
            a.block(0..rows, depth.clone()),
            b.panel(depth, cols.clone(), &mut room),
        );
        let (a, b) = if turned {
            (b.transposed_if(true), a.transposed_if(true))
        } else {
            (a, b)
        };
        #[cfg(target_arch = "x86_64")]
        if super::bf16::add_product(&mut sums, &a, &b, &mut packed) {
            continue;
        }
        let (a, b) = (a.widened(&mut buffers.0), b.widened(&mut buffers.1));
        // SAFETY: `sums` holds the whole product.
        unsafe { gemm(sums.as_mut_ptr(), b.layout.cols, true, &a, &b) };
    }
    if turned {
        transposed(&sums, rows)
    } else {
        sums
    }
}

/// A matrix with rows of `width`, by columns.
fn transposed(values: &[f32], width: usize) -> Vec<f32> {
    const BAND: usize = 16;
    let (height, mut turned) = (values.len() / width, vec![0.0; values.len()]);
    for (band, top) in values.chunks(BAND * width).zip((0..).step_by(BAND)) {
        for (col, column) in turned.chunks_exact_mut(height).enumerate() {
            for (target, row) in column[top..].iter_mut().zip(band.chunks_exact(width)) {
                *target = row[col];
            }
        }
    }
    turned
}

/// # Safety
/// `result` has room for the product in rows `pitch` apart, initialised if it `accumulates`.
unsafe fn gemm<T: Float>(
    result: *mut T,
    pitch: usize,
    accumulates: bool,
    a: &Matrix<T>,
    b: &Matrix<T>,
) {
    let ([a_down, a_across], [b_down, b_across]) = (a.layout.strides(), b.layout.strides());
    // SAFETY: a `Matrix` holds every element of its layout, and the caller answers for the result.
    unsafe {
        gemm::gemm(
            a.layout.rows,
            b.layout.cols,
            a.layout.cols,
            result,
            1,
            pitch as isize,
            accumulates,
            a.values.as_ptr(),
            a_across as isize,
            a_down as isize,
            b.values.as_ptr(),
            b_across as isize,
            b_down as isize,
            T::one(),
            T::one(),
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}
