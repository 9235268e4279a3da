//! Rotary embeddings on the CPU.

use candle_core::Storage;

use super::Turn;
use crate::dispatch::simd::{self, vectorised};
use crate::dispatch::{Float, View, cpu_storage};
use crate::error::Result;

pub(super) fn rotate<T: Float>(
    (rope, direction): Turn,
    x: View,
    cos: View,
    sin: View,
) -> Result<Storage> {
    let (x, cos, sin) = (x.rows::<T>()?, cos.rows::<T>()?, sin.rows::<T>()?);
    let pairs = cos.width();
    let band = simd::band(2 * pairs);
    let ([output], _) = simd::collect_rows(x.count(), band, [2 * pairs], |rows, [sink]| {
        let mut turned = vec![[T::zero(); 2]; pairs];
        vectorised!(for place in x.places(rows) {
            let table_place = [0, place[0], place[rope.position_axis]];
            let (x, cos, sin) = (x.at(place), cos.at(table_place), sin.at(table_place));
            if !rope.interleaved {
                let (a, b) = x.split_at(pairs);
                sink.combine([a, b, cos, sin], |[a, b, c, s]| a * c - b * (direction * s));
                sink.combine([a, b, cos, sin], |[a, b, c, s]| a * (direction * s) + b * c);
                continue;
            }
            let angles = cos.iter().zip(sin);
            for ((turned, [a, b]), (c, s)) in turned.iter_mut().zip(x.as_chunks().0).zip(angles) {
                let (a, b, c, s) = (a.widen(), b.widen(), c.widen(), direction * s.widen());
                *turned = [T::narrow(a * c - b * s), T::narrow(a * s + b * c)];
            }
            sink.copy(turned.as_flattened());
        })
    })?;
    Ok(cpu_storage(output))
}
