//! Inputs at which stock candle is wrong, and forms of input that candle-nn's layers take.

use candle_accelerator::nn::loss::{self, CrossEntropy};
use candle_accelerator::nn::{
    self, Activation, AttentionOptions, LayerNorm, Linear, ops, rotary_emb,
};
use candle_accelerator::random::Generator;
use candle_core::DType::{BF16, F16, F32, F64};
use candle_core::{Device, Module, Tensor, Var};

use crate::support::{Process, Result, assert_close, assert_fails, gpus, values};

pub fn drawn(seed: u64, dims: &[usize], device: &Device) -> Var {
    Var::from_tensor(&Generator::new(seed).randn(dims, F32, device).unwrap()).unwrap()
}

fn gradient(loss: &Tensor, of: &Tensor) -> Result<Tensor> {
    Ok(loss.backward()?.get(of).expect("a gradient").clone())
}

fn sixteen_bits_sum_in_f32(device: &Device) -> Result<()> {
    let targets = Tensor::new(&[0u32, 8191], device)?;
    for dtype in [BF16, F16] {
        let logits = Tensor::zeros((2, 8192), dtype, device)?;
        assert_close(
            &CrossEntropy::new().of(&logits, &targets)?,
            &Tensor::new(9.0109, &Device::Cpu)?,
            1e-4,
        );
        let loss = loss::cross_entropy(&logits, &targets)?;
        assert!(loss.dtype() == dtype && (values(&loss)[0] - 9.0109).abs() < 0.02);
    }
    let bias = Var::zeros(3, BF16, device)?;
    let layer = Linear::new(
        Tensor::ones((3, 2), BF16, device)?,
        Some(bias.as_tensor().clone()),
    );
    let ones = Tensor::ones((4096, 2), BF16, device)?;
    assert_eq!(
        values(&gradient(&layer.forward(&ones)?, &bias)?),
        [4096.0; 3]
    );
    assert_eq!(values(&loss::mse(&ones, &ones.zeros_like()?)?), [1.0]);
    Ok(())
}

fn ignored_targets_leave_the_mean(device: &Device) -> Result<()> {
    let logits = Var::zeros((4, 5), F32, device)?;
    for targets in [
        Tensor::new(&[1i64, -100, 4, -100], device)?,
        Tensor::new(&[1, u32::MAX, 4, u32::MAX], device)?,
    ] {
        assert!((values(&loss::cross_entropy(&logits, &targets)?)[0] - 5f64.ln()).abs() < 1e-6);
    }
    let (nothing, head) = (
        Tensor::new(&[-100i64; 4], device)?,
        Var::ones((3, 5), F32, device)?,
    );
    let all = CrossEntropy::new();
    for loss in [
        all.of(&logits, &nothing)?,
        all.of_linear(&logits, &head, &nothing)?,
    ] {
        assert!(values(&loss)[0].is_nan());
        assert_eq!(values(&gradient(&loss, &logits)?), [0.0; 20]);
    }
    Ok(())
}

fn extreme_values_give_the_right_result(device: &Device) -> Result<()> {
    let offset = Tensor::from_iter((0..32).map(|i| 3000.0 + (i % 4) as f32 / 8.0), device)?;
    let norm = LayerNorm::new(offset.ones_like()?, offset.zeros_like()?, 1e-5);
    assert!((values(&norm.forward(&offset)?)[0] + 1.3413).abs() < 1e-4);

    for dtype in [F32, F64] {
        let variable =
            |values: &[f32]| Var::from_tensor(&Tensor::new(values, device)?.to_dtype(dtype)?);
        let sure = variable(&[20.0])?;
        let loss = loss::binary_cross_entropy_with_logit(&sure, &sure.ones_like()?)?;
        assert!((values(&loss)[0] / 2.0611536e-9 - 1.0).abs() < 1e-5);
        let zero = variable(&[0.0])?;
        let loss = loss::binary_cross_entropy_with_logit(&zero, &zero.ones_like()?)?;
        assert_close(
            &gradient(&loss, &zero)?,
            &Tensor::new(&[-0.5], &Device::Cpu)?,
            1e-6,
        );
        assert_eq!(
            values(&gradient(&Activation::Relu.forward(&zero)?, &zero)?),
            [0.0]
        );

        let far = variable(&[-1e4, 1e4])?;
        use Activation::*;
        for layer in [Gelu, NewGelu, Silu, Mish, HardSwish, Relu] {
            let y = layer.forward(&far)?;
            assert_close(&y, &Tensor::new(&[0.0, 1e4], &Device::Cpu)?, 1e-3);
            assert_close(
                &gradient(&y, &far)?,
                &Tensor::new(&[0.0, 1.0], &Device::Cpu)?,
                1e-6,
            );
            assert!(
                values(&layer.forward(&*variable(&[f32::NAN])?)?)[0].is_nan(),
                "{layer:?}"
            );
        }
    }
    let masked = Var::new(&[[f32::NEG_INFINITY, 3e38, 3e38]], device)?;
    assert_eq!(values(&ops::softmax_last_dim(&masked)?), [0.0, 0.5, 0.5]);
    let loss = loss::cross_entropy(&masked, &Tensor::new(&[1u32], device)?)?;
    assert!((values(&loss)[0] - 2f64.ln()).abs() < 1e-6);
    assert_eq!(values(&gradient(&loss, &masked)?), [0.0, -0.5, 0.5]);
    Ok(())
}

fn a_frozen_weight_gets_no_gradient(device: &Device) -> Result<()> {
    let x = drawn(0, &[2, 64], device);
    let store = Linear::new(drawn(1, &[64, 64], device).detach(), None)
        .forward(&x)?
        .backward()?;
    let elements: usize = store
        .get_ids()
        .map(|&id| store.get_id(id).unwrap().elem_count())
        .sum();
    assert_eq!(elements, 128);
    Ok(())
}

fn an_empty_batch_gives_zero_gradients(device: &Device) -> Result<()> {
    let (weight, bias) = (drawn(0, &[16, 4], device), drawn(1, &[16], device));
    let layer = Linear::new(weight.as_tensor().clone(), Some(bias.as_tensor().clone()));
    let layers: [&dyn Module; 2] = [&layer, &nn::Fp8Linear::from(layer.clone())];
    for layer in layers {
        let logits = layer.forward(&Tensor::zeros((0, 4), F32, device)?)?;
        let loss =
            loss::cross_entropy(&logits, &Tensor::zeros(0, candle_core::DType::U32, device)?)?;
        assert_eq!(values(&gradient(&loss, &weight)?), [0.0; 64]);
        assert_eq!(values(&gradient(&loss, &bias)?), [0.0; 16]);
    }
    Ok(())
}

fn a_layer_may_have_no_inputs(device: &Device) -> Result<()> {
    for vb in [
        nn::var_builder(&nn::VarMap::new(), F32, device),
        nn::VarBuilder::from_varmap(&nn::VarMap::new(), F32, device),
    ] {
        let layer = nn::linear(0, 5, vb)?;
        assert_eq!(
            values(&layer.forward(&Tensor::zeros((2, 0), F32, device)?)?),
            [0.0; 10]
        );
    }
    Ok(())
}

/// Stacked weights, parameters that broadcast, and learnt angles have no kernel.
fn unusual_parameters_follow_candle_nn(device: &Device) -> Result<()> {
    let x = drawn(0, &[2, 3, 5, 4], device);
    let same = |ours: Tensor, stock: Tensor, leaves: &[&Tensor]| -> Result<()> {
        assert_close(&ours, &stock, 1e-5);
        for leaf in leaves.iter().chain([&x.as_tensor()]) {
            assert_close(
                &gradient(&ours.sqr()?, leaf)?,
                &gradient(&stock.sqr()?, leaf)?,
                1e-3,
            );
        }
        Ok(())
    };
    let [weight, bias, stack, gain] =
        [&[6, 4][..], &[5, 6], &[3, 6, 4], &[5, 4]].map(|dims| drawn(1, dims, device).into_inner());
    let stock = candle_nn::Linear::new(weight.clone(), Some(bias.clone()));
    same(
        Linear::from(stock.clone()).forward(&x)?,
        stock.forward(&x)?,
        &[&weight, &bias],
    )?;
    same(
        Linear::new(stack.clone(), None).forward(&x)?,
        x.broadcast_matmul(&stack.t()?)?,
        &[&stack],
    )?;
    let stock = candle_nn::LayerNorm::new_no_bias(gain.clone(), 1e-5);
    same(
        LayerNorm::new_no_bias(gain.clone(), 1e-5).forward(&x)?,
        stock.forward(&x)?,
        &[&gain],
    )?;
    let angles = drawn(2, &[5, 2], device);
    let (cos, sin) = (angles.cos()?, angles.sin()?);
    same(
        rotary_emb::rope(&x, &cos, &sin)?,
        candle_nn::rotary_emb::rope_slow(&x, &cos, &sin)?,
        &[&angles],
    )
}

fn sdpa_is_attention(device: &Device) -> Result<()> {
    let ([q, k, v], mask) = (
        [0, 1, 2].map(|seed| drawn(seed, &[1, 2, 5, 8], device)),
        drawn(3, &[5, 5], device),
    );
    for (softcapping, cap) in [(1.0, None), (0.5, Some(0.5))] {
        let options = AttentionOptions::new()
            .causal(true)
            .scale(0.25)
            .softcap(cap)
            .mask(&mask.detach());
        let y = ops::sdpa(&q, &k, &v, Some(&mask), true, 0.25, softcapping)?;
        assert_close(&y, &nn::attention(&q, &k, &v, &options)?, 1e-5);
        assert!(y.sqr()?.backward()?.get(&mask).is_some());
    }
    Ok(())
}

fn bad_input_is_named(device: &Device) -> Result<()> {
    let ones = |dims: &[usize]| Tensor::ones(dims, F32, device).unwrap();
    let (x, heads, targets) = (
        ones(&[2, 4]),
        ones(&[1, 1, 3, 8]),
        Tensor::new(&[0u32, 1], device)?,
    );
    assert_fails(
        Linear::new(ones(&[3, 5]), None).forward(&x),
        &["Linear", "[2, 4]", "[3, 5]"],
    );
    assert_fails(
        ops::rms_norm(&x, &ones(&[5]), 0.0),
        &["RmsNorm", "[5]", "[2, 4]"],
    );
    assert_fails(
        ops::rms_norm(&x, &ones(&[4]).to_dtype(BF16)?, 0.0),
        &["F32", "BF16"],
    );
    assert_fails(ops::silu_mul(&x, &ones(&[4])), &["[2, 4]", "[4]"]);
    assert_fails(ops::swiglu(&ones(&[2, 3])), &["[2, 3]", "halved"]);
    assert_fails(ops::softmax(&x, 2), &["softmax"]);
    assert_fails(ops::softmax_last_dim(&ones(&[])), &["softmax"]);
    assert_fails(ops::silu(&targets), &["U32"]);
    assert_fails(rotary_emb::rope(&heads, &x, &x), &["rope", "[2, 4]"]);
    assert_fails(
        nn::Embedding::new(x.clone(), 4).forward(&x),
        &["indices", "F32"],
    );
    assert_fails(
        nn::Embedding::new(x.clone(), 5).forward(&targets),
        &["[2, 4]", "5"],
    );
    assert_fails(
        CrossEntropy::new().of(&ones(&[3, 4]), &targets),
        &["[3, 4]", "[2]"],
    );
    assert_fails(
        CrossEntropy::new().of(&x.narrow(1, 0, 0)?, &targets),
        &["one class"],
    );
    assert_fails(
        CrossEntropy::new().label_smoothing(1.5).of(&x, &targets),
        &["smoothing", "1.5"],
    );
    assert_fails(
        CrossEntropy::new().of_linear(&x, &ones(&[3, 5]), &targets),
        &["[2, 4]", "[3, 5]"],
    );
    let attend = |options| nn::attention(&heads, &heads, &heads, &options);
    assert_fails(
        attend(AttentionOptions::new().sliding_window(0)),
        &["window"],
    );
    assert_fails(
        attend(AttentionOptions::new().softcap(-1.0)),
        &["cap", "-1"],
    );
    let huge = ones(&[1]).broadcast_as((1 << 40, 1 << 40))?;
    assert_fails(ops::silu(&huge), &["too large"]);
    Ok(())
}

on_each_device!(
    sixteen_bits_sum_in_f32,
    ignored_targets_leave_the_mean,
    extreme_values_give_the_right_result,
    a_frozen_weight_gets_no_gradient,
    an_empty_batch_gives_zero_gradients,
    a_layer_may_have_no_inputs,
    unusual_parameters_follow_candle_nn,
    sdpa_is_attention,
    bad_input_is_named,
);

#[needs(gpu)]
#[test]
fn inputs_may_come_from_two_handles_but_not_two_devices() -> Result<()> {
    let [gpu] = gpus();
    let (x, weight) = (
        drawn(0, &[3, 8], &Device::Cpu).detach(),
        drawn(1, &[8, 8], &Device::Cpu).detach(),
    );
    let forward = |x: &Tensor, weight: &Tensor| {
        ops::rms_norm(
            &Linear::new(weight.clone(), None).forward(x)?,
            &weight.get_on_dim(1, 0)?,
            0.0,
        )
    };
    let foreign = weight.to_device(&Device::new_cuda(0)?)?;
    assert_close(
        &forward(&x.to_device(&gpu)?, &foreign)?,
        &forward(&x, &weight)?,
        1e-4,
    );
    assert_fails(forward(&x, &foreign), &["cpu", "cuda:0"]);
    Ok(())
}

#[test]
fn second_derivatives_flow_when_candle_is_asked_for_them() {
    Process::new()
        .env("CANDLE_GRAD_DO_NOT_DETACH", "1")
        .run(|| {
            let x = Var::new(&[[3f32]], &Device::Cpu)?;
            let y = Activation::Relu2
                .forward(&Linear::new(Tensor::new(&[[2f32]], &Device::Cpu)?, None).forward(&x)?)?;
            assert_eq!(values(&gradient(&gradient(&y, &x)?, &x)?), [8.0]);
            Ok(())
        });
}

#[test]
fn activations_have_candle_nns_names_in_a_configuration() -> Result<()> {
    for name in [
        "\"gelu\"",
        "\"gelu_new\"",
        "\"gelu_pytorch_tanh\"",
        "\"hardswish\"",
        "\"relu2\"",
        "{\"elu\":0.5}",
    ] {
        let (ours, stock): (Activation, candle_nn::Activation) =
            (serde_json::from_str(name)?, serde_json::from_str(name)?);
        assert_eq!(
            serde_json::to_string(&ours)?,
            serde_json::to_string(&stock)?
        );
    }
    Ok(())
}

/// The size is the one that the training guide gives.
#[test]
fn two_thousand_lstm_steps_fit_the_documented_stack() {
    crate::support::Process::new().run(|| {
        let train = || -> Result<()> {
            let variables = nn::VarMap::new();
            let lstm = nn::lstm(
                2,
                2,
                Default::default(),
                nn::var_builder(&variables, F32, &Device::Cpu),
            )?;
            let states = nn::RNN::seq(&lstm, &Tensor::ones((1, 2000, 2), F32, &Device::Cpu)?)?;
            let gradients = states[1999].h().sum_all()?.backward()?;
            assert!(nn::optim::missing_gradients(&variables, &gradients).is_empty());
            Ok(())
        };
        std::thread::Builder::new()
            .stack_size(32 << 20)
            .spawn(train)?
            .join()
            .unwrap()
    });
}
