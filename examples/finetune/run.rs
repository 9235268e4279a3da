//! The training loop.

use std::fs;

use anyhow::{Context, Result, ensure};
use candle_accelerator::distributed::{Communicator, Reduction};
use candle_accelerator::nn::optim::{Accumulator, Schedule, clip_grad_norm};
use candle_accelerator::nn::{AdamW, Optimizer, TrainingState};
use candle_accelerator::{self as accel, autocast, no_grad};
use candle_core::{DType, Tensor};
use indicatif::{HumanCount, ProgressBar};

use super::args::Args;
use super::data::{self, Data, Sequence};
use super::history::History;
use super::llm::pretrained::Pretrained;
use super::llm::{progress, text};
use super::tuned::Tuned;

pub fn finetune(args: &Args, world: &Communicator) -> Result<()> {
    args.check(world.world_size())?;
    let text = text::read(&args.data)?;
    let source = Pretrained::find(&args.model)?;
    let positions = source.config.max_position_embeddings;
    ensure!(
        args.length.get() <= positions,
        "--length is above the model's {positions} positions"
    );
    let data = Data::new(&text, &source, args)
        .with_context(|| format!("cannot train on {}", args.data.display()))?;
    fs::create_dir_all(&args.output)
        .with_context(|| format!("creating {}", args.output.display()))?;

    accel::manual_seed(args.seed);
    let mut run = Run::new(
        args,
        world,
        Tuned::new(&source, args, world.device())?,
        data,
    )?;
    let first = if args.resume {
        run.resume().context("cannot resume")?
    } else {
        0
    };
    let last = args
        .stop_after
        .map_or(run.steps, |stop| stop.get().min(run.steps))
        .max(first);
    run.train(first, last)?;

    if last < run.steps {
        run.say(format!(
            "stopped after {last} of {} steps: add --resume to go on",
            run.steps
        ));
    } else if world.rank() == 0 {
        run.model.save(&source, args, world.device())?;
        run.say(format!("wrote {}", args.output.display()));
    }
    Ok(())
}

struct Run<'a> {
    args: &'a Args,
    world: &'a Communicator,
    model: Tuned,
    data: Data,
    optimiser: AdamW,
    accumulator: Accumulator,
    steps: usize,
    history: History,
    bar: ProgressBar,
}

impl<'a> Run<'a> {
    fn new(args: &'a Args, world: &'a Communicator, model: Tuned, data: Data) -> Result<Self> {
        world.broadcast_vars(&model.variables, 0)?;
        let steps = args
            .steps
            .map_or(data.training.len().div_ceil(args.batch.get()), usize::from);
        let run = Self {
            optimiser: model.optimiser(args)?,
            accumulator: Accumulator::new(model.sorted.clone())?,
            history: History::default(),
            bar: if world.rank() == 0 {
                progress::bar(steps, "training".into())
            } else {
                ProgressBar::hidden()
            },
            args,
            world,
            model,
            data,
            steps,
        };
        let trained: usize = run
            .model
            .sorted
            .iter()
            .map(|variable| variable.elem_count())
            .sum();
        let (device, ranks) = (accel::device_name(world.device()), world.world_size());
        run.say(format!(
            "training {} parameters on {device}, {ranks} rank(s)",
            HumanCount(trained as u64)
        ));
        let Data {
            training,
            validation,
            cut_short,
            ..
        } = &run.data;
        run.say(format!(
            "{} sequences, and {} for validation",
            training.len(),
            validation.len()
        ));
        if *cut_short > 0 {
            run.say(format!(
                "{cut_short} records are cut off at --length {}",
                args.length
            ));
        }
        Ok(run)
    }

    fn say(&self, line: String) {
        if self.world.rank() == 0 {
            self.bar.suspend(|| println!("{line}"));
        }
    }

    fn train(&mut self, first: usize, last: usize) -> Result<()> {
        let warm_up = self.args.warm_up.unwrap_or(self.steps / 20);
        let schedule = Schedule::cosine(self.args.peak_rate(), warm_up as u64, self.steps as u64);
        if first == 0 {
            self.validate(0)?;
        }
        self.bar.set_position(first as u64);
        self.bar.reset_eta();
        for step in first..last {
            self.optimiser.set_learning_rate(schedule.rate(step as u64));
            let loss = self.step(step)?;
            self.history.training.push((step, Some(loss)));
            self.bar.set_message(format!("loss {loss:.4}"));
            self.bar.inc(1);
            let done = step + 1;
            if done == last || done.is_multiple_of(self.args.every.get()) {
                self.say(format!("step {done}: training loss {loss:.4}"));
                self.validate(done)?;
                self.write_checkpoint(done)?;
            }
        }
        self.bar.finish_and_clear();
        match self.optimiser.skipped_steps()? {
            0 => {}
            count => self.say(format!(
                "{count} steps were skipped, since their gradients were not finite"
            )),
        }
        Ok(())
    }

    /// Gives the mean loss of the batch's targets.
    fn step(&mut self, step: usize) -> Result<f32> {
        let batch = self.data.batch(step, self.args.batch.get());
        // The ranks' gradients are averaged, so each counts that many times over.
        let weight = self.world.world_size() as f64 / target_count(&batch);
        let mut sums = Vec::new();
        for part in self.own_parts(&batch) {
            let sum = self.summed_loss(part)?;
            self.accumulator.add(&(&sum * weight)?.backward()?)?;
            sums.push(sum.detach());
        }
        let mut gradients = self.accumulator.take()?;
        self.world
            .average_gradients(&self.model.variables, &mut gradients)?;
        clip_grad_norm(&self.model.sorted, &mut gradients, self.args.clip)?;
        self.optimiser.step(&gradients)?;
        self.mean_over_ranks(&sums, &batch)
    }

    fn validate(&mut self, step: usize) -> Result<()> {
        let all = &self.data.validation;
        if !all.is_empty() {
            let sums = self
                .own_parts(all)
                .map(|part| no_grad(|| self.summed_loss(part)));
            let loss = self.mean_over_ranks(&sums.collect::<Result<Vec<_>, _>>()?, all)?;
            self.say(format!("step {step}: validation loss {loss:.4}"));
            self.history.validation.push((step, Some(loss)));
        }
        Ok(())
    }

    /// This rank's share of some sequences, in micro-batches.
    fn own_parts<'s>(&self, all: &'s [Sequence]) -> std::slice::Chunks<'s, Sequence> {
        let bound = |rank: usize| rank * all.len() / self.world.world_size();
        all[bound(self.world.rank())..bound(self.world.rank() + 1)]
            .chunks(self.args.micro_batch.get())
    }

    fn summed_loss(&self, sequences: &[Sequence]) -> candle_core::Result<Tensor> {
        let [tokens, targets] = data::tensors(sequences, self.world.device())?;
        autocast(self.args.precision.autocast(), || {
            self.model.decoder.summed_loss(&tokens, &targets)
        })
    }

    fn mean_over_ranks(&self, sums: &[Tensor], all: &[Sequence]) -> Result<f32> {
        let zero = Tensor::zeros((), DType::F32, self.world.device())?;
        let own = sums.iter().try_fold(zero, |total, sum| total + sum)?;
        let total = self.world.all_reduce(&own, Reduction::Sum)?;
        // If another rank has died, this says so, where a plain read would give NaN.
        self.world.synchronize()?;
        Ok(total.to_scalar::<f32>()? / target_count(all) as f32)
    }

    fn write_checkpoint(&self, steps: usize) -> Result<()> {
        if self.world.rank() == 0 {
            let path = self.args.checkpoint();
            fs::create_dir_all(path.with_file_name(""))?;
            self.history.write(&self.args.output)?;
            TrainingState::of(&self.model.variables, &self.optimiser)?
                .with_counter("steps", steps as u64)
                .with_counter("fingerprint", self.fingerprint())
                .save(path)?;
        }
        Ok(())
    }

    /// Gives the number of steps that are done.
    fn resume(&mut self) -> Result<usize> {
        let saved = TrainingState::load(self.args.checkpoint())?;
        ensure!(
            saved.counter("fingerprint")? == self.fingerprint(),
            "the checkpoint is of a run with other data or settings"
        );
        saved.restore(&self.model.variables, &mut self.optimiser)?;
        let steps = saved.counter("steps")? as usize;
        self.history = History::read(&self.args.output, steps)?;
        Ok(steps)
    }

    fn fingerprint(&self) -> u64 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(format!("{} {}", self.args.outline(), self.steps).as_bytes());
        for Sequence { tokens, given } in &self.data.training {
            for number in [*given as u32, tokens.len() as u32].iter().chain(tokens) {
                hasher.update(&number.to_le_bytes());
            }
        }
        hasher.finalize().into()
    }
}

fn target_count(sequences: &[Sequence]) -> f64 {
    sequences.iter().map(Sequence::target_count).sum::<usize>() as f64
}
