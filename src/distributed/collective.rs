//! What each collective accepts and gives, whatever the size of the world.

use candle_core::{DType, Shape, Tensor};
use serde::{Deserialize, Serialize};

use crate::dispatch::{checked_len, with_element};
use crate::error::{Error, Result};

/// How the ranks' values are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum. Integers wrap.
    Sum,
    /// Their mean, for floating-point dtypes.
    Mean,
    /// The least.
    Min,
    /// The greatest.
    Max,
}

/// What a rank tells the others before each call.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Announcement {
    /// With all that the ranks must agree on.
    pub(super) call: String,
    /// Why this rank cannot make it.
    pub(super) failure: Option<String>,
    /// Numbers to be summed over the ranks.
    pub(super) counts: Vec<u64>,
}

impl Announcement {
    pub(super) fn of(call: String) -> Self {
        Self {
            call,
            failure: None,
            counts: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Collective {
    AllReduce(Reduction),
    Broadcast { root: usize },
    AllGather,
    ReduceScatter(Reduction),
    AllToAll,
}

impl Collective {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::AllReduce(_) => "all_reduce",
            Self::Broadcast { .. } => "broadcast",
            Self::AllGather => "all_gather",
            Self::ReduceScatter(_) => "reduce_scatter",
            Self::AllToAll => "all_to_all",
        }
    }

    /// Such as `all_reduce(F32 [2, 3], Sum)`.
    pub(super) fn describe(self, input: &Tensor) -> String {
        let setting = match self {
            Self::AllReduce(reduction) | Self::ReduceScatter(reduction) => {
                format!(", {reduction:?}")
            }
            Self::Broadcast { root } => format!(", root {root}"),
            Self::AllGather | Self::AllToAll => String::new(),
        };
        format!(
            "{}({:?} {:?}{setting})",
            self.name(),
            input.dtype(),
            input.dims()
        )
    }

    /// The shape of the result, if the input makes sense.
    pub(super) fn check(self, input: &Tensor, world_size: usize) -> Result<Shape> {
        let op = self.name();
        with_element!(input.dtype(), op, _T => Result::<()>::Ok(()))?;
        if let Self::AllReduce(reduction) | Self::ReduceScatter(reduction) = self {
            ensure_reducible(op, reduction, input.dtype())?;
        }
        let mut dims = input.dims().to_vec();
        match (self, dims.first_mut()) {
            (Self::Broadcast { root }, _) => ensure_rank(op, root, world_size)?,
            (Self::AllReduce(_), _) => {}
            (Self::AllGather, None) => dims.push(world_size),
            (Self::AllGather, Some(rows)) => *rows = rows.saturating_mul(world_size),
            (Self::AllToAll, Some(rows)) if rows.is_multiple_of(world_size) => {}
            (Self::ReduceScatter(_), Some(rows)) if rows.is_multiple_of(world_size) => {
                *rows /= world_size;
            }
            (Self::AllToAll | Self::ReduceScatter(_), _) => {
                let reason = format!(
                    "the first axis of shape {dims:?} must split evenly among {world_size} rank(s)"
                );
                return Err(Error::argument(op, reason));
            }
        }
        let shape = dims.into();
        checked_len(&shape, input.dtype())?;
        Ok(shape)
    }
}

pub(super) fn ensure_rank(op: &'static str, rank: usize, world_size: usize) -> Result<()> {
    match rank < world_size {
        true => Ok(()),
        false => Err(Error::argument(
            op,
            format!("there is no rank {rank} in a world of {world_size}"),
        )),
    }
}

fn ensure_reducible(op: &'static str, reduction: Reduction, dtype: DType) -> Result<()> {
    let reason = match dtype {
        DType::I16 | DType::F8E4M3 => format!("cannot reduce {dtype:?}; cast it to a wider dtype"),
        _ if reduction == Reduction::Mean && dtype.is_int() => {
            format!("a mean of {dtype:?} would be truncated; sum it, or cast it to a float")
        }
        _ => return Ok(()),
    };
    Err(Error::unsupported(op, reason))
}
