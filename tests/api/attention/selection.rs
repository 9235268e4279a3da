//! The choice of a backend.

use super::*;

#[test]
fn selection_takes_the_best_that_fits_and_says_why() -> Result<()> {
    let choice = select_attention(None, 64, BF16, "cpu")?;
    assert_eq!(
        choice.to_string(),
        "fused (the best for BF16 heads of size 64 on cpu)"
    );
    assert_eq!(select_attention(Some(Math), 64, BF16, "cpu")?.backend, Math);
    let metal = candle_core::DeviceLocation::Metal { gpu_id: 0 };
    let cpu = candle_core::DeviceLocation::Cpu;
    for (size, dtype, location, why) in [
        (20, F32, cpu, "20"),
        (264, F32, cpu, "264"),
        (64, F64, cpu, "F64"),
        (64, F32, metal, "Metal"),
    ] {
        let choice = select_attention(None, size, dtype, location)?;
        assert!(
            choice.backend == Math && choice.reason.contains(why),
            "{choice}"
        );
        assert_fails(
            select_attention(Some(Fused), size, dtype, location),
            &[why, "math would work"],
        );
    }
    assert_fails(select_attention(None, 0, F32, "cpu"), &["head size"]);
    assert!(select_attention(None, 64, F32, "cuda:999").is_err());
    assert_fails(
        "flash".parse::<AttentionBackend>(),
        &["\"flash\"", "math", "fused"],
    );
    Ok(())
}

#[test]
fn the_variable_reaches_selection_and_the_op() {
    Process::new()
        .env("CANDLE_ATTENTION_BACKEND", "Fused")
        .run(|| {
            assert!(
                select_attention(None, 64, F32, "cpu")?
                    .reason
                    .contains("CANDLE_ATTENTION_BACKEND")
            );
            let x = accel::ones((1, 1, 1, 9), F32)?;
            assert_fails(
                attention(&x, &x, &x, &AttentionOptions::new()),
                &["CANDLE_ATTENTION_BACKEND"],
            );
            Ok(())
        });
}

#[needs(gpusim, gpu)]
#[test]
fn selecting_opens_no_context() {
    Process::simulated().run(|| {
        assert_eq!(select_attention(None, 128, F16, "cuda")?.backend, Fused);
        assert_eq!(sim::count("contexts_created"), 0);
        Ok(())
    });
}
