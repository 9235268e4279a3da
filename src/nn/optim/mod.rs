//! Optimisers, and what goes around their steps: clipping, accumulation and schedules.

mod accumulator;
pub(crate) mod adamw;
mod gradients;
mod schedule;

pub use accumulator::Accumulator;
pub use adamw::AdamW;
pub use candle_nn::optim::{Optimizer, ParamsAdamW, SGD};
pub use gradients::{clip_grad_norm, missing_gradients, sorted_vars};
pub use schedule::Schedule;
