//! candle-nn's attention functions, with gradients.
//!
//! Each calls candle-nn's own if no input wants a gradient, and otherwise gives the same result
//! through [`attention`](super::attention()), which new code should call itself.

pub mod cpu_flash;
mod tracked;
pub mod varlen;

pub use candle_nn::attention::AttnMask;
pub use cpu_flash::flash_attn;
pub use cpu_flash::varlen::flash_attn_varlen_cpu;
pub use varlen::flash_attn_varlen_unfused;
