//! Which elements share a scale.

use std::fmt;
use std::str::FromStr;

use super::format::{Format, Specials};
use super::invalid;
use crate::{Error, Result};

pub(super) const MX_BLOCK: usize = 32;
pub(super) const NVFP4_BLOCK: usize = 16;

/// How values are brought into a format's range: `code = encode(x * scale)`, and
/// `value = decode(code) * scale_inv`.
///
/// Blocks run along the last two axes and never cross the others. The last block of an axis
/// may be short. *amax* is a block's largest magnitude.
///
/// It prints as, and parses from, `none`, `fixed:0.5`, `tensor`, `row`, `128x128`, `mx-floor`,
/// `mx-rceil` or `nvfp4`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Scaling {
    /// A scale of 1.
    #[default]
    None,
    /// This `scale`, which must be finite and positive.
    Fixed(f32),
    /// One scale, which takes the tensor's amax to the format's largest value.
    Tensor,
    /// The same for each run along the last axis.
    Row,
    /// The same for each tile of the last two axes.
    Block {
        /// The tile's extent along the last axis but one.
        rows: usize,
        /// The tile's extent along the last axis.
        cols: usize,
    },
    /// OCP Microscaling: a power of two for each 32 elements. Not for the FNUZ formats.
    Mx(MxScale),
    /// An E4M3 scale for each 16 elements, under one `f32` scale. For [`Format::E2M1`] only.
    Nvfp4,
}

/// How [`Scaling::Mx`] chooses its power of two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MxScale {
    /// From amax's exponent alone, as the OCP specification has it. Large values may saturate.
    #[default]
    Floor,
    /// The smallest `scale_inv` with which nothing saturates, as NVIDIA's libraries choose it.
    Rceil,
}

impl Scaling {
    /// The rows and columns that share a scale, unbounded where they span an axis, or `None`
    /// where one scale covers the tensor.
    pub(crate) fn tile(self) -> Option<(usize, usize)> {
        match self {
            Self::None | Self::Fixed(_) | Self::Tensor => None,
            Self::Row => Some((1, usize::MAX)),
            Self::Block { rows, cols } => Some((rows, cols)),
            Self::Mx(_) => Some((1, MX_BLOCK)),
            Self::Nvfp4 => Some((1, NVFP4_BLOCK)),
        }
    }

    /// The shape of the scales of a tensor: the number of blocks along each of its axes.
    pub(crate) fn scale_dims(self, dims: &[usize]) -> Vec<usize> {
        let extent = |axis: usize| match (self.tile(), dims.len() - axis) {
            (None, _) => usize::MAX,
            (Some((_, cols)), 1) => cols,
            (Some((rows, _)), 2) => rows,
            _ => 1,
        };
        (0..dims.len())
            .map(|axis| dims[axis].div_ceil(extent(axis)))
            .collect()
    }

    pub(crate) fn validate(self, format: Format) -> Result<()> {
        let is_usable = |scale: f32| scale > 0.0 && scale.is_finite() && scale.recip().is_finite();
        Err(invalid(match self {
            Self::Fixed(scale) if !is_usable(scale) => {
                format!(
                    "a fixed scale and its reciprocal must be finite and positive, but the scale is {scale:?}"
                )
            }
            Self::Block { rows, cols } if rows == 0 || cols == 0 => {
                format!("a block of {rows} by {cols} is empty; both sides must be at least 1")
            }
            Self::Mx(_) if format.spec().specials == Specials::NanForNegativeZero => {
                format!("MX scaling is not defined for {format}; use e4m3, e5m2 or a block scaling")
            }
            Self::Nvfp4 if format != Format::E2M1 => {
                format!("NVFP4 scaling is defined for e2m1 only, not for {format}")
            }
            _ => return Ok(()),
        }))
    }
}

const NAMED: [(&str, Scaling); 6] = [
    ("none", Scaling::None),
    ("tensor", Scaling::Tensor),
    ("row", Scaling::Row),
    ("mx-floor", Scaling::Mx(MxScale::Floor)),
    ("mx-rceil", Scaling::Mx(MxScale::Rceil)),
    ("nvfp4", Scaling::Nvfp4),
];

impl fmt::Display for Scaling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(scale) => f.pad(&format!("fixed:{scale:?}")),
            Self::Block { rows, cols } => f.pad(&format!("{rows}x{cols}")),
            _ => f.pad(
                NAMED
                    .iter()
                    .find(|(_, named)| named == self)
                    .ok_or(fmt::Error)?
                    .0,
            ),
        }
    }
}

impl FromStr for Scaling {
    type Err = Error;

    /// Letter case and outer spaces are ignored.
    fn from_str(text: &str) -> Result<Self> {
        let clean = text.trim().to_ascii_lowercase();
        let named = NAMED
            .iter()
            .find(|(name, _)| *name == clean)
            .map(|(_, scaling)| *scaling);
        let fixed = || {
            Some(Self::Fixed(
                clean.strip_prefix("fixed:")?.trim().parse().ok()?,
            ))
        };
        let block = || {
            let (rows, cols) = clean.split_once('x')?;
            Some(Self::Block {
                rows: rows.trim().parse().ok()?,
                cols: cols.trim().parse().ok()?,
            })
        };
        named.or_else(fixed).or_else(block).ok_or_else(|| {
            let names = NAMED.map(|(name, _)| name).join(", ");
            invalid(format!(
                "{text:?} is not a scaling; use {names}, fixed:SCALE or ROWSxCOLS"
            ))
        })
    }
}
