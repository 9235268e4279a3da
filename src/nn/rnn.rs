//! Recurrent layers. They are candle-nn's, with initial weights that follow the seed.

use candle_core::Result;
use candle_nn::VarBuilder;
pub use candle_nn::rnn::{Direction, GRU, GRUConfig, GRUState, LSTM, LSTMConfig, LSTMState, RNN};

use super::builders::seeded;

/// An [`LSTM`] of `vb`'s weights and biases.
///
/// # Errors
/// If `vb` cannot give them in these sizes.
pub fn lstm(in_dim: usize, hidden_dim: usize, config: LSTMConfig, vb: VarBuilder) -> Result<LSTM> {
    candle_nn::lstm(in_dim, hidden_dim, config, seeded(vb))
}

/// A [`GRU`] of `vb`'s weights and biases.
///
/// # Errors
/// If `vb` cannot give them in these sizes.
pub fn gru(in_dim: usize, hidden_dim: usize, config: GRUConfig, vb: VarBuilder) -> Result<GRU> {
    candle_nn::gru(in_dim, hidden_dim, config, seeded(vb))
}
