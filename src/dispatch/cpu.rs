//! Reading and writing a tensor's values on the CPU.

use std::borrow::Cow;
use std::ops::Range;

use candle_core::{CpuStorage, Layout, Storage, Tensor, WithDType};

use super::layout::{RowLayout, merged_axes};
use super::{View, checked_len, simd};
use crate::error::{Error, Result};

pub(crate) fn cpu_storage<T: WithDType>(values: Vec<T>) -> Storage {
    Storage::Cpu(T::to_cpu_storage_owned(values))
}

pub(crate) fn as_cpu(storage: &Storage) -> Result<&CpuStorage> {
    match storage {
        Storage::Cpu(storage) => Ok(storage),
        _ => Err(Error::argument("storage", "expected a tensor on the CPU")),
    }
}

impl<'a> View<'a> {
    /// The values in row-major order: borrowed if they already lie so, else copied.
    pub(crate) fn values<T: WithDType>(self) -> Result<Cow<'a, [T]>> {
        cpu_values(as_cpu(self.storage())?, self.layout())
    }

    /// The rows along the last axis. They are copied only if they are not dense.
    pub(crate) fn rows<T: WithDType>(self) -> Result<Rows<'a, T>> {
        Ok(match RowLayout::of(self.layout()) {
            Some(layout) => Rows {
                values: self.onwards()?.into(),
                layout,
            },
            None => Rows {
                values: self.values()?,
                layout: RowLayout::contiguous(self.dims()),
            },
        })
    }

    /// The storage from the first element on.
    pub(crate) fn onwards<T: WithDType>(self) -> Result<&'a [T]> {
        let all = as_cpu(self.storage())?.as_slice()?;
        // An empty view may start past the end of its storage.
        Ok(all.get(self.layout().start_offset()..).unwrap_or_default())
    }
}

/// A tensor as dense rows.
pub(crate) struct Rows<'a, T: Clone> {
    values: Cow<'a, [T]>,
    layout: RowLayout,
}

impl<T: Clone> Rows<'_, T> {
    pub(crate) fn count(&self) -> usize {
        self.layout.count()
    }

    pub(crate) fn width(&self) -> usize {
        self.layout.width
    }

    /// A row by its place on the three axes before the last. An axis of size one broadcasts.
    #[inline(always)]
    pub(crate) fn at(&self, place: [usize; 3]) -> &[T] {
        &self.values[self.layout.offset(place)..][..self.layout.width]
    }

    /// The places of some rows, found without a division for each.
    #[inline(always)]
    pub(crate) fn places(&self, rows: Range<usize>) -> impl Iterator<Item = [usize; 3]> + use<T> {
        let [_, middle, inner] = self.layout.sizes;
        let next = move |&[a, b, c]: &[usize; 3]| match (b + 1 < middle, c + 1 < inner) {
            (_, true) => Some([a, b, c + 1]),
            (true, false) => Some([a, b + 1, 0]),
            (false, false) => Some([a + 1, 0, 0]),
        };
        std::iter::successors(Some(self.layout.place(rows.start)), next).take(rows.len())
    }

    /// A row by its number.
    #[inline(always)]
    pub(crate) fn row(&self, index: usize) -> &[T] {
        match self.layout.pitch {
            Some(pitch) => &self.values[index * pitch..][..self.layout.width],
            None => self.at(self.layout.place(index)),
        }
    }

    /// The element with this row-major index, and as many of the next as lie beside it.
    #[inline(always)]
    pub(crate) fn run_from(&self, index: usize) -> &[T] {
        let width = self.layout.width;
        match self.layout.is_contiguous() {
            true => &self.values[index..self.count() * width],
            false => &self.row(index / width)[index % width..],
        }
    }
}

/// A view's values in row-major order: borrowed if they already lie so, else copied.
pub(crate) fn cpu_values<'a, T: WithDType>(
    storage: &'a CpuStorage,
    layout: &Layout,
) -> Result<Cow<'a, [T]>> {
    let all = storage.as_slice::<T>()?;
    let len = checked_len(layout.shape(), T::DTYPE)?;
    if len == 0 {
        return Ok(Cow::Borrowed(&[]));
    }
    if let Some((start, end)) = layout.contiguous_offsets() {
        return Ok(Cow::Borrowed(&all[start..end]));
    }
    let axes = merged_axes(layout);
    let (row_len, step) = axes[0];
    let values = simd::collect(len, row_len, |start, sink| {
        for row in (start..start + sink.remaining()).step_by(row_len) {
            let (_, first) = axes
                .iter()
                .fold((row, layout.start_offset()), |(rest, at), axis| {
                    (rest / axis.0, at + rest % axis.0 * axis.1)
                });
            match step {
                1 => sink.copy(&all[first..first + row_len]),
                _ => sink.generate(row_len, |index| all[first + index * step]),
            }
        }
    });
    values.map(Cow::Owned)
}

/// Lends the values of a tensor on the CPU to `body`, in row-major order.
pub(crate) fn read_values<T: WithDType, R>(
    tensor: &Tensor,
    body: impl FnOnce(&[T]) -> Result<R>,
) -> Result<R> {
    let (storage, layout) = tensor.storage_and_layout();
    body(&cpu_values(as_cpu(&storage)?, layout)?)
}

/// A contiguous view's values, to change in place.
pub(crate) fn cpu_values_mut<'a, T: WithDType>(
    storage: &'a mut CpuStorage,
    layout: &Layout,
) -> Result<&'a mut [T]> {
    use CpuStorage::*;
    let values: &mut dyn std::any::Any = match storage {
        U8(values) | F4(values) | F6E2M3(values) | F6E3M2(values) | F8E8M0(values) => values,
        U32(values) => values,
        I16(values) => values,
        I32(values) => values,
        I64(values) => values,
        F8E4M3(values) => values,
        F16(values) => values,
        BF16(values) => values,
        F32(values) => values,
        F64(values) => values,
    };
    match (values.downcast_mut::<Vec<T>>(), layout.contiguous_offsets()) {
        _ if layout.shape().elem_count() == 0 => Ok(&mut []),
        (Some(all), Some((start, end))) => Ok(&mut all[start..end]),
        _ => Err(Error::argument(
            "in-place op",
            format!("expected a contiguous {:?} tensor", T::DTYPE),
        )),
    }
}
