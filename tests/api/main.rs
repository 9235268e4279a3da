//! Tests of the public API. One body serves the CPU and the GPU.

#[macro_use]
extern crate needs;
#[macro_use]
mod support;

mod attention;
mod backend;
mod distributed;
mod drills;
mod examples;
mod fp8;
mod fp8_checkpoint;
mod fp8_linear;
mod graph;
mod matmul;
mod memory;
mod nn;
mod one_binary;
mod ops;
mod platform;
mod published_checkpoints;
mod random;
mod scopes;
mod serving;
mod timer;
mod training;
mod transfer;
mod typed;

// `needs` reads these, and this makes cargo compile the tests again when one changes.
const _: [Option<&str>; 3] = [
    option_env!("GPUSIM"),
    option_env!("TEST_TWO_GPUS"),
    option_env!("CUDA_COMPUTE_CAP"),
];
