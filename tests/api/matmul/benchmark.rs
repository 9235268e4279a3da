//! `gemm_benchmark`.

use candle_accelerator::Error;
use candle_accelerator::cuda::{self, GemmConfig, GemmPrecision};

use super::capability;
use crate::support::{Result, assert_fails, gpus};

#[needs(gpu)]
#[test]
fn the_benchmark_reports_each_precision() -> Result<()> {
    use GemmPrecision::*;
    let [gpu] = gpus();
    // The lower bounds show that the narrow types were really used.
    for (precision, needs, errors) in [
        (F32, 0, 1e-9..1e-5),
        (TF32, 80, 1e-9..2e-3),
        (F16, 0, 1e-4..2e-3),
        (BF16, 80, 1e-3..1e-2),
        (E4M3, 89, 1e-2..6e-2),
        (E4M3E5M2, 89, 2e-2..1e-1),
    ] {
        let tight = GemmConfig::new(precision).sizes(48, 33, 64).repetitions(4);
        for config in [
            tight,
            tight.leading_dimensions(80, 96, 56).fast_accumulation(true),
        ] {
            let outcome = cuda::gemm_benchmark(&config);
            if capability(&gpu) < needs {
                assert_fails(
                    outcome,
                    &[&precision.to_string(), "needs compute capability"],
                );
                continue;
            }
            let report = outcome?;
            assert!(
                errors.contains(&report.relative_error),
                "{precision}: {report:?}"
            );
            assert!(
                report.min <= report.median && report.median <= report.max,
                "{report:?}"
            );
            assert!(
                (report.min..=report.max).contains(&report.mean) && report.std_dev <= report.max
            );
            let operations = report.tflops * 1e12 * report.median.as_secs_f64();
            assert!(
                (operations / f64::from(2 * 48 * 33 * 64) - 1.0).abs() < 0.01,
                "{report:?}"
            );
            assert!(report.workspace <= 32 << 20);
        }
    }
    Ok(())
}

#[test]
fn the_benchmark_says_what_is_wrong() {
    let (f32, fp8) = (GemmConfig::default(), GemmConfig::new(GemmPrecision::E4M3));
    for (config, words) in [
        (f32.sizes(4, 0, 4), "positive"),
        (f32.repetitions(0), "repetitions"),
        (f32.repetitions(usize::MAX), "repetitions"),
        (
            f32.sizes(8, 8, 16).leading_dimensions(16, 15, 8),
            "ldb is 15",
        ),
        (f32.sizes(usize::MAX, 2, 2), "limit"),
        (fp8.sizes(16, 16, 24), "k to be a multiple of 16"),
        (
            fp8.sizes(16, 16, 16).leading_dimensions(16, 16, 20),
            "ldd to be a multiple of 8",
        ),
    ] {
        assert_fails(cuda::gemm_benchmark(&config), &[words]);
    }
    if !cuda::is_available() {
        assert!(matches!(
            cuda::gemm_benchmark(&f32),
            Err(Error::Unavailable(_))
        ));
    }
    for &precision in GemmPrecision::ALL {
        assert_eq!(
            format!(" {precision}")
                .to_uppercase()
                .parse::<GemmPrecision>()
                .unwrap(),
            precision
        );
    }
    assert_fails("int8".parse::<GemmPrecision>(), &["int8", "e4m3-e5m2"]);
}
