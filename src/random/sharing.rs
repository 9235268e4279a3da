//! One model on several devices.
//!
//! `manual_seed` starts every device on the same sequence. A model that spans some would get the
//! same weights, and the same dropout masks, on each.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::DeviceLocation;

use super::{Generator, default_generator, defaults};
use crate::error::Result;

/// How far apart the devices' masks are read. No run draws so many blocks.
const MASK_DISTANCE: u64 = 1 << 56;

thread_local! {
    /// The devices on which this thread has drawn masks, in order, each with its last seed.
    static MASKED: RefCell<Vec<(DeviceLocation, u64)>> = const { RefCell::new(Vec::new()) };
    /// The run that those belong to.
    static RUN: Cell<u64> = const { Cell::new(0) };
}

/// How often the process has been seeded. Each time starts a run for every thread.
static RUNS: AtomicU64 = AtomicU64::new(0);

fn with_masked<R: Default>(body: impl FnOnce(&mut Vec<(DeviceLocation, u64)>) -> R) -> R {
    let run = RUNS.load(Ordering::Relaxed);
    if RUN.replace(run) != run {
        let _ = MASKED.try_with(RefCell::take);
    }
    MASKED
        .try_with(|masked| body(&mut masked.borrow_mut()))
        .unwrap_or_default()
}

/// The default generator, for a dropout mask. If this thread has used its seed on other devices, it
/// reads another part of the sequence, so the device's later draws are what they would have been.
pub(crate) fn mask_generator(device: DeviceLocation) -> Result<Generator> {
    let generator = default_generator(device)?;
    let seed = generator.initial_seed();
    let earlier = with_masked(|masked| {
        let known = masked.iter().position(|&(other, _)| other == device);
        match known {
            Some(index) => masked[index].1 = seed,
            None => masked.push((device, seed)),
        }
        let before = masked.iter().take_while(|&&(other, _)| other != device);
        before.filter(|&&(_, other)| other == seed).count()
    });
    Ok(generator.shifted(MASK_DISTANCE.wrapping_mul(earlier as u64)))
}

/// A new run starts, which may be on any device.
pub(super) fn forget_masks() {
    with_masked(Vec::clear);
}

/// The same for all threads.
pub(super) fn forget_masks_everywhere() {
    RUNS.fetch_add(1, Ordering::Relaxed);
}

/// A device that goes back within its run must repeat its masks.
pub(super) fn forget_masks_unless_rewound(device: DeviceLocation, seed: u64) {
    if !with_masked(|masked| masked.contains(&(device, seed))) {
        forget_masks();
    }
}

/// When the result is dropped, this thread knows of the masks that it knows of now.
pub(super) fn keep_masks() -> impl Sized {
    struct Kept(Vec<(DeviceLocation, u64)>);

    impl Drop for Kept {
        fn drop(&mut self) {
            with_masked(|masked| std::mem::swap(masked, &mut self.0));
        }
    }

    Kept(with_masked(|masked| masked.clone()))
}

/// Runs `draw` with the default generator of `device`, as if it were also that of the `others`
/// that have its seed: it starts from the furthest of them, and they all move on with it.
pub(crate) fn draw_jointly<T>(
    device: DeviceLocation,
    others: &[DeviceLocation],
    draw: impl FnOnce(&mut Generator) -> candle_core::Result<T>,
) -> candle_core::Result<T> {
    let mut generator = default_generator(device)?;
    let catch_up = |behind, ahead| {
        defaults::with(|all| {
            let (ahead, behind) = (all.of(ahead).0, &mut all.of(behind).0);
            if behind.seed == ahead.seed {
                behind.offset = behind.offset.max(ahead.offset);
            }
        });
    };
    others.iter().for_each(|&other| catch_up(device, other));
    let drawn = draw(&mut generator)?;
    others.iter().for_each(|&other| catch_up(other, device));
    Ok(drawn)
}
