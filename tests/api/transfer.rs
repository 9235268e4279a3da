//! Transfers and prefetching.

use std::collections::HashMap;

use candle_accelerator::fp8::{Format, Quantizer, Scaling};
use candle_accelerator::nn::{self, Module, ModuleT, Optimizer, VarMap};
use candle_accelerator::random::Generator;
use candle_accelerator::{self as accel, Prefetch, SupportsDeviceTransfer, cuda};
use candle_core::{DType, Device, Tensor, Var};

use crate::support::*;

const CPU: Device = Device::Cpu;

on_each_device!(
    every_dtype_and_layout_goes_there_and_back,
    containers_move_whole,
    the_source_may_change_at_once,
    gradients_flow_back_to_the_host,
    prefetching_keeps_order_and_errors,
    a_model_moves_with_its_variables_and_learns,
    narrow_and_adapted_layers_move,
    empty_tensors_move,
);

fn on(device: &Device, tensor: &Tensor, non_blocking: bool) -> Result<Tensor> {
    let mut copy = tensor.clone();
    copy.transfer(device, non_blocking)?;
    assert!(copy.device().same_device(device));
    Ok(copy)
}

/// Views made on `from` arrive on `to` with the values of the same views on the CPU.
fn check_views(from: &Device, to: &Device, non_blocking: bool) -> Result<()> {
    for dtype in DTYPES {
        let base = counting(dtype)?;
        for (view, expected) in views(&on(from, &base, false)?)?.iter().zip(views(&base)?) {
            assert_same(&on(to, view, non_blocking)?, &expected);
        }
    }
    Ok(())
}

fn every_dtype_and_layout_goes_there_and_back(device: &Device) -> Result<()> {
    check_views(&CPU, device, false)?;
    check_views(&CPU, device, true)?;
    check_views(device, &CPU, true)
}

fn containers_move_whole(device: &Device) -> Result<()> {
    let tensor = counting(DType::F32)?;
    let t = || tensor.clone();
    let mut value = (
        vec![t(), t()],
        [Some(t()), None],
        HashMap::from([("key", Box::new(t()))]),
    );
    value.transfer(device, true)?;
    for moved in [&value.0[1], value.1[0].as_ref().unwrap(), &value.2["key"]] {
        assert!(moved.device().same_device(device));
        assert_same(moved, &tensor);
    }
    Ok(())
}

fn the_source_may_change_at_once(device: &Device) -> Result<()> {
    // Larger than one staging buffer.
    let len = (1 << 20) + 5;
    let source = accel::arange(0, len as u32)?;
    let expected = source.copy()?;
    let copy = on(device, &source, true)?;
    if device.is_cuda() {
        source.slice_set(&accel::zeros(len, DType::U32)?, 0, 0)?;
    }
    drop(source);
    assert_same(&copy, &expected);
    Ok(())
}

fn check_gradient(from: &Device, to: &Device) -> Result<()> {
    let x = Var::new(&[[1f32, 2., 3.], [4., 5., 6.]], from)?;
    let loss = on(to, &x.t()?.narrow(0, 1, 2)?, true)?.sqr()?.sum_all()?;
    let gradients = loss.backward()?;
    let gradient = gradients.get(&x).unwrap();
    assert!(gradient.device().same_device(from));
    assert_eq!(gradient.to_vec2::<f32>()?, [[0., 4., 6.], [0., 10., 12.]]);
    Ok(())
}

fn gradients_flow_back_to_the_host(device: &Device) -> Result<()> {
    check_gradient(&CPU, device)?;
    check_gradient(device, &CPU)
}

fn prefetching_keeps_order_and_errors(device: &Device) -> Result<()> {
    for ahead in [0, 2, usize::MAX] {
        let load = |index| match index {
            3 => candle_core::bail!("batch 3 is broken"),
            _ => Ok((accel::full(index, 100)?, accel::tensor(index)?)),
        };
        let mut batches = (0..40u32).map(load).prefetch(device, ahead);
        for index in 0..30u32 {
            match batches.next().unwrap() {
                Ok((x, y)) => {
                    assert!(x.device().same_device(device));
                    assert_eq!(x.broadcast_add(&y)?.to_vec1::<u32>()?, [2 * index; 100]);
                }
                Err(error) => assert!(index == 3 && error.to_string().contains("broken")),
            }
        }
        assert_eq!(batches.len(), 10);
    }
    Ok(())
}

fn between_two_gpus() -> Result<()> {
    let (first, second) = (accel::device(0)?, accel::device(1)?);
    check_views(&first, &second, false)?;
    check_gradient(&second, &first)?;
    // Each hop drops its source at once.
    let mut tensor = accel::with_device(&first, || accel::arange(0f32, 5000.)? * 2.0)?;
    for device in [&second, &first, &second] {
        tensor.transfer(device, true)?;
    }
    assert_same(&tensor, &(accel::arange(0f32, 5000.)? * 2.0)?);
    Ok(())
}

#[needs(gpusim, gpu)]
#[test]
fn copies_between_gpus_are_safe_with_and_without_peer_access() {
    Process::with_gpus(2).run(between_two_gpus);
    Process::simulated()
        .env("GPUSIM_P2P", "0")
        .run(between_two_gpus);
    Process::simulated()
        .env("GPUSIM_POOLS", "0")
        .run(between_two_gpus);
}

#[needs(gpu)]
#[test]
fn copies_to_and_from_a_stock_handle_are_ordered() {
    Process::with_gpus(1).run(|| {
        let (ours, stock) = (accel::device(0)?, Device::new_cuda(0)?);
        check_views(&CPU, &stock, true)?;
        check_views(&stock, &ours, false)?;
        check_views(&ours, &stock, false)
    });
}

#[needs(gpu)]
#[test]
fn a_failure_leaves_the_value_as_it_was() {
    Process::with_gpus(1).may_complain().run(|| {
        cuda::set_memory_limit(0, 32 << 20)?;
        for non_blocking in [false, true] {
            let mut batch = [
                accel::ones(4, DType::U8)?,
                accel::ones(40 << 20, DType::U8)?,
            ];
            assert!(
                batch
                    .transfer(&accel::device(0)?, non_blocking)
                    .unwrap_err()
                    .is_out_of_memory()
            );
            assert!(batch.iter().all(|tensor| tensor.device().is_cpu()));
        }
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn an_upload_waits_for_no_compute() {
    Process::simulated().env("GPUSIM_LAZY", "1").run(|| {
        let gpu = accel::device(0)?;
        let batch = accel::ones(1 << 10, DType::F32)?;
        on(&gpu, &batch, true)?;
        // Only an event on the side stream may be awaited, and only the main stream may wait.
        let waits = [
            "cuStreamSynchronize",
            "cuCtxSynchronize",
            "cuStreamWaitEvent",
            "cuStreamCreate",
        ];
        let made = sim::counted(waits, || {
            let mut batches = (0..8).map(|_| Ok(batch.clone())).prefetch(&gpu, 4);
            for batch in batches.by_ref().take(3) {
                batch?.exp()?;
            }
            Ok(())
        });
        assert_eq!(made, [0, 0, 3, 0]);
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn pinned_memory_is_bounded() {
    Process::simulated().env("GPUSIM_LAZY", "1").run(|| {
        let batch = accel::ones(40 << 20, DType::U8)?;
        let batches = (0..4)
            .map(|_| Ok(batch.clone()))
            .prefetch(&accel::device(0)?, 3);
        assert_eq!(batches.collect::<Result<Vec<_>, _>>()?.len(), 4);
        assert!((1..=64 << 20).contains(&sim::count("pinned_bytes_allocated")));
        Ok(())
    });
}

fn empty_tensors_move(device: &Device) -> Result<()> {
    for (dims, non_blocking) in [([5, 0], true), ([0, 5], true), ([5, 0], false)] {
        let empty = Var::zeros(&dims, DType::F32, &CPU)?;
        for source in [empty.as_tensor(), &empty.detach()] {
            assert_same(
                &on(&CPU, &on(device, source, non_blocking)?, false)?,
                source,
            );
        }
    }
    Ok(())
}

fn a_model_moves_with_its_variables_and_learns(device: &Device) -> Result<()> {
    let train = |device: &Device| -> Result<_> {
        let variables = VarMap::new();
        let vb = nn::var_builder_with(Generator::new(1), &variables, DType::F32, &CPU);
        let table = nn::embedding(5, 4, vb.pp("table"))?;
        let norms = (
            nn::layer_norm(4, 1e-5, vb.pp("ln"))?,
            nn::batch_norm(3, 1e-5, vb.pp("bn"))?,
        );
        let conv = nn::conv1d_no_bias(3, 3, 1, Default::default(), vb.pp("conv"))?;
        let mut all = ((table.tied_head(), table, conv, norms), variables);
        all.transfer(device, true)?;

        let ((head, table, conv, (layer_norm, batch_norm)), variables) = all;
        assert!(head.weight().is_variable() && head.weight().id() == table.embeddings().id());
        let mut optimiser = nn::SGD::new(variables.all_vars(), 0.1)?;
        let tokens = Tensor::new(&[[0u32, 1, 2], [4, 3, 2]], device)?;
        for _ in 0..3 {
            let hidden = batch_norm.forward_t(&tokens.apply(&table)?.apply(&conv)?, true)?;
            optimiser
                .backward_step(&hidden.apply(&layer_norm)?.apply(&head)?.sqr()?.mean_all()?)?;
        }
        Ok(nn::optim::sorted_vars(&variables))
    };
    for (got, expected) in train(device)?.iter().zip(train(&CPU)?) {
        assert!(got.device().same_device(device));
        assert_close(got, &expected, 1e-4);
    }
    Ok(())
}

fn narrow_and_adapted_layers_move(device: &Device) -> Result<()> {
    let x = Generator::new(1).randn((32, 32), DType::F32, &CPU)?;
    let quantizer = Quantizer::new(Format::E4M3).scaling(Scaling::Row);
    let stored =
        nn::VarBuilder::from_tensors([("up.weight".into(), x.clone())].into(), DType::F32, &CPU);
    let vb = nn::quantize_weights(stored, quantizer, |_| true);
    let (lora, build) = (nn::Lora::new(2, 4.0, ["up"]), |vb: nn::VarBuilder| {
        nn::linear_no_bias(32, 32, vb.pp("up"))
    });
    let layers = [build(vb.clone())?, lora.attach(vb, build)?];
    let mut all = (
        layers.clone(),
        lora.variables().clone(),
        quantizer.quantize(&x)?,
    );
    all.transfer(device, false)?;
    for (moved, layer) in all.0.iter().zip(layers) {
        assert_close(
            &moved.forward(&x.to_device(device)?)?,
            &layer.forward(&x)?,
            1e-3,
        );
        assert!(moved.weight().device().same_device(device));
    }
    let gradients = all.0[1]
        .forward(&x.to_device(device)?)?
        .sum_all()?
        .backward()?;
    assert!(nn::optim::missing_gradients(lora.variables(), &gradients).is_empty());
    assert!(all.2.codes().device().same_device(device));
    assert_same(&all.2.dequantize(DType::F32)?, &quantizer.emulate(&x)?);
    Ok(())
}

#[needs(two_gpus)]
#[test]
fn training_with_a_stale_copy_of_a_variable_is_an_error() -> Result<()> {
    let [first, second] = gpus();
    for (from, to) in [(&CPU, &first), (&first, &CPU), (&first, &second)] {
        let weight = Var::ones((1, 2), DType::F32, from)?;
        let mut layer = nn::Linear::new(weight.as_tensor().clone(), None);
        layer.transfer(to, false)?;
        let loss = || {
            layer
                .forward(&Tensor::ones((1, 2), DType::F32, to)?)?
                .sum_all()
        };
        let mut optimiser = nn::SGD::new(vec![weight], 0.1)?;
        // Gradients may add up over several passes, as long as the copy is true.
        loss()?.backward()?;
        optimiser.backward_step(&loss()?)?;
        assert_fails(loss()?.backward(), &["transfer", "old copy", "VarMap"]);
    }
    Ok(())
}
