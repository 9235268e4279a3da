//! Trains a small character-level transformer on the CPU, on one GPU or on several.
//!
//! ```sh
//! cargo build --release --features cuda --example train_gpt
//! target/release/examples/train_gpt --plot loss.svg
//! torchrun --no-python --nproc-per-node 2 target/release/examples/train_gpt --fp8
//! ```

mod corpus;
mod model;
#[path = "../llm/plot.rs"]
mod plot;
#[path = "../llm/text.rs"]
#[expect(dead_code, reason = "this example reads no JSON")]
mod text;

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_accelerator::distributed::{Communicator, Reduction};
use candle_accelerator::nn::optim::Schedule;
use candle_accelerator::nn::{self, AdamW, Optimizer, VarMap};
use candle_accelerator::random::{self, Generator};
use candle_accelerator::{self as accel, Timer, cuda};
use candle_core::{DType, Device, Tensor};
use clap::Parser;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use rand::Rng;

use corpus::Corpus;
use model::{CONTEXT, Config, Gpt, HEAD_SIZE};

#[global_allocator]
static ALLOCATOR: accel::CachingAllocator = accel::CachingAllocator;

/// The windows of one step, over all ranks.
const BATCH: usize = 16;
const LEARNING_RATE: f64 = 2e-3;
const SAMPLE_LENGTH: usize = 80;
const TEMPERATURE: f64 = 0.7;

/// Trains a small character-level transformer.
#[derive(Parser)]
struct Args {
    /// Fixes the initial weights, the batches, dropout and the sample
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many batches to train on
    #[arg(long, default_value = "200")]
    steps: NonZeroUsize,
    /// A UTF-8 text to learn [default: a short built-in story]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// Multiply in FP8 inside the blocks
    #[arg(long)]
    fp8: bool,
    /// The share of each block's outputs to drop, from 0 to below 1
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true)]
    dropout: f64,
    /// Draw the loss curve to this file
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    ensure!(
        (0.0..1.0).contains(&args.dropout),
        "--dropout must be from 0 to below 1, not {}",
        args.dropout
    );
    let corpus = Corpus::load(args.text.as_deref())?;

    // Without a launcher, this is a world of one on the detected device.
    let world = Communicator::from_env()?;
    let (device, ranks) = (world.device(), world.world_size());
    ensure!(
        ranks <= BATCH,
        "{ranks} ranks cannot split a batch of {BATCH}"
    );
    let attention = nn::select_attention(None, HEAD_SIZE, DType::F32, device)?;
    if world.rank() == 0 {
        println!("device {}, {ranks} rank(s)", accel::device_name(device));
        println!("attention {attention}");
    }

    accel::manual_seed(args.seed);
    let config = Config {
        alphabet: corpus.alphabet.len(),
        attention: attention.backend,
        dropout: args.dropout,
        fp8: args.fp8,
    };
    let variables = VarMap::new();
    let model = Gpt::new(&config, nn::var_builder(&variables, DType::F32, device))?;
    world.broadcast_vars(&variables, 0)?;

    let timer = Timer::start(device)?;
    let losses = train(&args, &corpus, &model, &variables, &world)?;
    let seconds = timer.stop()?.as_secs_f64();
    if world.rank() != 0 {
        return Ok(());
    }

    println!("\n{}\n", sample(&corpus, &model, device)?);
    println!(
        "{:.0} tokens per second",
        (losses.len() * BATCH * CONTEXT) as f64 / seconds
    );
    match peak_memory(device) {
        Ok(bytes) => println!("peak memory {}", HumanBytes(bytes)),
        Err(reason) => println!("peak memory unknown: {reason}"),
    }
    println!("loss {:.4}", losses[losses.len() - 1]);
    if let Some(path) = &args.plot {
        let curve = ("training", (1..).zip(losses).collect());
        accel::save_file(path, plot::loss_curves("character", &[curve])?)?;
    }
    Ok(())
}

/// Gives the loss of each step, over the whole batch.
fn train(
    args: &Args,
    corpus: &Corpus,
    model: &Gpt,
    variables: &VarMap,
    world: &Communicator,
) -> Result<Vec<f32>> {
    let (device, rank, ranks) = (world.device(), world.rank(), world.world_size());
    let mut optimiser = AdamW::new_lr(variables.all_vars(), LEARNING_RATE)?;
    // Every rank draws the same batch and takes its share, but has dropout masks of its own.
    let root = Generator::new(args.seed);
    let mut batches = root.derive(0);
    random::set_state(device, root.derive(1 + rank as u64).state())?;
    let share = rank * BATCH / ranks..(rank + 1) * BATCH / ranks;
    let weight = (share.len() * ranks) as f64 / BATCH as f64;

    let steps = args.steps.get();
    let schedule = Schedule::linear(LEARNING_RATE, steps as u64 / 20, steps as u64 + 1);
    let progress = match rank {
        0 => ProgressBar::new(steps as u64),
        _ => ProgressBar::hidden(),
    };
    progress.set_style(ProgressStyle::with_template(
        "{bar:30} {pos}/{len} steps, {eta} left",
    )?);
    let mut losses = Vec::new();
    for step in 1..=steps {
        let starts = [(); BATCH].map(|()| batches.random_range(0..corpus.windows()));
        let (inputs, targets) = corpus.batch(&starts[share.clone()], device)?;
        let loss = (model.loss(&inputs, &targets)? * weight)?;
        let mut grads = loss.backward()?;
        world.average_gradients(variables, &mut grads)?;
        optimiser.set_learning_rate(schedule.rate(step as u64));
        optimiser.step(&grads)?;

        let loss = world.all_reduce(&loss.detach(), Reduction::Mean)?;
        // Unlike a plain read, this gives up if another rank has died.
        world.synchronize()?;
        let loss = loss.to_scalar::<f32>()?;
        ensure!(loss.is_finite(), "the loss became {loss} at step {step}");
        losses.push(loss);
        progress.inc(1);
        if rank == 0 && (step == 1 || step == steps || step % steps.div_ceil(10) == 0) {
            progress.suspend(|| println!("step {step}: loss {loss:.4}"));
        }
    }
    progress.finish_and_clear();
    Ok(losses)
}

/// The start of the text, as the model continues it.
fn sample(corpus: &Corpus, model: &Gpt, device: &Device) -> Result<String> {
    let mut generator = random::default_generator(device)?;
    let mut ids = corpus.ids[..CONTEXT].to_vec();
    for _ in 0..SAMPLE_LENGTH {
        let window = Tensor::new(&ids[ids.len() - CONTEXT..], device)?.unsqueeze(0)?;
        let logits = model.next_logits(&window)?;
        let weights = nn::ops::softmax_last_dim(&(logits / TEMPERATURE)?)?;
        ids.extend(
            generator
                .multinomial(&weights, 1, true)?
                .to_dtype(DType::U32)?
                .to_vec1::<u32>()?,
        );
    }
    Ok(corpus.decode(&ids))
}

/// That of a GPU's tensors, or on the CPU that of the whole process, which Linux keeps.
fn peak_memory(device: &Device) -> Result<u64> {
    if device.is_cuda() {
        return Ok(cuda::memory_stats(device)?.peak_allocated as u64);
    }
    let status = fs::read_to_string("/proc/self/status").context("this needs Linux or a GPU")?;
    let mut words = status
        .split_whitespace()
        .skip_while(|&word| word != "VmHWM:");
    Ok(1024
        * words
            .nth(1)
            .context("the system keeps no peak")?
            .parse::<u64>()?)
}
