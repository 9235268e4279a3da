//! Which kernels candle's `QMatMul` takes. It has one switch for the whole process.

use std::sync::atomic::{AtomicBool, Ordering};

static LACKS_MACHINE_CODE: AtomicBool = AtomicBool::new(false);

/// For a machine with a GPU that cannot run candle's faster kernels, which are machine code.
pub(super) fn always_use_ptx() {
    LACKS_MACHINE_CODE.store(true, Ordering::Relaxed);
    force_dmmv(true);
}

/// candle's `set_force_dmmv`, except that it stays on where the faster kernels cannot run.
pub(crate) fn force_dmmv(is_wanted: bool) {
    let is_needed = LACKS_MACHINE_CODE.load(Ordering::Relaxed);
    candle_core::quantized::cuda::set_force_dmmv(is_wanted || is_needed);
}
