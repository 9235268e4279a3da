//! The limits of each dtype, and what is not finite.

use std::ops::Range;

use super::*;

on_each_device!(
    a_row_of_huge_finite_biases_stays_uniform,
    large_scores_do_not_overflow,
    nan_reaches_only_its_own_row,
    huge_biases_keep_their_order,
    huge_values_give_their_mean,
    huge_scores_give_right_gradients,
    what_is_hidden_may_hold_anything,
);

/// Models often mask with a large finite number, and padding then fills whole rows with it.
fn a_row_of_huge_finite_biases_stays_uniform(device: &Device) -> Result<()> {
    for bias in [-1e20, f32::MIN] {
        let mut case = case([1, 1, 1, 2, 40, 32], F32, device)?;
        case.mask = Some(Tensor::new(&[[bias], [0.0]], device)?);
        check_both(&case)?;
    }
    Ok(())
}

fn large_scores_do_not_overflow(device: &Device) -> Result<()> {
    // Each dot product with itself is beyond F16, and leaves all other keys a weight of zero.
    let x = (case([1, 1, 1, 70, 70, 32], F16, device)?.k.sign()? * 100.0)?;
    for backend in [Math, Fused] {
        assert_same(
            &attention(&x, &x, &x, &AttentionOptions::new().backend(backend))?,
            &x,
        );
    }
    Ok(())
}

fn nan_reaches_only_its_own_row(device: &Device) -> Result<()> {
    let mut case = case([1, 1, 1, 3, 5, 32], F32, device)?;
    case.q = case
        .q
        .broadcast_mul(&Tensor::new(&[[1.0], [f32::NAN], [1.0]], device)?)?;
    for backend in [Math, Fused] {
        for (index, value) in values(&run(&case, backend)?[0]).into_iter().enumerate() {
            assert_eq!(
                value.is_nan(),
                index / 32 == 1,
                "{backend}: element {index}"
            );
        }
    }
    Ok(())
}

fn huge_biases_keep_their_order(device: &Device) -> Result<()> {
    for (dtype, queries) in [(F32, 3), (F32, 20), (BF16, 3), (BF16, 20)] {
        let mut case = case([1, 1, 1, queries, 300, 32], dtype, device)?;
        case.mask = Some(matrix([queries, 300], device, |query, key| {
            match (query % 2, key) {
                (0, 7) => 2.5e38,
                (0, 200) => 3e38,
                (0, _) => 0.0,
                (_, 100) => -3e38,
                _ => f32::MIN,
            }
        })?);
        check_both(&case)?;
    }
    // An F64 mask may hold more than the scores can.
    let x = Tensor::arange(0f32, 16.0, device)?.reshape((1, 1, 2, 8))?;
    let mask = Tensor::new(&[[0f64, 1e39], [1e300, f64::NEG_INFINITY]], device)?;
    let y = attention(&x, &x, &x, &AttentionOptions::new().mask(&mask))?;
    assert_eq!(
        y.flatten_all()?.to_vec1::<f32>()?,
        Vec::from_iter((8..16).chain(0..8).map(|at| at as f32))
    );
    Ok(())
}

fn huge_values_give_their_mean(device: &Device) -> Result<()> {
    let both = AttentionBackend::ALL;
    for (dtype, value, backends) in [
        (F32, 1e38, both),
        (BF16, 1e38, both),
        (F32, f32::MAX, &[Fused][..]),
        (BF16, half::bf16::MIN.to_f32(), both),
        (F16, 65504.0, both),
    ] {
        for (queries, keys) in [(2, 300), (40, 300), (200, 3)] {
            let Case { q, k, v, .. } = case([1, 1, 1, queries, keys, 64], dtype, device)?;
            let [v, expected] = [&v, &q].map(|x| overwritten(x, value, |_, _| true).unwrap());
            for &backend in backends {
                println!("{backend}: {value} in {dtype:?}, {queries} queries");
                let output = attention(&q, &k, &v, &AttentionOptions::new().backend(backend))?;
                let share = if dtype == F32 { 1e-5 } else { 8e-3 };
                assert_close(&output, &expected, share * f64::from(value.abs()));
            }
        }
    }
    Ok(())
}

/// Each query sees only its own key, if the backward pass finds the very scores of the forward one.
fn huge_scores_give_right_gradients(device: &Device) -> Result<()> {
    let mut case = case([1, 1, 1, 270, 270, 56], BF16, device)?;
    case.k = (case.k.sign()? * 1.1e6)?;
    case.q = case.k.clone();
    let [output, _, _, grad_v] = run(&case, Fused)?;
    assert_same(&output, &case.v);
    assert_same(&grad_v, &case.grad);
    Ok(())
}

fn what_is_hidden_may_hold_anything(device: &Device) -> Result<()> {
    const BAD: usize = 101;
    let of = |queries, dtype, size| case([1, 2, 1, queries, 150, size], dtype, device);
    let padding = matrix([1, 150], device, |_, key| (key != BAD).into())?.gt(0.0)?;
    let late = matrix([40, 150], device, |query, key| {
        if key == BAD && query < 9 {
            f32::NEG_INFINITY
        } else {
            0.5
        }
    })?;
    let causal = |window, case| Case {
        causal: true,
        window,
        ..case
    };
    let masked = |mask: &Tensor, case| Case {
        mask: Some(mask.clone()),
        ..case
    };
    // With some queries that cannot see the bad position, and some keys that only such queries see.
    let cases: [(Case, Range<usize>, Range<usize>); 7] = [
        (causal(None, of(70, BF16, 64)?), 0..21, 0..0),
        (causal(Some(10), of(70, F32, 32)?), 31..70, 111..150),
        (
            Case {
                cap: Some(3.0),
                ..causal(Some(10), of(70, F16, 32)?)
            },
            0..21,
            0..92,
        ),
        (causal(Some(44), of(8, F32, 32)?), 3..8, 145..150),
        (masked(&padding, of(40, F16, 32)?), 0..40, 0..150),
        (masked(&padding, of(2, BF16, 32)?), 0..2, 0..150),
        (masked(&late, of(40, F32, 32)?), 0..9, 0..0),
    ];
    for (clean, queries, keys) in cases {
        for &backend in AttentionBackend::ALL {
            let outcome = |case: &Case| -> Result<_> {
                let untracked =
                    attention(&case.q, &case.k, &case.v, &case.options().backend(backend))?;
                let [output, q, k, v] = run(case, backend)?;
                Ok([untracked, output, q, k, v])
            };
            let expected = outcome(&clean)?;
            let spoiled =
                |x, value| overwritten(x, value, |key, channel| key == BAD && channel == 5);
            for case in [
                Case {
                    k: spoiled(&clean.k, f32::NAN)?,
                    ..clean.clone()
                },
                Case {
                    v: spoiled(&clean.v, f32::NAN)?,
                    ..clean.clone()
                },
                Case {
                    k: spoiled(&clean.k, f32::INFINITY)?,
                    v: spoiled(&clean.v, f32::NEG_INFINITY)?,
                    ..clean.clone()
                },
            ] {
                println!("{backend}: {case:?}");
                let got = outcome(&case)?;
                for (index, (got, expected)) in got.iter().zip(&expected).enumerate() {
                    let rows = if index < 3 { &queries } else { &keys };
                    let [got, expected] =
                        [got, expected].map(|x| x.narrow(2, rows.start, rows.len()).unwrap());
                    assert_same(&got, &expected);
                }
                // A query that does see it must not hide that, unless an infinite key gives it no weight.
                let seeing = if queries.start > 0 {
                    queries.start - 1
                } else {
                    queries.end
                };
                if seeing < case.q.dim(2)? && !values(&case.k).contains(&f64::INFINITY) {
                    for output in &got[..2] {
                        assert!(values(&output.narrow(2, seeing, 1)?)[5].is_nan());
                    }
                }
            }
        }
    }
    Ok(())
}
