//! Making tensors: on the current device, and of a kind that their type states.

pub(crate) mod cast;
mod create;
pub(crate) mod typed;

pub(crate) use cast::converted;
pub use create::{arange, full, ones, rand, randn, tensor, zeros};
pub(crate) use create::{from_host, full_on, zeros_on};
