//! Trains a small network on handwritten digits, on whatever device the machine has.

mod data;

use std::path::PathBuf;

use anyhow::{Context, Result};
use candle_accelerator::fp8::{Format, Quantizer, Scaling};
use candle_accelerator::nn::{
    self, Activation, AdamW, Dropout, Linear, Optimizer, TrainingState, VarBuilder, VarMap,
};
use candle_accelerator::{self as accel, Graph, random};
use candle_core::{D, DType, Module, Tensor};
use clap::{Parser, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};

use data::{CLASSES, Digits, PIXELS};

#[global_allocator]
static ALLOCATOR: accel::CachingAllocator = accel::CachingAllocator;

const HIDDEN: usize = 128;
const BATCH: usize = 64;

/// Trains a small network on handwritten digits.
#[derive(Parser)]
struct Args {
    /// Fixes the initial weights, the order of the rows and dropout
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// cpu, cuda or cuda:N [default: detected]
    #[arg(long)]
    device: Option<String>,
    /// Passes over the training set, counting those of a resumed run
    #[arg(long, default_value_t = 15)]
    epochs: u64,
    /// Round the weights and activations as this format would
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
enum Fp8 {
    E4m3,
    E5m2,
}

struct Mlp {
    hidden: Linear,
    dropout: Dropout,
    output: Linear,
    quantizer: Option<Quantizer>,
}

impl Mlp {
    fn new(vb: VarBuilder, fp8: Option<Fp8>) -> candle_core::Result<Self> {
        let format = fp8.map(|fp8| match fp8 {
            Fp8::E4m3 => Format::E4M3,
            Fp8::E5m2 => Format::E5M2,
        });
        Ok(Self {
            hidden: nn::linear(PIXELS, HIDDEN, vb.pp("hidden"))?,
            dropout: Dropout::new(0.1),
            output: nn::linear(HIDDEN, CLASSES, vb.pp("output"))?,
            quantizer: format.map(|format| Quantizer::new(format).scaling(Scaling::Row)),
        })
    }

    fn forward(&self, images: &Tensor, train: bool) -> candle_core::Result<Tensor> {
        let hidden = self.apply(&self.hidden, images)?.apply(&Activation::Relu)?;
        self.apply(&self.output, &self.dropout.forward(&hidden, train)?)
    }

    fn apply(&self, layer: &Linear, x: &Tensor) -> candle_core::Result<Tensor> {
        let Some(quantizer) = &self.quantizer else {
            return layer.forward(x);
        };
        Linear::new(quantizer.emulate(layer.weight())?, layer.bias().cloned())
            .forward(&quantizer.emulate(x)?)
    }

    fn accuracy(&self, digits: &Digits) -> candle_core::Result<f32> {
        let guesses = self.forward(&digits.images, false)?.argmax(D::Minus1)?;
        guesses
            .eq(&digits.labels)?
            .to_dtype(DType::F32)?
            .mean_all()?
            .to_scalar()
    }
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
    let model = Mlp::new(nn::var_builder(&variables, DType::F32, &device), args.fp8)?;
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
        let logits = model.forward(&train.images.index_select(&rows[0], 0)?, true)?;
        let loss = nn::loss::cross_entropy(&logits, &train.labels.index_select(&rows[0], 0)?)?;
        optimiser.backward_step(&loss)?;
        Ok(vec![loss])
    };
    // SAFETY: only this thread uses the device. The model, the data and the optimiser outlive the
    // graph, and change only in place.
    let mut graph = unsafe { Graph::capture(&device, optimiser, step) }?;

    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} epochs, {eta} left")?;
    let progress = ProgressBar::new(args.epochs)
        .with_style(style)
        .with_position(first_epoch);
    let row_count = train.labels.elem_count();
    for epoch in first_epoch..args.epochs {
        graph
            .state_mut()
            .set_learning_rate(0.01 / (1.0 + 0.2 * epoch as f64));
        let order = random::default_generator(&device)?.randperm(row_count, DType::U32, &device)?;
        let mut losses = Vec::new();
        // The last, short batch is left out: a graph has fixed shapes.
        for batch in 0..row_count / BATCH {
            let rows = order.narrow(0, batch * BATCH, BATCH)?;
            losses.extend(match args.graph {
                true => graph.run(&[&rows])?,
                false => vec![step(graph.state_mut(), &[rows])?.remove(0).detach()],
            });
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
            TrainingState::of(&variables, graph.state())?
                .with_generator("default", random::state(&device)?)
                .with_counter("epochs", epoch + 1)
                .save(path)?;
        }
    }
    progress.finish_and_clear();

    println!("test accuracy {:.4}", model.accuracy(&test)?);
    Ok(())
}
