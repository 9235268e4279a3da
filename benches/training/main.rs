//! The training step, with the allocator that keeps freed memory.

mod run;

#[global_allocator]
static ALLOCATOR: candle_accelerator::CachingAllocator = candle_accelerator::CachingAllocator;

use run::main;
