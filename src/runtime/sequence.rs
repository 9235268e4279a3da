//! What the runtime knows of generators: enough to give a replayed graph fresh draws.

/// A place in a counter-based generator's sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub(crate) struct Position {
    pub seed: u64,
    /// The number of blocks before this place. It wraps.
    pub offset: u64,
}

impl Position {
    pub(crate) fn after(self, blocks: u64) -> Self {
        let offset = self.offset.wrapping_add(blocks);
        Self { offset, ..self }
    }
}

/// A generator, as a source of blocks that nobody else gets.
pub(crate) trait Sequence: Send + Sync {
    /// Moves `blocks` on, and gives the position before the move.
    fn reserve(&self, blocks: u64) -> Position;

    /// Undoes the reservation that gave `start`, unless another has followed it.
    fn give_back(&self, start: Position, blocks: u64);

    /// Whether a closure made it while it was being captured, and so would make it anew in each call.
    fn is_from_capture(&self) -> bool;
}

/// Where a kernel draws from: `Draw` in `common.cuh`, which `resolve` turns into a position.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Draw {
    pub position: Position,
    /// In a graph, the address of the position from which `position.offset` counts. Else zero.
    pub(super) replay: u64,
}

const _: () = assert!(size_of::<Position>() == 16 && size_of::<Draw>() == 24);

impl Draw {
    /// The draw that starts so many blocks later.
    pub(crate) fn shifted(mut self, blocks: u64) -> Self {
        self.position = self.position.after(blocks);
        self
    }
}

impl From<Position> for Draw {
    fn from(position: Position) -> Self {
        Self {
            position,
            replay: 0,
        }
    }
}
