//! Choosing a backend.

use std::fmt;
use std::str::FromStr;

use candle_core::{DType, DeviceLocation};

use super::OP;
use crate::device::{IntoDevice, locate};
use crate::dispatch::{keeps_second_order, runs_kernels};
use crate::env::{Environment, Process};
use crate::error::{Error, Location, Result};
use crate::platform;

const VARIABLE: &str = "CANDLE_ATTENTION_BACKEND";
const KNOWN: &str = "`math` or `fused`";

/// A way to compute [`attention`](super::attention). It prints as, and parses from, its name in
/// lower case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AttentionBackend {
    /// candle's ops, for any device, float dtype and head size. Memory grows with the square of
    /// the length.
    #[default]
    Math,
    /// Tiled kernels for the CPU and CUDA, whose memory grows linearly. They take F32, F16 and
    /// BF16, and head sizes that are multiples of 8, up to 256.
    Fused,
}

impl AttentionBackend {
    /// Every backend.
    pub const ALL: &[Self] = &[Self::Math, Self::Fused];

    fn name(self) -> &'static str {
        match self {
            Self::Math => "math",
            Self::Fused => "fused",
        }
    }
}

impl fmt::Display for AttentionBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for AttentionBackend {
    type Err = Error;

    /// Letter case and outer spaces do not matter.
    fn from_str(text: &str) -> Result<Self> {
        let named = |backend: &Self| backend.name().eq_ignore_ascii_case(text.trim());
        let unknown = || Error::argument(OP, format!("unknown backend {text:?}: expected {KNOWN}"));
        Self::ALL.iter().copied().find(named).ok_or_else(unknown)
    }
}

/// What [`select_attention`] chose. It prints as the backend followed by the reason.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AttentionChoice {
    /// The backend to pass to [`AttentionOptions::backend`](super::AttentionOptions::backend).
    pub backend: AttentionBackend,
    /// Why, in words for a log.
    pub reason: String,
}

impl fmt::Display for AttentionChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.backend, self.reason)
    }
}

/// Chooses the attention backend for a model, without opening the device.
///
/// It takes `request`, else the backend named by `CANDLE_ATTENTION_BACKEND`, else
/// [`Fused`](AttentionBackend::Fused) where that can run and [`Math`](AttentionBackend::Math)
/// where it cannot.
///
/// ```
/// use candle_accelerator::{candle_core::DType, nn};
///
/// let choice = nn::select_attention(None, 20, DType::F32, "cpu")?;
/// assert_eq!(choice.backend, nn::AttentionBackend::Math);
/// assert_eq!(choice.reason, "fused takes head sizes that are multiples of 8, up to 256, not 20");
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
///
/// # Errors
/// If the backend that was asked for cannot run, the variable names none, `dtype` is not a float,
/// `head_size` is zero, or `spec` is not a device that can be used.
pub fn select_attention(
    request: Option<AttentionBackend>,
    head_size: usize,
    dtype: DType,
    spec: impl IntoDevice,
) -> Result<AttentionChoice> {
    let location = locate(spec)?;
    if let DeviceLocation::Cuda { gpu_id } = location {
        platform::gpu_availability(gpu_id)?;
    }
    let needs = Needs {
        head_size,
        value_size: head_size,
        dtype,
        location,
        mask_gradient: false,
    };
    if head_size == 0 {
        return Err(Error::argument(OP, "the head size cannot be zero"));
    }
    needs.ensure_dtype()?;
    let (backend, reason) = needs.choose(request, &Process)?;
    Ok(AttentionChoice { backend, reason })
}

/// What a backend must be able to do.
pub(super) struct Needs {
    pub head_size: usize,
    pub value_size: usize,
    pub dtype: DType,
    pub location: DeviceLocation,
    pub mask_gradient: bool,
}

impl Needs {
    pub(super) fn choose(
        &self,
        request: Option<AttentionBackend>,
        env: &impl Environment,
    ) -> Result<(AttentionBackend, String)> {
        use AttentionBackend::{Fused, Math};
        let asked = match request {
            Some(backend) => Some(("the caller", backend)),
            None => env.parse(&[VARIABLE], KNOWN)?,
        };
        match (asked, self.obstacle_to_fused()) {
            (Some((who, Fused)), Some(obstacle)) => Err(Error::unsupported(
                OP,
                format!("{who} asked for fused, which {obstacle}; math would work"),
            )),
            (Some((who, backend)), _) => Ok((backend, format!("{who} asked for it"))),
            (None, Some(obstacle)) => Ok((Math, format!("fused {obstacle}"))),
            (None, None) => {
                let (dtype, size, device) = (self.dtype, self.head_size, Location(self.location));
                let reason = format!("the best for {dtype:?} heads of size {size} on {device}");
                Ok((Fused, reason))
            }
        }
    }

    /// Whether any backend takes the dtype.
    pub(super) fn ensure_dtype(&self) -> Result<()> {
        match self.dtype {
            DType::F16 | DType::BF16 | DType::F32 | DType::F64 => Ok(()),
            // candle can widen this dtype only there.
            DType::F8E4M3 if self.location == DeviceLocation::Cpu => Ok(()),
            other => Err(Error::unsupported(
                OP,
                format!("expected F16, BF16, F32 or F64 (or F8E4M3 on the CPU), but got {other:?}"),
            )),
        }
    }

    fn obstacle_to_fused(&self) -> Option<String> {
        let (dtype, size, value_size) = (self.dtype, self.head_size, self.value_size);
        if matches!(self.location, DeviceLocation::Metal { .. }) {
            Some("runs on the CPU and on CUDA, not on Metal".into())
        } else if !runs_kernels(self.location) {
            Some("needs this crate's `cuda` feature on a GPU".into())
        } else if !matches!(dtype, DType::F32 | DType::F16 | DType::BF16) {
            Some(format!("takes F32, F16 and BF16, not {dtype:?}"))
        } else if !size.is_multiple_of(8) || size > 256 {
            Some(format!(
                "takes head sizes that are multiples of 8, up to 256, not {size}"
            ))
        } else if value_size != size {
            Some(format!(
                "takes values of the keys' size, {size}, not {value_size}"
            ))
        } else if keeps_second_order() {
            Some("has no second derivatives, which CANDLE_GRAD_DO_NOT_DETACH asks for".into())
        } else {
            self.mask_gradient
                .then(|| "has no gradient for the mask".into())
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::AttentionBackend::{Fused, Math};
    use super::*;

    fn choose(
        request: Option<AttentionBackend>,
        head_size: usize,
        variable: &str,
    ) -> Result<(AttentionBackend, String)> {
        let needs = Needs {
            head_size,
            value_size: head_size,
            dtype: DType::F32,
            location: DeviceLocation::Cpu,
            mask_gradient: false,
        };
        needs.choose(request, &&[(VARIABLE, variable)][..])
    }

    #[test]
    fn a_request_beats_the_variable_which_beats_the_default() {
        assert_eq!(choose(Some(Fused), 64, "math").unwrap().0, Fused);
        assert_eq!(choose(Some(Math), 64, "nonsense").unwrap().0, Math);
        assert_eq!(choose(None, 64, "").unwrap().0, Fused);
        let (backend, reason) = choose(None, 64, " \"MATH\"\r\n").unwrap();
        assert!(backend == Math && reason.contains(VARIABLE));
    }

    #[test]
    fn a_bad_variable_is_named_with_the_way_out() {
        for (value, way_out) in [("flash", KNOWN), ("fused", "math would work")] {
            let message = choose(None, 20, value).unwrap_err().to_string();
            assert!(
                message.contains(VARIABLE) && message.contains(way_out),
                "{message}"
            );
        }
    }

    #[test]
    fn fuzzed_names_are_refused_or_mean_what_they_say() {
        let pieces = ["math", "FUSED", "fuse", "d", " ", "\n", ",", "é", "\0"];
        let mut rng = StdRng::seed_from_u64(0);
        for _ in 0..5000 {
            let text: String = (0..rng.random_range(0..4))
                .map(|_| *pieces.choose(&mut rng).unwrap())
                .collect();
            let clean = text.trim().to_lowercase();
            match text.parse::<AttentionBackend>() {
                Ok(backend) => assert_eq!(backend.to_string(), clean),
                Err(error) => {
                    assert!(clean != "math" && clean != "fused");
                    let message = error.to_string();
                    assert!(
                        AttentionBackend::ALL
                            .iter()
                            .all(|known| message.contains(known.name()))
                    );
                }
            }
        }
    }
}
