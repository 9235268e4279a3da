//! A generator's place in its sequence. What it can draw is in `draw.rs`.

use std::convert::Infallible;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rand::{RngCore, SeedableRng};

use super::State;
use super::philox::{self, Word, Words, blocks_for, word_at};
use crate::runtime::{Position, Sequence, Tape};

/// A position that threads and graphs share.
pub(super) struct Cursor(Mutex<Position>);

impl Cursor {
    fn lock(&self) -> MutexGuard<'_, Position> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Sequence for Cursor {
    fn reserve(&self, blocks: u64) -> Position {
        let mut position = self.lock();
        let before = *position;
        position.offset = before.offset.wrapping_add(blocks);
        before
    }
}

/// A seeded source of random tensors, which gives the same bits on every device.
///
/// It belongs to no device: each draw says where its result goes. A clone is a separate generator
/// that repeats this one's next draws. A draw that is refused leaves the state as it was.
///
/// ```
/// use candle_accelerator::candle_core::{DType, Device};
/// use candle_accelerator::random::Generator;
/// use rand::seq::SliceRandom;
///
/// let mut generator = Generator::new(7);
/// let saved = generator.state();
/// let noise = generator.randn(4, DType::F32, &Device::Cpu)?;
/// let again = Generator::from_state(saved).randn(4, DType::F32, &Device::Cpu)?;
/// assert_eq!(noise.to_vec1::<f32>()?, again.to_vec1::<f32>()?);
///
/// // It also serves the `rand` crate.
/// ["a.png", "b.png", "c.png"].shuffle(&mut generator);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
pub struct Generator {
    pub(super) cursor: Arc<Cursor>,
}

impl Generator {
    /// A generator at the start of the sequence of `seed`.
    pub fn new(seed: u64) -> Self {
        Self::from_state(State::seeded(seed))
    }

    /// A generator that carries on from `state`.
    pub fn from_state(state: State) -> Self {
        Self {
            cursor: Arc::new(Cursor(Mutex::new(state.0))),
        }
    }

    /// The seed that it started from.
    pub fn initial_seed(&self) -> u64 {
        self.cursor.lock().seed
    }

    /// Where it is now. A draw in a graph moves it at each replay, and not during the capture.
    pub fn state(&self) -> State {
        State(*self.cursor.lock())
    }

    /// Moves it to `state`. Graphs that draw from it follow from their next replay.
    pub fn set_state(&mut self, state: State) {
        *self.cursor.lock() = state.0;
    }

    /// An independent generator for the worker, rank or epoch numbered `index`.
    ///
    /// It depends on this one's seed and on `index`, not on what has been drawn. It can have
    /// children of its own: `generator.derive(rank).derive(worker)`.
    pub fn derive(&self, index: u64) -> Self {
        Self::new(philox::derive_key(self.initial_seed(), index))
    }

    /// This very generator, where a clone would be another.
    pub(crate) fn share(&self) -> Self {
        Self {
            cursor: self.cursor.clone(),
        }
    }

    /// Takes `blocks` for a draw on the host. Only the thread that asked for the draw may call it.
    pub(super) fn reserve(&self, blocks: u64) -> Position {
        let fresh = || Ok::<_, Infallible>(self.cursor.reserve(blocks).into());
        let Ok(draw) = Tape::draw(&self.cursor, blocks, fresh);
        draw.position
    }

    fn next_word<W: Word>(&self) -> W {
        word_at(self.reserve(1), 0, 0)
    }
}

impl Clone for Generator {
    fn clone(&self) -> Self {
        Self::from_state(self.state())
    }
}

impl fmt::Debug for Generator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Position { seed, offset } = self.state().0;
        f.debug_struct("Generator")
            .field("seed", &seed)
            .field("offset", &offset)
            .finish()
    }
}

/// Each call takes whole blocks of 16 bytes, so a [`State`] never has to hold leftovers.
impl RngCore for Generator {
    fn next_u32(&mut self) -> u32 {
        self.next_word()
    }

    fn next_u64(&mut self) -> u64 {
        self.next_word()
    }

    fn fill_bytes(&mut self, bytes: &mut [u8]) {
        let position = self.reserve(blocks_for::<u8>(bytes.len()));
        let (mut words, mut filled) = (Words::new(position, 0, bytes.len()), 0);
        while let Some(tile) = words.next_tile() {
            bytes[filled..][..tile.len()].copy_from_slice(tile);
            filled += tile.len();
        }
    }
}

/// `seed_from_u64` is [`Generator::new`], and `from_seed` takes that seed in little-endian order.
impl SeedableRng for Generator {
    type Seed = [u8; 8];

    fn from_seed(seed: Self::Seed) -> Self {
        Self::new(u64::from_le_bytes(seed))
    }

    fn seed_from_u64(seed: u64) -> Self {
        Self::new(seed)
    }
}
