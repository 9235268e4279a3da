//! Stopping and resuming a run.

use std::collections::HashMap;

use candle_accelerator::nn::{self, AdamW, ParamsAdamW, TrainingState};
use candle_accelerator::random::{self, Generator};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Linear, Optimizer, VarMap};

use super::store;
use crate::support::*;

/// Restoring sets the default generators, which other tests would feel.
macro_rules! in_own_process {
    ($($name:ident),+) => {
        mod alone {$(
            #[needs(gpu)]
            #[test]
            fn $name() {
                crate::support::on_cpu_and_gpu(super::$name);
            }
        )+}
    };
}

in_own_process!(
    a_resumed_run_ends_with_the_same_bits,
    version_1_opens_whole,
    version_1_gives_narrow_weights_their_master_copies,
    version_2_opens_whole,
    groups_rates_masters_and_default_generators_come_back,
    empty_parameters_come_back,
    another_model_is_refused_untouched
);

struct Run {
    variables: VarMap,
    model: Linear,
    optimiser: AdamW,
    generator: Generator,
}

impl Run {
    fn new(seed: u64, outputs: usize, device: &Device) -> Result<Self> {
        let variables = VarMap::new();
        let builder = nn::var_builder_with(Generator::new(seed), &variables, DType::F32, device);
        let model = candle_nn::linear(3, outputs, builder)?;
        let optimiser = AdamW::new_lr(variables.all_vars(), 0.1)?;
        Ok(Self {
            variables,
            model,
            optimiser,
            generator: Generator::new(seed + 1),
        })
    }

    fn train(&mut self, steps: usize) -> Result<()> {
        for _ in 0..steps {
            let x = self
                .generator
                .randn((4, 3), DType::F32, self.model.weight().device())?;
            let y = self.generator.dropout(&self.model.forward(&x)?, 0.25)?;
            self.optimiser.backward_step(&y.sqr()?.mean_all()?)?;
        }
        Ok(())
    }

    fn state(&self) -> Result<TrainingState> {
        let state = TrainingState::of(&self.variables, &self.optimiser)?;
        Ok(state
            .with_generator("data", self.generator.state())
            .with_counter("epochs", u64::MAX))
    }

    fn restore(&mut self, saved: &TrainingState) -> Result<()> {
        saved.restore(&self.variables, &mut self.optimiser)?;
        self.generator.set_state(saved.generator("data")?);
        Ok(())
    }
}

fn a_resumed_run_ends_with_the_same_bits(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("run.safetensors");
    let mut whole = Run::new(1, 2, device)?;
    whole.train(3)?;
    let halfway = whole.state()?;
    whole.train(3)?;
    halfway.save(&path)?;

    let mut resumed = Run::new(99, 2, device)?;
    resumed.restore(&TrainingState::load(&path)?)?;
    resumed.train(3)?;
    assert_same(resumed.model.weight(), whole.model.weight());
    assert_eq!(resumed.optimiser.steps()?, 6);
    Ok(())
}

fn version_1_opens_whole(device: &Device) -> Result<()> {
    let fixture = test_file("fixtures/training_state_v1.safetensors");
    let (saved, mut run) = (TrainingState::load(&fixture)?, Run::new(99, 2, device)?);
    run.restore(&saved)?;
    assert_eq!(
        (saved.counter("epochs")?, run.optimiser.steps()?),
        (u64::MAX, 3)
    );
    assert_eq!(run.generator.initial_seed(), 2);

    let copy = tempfile::NamedTempFile::new()?;
    run.state()?.save(&copy)?;
    let rewritten = candle_core::safetensors::load(&copy, &Device::Cpu)?;
    let mut original = candle_core::safetensors::load(&fixture, &Device::Cpu)?;
    original.remove("training.version");
    for (name, tensor) in original {
        assert_same(&rewritten[&name], &tensor);
    }

    let mut whole = Run::new(1, 2, device)?;
    whole.train(6)?;
    run.train(3)?;
    assert_close(run.model.weight(), whole.model.weight(), 1e-5);
    Ok(())
}

fn empty_parameters_come_back(device: &Device) -> Result<()> {
    let (variables, file) = (VarMap::new(), tempfile::NamedTempFile::new()?);
    let layer = nn::linear(5, 0, nn::var_builder(&variables, DType::BF16, device))?;
    let mut optimiser = AdamW::new_lr(variables.all_vars(), 0.1)?;
    TrainingState::of(&variables, &optimiser)?.save(&file)?;
    optimiser.set_learning_rate(0.5);
    TrainingState::load(&file)?.restore(&variables, &mut optimiser)?;
    assert_eq!(
        (layer.weight().dims(), optimiser.learning_rate()),
        (&[0, 5][..], 0.1)
    );
    Ok(())
}

fn another_model_is_refused_untouched(device: &Device) -> Result<()> {
    let mut run = Run::new(1, 5, device)?;
    let before = run.model.weight().copy()?;
    assert_fails(
        run.restore(&Run::new(2, 2, device)?.state()?),
        &["bias", "F32 [2]", "F32 [5]"],
    );
    assert_same(run.model.weight(), &before);
    assert_fails(
        run.state()?.counter("steps"),
        &["no \"training.counter.steps\""],
    );
    assert_fails(
        TrainingState::of(&VarMap::new(), &run.optimiser),
        &["not in the VarMap"],
    );
    Ok(())
}

#[test]
fn bad_files_are_refused_by_cause() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let whole = std::fs::read(test_file("fixtures/training_state_v1.safetensors"))?;
    std::fs::write(&file, &whole[..whole.len() - 1])?;
    assert_fails(TrainingState::load(&file), &["truncated"]);

    let newer = Tensor::new(&3u64.to_le_bytes(), &Device::Cpu)?;
    for (name, cause) in [
        ("weight", "at most weights"),
        ("training.version", "version 3"),
    ] {
        candle_core::safetensors::save(&HashMap::from([(name, newer.clone())]), &file)?;
        assert_fails(TrainingState::load(&file), &[cause]);
    }
    Ok(())
}

/// A BF16 model with two groups, a parameter that often idles, and dropout from the default generator.
struct Mixed {
    variables: VarMap,
    layer: nn::Linear,
    seldom: Tensor,
    optimiser: AdamW,
}

impl Mixed {
    fn new(seed: u64, device: &Device) -> Result<Self> {
        random::manual_seed(seed);
        let variables = VarMap::new();
        let vb = nn::var_builder(&variables, DType::BF16, device);
        let layer = nn::linear(3, 5, vb.clone())?;
        let mut optimiser = AdamW::new_lr(variables.all_vars(), 1e-3 * seed as f64)?;
        let seldom = vb.get(5, "seldom")?;
        optimiser.add_group(
            vec![candle_core::Var::from_tensor(&seldom)?],
            ParamsAdamW {
                lr: 0.5,
                beta1: 0.1 * seed as f64,
                ..Default::default()
            },
        )?;
        Ok(Self {
            variables,
            layer,
            seldom,
            optimiser,
        })
    }

    /// The second step is skipped, and the third changes the rate.
    fn train(&mut self, steps: std::ops::Range<usize>) -> Result<()> {
        for step in steps {
            let x = Tensor::ones((4, 3), DType::BF16, self.seldom.device())?;
            let mut y = nn::dropout(&self.layer.forward(&x)?, 0.5)?;
            match step {
                1 => y = (y * f64::NAN)?,
                2 => self.optimiser.set_learning_rate(2e-3),
                _ if step % 3 == 0 => y = y.broadcast_add(&self.seldom)?,
                _ => {}
            }
            self.optimiser.backward_step(&y.sqr()?)?;
        }
        Ok(())
    }

    fn file(&self) -> Result<tempfile::NamedTempFile> {
        let file = tempfile::NamedTempFile::new()?;
        TrainingState::of(&self.variables, &self.optimiser)?.save(&file)?;
        Ok(file)
    }

    fn restore(&mut self, path: impl AsRef<std::path::Path>) -> Result<()> {
        Ok(TrainingState::load(path)?.restore(&self.variables, &mut self.optimiser)?)
    }
}

fn groups_rates_masters_and_default_generators_come_back(device: &Device) -> Result<()> {
    let mut whole = Mixed::new(1, device)?;
    whole.train(0..5)?;
    let halfway = whole.file()?;
    whole.train(5..10)?;
    let expected = std::fs::read(whole.file()?)?;

    let mut resumed = Mixed::new(7, device)?;
    resumed.restore(&halfway)?;
    resumed.train(5..10)?;
    assert!(std::fs::read(resumed.file()?)? == expected);

    resumed
        .optimiser
        .add_group(vec![], ParamsAdamW::default())?;
    assert_fails(resumed.restore(&halfway), &["2 groups there, but 3"]);
    Ok(())
}

/// The fixture is of `Mixed::new(1, cpu)` after five steps.
fn version_2_opens_whole(device: &Device) -> Result<()> {
    let (fixture, mut run) = (
        test_file("fixtures/training_state_v2.safetensors"),
        Mixed::new(7, device)?,
    );
    run.restore(&fixture)?;
    let rates = Vec::from_iter(
        run.optimiser
            .groups()
            .iter()
            .map(|group| (group.lr, group.beta1)),
    );
    assert_eq!(rates, [(2e-3, 0.9), (1.0, 0.1)]);
    assert_eq!(
        (
            run.optimiser.steps()?,
            run.optimiser.skipped_steps()?,
            random::initial_seed(device)?
        ),
        (4, 1, 1)
    );

    let rewritten = candle_core::safetensors::load(run.file()?, &Device::Cpu)?;
    let mut original = candle_core::safetensors::load(&fixture, &Device::Cpu)?;
    // On a GPU, that one's generator is stored too.
    original.remove("training.checksum");
    original
        .iter()
        .for_each(|(name, tensor)| assert_same(&rewritten[name], tensor));
    Ok(())
}

fn version_1_gives_narrow_weights_their_master_copies(device: &Device) -> Result<()> {
    let mut tensors = candle_core::safetensors::load(
        test_file("fixtures/training_state_v1.safetensors"),
        &Device::Cpu,
    )?;
    for name in ["weight", "bias"] {
        tensors.insert(name.into(), tensors[name].to_dtype(DType::BF16)?);
    }
    let (file, variables) = (tempfile::NamedTempFile::new()?, VarMap::new());
    candle_core::safetensors::save(&tensors, &file)?;
    let layer = nn::linear(3, 2, nn::var_builder(&variables, DType::BF16, device))?;
    let mut optimiser = AdamW::new_lr(variables.all_vars(), 0.0)?;
    // A migrated state can itself be saved.
    TrainingState::load(&file)?.save(&file)?;
    TrainingState::load(&file)?.restore(&variables, &mut optimiser)?;
    optimiser.step(&store(
        variables
            .all_vars()
            .iter()
            .map(|var| (var, var.ones_like().unwrap())),
    ))?;
    assert_same(layer.weight(), &tensors["weight"]);
    assert_eq!(optimiser.steps()?, 4);
    Ok(())
}

#[test]
fn no_altered_bit_goes_unnoticed() -> Result<()> {
    let (file, path) = (
        tempfile::NamedTempFile::new()?,
        test_file("fixtures/training_state_v2.safetensors"),
    );
    let whole = std::fs::read(path)?;
    let data = 8 + u64::from_le_bytes(whole[..8].try_into()?) as usize;
    for index in data..whole.len() {
        let mut altered = whole.clone();
        altered[index] ^= 1 << (index % 8);
        std::fs::write(&file, altered)?;
        let message = TrainingState::load(&file).unwrap_err().to_string();
        assert!(
            message.contains("checksum") || message.contains("version"),
            "{message}"
        );
    }
    Ok(())
}

#[needs(gpusim, gpu)]
#[test]
fn a_restore_needs_no_memory_and_says_if_the_driver_stops_it() {
    Process::simulated().may_complain().run(|| {
        let device = candle_accelerator::device(0)?;
        let (mut source, mut run) = (Run::new(1, 2, &device)?, Run::new(9, 2, &device)?);
        source.train(2)?;
        let saved = source.state()?;
        sim::fail("cuMemcpyHtoDAsync:999@2");
        assert_fails(
            run.restore(&saved),
            &["only partly restored", "cuMemcpyHtoDAsync"],
        );
        sim::fail("cuMemAllocAsync:2");
        run.restore(&saved)?;
        sim::fail("");
        assert_same(run.model.weight(), source.model.weight());
        Ok(())
    });
}
