//! The training step, with the system's allocator.

mod run;

use run::main;
