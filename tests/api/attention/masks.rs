//! Mask tensors: how they read, combine and learn.

use super::*;

on_each_device!(
    a_query_that_sees_nothing_gives_zeros,
    a_learned_mask_gets_its_gradient,
    an_integer_mask_must_say_which_way_it_reads,
    masks_of_all_three_kinds_combine,
    masks_with_clear_and_hidden_tiles_match_the_reference,
);

fn a_query_that_sees_nothing_gives_zeros(device: &Device) -> Result<()> {
    for dtype in [F32, BF16] {
        // The first 140 queries come before the first key, and the mask blinds the next.
        let mut case = case([1, 1, 1, 143, 3, 32], dtype, device)?;
        let bias = (0..143).map(|query| if query == 140 { f32::NEG_INFINITY } else { 0.0 });
        case.mask = Some(Tensor::from_iter(bias, device)?.unsqueeze(1)?);
        case.causal = true;
        check_both(&case)?;
        for backend in [Math, Fused] {
            for tensor in &run(&case, backend)?[..2] {
                assert!(values(tensor)[..141 * 32].iter().all(|&value| value == 0.0));
            }
        }
    }
    Ok(())
}

fn a_learned_mask_gets_its_gradient(device: &Device) -> Result<()> {
    let mut case = case([1, 2, 2, 3, 4, 32], F32, device)?;
    let mask = Var::zeros(4, F32, device)?;
    case.mask = Some(mask.as_tensor().clone());
    assert_fails(
        run(&case, Fused),
        &["gradient for the mask", "math would work"],
    );
    let output = attention(&case.q, &case.k, &case.v, &case.options())?;
    let grad = values((output * &case.grad)?.backward()?.get(&mask).unwrap());

    let mut loss_with = |bias: f64| -> Result<f64> {
        case.mask = Some(Tensor::new(&[0.0, bias, 0.0, 0.0], device)?);
        let output = values(&case.reference()?[0]);
        Ok(output
            .iter()
            .zip(values(&case.grad))
            .map(|(a, b)| a * b)
            .sum())
    };
    let slope = (loss_with(1e-5)? - loss_with(-1e-5)?) / 2e-5;
    assert!((grad[1] - slope).abs() < 1e-4, "{grad:?} against {slope}");
    Ok(())
}

fn an_integer_mask_must_say_which_way_it_reads(device: &Device) -> Result<()> {
    let Case { q, k, v, .. } = case([1, 2, 1, 12, 12, 8], F32, device)?;
    // As a stock model builds it.
    let future = matrix([12, 12], device, |query, key| (key > query).into())?;
    for &backend in AttentionBackend::ALL {
        let options = || AttentionOptions::new().backend(backend);
        let attend = |options| attention(&q, &k, &v, &options);
        let causal = attend(options().causal(true))?;
        for dtype in [DType::U8, DType::U32, DType::I64] {
            let [future, past] =
                [future.clone(), (1.0 - &future)?].map(|x| x.to_dtype(dtype).unwrap());
            assert_close(&attend(options().hidden_where(&future))?, &causal, 1e-6);
            assert_close(&attend(options().visible_where(&past))?, &causal, 1e-6);
            assert_fails(
                attend(options().mask(&future)),
                &["visible_where", "hidden_where"],
            );
        }
        assert_fails(
            attend(options().visible_where(&future)),
            &["visible_where", "F32"],
        );
        assert_fails(
            attend(options().hidden_where(&future)),
            &["hidden_where", "F32"],
        );
    }
    Ok(())
}

fn masks_of_all_three_kinds_combine(device: &Device) -> Result<()> {
    let rng = &mut StdRng::seed_from_u64(0);
    let mut case = case([2, 3, 1, 10, 11, 8], F32, device)?;
    let added = uniform(rng, &[3, 1, 11], F32, device)?;
    let visible = uniform(rng, &[2, 1, 1, 11], F32, device)?.gt(-1.0)?;
    let hidden = uniform(rng, &[10, 11], F32, device)?.gt(1.0)?;
    let seen = visible.broadcast_gt(&hidden)?.to_dtype(F32)?;
    case.mask = Some(seen.log()?.broadcast_add(&added)?);
    let options = AttentionOptions::new()
        .hidden_where(&hidden)
        .mask(&added)
        .visible_where(&visible);
    for &backend in AttentionBackend::ALL {
        let output = attention(&case.q, &case.k, &case.v, &options.clone().backend(backend))?;
        assert_close(&output, &case.reference()?[0], 1e-5);
    }
    Ok(())
}

/// A GPU skips the tiles that a mask hides, and does not read it where it is zero.
fn masks_with_clear_and_hidden_tiles_match_the_reference(device: &Device) -> Result<()> {
    let seen = |is_seen: bool| if is_seen { 0.0 } else { f32::NEG_INFINITY };
    let documents = matrix([260, 521], device, |query, key| match (query < 128, key) {
        (true, _) => seen(key < 300),
        (false, 515) => 1.5,
        (false, _) => seen(!(128..256).contains(&key)),
    })?;
    let padding = matrix([2, 521], device, |head, key| {
        seen(key >= 140 * head && key < 450)
    })?;
    let blind = matrix([260, 1], device, |query, _| seen(query >= 130))?;
    for (mask, heads, dtype, size) in [
        (&documents, 1, BF16, 64),
        (&documents, 1, F32, 8),
        (&padding.unsqueeze(1)?, 2, F16, 72),
        (&blind, 1, BF16, 40),
    ] {
        let case = case([1, heads, 1, 260, 521, size], dtype, device)?;
        check(
            &Case {
                mask: Some(mask.clone()),
                ..case
            },
            Fused,
        )?;
    }
    Ok(())
}
