//! Collectives between GPUs, on NCCL, and the two steps of data-parallel training.
//!
//! Each *rank* is a process or a thread with one GPU. NCCL is loaded when a second rank joins, so
//! the same program runs alone on a laptop and under `torchrun --no-python` or `srun` on a cluster.
//!
//! ```
//! use candle_accelerator::distributed::Communicator;
//! use candle_accelerator::candle_core::{DType, Module, Tensor};
//! use candle_accelerator::candle_nn::{self, Optimizer, SGD, VarBuilder, VarMap};
//!
//! let world = Communicator::from_env()?;
//! let vars = VarMap::new();
//! let model = candle_nn::linear(4, 1, VarBuilder::from_varmap(&vars, DType::F32, world.device()))?;
//! world.broadcast_vars(&vars, 0)?;
//!
//! let mut optimizer = SGD::new(vars.all_vars(), 0.1)?;
//! let batch = Tensor::full(world.rank() as f32, (8, 4), world.device())?;
//! let mut grads = model.forward(&batch)?.sqr()?.mean_all()?.backward()?;
//! world.average_gradients(&vars, &mut grads)?;
//! optimizer.step(&grads)?;
//! # Ok::<(), candle_accelerator::Error>(())
//! ```
//!
//! Rank 0 admits only processes of its own [job](Config::secret). As with NCCL, nothing is encrypted.

mod collective;
mod communicator;
mod config;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(not(feature = "cuda"))]
#[path = "no_cuda.rs"]
mod cuda;
mod data_parallel;
mod exchange;
mod sampler;

pub use collective::Reduction;
pub use communicator::Communicator;
pub use config::Config;
pub use sampler::Sampler;
