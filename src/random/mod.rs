//! Seeded random tensors, with the same bits on every device.
//!
//! A [`Generator`] draws from the usual distributions. Each device has a
//! [default one](default_generator), which [`manual_seed`] seeds and which feeds the crate's
//! constructors, dropout and initial weights. The values depend only on the seed and on the draws
//! before: not on the device, the thread count or the release.
//!
//! ```
//! use candle_accelerator::{self as accel, candle_core::DType, random};
//!
//! let device = accel::detect_default_device()?;
//! random::manual_seed(7);
//! let mut generator = random::default_generator(&device)?;
//! let order = generator.randperm(1000, DType::U32, &device)?;
//! let weights = generator.truncated_normal(0.0, 0.02, -0.04..=0.04, (64, 64), DType::BF16, &device)?;
//! let checkpoint: Vec<u8> = random::state(&device)?.to_bytes();
//! # Ok::<(), accel::Error>(())
//! ```
//!
//! candle's own `Tensor::rand`, and the layers of stock candle-nn, do not use these generators,
//! and cannot be seeded on the CPU. Use their counterparts in [`nn`](crate::nn).

mod bernoulli_each;
mod defaults;
mod distribution;
mod draw;
mod dropout;
mod generator;
mod journal;
mod math;
mod multinomial;
pub(crate) mod philox;
mod sharing;
mod state;
mod tokens;
mod torch;

pub(crate) use defaults::{Fork, GpuSeed, Snapshot, seed_all_gpus, seed_gpu};
pub use defaults::{default_generator, fork_rng, initial_seed, manual_seed, set_state, state};
pub use generator::Generator;
pub(crate) use journal::undoing_draws_on_error;
pub(crate) use sharing::{draw_jointly, mask_generator};
pub use state::State;
pub use tokens::TokenSampler;
pub use torch::TorchGenerator;
