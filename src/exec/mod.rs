//! Controlling a run: scopes, timers, transfers and graphs.

mod graph;
mod scopes;
mod timer;
mod transfer;

pub(crate) use graph::GradientUse;
pub use graph::Graph;
pub use scopes::{Scopes, autocast, no_grad};
pub use timer::Timer;
pub use transfer::{HoldsTensors, Prefetch, Prefetched, SupportsDeviceTransfer};
pub(crate) use transfer::{copied, copied_storage, detached_copy, moved};
pub(crate) use transfer::{holds_tensors, visit_broadcast};
