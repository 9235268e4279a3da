//! Trains a small network on handwritten digits, on whatever device the machine has.

mod data;
mod models;

use std::path::PathBuf;

use anyhow::{Context, Result};
use candle_accelerator::fp8::{Format, Quantizer, Scaling};
use candle_accelerator::nn::{self, AdamW, Optimizer, TrainingState, VarMap};
use candle_accelerator::{self as accel, Graph, random};
use candle_core::{D, DType, ModuleT, Tensor};
use clap::{Parser, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};

use data::Digits;
use models::{Cnn, Mlp, Rounding};

#[global_allocator]
static ALLOCATOR: accel::CachingAllocator = accel::CachingAllocator;

const BATCH: usize = 64;

/// Trains a small network on handwritten digits.
#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "mlp")]
    model: Model,
    /// Fixes the initial weights, the order of the rows and dropout
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// cpu, cuda or cuda:N [default: detected]
    #[arg(long)]
    device: Option<String>,
    /// Passes over the training set, counting those of a resumed run
    #[arg(long, default_value_t = 15)]
    epochs: u64,
    /// Round the linear layers' weights and inputs as this format would
    #[arg(long, ignore_case = true)]
    fp8: Option<Fp8>,
    /// Capture the training step as a CUDA graph, and replay it
    #[arg(long)]
    graph: bool,
    /// Save the run to this file after each epoch
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// Go on from this checkpoint
    #[arg(long, value_name = "FILE")]
    resume: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Model {
    /// Two linear layers
    Mlp,
    /// Two convolutions with BatchNorm and pooling, and a linear layer
    Cnn,
}

#[derive(Clone, Copy, ValueEnum)]
enum Fp8 {
    E4m3,
    E5m2,
}

/// A step with its optimiser, which a graph must own.
enum Trainer<Step> {
    Eager(AdamW, Step),
    Replayed(Graph<AdamW, Step>),
}

impl<Step: FnMut(&mut AdamW, &[Tensor]) -> candle_core::Result<Vec<Tensor>>> Trainer<Step> {
    fn optimiser(&mut self) -> &mut AdamW {
        match self {
            Self::Eager(optimiser, _) => optimiser,
            Self::Replayed(graph) => graph.state_mut(),
        }
    }

    /// Trains on some rows, and gives the loss.
    fn step(&mut self, rows: Tensor) -> Result<Tensor> {
        let outputs = match self {
            Self::Eager(optimiser, step) => step(optimiser, &[rows])?,
            Self::Replayed(graph) => graph.run(&[&rows])?,
        };
        Ok(outputs[0].detach())
    }
}

fn accuracy(model: &dyn ModuleT, digits: &Digits) -> candle_core::Result<f32> {
    let guesses = model.forward_t(&digits.images, false)?.argmax(D::Minus1)?;
    guesses
        .eq(&digits.labels)?
        .to_dtype(DType::F32)?
        .mean_all()?
        .to_scalar()
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = args
        .device
        .as_ref()
        .map_or_else(accel::detect_default_device, accel::device)?;
    let _scope = accel::set_device(&device)?;
    println!("device {}", accel::device_name(&device));

    accel::manual_seed(args.seed);
    let (train, test) = data::load()?;
    let variables = VarMap::new();
    let format = args.fp8.map(|fp8| match fp8 {
        Fp8::E4m3 => Format::E4M3,
        Fp8::E5m2 => Format::E5M2,
    });
    let rounding = Rounding(format.map(|format| Quantizer::new(format).scaling(Scaling::Row)));
    let vb = nn::var_builder(&variables, DType::F32, &device);
    let model: Box<dyn ModuleT> = match args.model {
        Model::Mlp => Box::new(Mlp::new(vb, rounding)?),
        Model::Cnn => Box::new(Cnn::new(vb, rounding)?),
    };
    let mut optimiser = AdamW::new_lr(variables.all_vars(), 0.0)?;

    let mut first_epoch = 0;
    if let Some(path) = &args.resume {
        let saved = TrainingState::load(path).context("cannot resume")?;
        saved.restore(&variables, &mut optimiser)?;
        // A checkpoint of version 1 holds the default generator only under this name.
        random::set_state(&device, saved.generator("default")?)?;
        first_epoch = saved.counter("epochs")?;
    }

    let step = |optimiser: &mut AdamW, rows: &[Tensor]| {
        let logits = model.forward_t(&train.images.index_select(&rows[0], 0)?, true)?;
        let loss = nn::loss::cross_entropy(&logits, &train.labels.index_select(&rows[0], 0)?)?;
        optimiser.backward_step(&loss)?;
        Ok(vec![loss])
    };
    let mut trainer = match args.graph {
        // SAFETY: only this thread uses the device. The model, the data and the optimiser outlive
        // the graph, and change only in place.
        true => Trainer::Replayed(unsafe { Graph::capture(&device, optimiser, step) }?),
        false => Trainer::Eager(optimiser, step),
    };

    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} epochs, {eta} left")?;
    let progress = ProgressBar::new(args.epochs)
        .with_style(style)
        .with_position(first_epoch);
    let row_count = train.labels.elem_count();
    for epoch in first_epoch..args.epochs {
        trainer
            .optimiser()
            .set_learning_rate(0.01 / (1.0 + 0.2 * epoch as f64));
        let order = random::default_generator(&device)?.randperm(row_count, DType::U32, &device)?;
        let mut losses = Vec::new();
        // The last, short batch is left out: a graph has fixed shapes.
        for batch in 0..row_count / BATCH {
            let rows = order.narrow(0, batch * BATCH, BATCH)?;
            losses.push(trainer.step(rows)?);
        }
        let total: f32 = losses
            .iter()
            .map(Tensor::to_scalar::<f32>)
            .sum::<Result<_, _>>()?;
        progress.suspend(|| {
            eprintln!(
                "epoch {:>2}: loss {:.4}",
                epoch + 1,
                total / losses.len() as f32
            )
        });
        progress.inc(1);

        if let Some(path) = &args.checkpoint {
            TrainingState::of(&variables, trainer.optimiser())?
                .with_generator("default", random::state(&device)?)
                .with_counter("epochs", epoch + 1)
                .save(path)?;
        }
    }
    progress.finish_and_clear();

    println!("test accuracy {:.4}", accuracy(&*model, &test)?);
    Ok(())
}
