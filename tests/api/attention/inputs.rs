//! Layouts, empty and oversized inputs, and bad ones.

use super::*;

on_each_device!(
    a_view_equals_its_copy,
    any_axis_may_be_empty,
    heads_of_size_zero_weigh_their_keys_alike,
    bad_inputs_are_refused,
);

fn a_view_equals_its_copy(device: &Device) -> Result<()> {
    type View = fn(&Tensor) -> candle_core::Result<Tensor>;
    let views: [(&[usize], View); 6] = [
        (&[2, 9, 2, 32], |x| x.transpose(1, 2)),
        (&[2, 2, 20, 32], |x| x.narrow(2, 5, 9)),
        (&[2, 2, 32, 9], |x| x.t()),
        (&[2, 2, 9, 35], |x| x.narrow(3, 0, 32)),
        (&[1153], |x| x.narrow(0, 1, 1152)?.reshape((2, 2, 9, 32))),
        (&[2, 9, 32], |x| x.broadcast_left(2)),
    ];
    let rng = &mut StdRng::seed_from_u64(0);
    for (shape, view) in views {
        let x = Var::from_tensor(&uniform(rng, shape, BF16, device)?)?;
        let mask = uniform(rng, &[12, 9], F32, device)?.narrow(0, 3, 9)?;
        for backend in [Math, Fused] {
            let outcome = |input: Tensor, mask: Tensor| -> Result<_> {
                let options = AttentionOptions::new().mask(&mask).backend(backend);
                let output = attention(&input, &input, &input, &options)?;
                let grad = output.sqr()?.backward()?.remove(&x).unwrap();
                Ok([output, grad])
            };
            for mask in [mask.clone(), mask.t()?] {
                let copied = outcome(view(&x)?.force_contiguous()?, mask.force_contiguous()?)?;
                for (got, expected) in outcome(view(&x)?, mask)?.iter().zip(&copied) {
                    assert_same(got, expected);
                }
            }
        }
    }
    Ok(())
}

fn any_axis_may_be_empty(device: &Device) -> Result<()> {
    let _scope = accel::set_device(device)?;
    let ones = |shape: &[usize]| Var::from_tensor(&accel::ones(shape, F32).unwrap());
    for [batch, heads, kv_heads, queries, keys, size, value_size] in [
        [0, 2, 1, 2, 3, 8, 8],
        [1, 0, 1, 2, 3, 8, 8],
        [1, 0, 0, 2, 3, 8, 8],
        [1, 2, 1, 0, 3, 8, 8],
        [1, 2, 1, 2, 0, 8, 8],
        [1, 2, 1, 2, 3, 0, 0],
        [1, 2, 1, 2, 3, 8, 0],
    ] {
        let q = ones(&[batch, heads, queries, size])?;
        let k = ones(&[batch, kv_heads, keys, size])?;
        let v = ones(&[batch, kv_heads, keys, value_size])?;
        let mask = ones(&[queries, keys])?;
        for &backend in AttentionBackend::ALL {
            let options = AttentionOptions::new()
                .causal(true)
                .mask(&mask)
                .backend(backend);
            let output = attention(&q, &k, &v, &options)?;
            assert_same(
                &output,
                &accel::zeros((batch, heads, queries, value_size), F32)?,
            );
            // On a GPU, candle cannot start a backward pass from an empty tensor.
            let grads = accel::nn::loss::mse(&output, &output.detach())?.backward()?;
            for input in [&q, &k, &v, &mask] {
                assert_same(
                    grads.get(input).unwrap(),
                    &accel::zeros(input.shape(), F32)?,
                );
            }
        }
    }
    Ok(())
}

fn heads_of_size_zero_weigh_their_keys_alike(device: &Device) -> Result<()> {
    let _scope = accel::set_device(device)?;
    let mut case = case([1, 2, 1, 3, 4, 8], F32, device)?;
    (case.causal, case.q) = (true, case.q.zeros_like()?);
    let expected = case.reference()?;
    (case.q, case.k) = (
        accel::zeros((1, 2, 3, 0), F32)?,
        accel::zeros((1, 1, 4, 0), F32)?,
    );
    for &backend in AttentionBackend::ALL {
        let [output, q, k, v] = run(&case, backend)?;
        assert_close(&output, &expected[0], 1e-5);
        assert_close(&v, &expected[3], 1e-5);
        assert_eq!([q.dims(), k.dims()], [case.q.dims(), case.k.dims()]);
    }
    Ok(())
}

fn bad_inputs_are_refused(device: &Device) -> Result<()> {
    let of = |shape: &[usize], dtype| Tensor::zeros((), dtype, device)?.broadcast_as(shape);
    let (x, plain) = (of(&[1, 4, 3, 32], F32)?, AttentionOptions::new());
    for (shape, dtype, words) in [
        (&[4, 3, 32][..], F32, "axes"),
        (&[1, 4, 3, 32], F16, "dtype"),
        (&[2, 4, 3, 32], F32, "batch"),
        (&[1, 4, 3, 64], F32, "head size"),
        (&[1, 3, 3, 32], F32, "multiple"),
        (&[1, 0, 3, 32], F32, "multiple"),
        (&[1, 4, 1 << 30, 32], F32, "2^29"),
    ] {
        let k = of(shape, dtype)?;
        assert_fails(
            attention(&x, &k, &k, &plain),
            &[words, &format!("{shape:?}")],
        );
    }
    assert_fails(
        attention(&x, &x, &x.narrow(2, 0, 2)?, &plain),
        &["length of k"],
    );
    for (options, words) in [
        (plain.clone().scale(f64::NAN), "scale"),
        (plain.clone().mask(&of(&[3, 2], F32)?), "broadcast"),
        (plain.clone().mask(&of(&[1, 1, 1, 1, 1], F32)?), "broadcast"),
        (plain.clone().mask(&of(&[3, 3], DType::I16)?), "I16"),
    ] {
        assert_fails(attention(&x, &x, &x, &options), &[words]);
    }
    let integers = of(&[1, 4, 3, 32], DType::U32)?;
    assert_fails(attention(&integers, &integers, &integers, &plain), &["U32"]);
    if device.is_cuda() {
        assert_fails(
            attention(&x, &x.to_device(&Device::Cpu)?, &x, &plain),
            &["cpu", "cuda:0"],
        );
        let long = of(&[1, 1, 1 << 16, 32], F32)?;
        assert_fails(
            attention(&long, &long, &long, &plain.backend(Math)),
            &["2^31"],
        );
    }
    Ok(())
}

/// The scores would take 128 GiB. A window keeps the work small, and changes nothing else.
#[test]
fn a_long_sequence_with_heads_of_80_runs_fused() -> Result<()> {
    let x = Tensor::ones(80, BF16, &Device::Cpu)?.broadcast_as((1, 8, 65536, 80))?;
    let output = attention(
        &x,
        &x,
        &x,
        &AttentionOptions::new().causal(true).sliding_window(2),
    )?;
    assert_same(&output.narrow(2, 65530, 6)?, &x.narrow(2, 0, 6)?);
    Ok(())
}

#[test]
fn what_cannot_fit_is_out_of_memory() -> Result<()> {
    // No address space holds 2^48 floats.
    const LENGTH: usize = 1 << 24;
    let of = |size| Tensor::ones(size, F32, &Device::Cpu)?.broadcast_as((1, 1, LENGTH, size));
    let flags = Tensor::ones(LENGTH, DType::U8, &Device::Cpu)?;
    let plain = AttentionOptions::new();
    for (x, options) in [
        (of(20)?, plain.clone().causal(true)),
        (of(80)?, plain.clone().backend(Math)),
        (
            of(80)?,
            plain
                .visible_where(&flags)
                .hidden_where(&flags.unsqueeze(1)?),
        ),
    ] {
        let error = accel::Error::from(attention(&x, &x, &x, &options).unwrap_err());
        assert!(matches!(error, accel::Error::OutOfMemory { .. }), "{error}");
    }
    Ok(())
}
