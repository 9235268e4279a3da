//! A generator's place in its sequence. What it can draw is in `draw.rs`.

use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;

use candle_core::DeviceLocation;
use parking_lot::Mutex;
use rand::{RngCore, SeedableRng};

use super::philox::{self, Word, Words, blocks_for, word_at};
use super::{State, defaults, journal};
use crate::runtime::{self, Draw, Position, Sequence, Tape};

/// A position that threads and graphs share.
pub(super) enum Cursor {
    Own {
        position: Mutex<Position>,
        is_from_capture: bool,
    },
    /// A device's default generator, as the calling thread sees it.
    Default(DeviceLocation),
}

impl Cursor {
    fn with<R>(&self, body: impl FnOnce(&mut Position) -> R) -> R {
        match self {
            Self::Own { position, .. } => body(&mut position.lock()),
            Self::Default(device) => defaults::with(|all| body(&mut all.of(*device).0)),
        }
    }

    /// For a use of the position on the host, which a replay would leave out.
    fn spoils_capture(&self, op: &'static str) -> bool {
        !self.is_from_capture() && runtime::spoils_capture(op)
    }
}

impl Sequence for Cursor {
    fn reserve(&self, blocks: u64) -> Position {
        self.with(|position| std::mem::replace(position, position.after(blocks)))
    }

    fn give_back(&self, start: Position, blocks: u64) {
        self.with(|position| {
            if *position == start.after(blocks) {
                *position = start;
            }
        });
    }

    fn is_from_capture(&self) -> bool {
        matches!(
            self,
            Self::Own {
                is_from_capture: true,
                ..
            }
        )
    }
}

/// A seeded source of random tensors, which gives the same bits on every device.
///
/// It belongs to no device: each draw says where its result goes. A clone is a separate generator
/// that repeats this one's next draws. A draw that fails leaves the state as it was.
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
    cursor: Arc<Cursor>,
    /// How many blocks after its place in the sequence each draw reads.
    shift: u64,
}

impl Generator {
    /// A generator at the start of the sequence of `seed`.
    pub fn new(seed: u64) -> Self {
        Self::from_state(State::seeded(seed))
    }

    /// A generator that carries on from `state`.
    pub fn from_state(state: State) -> Self {
        Self::at(Arc::new(Cursor::Own {
            position: Mutex::new(state.0),
            is_from_capture: runtime::is_capturing(),
        }))
    }

    /// The seed that it started from.
    pub fn initial_seed(&self) -> u64 {
        self.cursor.with(|position| position.seed)
    }

    /// Where it is now. A draw in a graph moves it at each replay, and not during the capture.
    ///
    /// A graph refuses a step that calls this, [`set_state`](Self::set_state), [`derive`](Self::derive)
    /// or `clone`, or draws on the host, unless the step itself has made the generator.
    pub fn state(&self) -> State {
        self.cursor
            .spoils_capture("reading, cloning or deriving from a Generator");
        State(self.cursor.with(|position| *position))
    }

    /// Moves it to `state`. Graphs that draw from it follow from their next replay.
    pub fn set_state(&mut self, state: State) {
        if !self.cursor.spoils_capture("Generator::set_state") {
            self.cursor.with(|position| *position = state.0);
        }
    }

    /// An independent generator for the worker, rank or epoch numbered `index`.
    ///
    /// It depends on this one's seed and on `index`, not on what has been drawn. It can have
    /// children of its own: `generator.derive(rank).derive(worker)`.
    pub fn derive(&self, index: u64) -> Self {
        Self::new(philox::derive_key(self.state().0.seed, index))
    }

    pub(super) fn at(cursor: Arc<Cursor>) -> Self {
        Self { cursor, shift: 0 }
    }

    /// This very generator, where a clone would be another.
    pub(crate) fn share(&self) -> Self {
        self.shifted(self.shift)
    }

    /// This very generator, moving as it does, but giving the numbers that lie `blocks` further on.
    pub(super) fn shifted(&self, blocks: u64) -> Self {
        Self {
            cursor: self.cursor.clone(),
            shift: blocks,
        }
    }

    /// Takes `blocks` for a draw on the host. Only the thread that asked for the draw may call it.
    pub(super) fn reserve(&self, blocks: u64) -> Position {
        self.cursor.spoils_capture("a draw on the host");
        let fresh = || Ok::<_, Infallible>(self.taken(self.cursor.reserve(blocks).into(), blocks));
        let Ok(draw) = Tape::draw(&self.cursor, blocks, fresh);
        draw.position
    }

    /// Takes `blocks` for a kernel on `device`.
    #[cfg(feature = "cuda")]
    pub(super) fn reserve_on(
        &self,
        device: &candle_core::CudaDevice,
        blocks: u64,
    ) -> crate::Result<Draw> {
        let fresh = || Ok(self.taken(runtime::reserve(device, &self.cursor, blocks)?, blocks));
        Tape::draw(&self.cursor, blocks, fresh)
    }

    fn taken(&self, draw: Draw, blocks: u64) -> Draw {
        // A captured draw moves the generator only when it is replayed.
        if !runtime::is_capturing() {
            journal::note(&self.cursor, draw.position, blocks);
        }
        draw.shifted(self.shift)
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
        let Position { seed, offset } = self.cursor.with(|position| *position);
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
