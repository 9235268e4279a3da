//! A drop-in for candle-nn. Change one line of a manifest, and its models train with every gradient:
//!
//! ```toml
//! candle-nn = { package = "candle-accelerator-nn", version = "0.2" }
//! ```
//!
//! This crate is [`candle_accelerator::nn`] and nothing else, with the features of candle-nn.
//!
//! ```
//! use candle_accelerator::candle_core::{Device, Module, Tensor, Var};
//! use candle_accelerator_nn as candle_nn;
//!
//! let weight = Var::new(&[1f32, 1.], &Device::Cpu)?;
//! let norm = candle_nn::RmsNorm::new(weight.as_tensor().clone(), 0.0);
//! let y = norm.forward(&Tensor::new(&[2f32, -2.], &Device::Cpu)?)?;
//! assert_eq!(y.backward()?.get(&weight).unwrap().to_vec1::<f32>()?, [1., -1.]);
//! # Ok::<(), candle_accelerator::Error>(())
//! ```

pub use candle_accelerator::nn::*;
