//! Convolutions, pooling and BatchNorm: PyTorch's results, what candle gets wrong, and bad input.

use candle_accelerator::nn::{self, Activation, Conv1d, Conv2d, Conv2dConfig, VarMap, ops};
use candle_accelerator::random::Generator;
use candle_accelerator::{self as accel, Precision, cuda};
use candle_core::{DType, Device, Module, ModuleT, Tensor, Var};

use crate::support::*;

on_each_device!(
    values_and_gradients_are_pytorchs,
    conv1d_has_the_weights_true_gradient,
    a_skip_connection_keeps_its_gradient,
    nan_is_the_largest,
    windows_that_leave_pixels_over_have_their_gradients,
    autocast_rounds_a_convolution_to_bf16,
    a_convolution_absorbs_a_batch_norm,
);

fn noise(seed: u64, dims: &[usize], device: &Device) -> Result<Var> {
    Ok(Var::from_tensor(&Generator::new(seed).randn(
        dims,
        DType::F32,
        device,
    )?)?)
}

fn values_and_gradients_are_pytorchs(device: &Device) -> Result<()> {
    let expected = reference("small_nets");
    let x = Var::from_tensor(&expected["x"].to_device(device)?)?;
    let norm = nn::batch_norm(2, 1e-5, nn::var_builder(&VarMap::new(), DType::F32, device))?;
    for (name, y) in [
        ("max", ops::max_pool2d(&x, (3, 2), (2, 1), (1, 0))?),
        ("avg", ops::avg_pool2d(&x, (3, 4), (2, 3), (1, 2))?),
        ("nearest", ops::upsample_nearest2d(&x, 5, 46)?),
        ("bilinear", ops::upsample_bilinear2d(&x, 16, 9, false)?),
        ("aligned", ops::upsample_bilinear2d(&x, 16, 9, true)?),
        (
            "batch_norm",
            norm.forward_train(&x)?.apply(&Activation::Relu)?,
        ),
    ] {
        assert_close(&y, &expected[name], 1e-5);
        assert_close(
            (y.sqr()? * 0.5)?.backward()?.get(&x).unwrap(),
            &expected[&format!("{name}.grad")],
            2e-5,
        );
    }
    assert_close(norm.running_mean(), &expected["running_mean"], 1e-6);
    assert_close(norm.running_var(), &expected["running_var"], 1e-6);
    Ok(())
}

fn conv1d_has_the_weights_true_gradient(device: &Device) -> Result<()> {
    let (x, weight) = (
        Tensor::new(&[[[1f32]], [[0.]]], device)?,
        Var::ones((2, 1, 1), DType::F32, device)?,
    );
    let y = Conv1d::new(weight.as_tensor().clone(), None, Default::default()).forward(&x)?;
    let gradients = (y * Tensor::new(&[[[1f32], [2.]], [[3.], [4.]]], device)?)?.backward()?;
    assert_eq!(values(gradients.get(&weight).unwrap()), [1.0, 2.0]);
    Ok(())
}

fn a_skip_connection_keeps_its_gradient(device: &Device) -> Result<()> {
    let x = Var::ones((1, 1, 2, 2), DType::F32, device)?;
    let loss = (ops::upsample_nearest2d(&x, 4, 4)?.sum_all()? + x.sum_all()?)?;
    assert_eq!(values(loss.backward()?.get(&x).unwrap()), [5.0; 4]);
    Ok(())
}

fn nan_is_the_largest(device: &Device) -> Result<()> {
    let x = Tensor::new(
        &[[[[
            1.,
            f32::NAN,
            2.,
            f32::NEG_INFINITY,
            f32::NEG_INFINITY,
            f32::NEG_INFINITY,
        ]]]],
        device,
    )?;
    for dtype in [DType::F32, DType::F64] {
        let largest = values(&ops::max_pool2d(&x.to_dtype(dtype)?, (1, 3), 3, 0)?);
        assert!(largest[0].is_nan() && largest[1] == f64::NEG_INFINITY);
    }
    Ok(())
}

fn autocast_rounds_a_convolution_to_bf16(device: &Device) -> Result<()> {
    let rounded = |x: &Tensor| x.to_dtype(DType::BF16)?.to_dtype(DType::F32);
    for groups in [1, 3] {
        let (x, weight) = (
            noise(0, &[2, 9, 5, 6], device)?,
            noise(1, &[9, 9 / groups, 3, 3], device)?,
        );
        let convolve = |x: &Tensor, weight: Tensor| {
            Conv2d::new(
                weight,
                None,
                Conv2dConfig {
                    groups,
                    ..Default::default()
                },
            )
            .forward(x)
        };
        let expected = convolve(&rounded(&x)?, rounded(&weight)?)?;
        for precision in [Precision::BF16, Precision::Fp8(nn::Fp8Recipe::Rowwise)] {
            let y = accel::autocast(precision, || convolve(&x, weight.as_tensor().clone()))?;
            assert_close(&y, &expected, 1e-4);
            let [got, expected] = [&y, &expected].map(|y| y.backward().unwrap());
            for input in [&x, &weight] {
                assert_close(got.get(input).unwrap(), expected.get(input).unwrap(), 0.13);
            }
        }
    }
    Ok(())
}

fn a_convolution_absorbs_a_batch_norm(device: &Device) -> Result<()> {
    let vb = nn::var_builder_with(Generator::new(0), &VarMap::new(), DType::F32, device);
    let (conv, norm) = (
        nn::conv2d(2, 3, 3, Default::default(), vb.pp("conv"))?,
        nn::batch_norm(3, 1e-5, vb)?,
    );
    let x = noise(0, &[2, 2, 5, 5], device)?;
    norm.forward_train(&x.apply(&conv)?)?;
    assert_close(
        &x.apply(&conv.absorb_bn(&norm)?)?,
        &norm.forward_t(&x.apply(&conv)?, false)?,
        1e-5,
    );
    Ok(())
}

#[test]
fn bad_input_names_its_cause() -> Result<()> {
    let ones = |dims: &[usize]| Tensor::ones(dims, DType::F32, &Device::Cpu).unwrap();
    let (x, plain) = (ones(&[2, 4, 5, 5]), Conv2dConfig::default());
    for (weight, bias, config, word) in [
        (&[3, 4, 3][..], 3, plain, "4 axes"),
        (&[3, 2, 3, 3], 3, plain, "2 channels"),
        (
            &[3, 2, 3, 3],
            3,
            Conv2dConfig { groups: 2, ..plain },
            "divide",
        ),
        (&[3, 4, 3, 3], 2, plain, "bias"),
        (&[3, 4, 0, 3], 3, plain, "side"),
        (
            &[3, 4, 3, 3],
            3,
            Conv2dConfig {
                dilation: 3,
                ..plain
            },
            "no output",
        ),
        (
            &[3, 4, 3, 3],
            3,
            Conv2dConfig { stride: 0, ..plain },
            "stride",
        ),
        (
            &[3, 4, 3, 3],
            3,
            Conv2dConfig {
                padding: usize::MAX,
                ..plain
            },
            "padding",
        ),
    ] {
        assert_fails(
            Conv2d::new(ones(weight), Some(ones(&[bias])), config).forward(&x),
            &["Conv2d", word],
        );
    }
    assert!(
        Conv2d::new(
            ones(&[3, 4, 3, 3]),
            None,
            Conv2dConfig {
                padding: 1 << 30,
                ..plain
            }
        )
        .forward(&x)
        .is_err()
    );
    let vb = nn::var_builder(&VarMap::new(), DType::F32, &Device::Cpu);
    assert_fails(
        nn::conv2d(4, 4, 3, Conv2dConfig { groups: 0, ..plain }, vb.clone()),
        &["groups"],
    );
    assert_fails(
        nn::conv2d(4, 6, 3, Conv2dConfig { groups: 3, ..plain }, vb.clone()),
        &["divide"],
    );
    assert_fails(
        nn::group_norm(0, 4, 1e-5, vb.clone()),
        &["GroupNorm", "0 groups"],
    );
    assert_fails(nn::batch_norm(4, -1.0, vb.clone()), &["eps"]);
    assert_fails(
        nn::batch_norm(4, 1e-5, vb)?.forward_t(&ones(&[2, 3]), false),
        &["[batch, 4, ...]"],
    );
    assert_fails(
        ops::max_pool2d(&x, 6, 1, 0),
        &["max_pool2d", "does not fit"],
    );
    assert_fails(ops::avg_pool2d(&x, 2, 0, 0), &["stride"]);
    assert_fails(ops::avg_pool2d(&x, 3, 1, 2), &["padding"]);
    assert_fails(ops::upsample_nearest2d(&x, 0, 2), &["side"]);
    assert_fails(
        ops::upsample_bilinear2d(&ones(&[5, 5]), 2, 2, false),
        &["height"],
    );
    Ok(())
}

#[test]
fn scratch_does_not_grow_with_the_batch_on_the_cpu() -> Result<()> {
    let layer = Conv2d::new(
        noise(0, &[8, 8, 7, 7], &Device::Cpu)?.into_inner(),
        None,
        Conv2dConfig {
            padding: 3,
            ..Default::default()
        },
    );
    let alone = rayon::ThreadPoolBuilder::new().num_threads(1).build()?;
    let beyond_the_output = |batch| -> Result<usize> {
        let x = noise(1, &[batch, 8, 16, 16], &Device::Cpu)?;
        Ok(
            alone.install(|| allocations::during(|| drop(layer.forward(&x).unwrap())))
                - 4 * x.elem_count(),
        )
    };
    assert!(beyond_the_output(32)? <= beyond_the_output(2)?);
    Ok(())
}

#[needs(gpu)]
#[test]
fn a_gpu_copies_out_only_some_windows_at_a_time() {
    Process::with_gpus(1).run(|| {
        let run = |device: &Device| -> Result<[Tensor; 2]> {
            let (x, weight) = (
                noise(0, &[3, 1, 5000], device)?.detach(),
                noise(1, &[1, 1, 2048], device)?,
            );
            let y =
                Conv1d::new(weight.as_tensor().clone(), None, Default::default()).forward(&x)?;
            Ok([y.backward()?.remove(&weight).unwrap(), y])
        };
        let gpu = accel::device(0)?;
        for (got, expected) in run(&gpu)?.iter().zip(&run(&Device::Cpu)?) {
            assert_close(got, expected, 2e-3);
        }
        // All of them would take 69 MiB.
        assert!(cuda::memory_stats(&gpu)?.peak_allocated < 65 << 20);
        Ok(())
    });
}

fn windows_that_leave_pixels_over_have_their_gradients(device: &Device) -> Result<()> {
    let gradient = |[height, width]: [usize; 2],
                    op: &dyn Fn(&Tensor) -> candle_core::Result<Tensor>|
     -> Result<_> {
        let falling = Tensor::arange(0f32, (height * width) as f32, device)?.neg()?;
        let x = Var::from_tensor(&falling.reshape((1, 1, height, width))?)?;
        Ok(values(op(&x)?.backward()?.get(&x).unwrap()))
    };
    let is_corner = |at: usize| [at / 7, at % 7].iter().all(|side| [0, 2, 4].contains(side));
    let corners = Vec::from_iter((0..49).map(|at| f64::from(is_corner(at))));
    assert_eq!(gradient([7, 7], &|x| ops::max_pool2d(x, 2, 2, 0))?, corners);
    assert_eq!(gradient([7, 7], &|x| ops::max_pool2d(x, 3, 2, 0))?, corners);
    assert_eq!(
        gradient([3, 3], &|x| ops::avg_pool2d(x, 2, 2, 0))?,
        [0.25, 0.25, 0.0, 0.25, 0.25, 0.0, 0.0, 0.0, 0.0]
    );
    let strided = Conv2dConfig {
        stride: 2,
        ..Default::default()
    };
    let conv = Conv2d::new(
        Tensor::ones((1, 1, 2, 2), DType::F32, device)?,
        None,
        strided,
    );
    assert_eq!(
        gradient([4, 5], &|x| conv.forward(x))?,
        [1.0, 1.0, 1.0, 1.0, 0.0].repeat(4)
    );
    Ok(())
}
