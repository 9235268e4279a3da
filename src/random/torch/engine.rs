//! PyTorch's sampling rules, on the host.

use std::hint::select_unpredictable;
use std::ops::Range;

use super::arithmetic::{GROUP, TorchReal, normal_groups, on_circle, wide};
use super::twister::Twister;
use crate::dispatch::simd::vectorised;
use crate::random::distribution::Integer;
use crate::random::math::{Real, Sample};

/// The values made at a time, which is a whole number of groups.
const TILE: usize = 512;

#[derive(Clone)]
pub(super) struct Engine {
    twister: Twister,
    /// The unused half of the last pair that a short normal draw made.
    spare_normal: Option<f64>,
}

impl Engine {
    pub(super) fn new(seed: u32) -> Self {
        Self {
            twister: Twister::new(seed),
            spare_normal: None,
        }
    }

    /// Calls `body` on each tile of `values`, with `width` fresh words for each value.
    #[inline(always)]
    fn for_each_tile<T>(
        &mut self,
        values: &mut [T],
        width: usize,
        mut body: impl FnMut(&mut [T], &[u32]),
    ) {
        let mut words = [0; 2 * TILE];
        for tile in values.chunks_mut(TILE) {
            let words = &mut words[..width * tile.len()];
            self.twister.fill(words);
            body(tile, words);
        }
    }

    /// Sets each value to `convert` of a fresh unit.
    pub(super) fn map_units<R: TorchReal, T>(
        &mut self,
        values: &mut [T],
        convert: impl Fn(R) -> T,
    ) {
        self.for_each_tile(values, R::WORDS, |tile, words| {
            vectorised!({
                for (value, words) in tile.iter_mut().zip(words.chunks_exact(R::WORDS)) {
                    *value = convert(R::torch_unit(words));
                }
            });
        });
    }

    pub(super) fn uniform<T: Sample<Real: TorchReal>>(
        &mut self,
        values: &mut [T],
        range: Range<f64>,
    ) {
        let [low, high] = [range.start, range.end].map(T::Real::of);
        let excluded = T::from_real(high).to_real();
        self.map_units(
            values,
            #[inline(always)]
            move |unit: T::Real| {
                let value = unit.fma(high - low, low);
                T::from_real(select_unpredictable(
                    T::from_real(value).to_real() == excluded,
                    low,
                    value,
                ))
            },
        );
    }

    pub(super) fn normal<T: Sample<Real: TorchReal>>(
        &mut self,
        values: &mut [T],
        mean: f64,
        std: f64,
    ) {
        let len = values.len();
        if len < GROUP {
            return values
                .fill_with(|| T::from_real(Real::of(self.one_normal().mul_add(std, mean))));
        }
        let (whole, ragged) = values.split_at_mut(len / GROUP * GROUP);
        self.grouped_normal(whole, mean, std);
        if !ragged.is_empty() {
            if size_of::<T>() == size_of::<T::Real>() {
                // PyTorch first fills such a tensor with units, and then overwrites its end.
                self.map_units(ragged, T::from_real);
            }
            self.grouped_normal(&mut values[len - GROUP..], mean, std);
        }
    }

    fn grouped_normal<T: Sample<Real: TorchReal>>(
        &mut self,
        values: &mut [T],
        mean: f64,
        std: f64,
    ) {
        let mut units = [T::Real::of(0.0); TILE];
        for tile in values.chunks_mut(TILE) {
            let units = &mut units[..tile.len()];
            self.map_units(units, |unit| unit);
            vectorised!({
                normal_groups(units);
                let (std, mean) = (Real::of(std), Real::of(mean));
                for (value, normal) in tile.iter_mut().zip(&*units) {
                    *value = T::from_real(normal.fma(std, mean));
                }
            });
        }
    }

    fn one_normal(&mut self) -> f64 {
        self.spare_normal.take().unwrap_or_else(|| {
            let mut units = [0.0; 2];
            self.map_units(&mut units, |unit: f64| unit);
            let [value, spare] = on_circle((-units[1]).ln_1p(), units[0]);
            self.spare_normal = Some(spare);
            value
        })
    }

    pub(super) fn integers<T: Integer>(&mut self, values: &mut [T], low: i64, count: u64) {
        let width = if count < 1 << 28 { 1 } else { 2 };
        self.for_each_tile(values, width, |tile, words| {
            for (value, words) in tile.iter_mut().zip(words.chunks_exact(width)) {
                let offset = match words {
                    [word] => (word % count as u32).into(),
                    _ => wide(words) % count,
                };
                *value = T::wrap(offset.wrapping_add_signed(low));
            }
        });
    }

    /// For fewer than 2^32 values.
    pub(super) fn permutation<T: Integer>(&mut self, values: &mut [T]) {
        let len = values.len();
        for (index, value) in values.iter_mut().enumerate() {
            *value = T::wrap(index as u64);
        }
        let mut words = [0; TILE];
        for first in (0..len.saturating_sub(1)).step_by(TILE) {
            let words = &mut words[..TILE.min(len - 1 - first)];
            self.twister.fill(words);
            for (index, word) in (first..).zip(words) {
                values.swap(index, index + (*word % (len - index) as u32) as usize);
            }
        }
    }
}
