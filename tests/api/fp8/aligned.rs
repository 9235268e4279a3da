//! Aligned BF16, which has kernels of its own on a GPU, held to the CPU's bits.

use candle_accelerator as accel;
use candle_accelerator::fp8::{Format, MxScale, Quantizer, Rounding, Scaling};
use candle_core::{DType, Device, Tensor};
use half::bf16;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use super::properties::assert_paths_agree;
use super::{E4M3, MX, sample};
use crate::support::{Process, Result, sim};

on_each_device!(
    every_value_in_every_kernel,
    blocks_of_every_shape,
    nvfp4_at_every_tensor_scale
);

const RCEIL: Scaling = Scaling::Mx(MxScale::Rceil);
const FP4: Quantizer = Quantizer::new(Format::E2M1);
const RANDOM: Rounding = Rounding::Stochastic { seed: 5 };

fn tensor(bits: &[u16], cols: usize, device: &Device) -> Result<Tensor> {
    let values = Vec::from_iter(bits.iter().copied().map(bf16::from_bits));
    Ok(Tensor::from_vec(values, ((), cols), device)?)
}

fn every_value_in_every_kernel(device: &Device) -> Result<()> {
    // Shuffling near values only keeps each block's codes apart, and most blocks free of NaN.
    let (mut bits, mut rng) = (Vec::from_iter(0..=u16::MAX), StdRng::seed_from_u64(0));
    bits.sort_by_key(|bits| bits & 0x7FFF);
    bits.chunks_mut(1280)
        .for_each(|near| near.shuffle(&mut rng));
    for infinity in [0x7F80, 0xFF80] {
        bits.extend([infinity].into_iter().chain(0x7E01..0x7E20));
    }
    bits.resize(65 * 1024, 0);
    let eight_bits = [E4M3, Quantizer::new(Format::E5M2), E4M3.rounding(RANDOM)];
    let quantizers = [Scaling::Fixed(0.3), Scaling::Row, MX, RCEIL]
        .into_iter()
        .flat_map(|scaling| eight_bits.map(|quantizer| quantizer.scaling(scaling)))
        .chain([MX, RCEIL, Scaling::Nvfp4].map(|scaling| FP4.scaling(scaling)))
        .chain([FP4.scaling(RCEIL).rounding(RANDOM)]);
    for quantizer in quantizers {
        assert_paths_agree(quantizer, &tensor(&bits, 1024, device)?)?;
    }
    Ok(())
}

fn blocks_of_every_shape(device: &Device) -> Result<()> {
    let block = |rows, cols| Scaling::Block { rows, cols };
    for (dims, scaling) in [
        ([1, 3, 768], Scaling::Row),
        ([1, 2, 5120], Scaling::Row),
        ([1, 2, 11_008], Scaling::Row),
        ([1, 1, 32_768], Scaling::Row),
        ([1, 3, 11_008], Scaling::Tensor),
        ([1, 1, 3_008], block(1, 1024)),
        ([1, 140, 256], block(128, 128)),
        ([2, 128, 256], block(128, 128)),
        ([2, 40, 64], block(32, 32)),
        ([1, 50, 96], block(24, 32)),
        ([1, 50, 96], block(24, 48)),
        ([1, 5, 4096], block(2, 2048)),
        ([1, 3, 48], MX),
    ] {
        let x = sample(1, &dims).to_dtype(DType::BF16)?.to_device(device)?;
        for rounding in [Rounding::NearestEven, RANDOM] {
            assert_paths_agree(E4M3.scaling(scaling).rounding(rounding), &x.copy()?)?;
        }
    }
    Ok(())
}

/// The kernel divides in a way of its own.
fn nvfp4_at_every_tensor_scale(device: &Device) -> Result<()> {
    let mut rng = StdRng::seed_from_u64(1);
    for amax in (0..0x7F80u16).step_by(331).chain([0x7F7F]) {
        let mut bits = vec![amax; 16];
        for _ in 0..127 {
            let largest = amax.saturating_sub(rng.random_range(0..2000));
            let mut value =
                || largest.saturating_sub(rng.random_range(0..500)) | rng.random_range(0..2) << 15;
            bits.extend([(); 16].map(|()| value()));
        }
        let rounding = if amax % 4 == 0 {
            RANDOM
        } else {
            Rounding::NearestEven
        };
        assert_paths_agree(
            FP4.scaling(Scaling::Nvfp4).rounding(rounding),
            &tensor(&bits, 64, device)?,
        )?;
    }
    Ok(())
}

#[needs(gpusim, hopper)]
#[test]
fn fp4_is_packed_as_it_is_rounded() {
    Process::simulated().run(|| {
        let x = sample(0, (4, 64))
            .to_dtype(DType::BF16)?
            .to_device(&accel::device(0)?)?;
        // NVFP4 first finds the tensor's amax, which starts from zero.
        for (scaling, launches) in [(MX, 1), (Scaling::Nvfp4, 3)] {
            let cast = || Ok(FP4.scaling(scaling).quantize_packed(&x).map(drop)?);
            assert_eq!(sim::counted(["kernel_launches"], cast), [launches]);
        }
        Ok(())
    });
}
