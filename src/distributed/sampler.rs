//! Dealing a data set's rows out to the ranks.

use candle_core::{DType, Device};

use crate::error::{Error, Result};
use crate::random::Generator;

const OP: &str = "Sampler";

/// Shuffles the rows for each epoch, and deals them out in batches. No row is dropped or repeated, and
/// all ranks take the same number of steps, so a rank's last batch may be short or empty:
/// [`average_gradients_by_rows`](super::Communicator::average_gradients_by_rows) counts it for what it is.
///
/// The order depends on the seed, the epoch and the number of rows alone. So a resumed run skips the steps
/// that it has taken, and two ranks with batches of 32 see in each step what one does with 64.
///
/// ```
/// use candle_accelerator::distributed::Sampler;
///
/// let sampler = Sampler::new(11, 4, 7)?;
/// assert!(sampler.on_rank(0, 2)?.epoch(0)?.map(|rows| rows.len()).eq([4, 3]));
/// assert!(sampler.on_rank(1, 2)?.epoch(0)?.map(|rows| rows.len()).eq([4, 0]));
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sampler {
    rows: usize,
    batch_size: usize,
    seed: u64,
    rank: usize,
    world_size: usize,
}

impl Sampler {
    /// For a world of one. `batch_size` is that of each rank, and all ranks need the same `seed`.
    ///
    /// # Errors
    /// If `batch_size` is zero, or a `u32` cannot number the rows.
    pub fn new(rows: usize, batch_size: usize, seed: u64) -> Result<Self> {
        if batch_size == 0 || u32::try_from(rows).is_err() {
            let reason = format!(
                "it takes under 2^32 rows in batches of at least one, not {rows} in batches of {batch_size}"
            );
            return Err(Error::argument(OP, reason));
        }
        Ok(Self {
            rows,
            batch_size,
            seed,
            rank: 0,
            world_size: 1,
        })
    }

    /// The same order, of which this gives one rank's part.
    ///
    /// # Errors
    /// If the world has no such rank.
    pub fn on_rank(self, rank: usize, world_size: usize) -> Result<Self> {
        super::collective::ensure_rank(OP, rank, world_size)?;
        Ok(Self {
            rank,
            world_size,
            ..self
        })
    }

    /// In each epoch, on every rank.
    pub fn steps(&self) -> usize {
        self.rows
            .div_ceil(self.batch_size)
            .div_ceil(self.world_size)
    }

    /// The numbers of this rank's rows in each step of an epoch.
    ///
    /// # Errors
    /// If memory runs out.
    pub fn epoch(&self, epoch: u64) -> Result<impl ExactSizeIterator<Item = Vec<u32>> + use<>> {
        let Self {
            rows,
            batch_size,
            seed,
            rank,
            world_size,
        } = *self;
        let order = Generator::new(seed)
            .derive(epoch)
            .randperm(rows, DType::U32, &Device::Cpu)?
            .to_vec1()?;
        Ok((0..self.steps()).map(move |step| {
            order
                .chunks(batch_size)
                .nth(step * world_size + rank)
                .unwrap_or_default()
                .to_vec()
        }))
    }
}
