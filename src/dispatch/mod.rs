//! The one way to write an op.
//!
//! | To | Use |
//! |---|---|
//! | run a `cpu.rs` or a `cuda.rs` on some tensors | [`kernel!`], which checks, locks and orders them, and picks the device and dtype |
//! | do work that has no tensor for an input | [`on_device!`] |
//! | give it a gradient | [`Op`] and [`apply`] |
//! | make it a layer, which runs on every device and dtype | [`Layer`] and [`apply_layer`] |
//! | change a tensor in place | [`edit`] |

mod autograd;
mod checks;
mod cpu;
mod edit;
mod element;
#[cfg(feature = "cuda")]
pub(crate) mod gpu;
mod kernel;
mod layer;
mod layout;
mod modes;
pub(crate) mod simd;

pub(crate) use autograd::{
    Backward, Gradients, Op, apply, needs_gradient, tensor_from, wants_gradient,
};
pub(crate) use checks::{checked_len, ensure_same_dtype, ensure_same_location};
pub(crate) use cpu::{Rows, as_cpu, cpu_storage, cpu_values, cpu_values_mut, read_values};
pub(crate) use edit::{Target, edit, edit_values};
pub(crate) use element::{Element, Float, with_dtype, with_element, with_float, with_narrow_float};
pub(crate) use kernel::{Locks, Operand, View, kernel, no_kernel, on_device};
pub(crate) use layer::{
    Layer, apply_layer, has_kernels, is_fused, keeps_second_order, runs_kernels, sum_dtype,
    widened, zeros_from,
};
pub(crate) use layout::merged_axes;
pub use modes::{Fp8Recipe, Precision};
pub(crate) use modes::{Modes, as_recorded, unscoped};
