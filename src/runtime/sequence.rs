//! What the runtime knows of generators: enough to give a replayed graph fresh draws.

/// A place in a counter-based generator's sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Position {
    pub seed: u64,
    /// The number of blocks before this place. It wraps.
    pub offset: u64,
}

/// A generator, as a source of blocks that nobody else gets.
pub(crate) trait Sequence: Send + Sync {
    /// Moves `blocks` on, and gives the position before the move.
    fn reserve(&self, blocks: u64) -> Position;
}

/// Where a kernel draws from: `Draw` in `common.cuh`, which `resolve` turns into a position.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Draw {
    pub position: Position,
    /// In a graph, the address of the position from which `position.offset` counts. Else zero.
    pub(super) replay: u64,
}

impl From<Position> for Draw {
    fn from(position: Position) -> Self {
        Self {
            position,
            replay: 0,
        }
    }
}
