//! BatchNorm's running statistics.

use std::collections::HashMap;

use candle_accelerator::nn::optim::missing_gradients;
use candle_accelerator::nn::{
    self, AdamW, BatchNorm, BatchNormConfig, Optimizer, TrainingState, VarBuilder, VarMap,
};
use candle_core::{DType, Device, ModuleT, Tensor};

use super::{backward, noise};
use crate::support::*;

on_each_device!(
    they_outlive_bad_batches,
    they_add_up_in_f32_and_get_no_gradient,
    they_are_resumed_wherever_they_came_from
);

fn they_outlive_bad_batches(device: &Device) -> Result<()> {
    let layer = nn::batch_norm(2, 1e-5, nn::var_builder(&VarMap::new(), DType::F32, device))?;
    assert_fails(
        layer.forward_train(&noise(0, &[1, 2], device)),
        &["more than one value"],
    );
    assert_eq!(
        layer
            .forward_train(&Tensor::zeros((0, 2), DType::F32, device)?)?
            .dims(),
        [0, 2]
    );
    layer.forward_train(&Tensor::new(
        &[[f32::NAN, f32::INFINITY], [1., 2.]],
        device,
    )?)?;
    assert_eq!(
        [layer.running_mean(), layer.running_var()].map(values),
        [[0.0; 2], [1.0; 2]]
    );
    Ok(())
}

fn they_add_up_in_f32_and_get_no_gradient(device: &Device) -> Result<()> {
    for dtype in [DType::BF16, DType::F16] {
        let (variables, config) = (
            VarMap::new(),
            BatchNormConfig {
                momentum: 1e-4,
                ..Default::default()
            },
        );
        let layer = nn::batch_norm(1, config, nn::var_builder(&variables, dtype, device))?;
        let x = Tensor::ones((2, 1, 2), dtype, device)?;
        for _ in 0..99 {
            layer.forward_train(&x)?;
        }
        let gradients = backward(&(layer.forward_train(&x)? + layer.forward_t(&x, false)?)?)?;
        assert!((values(layer.running_var())[0] - 0.99).abs() < 2e-3);
        assert!(
            gradients.get(layer.running_mean()).is_none()
                && gradients.get(layer.running_var()).is_none()
        );
        assert!(missing_gradients(&variables, &gradients).is_empty());
    }
    Ok(())
}

struct Run {
    variables: VarMap,
    norm: BatchNorm,
    head: nn::Linear,
    optimiser: AdamW,
}

impl Run {
    /// A pretrained norm under a new head. `select` picks the norm's variables.
    fn new(select: fn(&str) -> bool, dtype: DType, device: &Device) -> Result<Self> {
        let stored = ["running_mean", "running_var", "weight", "bias"].map(|name| {
            (
                format!("norm.{name}"),
                Tensor::ones(3, dtype, device).unwrap(),
            )
        });
        let (variables, file) = (
            VarMap::new(),
            VarBuilder::from_tensors(HashMap::from(stored), dtype, device),
        );
        Ok(Self {
            norm: nn::batch_norm(
                3,
                1e-5,
                nn::as_variables(file, &variables, select).pp("norm"),
            )?,
            head: nn::linear(3, 2, nn::var_builder(&variables, dtype, device).pp("head"))?,
            optimiser: AdamW::new_lr(variables.all_vars(), 0.1)?,
            variables,
        })
    }

    fn output(&self, train: bool) -> Result<Tensor> {
        let like = self.head.weight();
        Ok(noise(0, &[5, 3], like.device())
            .to_dtype(like.dtype())?
            .apply_t(&self.norm, train)?
            .apply(&self.head)?)
    }

    fn train(&mut self) -> Result<()> {
        (0..3).try_for_each(|_| Ok(self.optimiser.step(&backward(&self.output(true)?)?)?))
    }
}

fn they_are_resumed_wherever_they_came_from(device: &Device) -> Result<()> {
    let selections: [fn(&str) -> bool; 3] = [|_| true, |name| !name.contains("running"), |_| false];
    for (select, dtype) in selections
        .into_iter()
        .flat_map(|select| [(select, DType::F32), (select, DType::BF16)])
    {
        let mut first = Run::new(select, dtype, device)?;
        first.train()?;
        let saved = TrainingState::of(&first.variables, &first.optimiser)?;
        let mut second = Run::new(select, dtype, device)?;
        saved.restore(&second.variables, &mut second.optimiser)?;
        let third = Run::new(select, dtype, device)?;
        saved.restore_weights(&third.variables)?;
        assert_same(&third.output(false)?, &first.output(false)?);
        first.train()?;
        second.train()?;
        assert_same(&second.output(false)?, &first.output(false)?);
    }
    Ok(())
}

#[test]
fn two_frozen_layers_of_one_name_are_not_guessed_between() -> Result<()> {
    let [mut first, mut second] =
        [(); 2].map(|()| Run::new(|_| false, DType::F32, &Device::Cpu).unwrap());
    first.train()?;
    second.train()?;
    assert_fails(
        TrainingState::of(&first.variables, &first.optimiser),
        &["norm.running_mean", "as_variables"],
    );
    drop(second);
    TrainingState::of(&first.variables, &first.optimiser)?;
    Ok(())
}

#[needs(gpu)]
#[test]
fn a_graph_updates_them_in_each_replay() {
    on_cpu_and_gpu(|device| {
        let config = BatchNormConfig {
            momentum: 0.5,
            ..Default::default()
        };
        let layer = nn::batch_norm(
            1,
            config,
            nn::var_builder(&VarMap::new(), DType::F32, device),
        )?;
        let mut graph = graph(device, (), |(), x| {
            Ok(vec![layer.forward_train(&x[0])?.detach()])
        });
        for _ in 0..5 {
            graph.run(&[&Tensor::new(&[[31f32], [33.]], device)?])?;
        }
        assert_eq!(values(layer.running_mean()), [31.0]);
        Ok(())
    });
}

#[test]
fn an_optimiser_that_is_made_after_they_joined_the_map_resumes() -> Result<()> {
    let mut first = Run::new(|_| false, DType::BF16, &Device::Cpu)?;
    std::thread::scope(|scope| scope.spawn(|| first.train()).join().unwrap())?;
    let strangers = VarMap::new();
    let save = || TrainingState::of(&strangers, &AdamW::new_lr(vec![], 0.1)?);
    std::thread::scope(|scope| scope.spawn(save).join().unwrap())?;
    assert!(strangers.all_vars().is_empty());

    TrainingState::of(&first.variables, &first.optimiser)?;
    let saved = TrainingState::of(
        &first.variables,
        &AdamW::new_lr(first.variables.all_vars(), 0.1)?,
    )?;
    let mut second = Run::new(|_| false, DType::BF16, &Device::Cpu)?;
    saved.restore(&second.variables, &mut second.optimiser)?;
    assert_same(&second.output(false)?, &first.output(false)?);
    Ok(())
}

#[test]
fn layers_without_names_are_restored_in_order_also_on_the_same_map() -> Result<()> {
    let (variables, ones) = (VarMap::new(), Tensor::ones(3, DType::F32, &Device::Cpu)?);
    let build =
        || [(); 2].map(|()| BatchNorm::new_no_bias(3, ones.clone(), ones.clone(), 1e-5).unwrap());
    let means = |layers: [BatchNorm; 2]| layers.map(|layer| values(layer.running_mean()));
    let layers = build();
    for (layer, seed) in layers.iter().zip(0..) {
        layer.forward_train(&noise(seed, &[4, 3], &Device::Cpu))?;
    }
    let saved = TrainingState::of(&variables, &AdamW::new_lr(vec![], 0.1)?)?;
    let (expected, rebuilt) = (means(layers), build());
    saved.restore_weights(&variables)?;
    assert_eq!(means(rebuilt), expected);
    Ok(())
}
