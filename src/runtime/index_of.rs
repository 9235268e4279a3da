//! The ops that take indices, and how each refuses a bad one on any device.

use crate::error::Error;

/// `IndexOf` in `indices.cuh`.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub(crate) enum IndexOf {
    Embedding = 1,
    Loss,
}

impl IndexOf {
    pub(crate) const fn op(self) -> &'static str {
        match self {
            Self::Embedding => "Embedding",
            Self::Loss => "cross_entropy",
        }
    }

    pub(crate) fn out_of_range(self, index: i64, count: usize) -> Error {
        Error::argument(self.op(), self.describe(index, count))
    }

    pub(super) fn describe(self, index: i64, count: usize) -> String {
        match self {
            Self::Embedding => format!("index {index} is out of range for a table of {count} rows"),
            Self::Loss => format!("target {index} is out of range for {count} classes"),
        }
    }
}
