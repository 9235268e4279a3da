//! Drills that cross every feature: failing calls, many threads, and large inputs.

mod exhaustion;
mod faults;
mod growth;
mod hangs;
mod threads;
