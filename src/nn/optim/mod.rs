//! Optimisers, and what goes around their steps: clipping, accumulation and schedules.

mod accumulator;
mod adamw;
mod gradients;
mod schedule;
mod sgd;
pub(crate) mod state;

pub use accumulator::Accumulator;
pub use adamw::AdamW;
pub use candle_nn::optim::{Optimizer, ParamsAdamW};
pub use gradients::{clip_grad_norm, missing_gradients, sorted_vars};
pub use schedule::Schedule;
pub use sgd::{ParamsSGD, SGD};
pub use state::OptimizerState;
