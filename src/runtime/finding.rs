//! Errors that only the values show, in the same words on every device.

use crate::error::Error;

/// `Finding` in `fault.cuh`.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub(crate) enum Finding {
    BadIndex = 1,
    BadTarget,
    SkippedSteps,
    OtherOutput,
    FullCache,
    BadLogits,
}

impl Finding {
    #[cfg(feature = "cuda")]
    pub(super) const ALL: [Self; 6] = [
        Self::BadIndex,
        Self::BadTarget,
        Self::SkippedSteps,
        Self::OtherOutput,
        Self::FullCache,
        Self::BadLogits,
    ];

    pub(crate) const fn op(self) -> &'static str {
        match self {
            Self::BadIndex => "Embedding",
            Self::BadTarget => "cross_entropy",
            Self::SkippedSteps => "optimiser",
            Self::OtherOutput => "recompute",
            Self::FullCache => "DecodeCache",
            Self::BadLogits => "TokenSampler",
        }
    }

    pub(crate) fn error(self, index: i64, count: usize) -> Error {
        Error::argument(self.op(), self.describe(index, count))
    }

    pub(super) fn describe(self, index: i64, count: usize) -> String {
        match self {
            Self::BadIndex => format!("index {index} is out of range for a table of {count} rows"),
            Self::BadTarget => format!("target {index} is out of range for {count} classes"),
            Self::SkippedSteps => format!(
                "{count} steps in a row were skipped because their gradients were not finite; look \
                 for NaN in the data, lower the learning rate, or train in BF16 in place of F16"
            ),
            Self::OtherOutput => "the block gave another output the second time; it must keep no \
                 state, and draw only from this crate's generators on the calling thread"
                .into(),
            Self::FullCache => format!(
                "the cache is full: sequence {index} would outgrow its {count} positions; truncate \
                 it, or make a larger cache"
            ),
            Self::BadLogits => {
                format!("row {index} of the logits holds NaN or infinity, or only minus infinity")
            }
        }
    }
}
