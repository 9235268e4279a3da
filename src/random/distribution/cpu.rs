//! The CPU's loops over any distribution.

use candle_core::{CpuStorage, WithDType};

use super::{Distribution, Fill};
use crate::dispatch::simd::{self, Sink, vectorised};
use crate::error::Result;
use crate::random::philox::{TILE_BYTES, Word, Words, word_at};
use crate::runtime::Position;

pub(super) fn fill<D: Distribution>(
    Fill {
        distribution,
        generator,
        len,
    }: Fill<D>,
) -> Result<CpuStorage> {
    let reserve = || generator.reserve(distribution.blocks(len));
    let values = simd::collect_after(len, 2, reserve, |position, start, sink| {
        vectorised!(distribution.fill(position, start, sink));
    })?;
    Ok(D::Value::to_cpu_storage_owned(values))
}

/// The most values in a tile, when each takes at least four bytes.
const TILE: usize = TILE_BYTES / 4;

/// The verdicts that one comparison can pass.
const GROUP: usize = 16;

/// Rejection sampling. `propose` gives a candidate and whether it is accepted; a value that has
/// failed `n` times tries its word of stream `n`.
///
/// Failures are gathered and retried together, so that `propose` stays vectorised.
#[inline(always)]
pub(super) fn fill_by_rejection<W: Word, T: WithDType>(
    position: Position,
    mut start: usize,
    sink: &mut Sink<T>,
    propose: impl Fn(&W) -> (T, bool) + Copy,
) {
    let (mut values, mut retried) = ([T::zero(); TILE], [T::zero(); TILE]);
    let (mut accepted, mut pending) = ([false; TILE], [0u16; TILE]);
    let mut words = Words::new(position, start, sink.remaining());
    while let Some(tile) = words.next_tile() {
        let (len, mut waiting) = (tile.len(), 0);
        propose_all(tile, &mut values, &mut accepted, propose);
        accepted[len..len.next_multiple_of(GROUP)].fill(true);
        for (group, verdicts) in accepted.as_chunks().0[..len.div_ceil(GROUP)]
            .iter()
            .enumerate()
        {
            if *verdicts != [true; GROUP] {
                for (index, &accepted) in (group * GROUP..).zip(verdicts) {
                    pending[waiting] = index as u16;
                    waiting += usize::from(!accepted);
                }
            }
        }
        let mut stream = 0;
        while waiting > 0 {
            stream += 1;
            for (word, &index) in tile.iter_mut().zip(&pending[..waiting]) {
                *word = word_at(position, stream, start + usize::from(index));
            }
            propose_all(&tile[..waiting], &mut retried, &mut accepted, propose);
            for attempt in 0..std::mem::take(&mut waiting) {
                values[usize::from(pending[attempt])] = retried[attempt];
                pending[waiting] = pending[attempt];
                waiting += usize::from(!accepted[attempt]);
            }
        }
        sink.map(&values[..len], |value| value);
        start += len;
    }
}

#[inline(always)]
fn propose_all<W: Word, T>(
    words: &[W],
    values: &mut [T],
    accepted: &mut [bool],
    propose: impl Fn(&W) -> (T, bool),
) {
    for ((word, value), accepted) in words.iter().zip(values).zip(accepted) {
        (*value, *accepted) = propose(word);
    }
}
