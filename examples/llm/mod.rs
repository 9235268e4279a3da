//! What the language-model examples share: fetching and loading a model, and a decoder to run it.

#![allow(dead_code, reason = "each example uses only part of this")]

pub mod config;
pub mod decoder;
pub mod hub;
pub mod plot;
pub mod pretrained;
pub mod progress;
pub mod scheme;
pub mod template;
pub mod text;
