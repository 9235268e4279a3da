//! candle-nn's attention functions give its values when they are tracked, and gradients too.

use candle_accelerator::nn::attention::{
    AttnMask, flash_attn, flash_attn_varlen_cpu, flash_attn_varlen_unfused,
};
use candle_core::{Device, Tensor};

use super::layers::drawn;
use crate::support::{Result, assert_close};

/// Untracked inputs go to candle-nn itself, so that is the reference.
fn compare(
    shapes: [&[usize]; 2],
    attend: impl Fn([&Tensor; 3]) -> candle_core::Result<Tensor>,
) -> Result<()> {
    let inputs =
        [0, 1, 2].map(|seed| drawn(seed, shapes[seed.min(1) as usize], &Device::Cpu).into_inner());
    let tracked = attend(inputs.each_ref())?;
    assert_close(
        &tracked,
        &attend(inputs.each_ref().map(Tensor::detach).each_ref())?,
        1e-5,
    );
    let store = tracked.sqr()?.backward()?;
    assert!(inputs.iter().all(|input| store.get(input).is_some()));
    Ok(())
}

#[test]
fn flash_attn_follows_candle_nn() -> Result<()> {
    for queries in [1, 5] {
        let mask = AttnMask::Mask(drawn(3, &[queries, 7], &Device::Cpu).detach());
        let masks = [
            AttnMask::None,
            AttnMask::causal_with_offset(7 - queries),
            AttnMask::causal_with_offset(1),
            mask,
        ];
        for mask in masks {
            for (batch, max_bias, cap) in [
                (1, None, None),
                (1, None, Some(0.7)),
                (1, Some(8.0), None),
                (2, None, None),
                (2, Some(8.0), None),
            ] {
                if batch == 1 || !matches!(mask, AttnMask::Mask(_)) {
                    compare([&[batch, queries, 6, 8], &[batch, 7, 3, 8]], |[q, k, v]| {
                        flash_attn::<f32>(q, k, v, 0.4, mask.clone(), max_bias, cap)
                    })?;
                }
            }
        }
    }
    Ok(())
}

#[test]
fn packed_sequences_follow_candle_nn() -> Result<()> {
    let (of_queries, of_keys) = (
        Tensor::new(&[3u32, 0, 5], &Device::Cpu)?,
        Tensor::new(&[6u32, 2, 5], &Device::Cpu)?,
    );
    let slopes = Tensor::new(&[0.5f32, 0.25, 0.1, 0.0], &Device::Cpu)?;
    for function in [flash_attn_varlen_cpu, flash_attn_varlen_unfused] {
        for (left, right) in [(None, None), (Some(2), None), (Some(1), Some(2))] {
            for (causal, slopes) in [
                (false, None),
                (true, None),
                (false, Some(&slopes)),
                (true, Some(&slopes)),
            ] {
                compare([&[8, 4, 8], &[13, 2, 8]], |[q, k, v]| {
                    function(
                        q,
                        k,
                        v,
                        slopes,
                        &of_queries,
                        &of_keys,
                        5,
                        6,
                        0.4,
                        causal,
                        left,
                        right,
                    )
                })?;
            }
        }
    }
    Ok(())
}

#[test]
fn a_cap_brings_no_alibi_to_a_single_causal_query() -> Result<()> {
    let [q, kv] = [1, 7].map(|length| drawn(0, &[1, length, 2, 8], &Device::Cpu).detach());
    let attend = |mask| flash_attn::<f32>(&q, &kv, &kv, 0.4, mask, None, Some(0.7));
    assert_close(
        &attend(AttnMask::causal_with_offset(6))?,
        &attend(AttnMask::None)?,
        1e-5,
    );
    Ok(())
}
