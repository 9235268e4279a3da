//! The caches give candle-nn's values, and pass gradients.

use candle_accelerator::nn::{kv_cache as ours, moe};
use candle_core::{DType, Device, Tensor};
use candle_nn::kv_cache as stock;

use super::layers::drawn;
use crate::support::{Result, assert_fails, assert_same, values};

/// Feeds both caches pieces of one sequence, of which the first two are not tracked.
macro_rules! compare {
    ($device:expr, $cache:ident($($argument:expr),*), $joined:expr) => {{
        let (mut ours, mut stock) = (ours::$cache::new($($argument),*), stock::$cache::new($($argument),*));
        let sequence = drawn(0, &[1, 2, 20, 3], $device);
        for _ in 0..2 {
            let mut start = 0;
            for (index, len) in [1, 2, 1, 3, 1, 7, 1, 4].into_iter().enumerate() {
                let piece = sequence.narrow(2, start, len)?;
                let k = if index < 2 { piece.detach() } else { piece };
                let got: Tensor = $joined(ours.append(&k, &(&k * 2.0)?)?)?;
                let k = k.detach().contiguous()?;
                assert_same(&got, &$joined(stock.append(&k, &(&k * 2.0)?)?)?);
                assert_eq!(ours.current_seq_len(), stock.current_seq_len());
                start += len;
                if index >= 2 {
                    assert_gradient_reaches_what_is_held(&got, &sequence)?;
                }
            }
            ours.reset();
            stock.reset();
        }
    }};
}

/// With each value as key and twice that as value, half the sum of squares has a gradient of five
/// times each tracked value that the cache holds.
fn assert_gradient_reaches_what_is_held(held: &Tensor, sequence: &Tensor) -> Result<()> {
    let store = (held.sqr()? * 0.5)?.backward()?;
    let (held, gradient) = (values(held), values(store.get(sequence).unwrap()));
    for (index, (value, gradient)) in values(sequence).into_iter().zip(gradient).enumerate() {
        let counts = index / 3 % 20 >= 3 && held.contains(&value);
        assert!(
            (gradient - if counts { 5.0 * value } else { 0.0 }).abs() < 1e-5,
            "element {index}"
        );
    }
    Ok(())
}

fn values_and_gradients_pass_through(device: &Device) -> Result<()> {
    let both = |(k, v): (Tensor, Tensor)| Tensor::cat(&[k, v], 0);
    compare!(device, KvCache(2, 4), both);
    compare!(device, RotatingKvCache(2, 6), both);
    compare!(device, ConcatKvCache(2), both);
    compare!(device, InterleavedKvCache(3), candle_core::Result::Ok);
    Ok(())
}

fn what_cannot_pass_a_gradient_refuses_one(device: &Device) -> Result<()> {
    let mut builder = ours::ScatteredCacheBuilder::new(1, 4, DType::F32, device)?;
    let (mut cache, k) = (builder.make_cache(2, 3)?, drawn(0, &[1, 2, 1, 3], device));
    let places = builder.indices_and_mask(1, &[true])?;
    assert_fails(
        cache.append(&k, &k, &places),
        &["ScatteredKvCache", "gradient"],
    );
    let (keys, _) = cache.append(&k.detach(), &k.detach(), &places)?;
    assert_same(&keys.narrow(2, 0, 1)?, &k);
    assert_fails(
        moe::moe_gemm(&k, &k, &None, &k, &k, 1, false),
        &["moe_gemm", "gradient"],
    );
    Ok(())
}

on_each_device!(
    values_and_gradients_pass_through,
    what_cannot_pass_a_gradient_refuses_one
);

#[test]
fn a_later_step_leaves_the_keys_of_an_earlier_one_alone() -> Result<()> {
    let [first, second] = [0, 1].map(|seed| drawn(seed, &[1, 1, 3, 2], &Device::Cpu).detach());
    let mut ring = ours::RotatingCache::new(2, 4);
    let held = ring.append(&first)?;
    ring.append(&second)?;
    assert_same(&held, &first);

    let mut builder = ours::ScatteredCacheBuilder::new(1, 4, DType::F32, &Device::Cpu)?;
    let mut cache = builder.make_cache(1, 2)?;
    let (held, _) = cache.append(&first, &first, &builder.indices_and_mask(3, &[true])?)?;
    cache.append(&second, &second, &builder.indices_and_mask(3, &[true])?)?;
    assert_same(&held.narrow(2, 0, 3)?, &first);
    Ok(())
}
