//! The ops behind the layers. Each folder has the checks, the definition and the gradient in
//! `mod.rs`, and one file for each device.

pub(crate) mod activation;
pub(crate) mod attention;
pub(crate) mod channel_norm;
mod column_sums;
pub(crate) mod convolution;
pub(crate) mod cross_entropy;
pub(crate) mod embedding;
pub(crate) mod given;
pub(crate) mod gradients;
mod indices;
pub(crate) mod kv_cache;
pub(crate) mod linear;
pub(crate) mod narrow;
pub(crate) mod norm;
mod operands;
mod product;
pub(crate) mod recompute;
pub(crate) mod resample;
pub(crate) mod rope;
pub(crate) mod scaled_matmul;
pub(crate) mod softmax;
mod transpose;
