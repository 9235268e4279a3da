//! A drop-in for candle-nn: every item of version 0.11, under the same path and signature.
//!
//! ```
//! use candle_accelerator::nn as candle_nn;
//! ```
//!
//! The items that this module defines take the place of candle-nn's. None of them cuts a gradient:
//! it flows, or the call fails. The rest are candle-nn's own.
//!
//! The layers are fused ops for F32, BF16 and F16 on the CPU and on CUDA, and sum in F32. They take
//! any layout, compute only the gradients that are wanted, give the same bits in every run, and can
//! be captured in a [`Graph`](crate::Graph). For F64, and on Metal, they are made of candle's ops.
//!
//! Beyond candle-nn there are [`attention()`], [`ops::silu_mul`], [`loss::CrossEntropy`], seeded
//! weights from [`var_builder()`], FP8 layers and checkpoints, for serving [`quantize_weights`] and
//! [`kv_cache::DecodeCache`], and for training [`as_variables`],
//! [`Lora`], [`recompute()`], the tools of [`optim`] and [`TrainingState`].

pub mod activation;
pub mod attention;
pub mod batch_norm;
pub(crate) mod builders;
pub mod conv;
pub mod cpu_flash_attention;
mod dropout;
pub mod embedding;
mod fp8_linear;
pub mod group_norm;
pub mod kv_cache;
pub mod layer_norm;
pub mod linear;
pub mod loss;
pub mod moe;
pub mod ops;
pub mod optim;
pub mod rnn;
pub mod rotary_emb;
pub(crate) mod statistics;

/// Another path to [`attention::varlen`].
pub mod varlen_attention {
    pub use super::attention::varlen::flash_attn_varlen_unfused;
}

pub use candle_nn::{
    Func, FuncT, GRU, GRUConfig, Init, LSTM, LSTMConfig, Module, ModuleT, RNN, Sequential,
    VarBuilder, VarMap, encoding, func, func_t, init, sampling, seq, sequential, var_builder,
    var_map,
};

pub use crate::checkpoint::{Fp8Checkpoint, TrainingState};
pub use crate::dispatch::Fp8Recipe;
pub use crate::ops::attention::{
    AttentionBackend, AttentionChoice, AttentionOptions, attention, select_attention,
};
pub use crate::ops::recompute::{recompute, recompute_many};
pub use activation::{Activation, PReLU, prelu};
pub use batch_norm::{BatchNorm, BatchNormConfig, batch_norm};
pub use builders::{
    Lora, as_variables, emulate_weights, pin_precision, quantize_weights, var_builder,
    var_builder_with,
};
pub use conv::{
    Conv1d, Conv1dConfig, Conv2d, Conv2dConfig, ConvTranspose1d, ConvTranspose1dConfig,
    ConvTranspose2d, ConvTranspose2dConfig, conv_transpose1d, conv_transpose1d_no_bias,
    conv_transpose2d, conv_transpose2d_no_bias, conv1d, conv1d_no_bias, conv2d, conv2d_no_bias,
};
pub use dropout::{Dropout, dropout};
pub use embedding::{Embedding, embedding, narrow_embedding};
pub use fp8_linear::{Fp8Linear, fp8_linear, fp8_linear_no_bias};
pub use group_norm::{GroupNorm, group_norm};
pub use layer_norm::{
    LayerNorm, LayerNormConfig, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm,
};
pub use linear::{Linear, linear, linear_b, linear_no_bias};
pub use optim::{AdamW, Optimizer, ParamsAdamW, ParamsSGD, SGD};
pub use rnn::{gru, lstm};

/// For the few items through which a gradient cannot flow.
fn refuse_gradients<'a>(
    op: &'static str,
    inputs: impl IntoIterator<Item = &'a candle_core::Tensor>,
) -> candle_core::Result<()> {
    if !inputs.into_iter().any(crate::dispatch::wants_gradient) {
        return Ok(());
    }
    let reason = "has no backward pass, but an input wants a gradient; detach it, if it needs none";
    Err(crate::Error::unsupported(op, reason).into())
}

/// A `VarMap`'s own order differs from one process to the next.
pub(crate) fn by_name(variables: &VarMap) -> Vec<(String, candle_core::Var)> {
    let all = variables
        .data()
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner);
    let mut named = Vec::from_iter(all.clone());
    named.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    named
}
