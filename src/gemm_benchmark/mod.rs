//! Timing cuBLASLt's matrix product in each precision.

#[cfg(feature = "cuda")]
mod cuda;

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::dispatch::on_device;
use crate::error::{Error, Result};

const OP: &str = "gemm_benchmark";
const MAX_REPETITIONS: usize = 100_000;
const MAX_ELEMENTS: usize = i32::MAX as usize;

/// The types of a benchmarked product. All sum in F32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GemmPrecision {
    /// F32 throughout.
    #[default]
    F32,
    /// F32, which the tensor cores round to 10 bits of mantissa. Needs capability 8.0.
    TF32,
    /// F16 operands and result.
    F16,
    /// BF16 operands and result. Needs capability 8.0.
    BF16,
    /// E4M3 operands with a scale each, and a BF16 result. Needs capability 8.9.
    E4M3,
    /// As `E4M3` with B in E5M2, like a weight and a gradient.
    E4M3E5M2,
}

impl GemmPrecision {
    /// Every precision, from the widest to the narrowest.
    pub const ALL: &[Self] = &[
        Self::F32,
        Self::TF32,
        Self::F16,
        Self::BF16,
        Self::E4M3,
        Self::E4M3E5M2,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::TF32 => "tf32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::E4M3 => "e4m3",
            Self::E4M3E5M2 => "e4m3-e5m2",
        }
    }
}

impl fmt::Display for GemmPrecision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for GemmPrecision {
    type Err = Error;

    /// Reads what `Display` prints, in any letter case.
    fn from_str(text: &str) -> Result<Self> {
        let mut all = Self::ALL.iter().copied();
        all.find(|precision| precision.name().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| {
                let names: Vec<_> = Self::ALL.iter().map(|precision| precision.name()).collect();
                Error::argument(OP, format!("{text:?} is not one of {}", names.join(", ")))
            })
    }
}

/// What [`gemm_benchmark`] times: `D = Aᵀ·B` in cuBLAS's column-major terms, where A is `k` by `m`,
/// B is `k` by `n` and D is `m` by `n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct GemmConfig {
    precision: GemmPrecision,
    sizes: [usize; 3],
    leading: Option<[usize; 3]>,
    repetitions: usize,
    fast_accumulation: bool,
}

impl Default for GemmConfig {
    fn default() -> Self {
        Self::new(GemmPrecision::default())
    }
}

impl GemmConfig {
    /// Ten products of 1024 cubed, with no gaps between columns.
    pub fn new(precision: GemmPrecision) -> Self {
        Self {
            precision,
            sizes: [1024; 3],
            leading: None,
            repetitions: 10,
            fast_accumulation: false,
        }
    }

    /// The sizes. FP8 needs `m` and `k` to be multiples of 16. No matrix may reach 2³¹ elements.
    pub fn sizes(self, m: usize, n: usize, k: usize) -> Self {
        Self {
            sizes: [m, n, k],
            ..self
        }
    }

    /// The elements from one column to the next: at least `k`, `k` and `m`, which are the defaults.
    /// FP8 needs multiples of 16 bytes.
    pub fn leading_dimensions(self, lda: usize, ldb: usize, ldd: usize) -> Self {
        Self {
            leading: Some([lda, ldb, ldd]),
            ..self
        }
    }

    /// How many products are timed, from 1 to 100,000. One more runs first, untimed.
    pub fn repetitions(self, repetitions: usize) -> Self {
        Self {
            repetitions,
            ..self
        }
    }

    /// As [`ScaledMatmul::fast_accumulation`](crate::fp8::ScaledMatmul::fast_accumulation). It
    /// affects only FP8.
    pub fn fast_accumulation(self, fast_accumulation: bool) -> Self {
        Self {
            fast_accumulation,
            ..self
        }
    }

    fn leading(&self) -> [usize; 3] {
        let [m, _, k] = self.sizes;
        self.leading.unwrap_or([k, k, m])
    }

    fn validate(&self) -> Result<()> {
        let invalid = |reason: String| Err(Error::argument(OP, reason));
        let ([m, n, k], [lda, ldb, ldd]) = (self.sizes, self.leading());
        if self.sizes.contains(&0) {
            return invalid(format!(
                "m, n and k must be positive, but are {m}, {n} and {k}"
            ));
        }
        if !(1..=MAX_REPETITIONS).contains(&self.repetitions) {
            let repetitions = self.repetitions;
            return invalid(format!(
                "repetitions must be from 1 to {MAX_REPETITIONS}, not {repetitions}"
            ));
        }
        for (name, leading, rows, cols) in
            [("lda", lda, k, m), ("ldb", ldb, k, n), ("ldd", ldd, m, n)]
        {
            if leading < rows {
                return invalid(format!(
                    "{name} is {leading}, but a column has {rows} elements"
                ));
            }
            if leading.saturating_mul(cols) > MAX_ELEMENTS {
                return invalid(format!(
                    "{cols} columns with {name} {leading} exceed the limit of {MAX_ELEMENTS} elements"
                ));
            }
        }
        if matches!(
            self.precision,
            GemmPrecision::E4M3 | GemmPrecision::E4M3E5M2
        ) {
            let rules = [
                ("m", m, 16),
                ("k", k, 16),
                ("lda", lda, 16),
                ("ldb", ldb, 16),
                ("ldd", ldd, 8),
            ];
            if let Some((name, value, step)) =
                rules.iter().find(|(_, value, step)| value % step != 0)
            {
                let reason =
                    format!("FP8 needs {name} to be a multiple of {step}, but it is {value}");
                return Err(Error::unsupported(OP, reason));
            }
        }
        Ok(())
    }
}

/// What [`gemm_benchmark`] measured. Times are those of one product, between two CUDA events.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GemmReport {
    /// The shortest time.
    pub min: Duration,
    /// The median time.
    pub median: Duration,
    /// The mean time.
    pub mean: Duration,
    /// The longest time.
    pub max: Duration,
    /// The standard deviation of the times.
    pub std_dev: Duration,
    /// `2·m·n·k` operations in the median time, in units of 10¹² a second.
    pub tflops: f64,
    /// The workspace that cuBLASLt's algorithm uses, in bytes.
    pub workspace: usize,
    /// The largest error in a sample of D, over the largest magnitude there.
    ///
    /// The reference is the F64 product of the standard normal inputs before they were rounded, so
    /// this is all that the precision loses. The sample is a grid of up to 32 by 32 elements.
    pub relative_error: f64,
}

/// Times a matrix product on the current GPU, and checks its result.
///
/// ```
/// use candle_accelerator::cuda::{self, GemmConfig, GemmPrecision};
///
/// for &precision in GemmPrecision::ALL {
///     match cuda::gemm_benchmark(&GemmConfig::new(precision).sizes(64, 64, 64)) {
///         Ok(report) => println!("{precision}: {:.3} TFLOP/s", report.tflops),
///         Err(reason) => println!("{precision}: {reason}"),
///     }
/// }
/// ```
///
/// # Errors
/// [`Error::InvalidArgument`] for sizes that describe no product, and [`Error::Unsupported`], with
/// the reason, for one that this GPU cannot run. Also if there is no GPU, if it fails, and inside a
/// graph capture.
pub fn gemm_benchmark(config: &GemmConfig) -> Result<GemmReport> {
    config.validate()?;
    crate::runtime::refuse_in_capture(OP)?;
    on_device!(
        OP,
        &crate::device("cuda")?,
        cpu => Err(Error::unsupported(OP, "needs a GPU")),
        cuda(device) => cuda::benchmark(config, device),
    )
}
