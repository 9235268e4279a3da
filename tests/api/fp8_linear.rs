//! `Fp8Linear`, against torchao's numbers and its own definition.

use candle_accelerator::fp8::{Format, Quantizer, Scaling};
use candle_accelerator::nn::{self, Fp8Linear, Fp8Recipe};
use candle_accelerator::{self as accel, Graph};
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_nn::{Optimizer, SGD, VarBuilder, VarMap};

use crate::matmul::{capability, largest, uneven};
use crate::support::{
    Process, Result, assert_close, assert_fails, assert_same, reference, sim, values,
};

on_each_device!(
    it_matches_torchao,
    any_size_follows_the_definition,
    views_and_any_rank_are_accepted,
    it_is_a_drop_in_that_learns,
    bad_inputs_are_refused,
);

const RECIPES: [(&str, Fp8Recipe); 2] = [
    ("tensorwise", Fp8Recipe::Tensorwise),
    ("rowwise", Fp8Recipe::Rowwise),
];
const RESULTS: [&str; 4] = ["output", "grad_input", "grad_weight", "grad_bias"];

fn variable(tensor: &Tensor, device: &Device) -> Result<Tensor> {
    Ok(Var::from_tensor(&tensor.to_device(device)?)?.into_inner())
}

/// The output, and the gradients of the input and of each parameter.
fn pass(layer: &Fp8Linear, x: &Tensor, grad: &Tensor) -> candle_core::Result<Vec<Tensor>> {
    let y = layer.forward(x)?;
    let gradients = y.mul(grad)?.backward()?;
    let variables = [x, layer.weight()].into_iter().chain(layer.bias());
    let gradients = variables.filter_map(|variable| gradients.get(variable).cloned());
    Ok([y].into_iter().chain(gradients).collect())
}

fn it_matches_torchao(device: &Device) -> Result<()> {
    let vectors = reference("linear");
    for (dtype, tolerance) in [("f32", 1e-6), ("bf16", 2f64.powi(-7))] {
        let get = |name: &str| &vectors[&format!("{dtype}.{name}")];
        let layer = Fp8Linear::new(
            variable(get("weight"), device)?,
            Some(variable(get("bias"), device)?),
        );
        let (x, grad) = (
            variable(get("input"), device)?,
            get("grad_output").to_device(device)?,
        );
        for ((name, recipe), emulated) in RECIPES
            .into_iter()
            .flat_map(|recipe| [(recipe, true), (recipe, false)])
        {
            let results = pass(&layer.clone().recipe(recipe).emulated(emulated), &x, &grad)?;
            let tolerance = if emulated || capability(device) < 89 {
                tolerance
            } else {
                2f64.powi(-7)
            };
            assert_eq!(results.len(), RESULTS.len());
            for (got, result) in results.iter().zip(RESULTS) {
                let expected = get(&format!("{name}.{result}"));
                assert_eq!(got.dtype(), expected.dtype());
                assert_close(got, expected, tolerance * largest(expected));
            }
        }
    }
    Ok(())
}

fn any_size_follows_the_definition(device: &Device) -> Result<()> {
    let rows = Quantizer::new(Format::E4M3)
        .scaling(Scaling::Row)
        .power_of_two_scales(true);
    let whole = |format| Quantizer::new(format).scaling(Scaling::Tensor);
    let recipes = [
        (
            Fp8Recipe::Tensorwise,
            whole(Format::E4M3),
            whole(Format::E5M2),
        ),
        (Fp8Recipe::Rowwise, rows, rows),
    ];
    // Sizes on both sides of the transposition's tiles, in each width of element.
    for ([m, n, k], dtype, tolerance) in [
        ([1, 1, 1], DType::F32, 2e-6),
        ([131, 67, 259], DType::F32, 2e-6),
        ([300, 1, 260], DType::F32, 2e-6),
        ([144, 80, 65], DType::F16, 1e-3),
        ([33, 17, 24], DType::F64, 2e-6),
    ] {
        let [x, w, g] = [(0, [m, k]), (1, [n, k]), (2, [m, n])]
            .map(|(seed, dims)| uneven(seed, &dims).to_dtype(dtype).unwrap());
        for (recipe, of_values, of_gradients) in recipes {
            let product = |quantizer: Quantizer, a: &Tensor, b: &Tensor| {
                let b = of_values.quantize(b)?.dequantize(DType::F64)?;
                quantizer
                    .quantize(a)?
                    .dequantize(DType::F64)?
                    .matmul(&b.t()?)
            };
            let expected = [
                product(of_values, &x, &w)?,
                product(of_gradients, &g, &w.t()?)?,
                product(of_gradients, &g.t()?, &x.t()?)?,
            ];
            for (emulated, tolerance) in [(true, tolerance), (false, 2f64.powi(-7))] {
                let layer = Fp8Linear::new(variable(&w, device)?, None)
                    .recipe(recipe)
                    .emulated(emulated);
                let results = pass(&layer, &variable(&x, device)?, &g.to_device(device)?)?;
                assert_eq!(results.len(), expected.len());
                for (got, expected) in results.iter().zip(&expected) {
                    assert_close(got, expected, tolerance * largest(expected));
                }
            }
        }
    }
    Ok(())
}

fn views_and_any_rank_are_accepted(device: &Device) -> Result<()> {
    let weight = uneven(0, &[24, 8]).to_device(device)?.t()?;
    let x = uneven(1, &[24, 3, 4])
        .to_device(device)?
        .permute((2, 1, 0))?
        .narrow(0, 1, 2)?;
    for (_, recipe) in RECIPES {
        let of_view = Fp8Linear::new(weight.clone(), None).recipe(recipe);
        let of_copy = Fp8Linear::new(weight.contiguous()?, None).recipe(recipe);
        assert_same(&of_view.forward(&x)?, &of_copy.forward(&x.contiguous()?)?);

        let row = x.get(0)?.get(0)?;
        assert_same(
            &of_view.forward(&row)?,
            &of_view.forward(&row.unsqueeze(0)?)?.squeeze(0)?,
        );
        let no_rows = accel::with_device(device, || accel::zeros((2, 0, 24), DType::F32))?;
        assert_eq!(of_view.forward(&no_rows)?.dims(), [2, 0, 8]);
    }
    Ok(())
}

fn it_is_a_drop_in_that_learns(device: &Device) -> Result<()> {
    let x = uneven(0, &[64, 16]).to_device(device)?;
    let target = (x.matmul(&uneven(1, &[16, 4]).to_device(device)?)? + 1.0)?;
    for (_, recipe) in RECIPES {
        let variables = VarMap::new();
        let vb = VarBuilder::from_varmap(&variables, DType::F32, device);
        let layer = nn::fp8_linear(16, 4, vb.pp("fc"))?.recipe(recipe);
        let stock = candle_nn::linear(16, 4, vb.pp("fc"))?;
        assert_eq!(
            nn::fp8_linear_no_bias(16, 4, vb.pp("fc"))?.weight().id(),
            stock.weight().id()
        );
        assert_eq!(variables.all_vars().len(), 2);

        let loss = |layer: &dyn Module| candle_nn::loss::mse(&layer.forward(&x)?, &target);
        let before = values(&loss(&stock)?)[0];
        let mut optimiser = SGD::new(variables.all_vars(), 0.8)?;
        for _ in 0..30 {
            optimiser.backward_step(&loss(&layer)?)?;
        }
        let after = values(&loss(&stock)?)[0];
        assert!(
            after < before / 100.0,
            "{recipe:?}: from {before} to {after}"
        );
    }
    Ok(())
}

fn bad_inputs_are_refused(device: &Device) -> Result<()> {
    let of = |dims: &[usize]| uneven(0, dims).to_device(device).unwrap();
    let layer = Fp8Linear::new(of(&[4, 8]), Some(of(&[4])));
    assert_fails(
        layer.forward(&of(&[2, 4])),
        &["Fp8Linear", "[2, 4]", "[4, 8]"],
    );
    assert_fails(layer.forward(&of(&[])), &["[..., in]"]);
    assert_fails(
        layer.forward(&of(&[2, 8]).to_dtype(DType::F16)?),
        &["F16", "F32"],
    );
    assert_fails(
        Fp8Linear::new(of(&[4, 8]), Some(of(&[5]))).forward(&of(&[2, 8])),
        &["bias", "[5]"],
    );
    if device.is_cuda() {
        assert_fails(layer.forward(&uneven(0, &[2, 8])), &["cpu", "cuda:0"]);
    }
    Ok(())
}

#[needs(gpu)]
#[test]
fn a_graph_replays_both_passes() {
    Process::with_gpus(1).run(|| {
        let gpu = accel::device(0)?;
        let (weight, bias) = (
            variable(&uneven(0, &[20, 24]), &gpu)?,
            variable(&uneven(1, &[20]), &gpu)?,
        );
        let x = variable(&uneven(2, &[5, 24]), &gpu)?;
        for (_, recipe) in RECIPES {
            let layer = Fp8Linear::new(weight.clone(), Some(bias.clone())).recipe(recipe);
            let step = |_: &mut (), inputs: &[Tensor]| pass(&layer, &x, &inputs[0]);
            // SAFETY: this process has one thread, and the layer and `x` outlive the graph.
            let mut graph = unsafe { Graph::capture(&gpu, (), step) }?;
            for seed in 0..4 {
                let grad = uneven(seed, &[5, 20]).to_device(&gpu)?;
                for (replayed, eager) in graph.run(&[&grad])?.iter().zip(pass(&layer, &x, &grad)?) {
                    assert_same(replayed, &eager);
                }
            }
            assert!(graph.is_captured());
        }
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn only_the_wanted_gradients_are_computed() {
    Process::simulated().run(|| {
        let gpu = accel::device(0)?;
        let layer = Fp8Linear::new(variable(&uneven(0, &[16, 32]), &gpu)?, None);
        let x = uneven(1, &[16, 32]);
        for (x, products) in [(x.to_device(&gpu)?, 2), (variable(&x, &gpu)?, 3)] {
            let step = || Ok(layer.forward(&x)?.backward().map(drop)?);
            step()?;
            let products = if capability(&gpu) < 89 { 0 } else { products };
            assert_eq!(
                sim::counted(["cublasLtMatmul", "host_synchronisations"], step),
                [products, 0]
            );
        }
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn calls_in_a_recurrence_do_not_each_keep_the_weights_codes() {
    Process::with_gpus(1).run(|| {
        let (gpu, side, calls) = (accel::device(0)?, 256, 20);
        let weight = variable(&uneven(0, &[side, side]), &gpu)?;
        for (_, recipe) in RECIPES {
            let layer = Fp8Linear::new(weight.clone(), None).recipe(recipe);
            let mut state = layer.forward(&uneven(1, &[1, side]).to_device(&gpu)?)?;
            let before = accel::cuda::memory_stats(0)?.allocated;
            for _ in 0..calls {
                state = layer.forward(&state)?;
            }
            let kept = accel::cuda::memory_stats(0)?.allocated - before;
            assert!(kept < side * side, "{kept} bytes");
        }
        Ok(())
    });
}
