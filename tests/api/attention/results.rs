//! Outputs and gradients, for every dtype, size and band.

use super::*;

on_each_device!(
    every_dtype_and_head_size_matches_the_reference,
    long_sequences_match_the_reference,
    random_problems_match_the_reference,
    math_takes_any_float_and_size,
    what_all_keys_or_values_share_does_not_blur_the_gradients,
);

fn every_dtype_and_head_size_matches_the_reference(device: &Device) -> Result<()> {
    for dtype in [F32, F16, BF16] {
        for size in [32, 64, 128, 200] {
            // Several blocks and tiles, the last of each short.
            let mut case = case([1, 1, 1, 131, 150, size], dtype, device)?;
            case.causal = true;
            check(&case, Fused)?;
        }
    }
    Ok(())
}

/// These have runs of tiles that a block sees wholly, which a GPU takes in a loop of their own.
fn long_sequences_match_the_reference(device: &Device) -> Result<()> {
    for (sizes, dtype, causal, window, cap) in [
        ([1, 1, 1, 200, 400, 64], BF16, false, None, None),
        ([1, 2, 1, 140, 256, 80], F16, false, None, None),
        ([1, 3, 3, 260, 400, 40], F16, true, None, None),
        ([1, 1, 1, 270, 520, 128], BF16, true, Some(330), None),
        ([1, 1, 1, 130, 300, 64], BF16, true, Some(200), Some(2.0)),
    ] {
        let case = Case {
            causal,
            window,
            cap,
            ..case(sizes, dtype, device)?
        };
        check(&case, Fused)?;
    }
    let case = case([1, 1, 1, 20, 300, 64], BF16, device)?;
    check(
        &Case {
            scale: Some(-0.2),
            ..case
        },
        Fused,
    )
}

fn random_problems_match_the_reference(device: &Device) -> Result<()> {
    let rng = &mut StdRng::seed_from_u64(0);
    for round in 0..if device.is_cpu() { 150 } else { 24 } {
        let [batch, kv_heads, group] = [(); 3].map(|()| rng.random_range(1..3));
        let lengths = [1, 1, 2, 15, 16, 17, 32, 33, 64, 65, 97, 129];
        let [queries, keys] = [(); 2].map(|()| *lengths.choose(rng).unwrap());
        let heads = kv_heads * group;
        let dtype = [F32, BF16, F16][round % 3];
        let mut case = case([batch, heads, kv_heads, queries, keys, 32], dtype, device)?;
        case.causal = rng.random();
        case.window = rng.random_bool(0.3).then(|| rng.random_range(1..50));
        case.cap = rng.random_bool(0.2).then_some(2.0);
        case.scale = rng.random_bool(0.5).then(|| rng.random_range(-0.3..0.3));

        let shape = [batch, heads, queries, keys].map(|size| if rng.random() { size } else { 1 });
        let rank = rng.random_range(0..8).min(4);
        let bias = uniform(rng, &shape[4 - rank..], dtype, device)?;
        case.mask = match round % 4 {
            0 => None,
            1 => Some(bias),
            2 => Some(bias.gt(0.0)?),
            _ => Some(
                bias.gt(-1.0)?
                    .to_dtype(DType::U32)?
                    .broadcast_as((batch, heads, queries, keys))?,
            ),
        };
        check_both(&case)?;
    }
    Ok(())
}

fn math_takes_any_float_and_size(device: &Device) -> Result<()> {
    let rng = &mut StdRng::seed_from_u64(0);
    for dtype in [F64, F32, F16, BF16] {
        let mut case = case([2, 6, 2, 5, 7, 20], dtype, device)?;
        case.v = uniform(rng, &[2, 2, 7, 3], dtype, device)?;
        case.grad = uniform(rng, &[2, 6, 5, 3], dtype, device)?;
        case.causal = true;
        check(&case, Math)?;
        let chosen = attention(&case.q, &case.k, &case.v, &case.options())?;
        assert_same(
            &chosen,
            &attention(&case.q, &case.k, &case.v, &case.options().backend(Math))?,
        );
    }
    let x = Tensor::ones((1, 1, 2, 4), F32, &Device::Cpu)?.to_dtype(DType::F8E4M3)?;
    assert_same(&attention(&x, &x, &x, &AttentionOptions::new())?, &x);
    Ok(())
}

/// The norm of the difference, as a share of that of `expected`.
fn relative_error(got: &Tensor, expected: &Tensor) -> f64 {
    let (got, expected) = (values(got), values(expected));
    let off: f64 = got
        .iter()
        .zip(&expected)
        .map(|(a, b)| (a - b).powi(2))
        .sum();
    (off / expected.iter().map(|x| x * x).sum::<f64>()).sqrt()
}

/// Such a channel cancels in the gradients of the queries and the keys. Rounding a result to BF16 costs 0.17%.
fn what_all_keys_or_values_share_does_not_blur_the_gradients(device: &Device) -> Result<()> {
    let large = |x: &Tensor| overwritten(x, 50.0, |_, channel| channel == 3);
    for (size, causal) in [(32, true), (64, false), (136, true)] {
        let usual = Case {
            causal,
            ..case([1, 1, 1, 70, 200, size], BF16, device)?
        };
        let (k, v) = (large(&usual.k)?, large(&usual.v)?);
        for case in [Case { k, ..usual.clone() }, Case { v, ..usual }] {
            let expected = case.reference()?;
            for backend in [Math, Fused] {
                let got = run(&case, backend)?;
                let [of_q, of_k] = [1, 2].map(|at| relative_error(&got[at], &expected[at]));
                assert!(
                    of_q < 2e-3 && of_k < 3e-3,
                    "{backend}, size {size}: {of_q}, {of_k}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn the_bits_do_not_depend_on_the_threads() -> Result<()> {
    let mut case = case([1, 4, 2, 200, 260, 32], F32, &Device::Cpu)?;
    case.causal = true;
    check(&case, Fused)?;
    let [one, three] = [1, 3].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .build()?;
        pool.install(|| run(&case, Fused))
    });
    for (one, three) in one?.iter().zip(&three?) {
        assert_same(one, three);
    }
    Ok(())
}
