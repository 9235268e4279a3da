//! A draw's blocks, read as words of any width.

use std::marker::PhantomData;
use std::num::NonZero;
use std::ops::Range;

use bytemuck::Pod;

use super::{Block, block, fill};
use crate::runtime::Position;

const _: () = assert!(
    cfg!(target_endian = "little"),
    "blocks are read as little-endian bytes"
);

/// How much is generated at a time: eight of the widest batches, which stay in the first-level cache.
pub(in crate::random) const TILE_BYTES: usize = 6144;

/// The random bits behind one value. Their size divides that of a block.
pub(in crate::random) trait Word: Pod + Default + Send + Sync {
    const PER_BLOCK: usize = NonZero::new(size_of::<Block>() / size_of::<Self>())
        .unwrap()
        .get();
}

impl Word for u8 {}
impl Word for u16 {}
impl Word for u32 {}
impl Word for u64 {}
impl<W: Word> Word for [W; 2] {}

/// The blocks that hold `count` words.
pub(in crate::random) fn blocks_for<W: Word>(count: usize) -> u64 {
    count.div_ceil(W::PER_BLOCK) as u64
}

/// Word number `index` after `position`, in any stream.
#[inline(always)]
pub(in crate::random) fn word_at<W: Word>(position: Position, stream: u64, index: usize) -> W {
    let at = position.offset.wrapping_add((index / W::PER_BLOCK) as u64);
    let block = block(position.seed, at, stream);
    let start = index % W::PER_BLOCK * size_of::<W>();
    bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&block)[start..][..size_of::<W>()])
}

#[repr(align(64))]
struct Tile([u32; TILE_BYTES / 4]);

/// A range of the words after a position in stream 0, a tile at a time.
pub(in crate::random) struct Words<W> {
    tile: Tile,
    position: Position,
    left: Range<usize>,
    word: PhantomData<W>,
}

impl<W: Word> Words<W> {
    #[inline(always)]
    pub(in crate::random) fn new(position: Position, start: usize, count: usize) -> Self {
        Self {
            tile: Tile([0; _]),
            position,
            left: start..start + count,
            word: PhantomData,
        }
    }

    /// The next words, which the caller may overwrite.
    #[inline(always)]
    pub(in crate::random) fn next_tile(&mut self) -> Option<&mut [W]> {
        if self.left.is_empty() {
            return None;
        }
        let (blocks, skipped) = (
            self.left.start / W::PER_BLOCK,
            self.left.start % W::PER_BLOCK,
        );
        let end = (skipped + self.left.len()).min(TILE_BYTES / size_of::<W>());
        self.left.start += end - skipped;
        let filled = &mut self.tile.0[..4 * end.div_ceil(W::PER_BLOCK)];
        let Position { seed, offset } = self.position;
        fill(seed, offset.wrapping_add(blocks as u64), 0, filled);
        Some(&mut bytemuck::cast_slice_mut(filled)[skipped..end])
    }
}
