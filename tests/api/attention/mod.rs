//! Attention against a reference in F64, and the choice of its backend.

mod reference;

use candle_accelerator as accel;
use candle_accelerator::nn::AttentionBackend::{self, Fused, Math};
use candle_accelerator::nn::{AttentionOptions, attention, select_attention};
use candle_core::DType::{self, BF16, F16, F32, F64};
use candle_core::{Device, Tensor, Var};
use rand::prelude::*;

use crate::support::{Process, Result, assert_close, assert_fails, assert_same, sim, values};
use reference::Case;

on_each_device!(
    every_dtype_and_head_size_matches_the_reference,
    random_problems_match_the_reference,
    math_takes_any_float_and_size,
    a_query_that_sees_nothing_gives_zeros,
    a_row_of_huge_finite_biases_stays_uniform,
    large_scores_do_not_overflow,
    nan_reaches_only_its_own_row,
    a_view_equals_its_copy,
    a_learned_mask_gets_its_gradient,
    empty_inputs_give_zeros,
    bad_inputs_are_refused,
);

fn uniform(rng: &mut StdRng, shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    let values = (0..shape.iter().product()).map(|_| rng.random_range(-2f32..2.0));
    let host = Tensor::from_iter(values, &Device::Cpu)?.to_dtype(dtype)?;
    Ok(host.reshape(shape)?.to_device(device)?)
}

/// `sizes` are the batch, heads, key heads, queries, keys and head size.
fn case(sizes: [usize; 6], dtype: DType, device: &Device) -> Result<Case> {
    let [batch, heads, kv_heads, queries, keys, size] = sizes;
    let rng = &mut StdRng::seed_from_u64(sizes.iter().sum::<usize>() as u64);
    Ok(Case {
        q: uniform(rng, &[batch, heads, queries, size], dtype, device)?,
        k: uniform(rng, &[batch, kv_heads, keys, size], dtype, device)?,
        v: uniform(rng, &[batch, kv_heads, keys, size], dtype, device)?,
        grad: uniform(rng, &[batch, heads, queries, size], dtype, device)?,
        scale: None,
        causal: false,
        mask: None,
    })
}

/// The output, then the gradients of the queries, keys and values.
fn run(case: &Case, backend: AttentionBackend) -> Result<[Tensor; 4]> {
    let [q, k, v] = [&case.q, &case.k, &case.v].map(|x| Var::from_tensor(x).unwrap());
    let output = attention(&q, &k, &v, &case.options().backend(backend))?;
    let grads = (&output * &case.grad)?.backward()?;
    let [q, k, v] = [q, k, v].map(|x| grads.get(&x).unwrap().clone());
    Ok([output, q, k, v])
}

/// Holds `backend` to the tolerances of docs/attention.md, with and without gradients.
fn check(case: &Case, backend: AttentionBackend) -> Result<()> {
    let tolerance = match case.q.dtype() {
        F64 => 1e-12,
        F32 => 1e-5,
        F16 => 2e-3,
        _ => 1.6e-2,
    };
    println!("{backend}: {case:?}");
    let expected = case.reference()?;
    let untracked = attention(&case.q, &case.k, &case.v, &case.options().backend(backend))?;
    let tracked = run(case, backend)?;
    for (got, expected) in tracked
        .iter()
        .chain([&untracked])
        .zip(expected.iter().cycle())
    {
        assert_eq!(got.dtype(), case.q.dtype());
        let largest = values(expected)
            .into_iter()
            .map(f64::abs)
            .fold(1.0, f64::max);
        assert_close(got, expected, tolerance * largest);
    }
    Ok(())
}

fn check_both(case: &Case) -> Result<()> {
    check(case, Math)?;
    check(case, Fused)
}

fn every_dtype_and_head_size_matches_the_reference(device: &Device) -> Result<()> {
    for dtype in [F32, F16, BF16] {
        for size in [32, 64, 128] {
            // Several blocks and tiles, the last of each short.
            let mut case = case([1, 1, 1, 131, 150, size], dtype, device)?;
            case.causal = true;
            check(&case, Fused)?;
        }
    }
    Ok(())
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

fn empty_inputs_give_zeros(device: &Device) -> Result<()> {
    let _scope = accel::set_device(device)?;
    for [batch, queries, keys] in [[0, 2, 2], [1, 0, 2], [1, 2, 0]] {
        let q = accel::ones((batch, 2, queries, 32), F32)?;
        let k = accel::ones((batch, 1, keys, 32), F32)?;
        for backend in [Math, Fused] {
            let output = attention(&q, &k, &k, &AttentionOptions::new().backend(backend))?;
            assert_same(&output, &accel::zeros(q.shape(), F32)?);
        }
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

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn selecting_opens_no_context() {
    Process::simulated().run(|| {
        assert_eq!(select_attention(None, 128, F16, "cuda")?.backend, Fused);
        assert_eq!(sim::count("contexts_created"), 0);
        Ok(())
    });
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn fused_is_one_launch_and_never_waits() {
    Process::simulated().run(|| {
        let x = Tensor::zeros((1, 9, 2, 32), BF16, &accel::device(0)?)?.transpose(1, 2)?;
        let once = || Ok(attention(&x, &x, &x, &AttentionOptions::new().causal(true)).map(drop)?);
        assert_eq!(
            sim::counted(["kernel_launches", "host_synchronisations"], once),
            [1, 0]
        );
        Ok(())
    });
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn a_failing_driver_call_is_an_error_and_leaks_nothing() {
    Process::simulated().may_complain().run(|| {
        let device = accel::device(0)?;
        // The odd offset forces a copy, and the head size a large shared memory.
        let x = Tensor::ones(2049, F32, &device)?
            .narrow(0, 1, 2048)?
            .reshape((1, 1, 16, 128))?;
        let once = || attention(&x, &x, &x, &AttentionOptions::new());
        let before = accel::cuda::memory_stats(0)?.allocated;
        for call in [
            "cuMemAllocAsync",
            "cuDeviceGetAttribute",
            "cuFuncSetAttribute",
            "cuLaunchKernel",
        ] {
            sim::fail(&format!("{call}:1"));
            assert!(once().is_err(), "{call}");
            sim::fail("");
            assert_same(&once()?, &x);
        }
        device.synchronize()?;
        assert_eq!(accel::cuda::memory_stats(0)?.allocated, before);
        Ok(())
    });
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn fused_memory_grows_linearly() {
    Process::with_gpus(1).run(|| {
        let device = accel::device(0)?;
        let peak = |length: usize| -> Result<usize> {
            let mut case = case([1, 1, 1, length, length, 32], F32, &device)?;
            case.causal = true;
            case.mask = Some(Tensor::ones(length, DType::U8, &device)?.broadcast_left(length)?);
            device.synchronize()?;
            accel::cuda::reset_peak_memory_stats(0)?;
            run(&case, Fused)?;
            Ok(accel::cuda::memory_stats(0)?.peak_allocated)
        };
        let (short, long) = (peak(50)?, peak(500)?);
        assert!(long <= 11 * short, "{short} bytes grew to {long}");
        Ok(())
    });
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn inputs_of_another_handle_do_not_race() {
    Process::with_gpus(1).run(|| {
        let mut case = case([1, 1, 1, 5, 5, 32], F32, &accel::device(0)?)?;
        let stock = Device::new_cuda(0)?;
        let rng = &mut StdRng::seed_from_u64(0);
        case.k = uniform(rng, case.k.dims(), F32, &stock)?.sin()?;
        case.mask = Some(uniform(rng, &[5, 5], F32, &stock)?.gt(0.0)?);
        check_both(&case)
    });
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn a_graph_replays_both_passes() {
    Process::with_gpus(1).run(|| {
        let device = accel::device(0)?;
        let rng = &mut StdRng::seed_from_u64(0);
        let x = Var::zeros((1, 2, 6, 32), F32, &device)?;
        let mask = uniform(rng, &[6], F32, &device)?.gt(-1.0)?;
        for &backend in AttentionBackend::ALL {
            let options = AttentionOptions::new()
                .causal(true)
                .mask(&mask)
                .backend(backend);
            let step = |(): &mut (), _: &[Tensor]| {
                let output = attention(&x, &x, &x, &options)?;
                Ok(vec![output.backward()?.remove(&x).unwrap(), output])
            };
            // SAFETY: this test is alone on its GPU, and what the step uses outlives the graph.
            let mut graph = unsafe { accel::Graph::capture(&device, (), step) }?;
            for _ in 0..4 {
                x.set(&uniform(rng, x.dims(), F32, &device)?)?;
                for (got, expected) in graph.run(&[])?.iter().zip(step(&mut (), &[])?) {
                    assert_same(got, &expected);
                }
            }
            assert!(graph.is_captured());
        }
        Ok(())
    });
}
