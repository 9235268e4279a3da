//! Timers. Only the order of their readings is tested, never a speed.

use std::thread;
use std::time::{Duration, Instant};

use candle_accelerator::{self as accel, Timer};
use candle_core::{DType, Device};

use crate::support::*;

on_each_device!(
    timers_nest_and_cover_the_interval,
    timers_cross_threads,
    a_closure_is_timed
);

const PAUSE: Duration = Duration::from_millis(20);

fn timers_nest_and_cover_the_interval(device: &Device) -> Result<()> {
    let wall = Instant::now();
    let outer = Timer::start(device)?;
    thread::sleep(PAUSE);
    let inner = Timer::start(device)?;
    thread::sleep(PAUSE);
    let (inner, so_far, outer) = (inner.stop()?, outer.elapsed()?, outer.stop()?);
    assert!(
        PAUSE / 2 < inner && inner < so_far && so_far <= outer,
        "{inner:?} {so_far:?} {outer:?}"
    );
    assert!(outer <= 2 * wall.elapsed());
    Ok(())
}

fn timers_cross_threads(device: &Device) -> Result<()> {
    let timers = [Timer::start(device)?, Timer::start(device)?];
    thread::sleep(PAUSE);
    for stopping in timers.map(|timer| thread::spawn(|| timer.stop())) {
        assert!(stopping.join().unwrap()? > PAUSE / 2);
    }
    Ok(())
}

fn a_closure_is_timed(device: &Device) -> Result<()> {
    let work = || accel::with_device(device, || accel::ones(1 << 16, DType::F32)?.sum_all());
    let (sum, elapsed) = Timer::time(device, work)?;
    assert!(sum.to_scalar::<f32>()? == 65536.0 && !elapsed.is_zero());
    assert_fails(
        Timer::time::<()>(device, || candle_core::bail!("inner")),
        &["inner"],
    );
    Ok(())
}

#[needs(two_gpus)]
#[test]
fn timers_on_two_gpus_overlap() -> Result<()> {
    let [first, second] = gpus();
    let (a, b) = (Timer::start(first)?, Timer::start(second)?);
    thread::sleep(PAUSE);
    assert!(a.stop()?.min(b.stop()?) > PAUSE / 2);
    Ok(())
}
