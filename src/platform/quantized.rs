//! Which kernels candle's `QMatMul` takes. It has one switch for the whole process.

use candle_core::quantized::cuda::set_force_dmmv;
use parking_lot::Mutex;

static HOLDERS: Mutex<usize> = Mutex::new(0);

/// While any lives, the products take their plain kernels. The fast ones are machine code, and share
/// a scratch buffer, which a larger product frees and replaces.
#[must_use]
pub(crate) struct Plain(());

impl Plain {
    pub(crate) fn new() -> Self {
        let mut holders = HOLDERS.lock();
        *holders += 1;
        set_force_dmmv(true);
        Self(())
    }
}

impl Drop for Plain {
    fn drop(&mut self) {
        let mut holders = HOLDERS.lock();
        *holders -= 1;
        set_force_dmmv(*holders > 0);
    }
}

/// For a machine with a GPU that cannot run the fast ones.
pub(super) fn always_use_ptx() {
    std::mem::forget(Plain::new());
}
