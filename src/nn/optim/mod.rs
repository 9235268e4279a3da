//! Optimisers.

mod adamw;

pub use adamw::AdamW;
pub use candle_nn::optim::{Optimizer, ParamsAdamW, SGD};
