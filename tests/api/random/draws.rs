//! The same bits everywhere and for ever, and clear errors.

use candle_accelerator::random::Generator;
use candle_core::{DType, Device, Tensor};
use rand::{Rng, RngCore, SeedableRng};

use super::{CPU, FLOATS, bytes, every_draw};
use crate::support::*;

on_each_device!(
    values_are_pinned,
    every_length_equals_the_cpu,
    uniform_values_stay_below_one,
    rounding_never_leaves_the_range,
    certain_outcomes_are_certain,
    empty_shapes_draw_nothing,
    bad_parameters_are_shown,
);

/// These numbers are a promise. A change that fails this test must not be released.
fn values_are_pinned(device: &Device) -> Result<()> {
    // The first published Philox vector: the key and the counter are zero.
    let words = [0x6627_e8d5u32, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8];
    let units = words.map(|word| (word >> 8) as f32 / 16_777_216.0);
    assert_eq!(
        Generator::new(0)
            .rand(4, DType::F32, device)?
            .to_vec1::<f32>()?,
        units
    );

    let mut lines = String::new();
    let mut pin = |name: &str, tensor: Tensor, mut generator: Generator| {
        let checksum = crc32fast::hash(&bytes(&tensor));
        lines += &format!(
            "{name}: {checksum:08x}, then {:08x}\n",
            generator.next_u32()
        );
    };
    for (name, draw) in every_draw() {
        let mut generator = Generator::new(7).derive(3);
        pin(&name, draw(&mut generator, 4099, device)?, generator);
    }
    for replacement in [true, false] {
        let mut generator = Generator::new(7);
        let weights = generator.rand((5, 333), DType::F32, device)?;
        let indices = generator.multinomial(&weights, 99, replacement)?;
        pin(&format!("multinomial {replacement}"), indices, generator);
    }
    let pinned = std::fs::read_to_string(test_file("fixtures/generator_values.txt"))?;
    assert!(
        lines.lines().eq(pinned.lines()),
        "the values are now:\n{lines}"
    );
    Ok(())
}

fn every_length_equals_the_cpu(device: &Device) -> Result<()> {
    for (name, draw) in every_draw() {
        let (mut here, mut on_cpu) = (Generator::new(u64::MAX), Generator::new(u64::MAX));
        for len in [0, 1, 2, 3, 7, 17, 256, 1025] {
            let (got, expected) = (draw(&mut here, len, device)?, draw(&mut on_cpu, len, CPU)?);
            assert!(got.device().same_device(device) && got.dims() == [len]);
            assert!(bytes(&got) == bytes(&expected), "{name}, {len} values");
            assert_eq!(here.state(), on_cpu.state(), "{name}, {len} values");
        }
    }
    Ok(())
}

#[test]
fn the_thread_count_changes_nothing() -> Result<()> {
    let pools = [1, 3].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build());
    let [one, three] = pools.map(Result::unwrap);
    for (name, draw) in every_draw()
        .iter()
        .filter(|(name, _)| !name.ends_with(" F16"))
    {
        let work = || bytes(&draw(&mut Generator::new(1), (1 << 17) + 5, CPU).unwrap());
        assert!(one.install(work) == three.install(work), "{name}");
    }
    let weights = Generator::new(2).rand((700, 201), DType::F32, CPU)?;
    for replacement in [true, false] {
        let work = || {
            bytes(
                &Generator::new(1)
                    .multinomial(&weights, 191, replacement)
                    .unwrap(),
            )
        };
        assert!(one.install(work) == three.install(work));
    }
    Ok(())
}

#[test]
fn narrow_normals_are_rounded_f32_ones() -> Result<()> {
    let wide = Generator::new(1).randn(999, DType::F32, CPU)?;
    for dtype in [DType::F16, DType::BF16] {
        assert_same(
            &Generator::new(1).randn(999, dtype, CPU)?,
            &wide.to_dtype(dtype)?,
        );
    }
    Ok(())
}

fn uniform_values_stay_below_one(device: &Device) -> Result<()> {
    for dtype in FLOATS {
        let drawn = values(&Generator::new(1).rand(1_000_000, dtype, device)?);
        assert!(
            drawn.iter().all(|value| (0.0..1.0).contains(value)),
            "{dtype:?}"
        );
    }
    Ok(())
}

fn rounding_never_leaves_the_range(device: &Device) -> Result<()> {
    let mut generator = Generator::new(1);
    for dtype in FLOATS {
        for (low, high) in [(0.1, 0.102), (-1e-7, 0.0), (-6e4, 6e4), (255.0, 256.0)] {
            let drawn = values(&generator.uniform(low..high, 2000, dtype, device)?);
            assert!(
                drawn.iter().all(|value| (low..high).contains(value)),
                "{dtype:?} {low}"
            );
            for (mean, std) in [(0.0, 1.0), (-5.0, 1e-30), (3.0, 6e4)] {
                let drawn = generator.truncated_normal(mean, std, low..=high, 99, dtype, device)?;
                assert!(
                    values(&drawn)
                        .iter()
                        .all(|value| (low..=high).contains(value))
                );
            }
        }
    }
    Ok(())
}

fn certain_outcomes_are_certain(device: &Device) -> Result<()> {
    let (mut g, dtype) = (Generator::new(1), DType::F32);
    for (tensor, value) in [
        (g.bernoulli(0.0, 99, dtype, device)?, 0.0),
        (g.bernoulli(1.0, 99, dtype, device)?, 1.0),
        (g.uniform(2.5..2.5, 99, dtype, device)?, 2.5),
        (g.normal(2.5, 0.0, 99, dtype, device)?, 2.5),
        (
            g.truncated_normal(0.0, 1.0, 2.5..=2.5, 99, dtype, device)?,
            2.5,
        ),
        (g.randint(-4..-3, 99, DType::I64, device)?, -4.0),
    ] {
        assert_eq!(values(&tensor), [value; 99]);
    }
    let certain = Tensor::new(&[0f32, 1.0], device)?;
    assert_same(&g.bernoulli_each(&certain)?, &certain);
    for (bad, shown) in [(f32::NAN, "NaN"), (-1.0, "-1.0"), (2.0, "2.0")] {
        let (probabilities, before) = (Tensor::new(&[1.0, bad], device)?, g.state());
        let drawn = g.bernoulli_each(&probabilities);
        if device.is_cpu() {
            assert_fails(drawn, &["bernoulli_each", shown]);
            assert_eq!(g.state(), before);
        } else {
            assert_same(&drawn?, &Tensor::new(&[1.0, f32::NAN], device)?);
        }
    }
    Ok(())
}

fn empty_shapes_draw_nothing(device: &Device) -> Result<()> {
    let mut generator = Generator::new(1);
    for (_, draw) in every_draw() {
        assert_eq!(draw(&mut generator, 0, device)?.dims(), [0]);
    }
    for dims in [[2, 0], [0, 2]] {
        let empty = generator.rand(&dims, DType::BF16, device)?;
        assert_eq!(empty.dims(), dims);
        assert_same(&generator.bernoulli_each(&empty)?, &empty);
        let variable = candle_core::Var::from_tensor(&empty)?;
        assert_same(&generator.dropout(&variable, 0.5)?, &empty);
    }
    let no_rows = generator.rand((0, 3), DType::F32, device)?;
    assert_eq!(generator.multinomial(&no_rows, 2, false)?.dims(), [0, 2]);
    assert_eq!(generator.state(), Generator::new(1).state());
    assert_eq!(generator.randn((), DType::F64, device)?.rank(), 0);
    Ok(())
}

fn bad_parameters_are_shown(d: &Device) -> Result<()> {
    use DType::*;
    let (mut g, nan, infinity) = (Generator::new(1), f64::NAN, f64::INFINITY);
    assert_fails(g.rand(3, U32, d), &["F32", "U32"]);
    assert_fails(g.randn((1 << 40, 1 << 40), F32, d), &["too large"]);
    assert_fails(g.uniform(2.0..1.0, 3, F32, d), &["2.0..1.0", "reversed"]);
    assert_fails(g.uniform(0.0..nan, 3, F32, d), &["NaN"]);
    assert_fails(g.uniform(0.0..7e4, 3, F16, d), &["70000", "F16"]);
    assert_fails(g.uniform(-3e38..3e38, 3, F32, d), &["3e38", "width"]);
    assert_fails(g.uniform(1.001..1.002, 3, BF16, d), &["1.001", "no BF16"]);
    assert_fails(g.normal(infinity, 1.0, 3, F64, d), &["mean", "inf"]);
    assert_fails(g.normal(0.0, -1.5, 3, F32, d), &["std", "-1.5"]);
    assert_fails(
        g.truncated_normal(0.0, 0.0, 0.0..=1.0, 3, F32, d),
        &["std", "0.0"],
    );
    assert_fails(
        g.truncated_normal(0.0, 1.0, 2.0..=1.0, 3, F32, d),
        &["2.0..=1.0"],
    );
    assert_fails(g.truncated_normal(0.0, 1.0, nan..=1.0, 3, F32, d), &["NaN"]);
    assert_fails(
        g.truncated_normal(0.0, 1.0, 7e4..=infinity, 3, F16, d),
        &["70000", "F16"],
    );
    assert_fails(
        g.truncated_normal(0.0, 1e-200, 1.0..=2.0, 3, F64, d),
        &["1e200"],
    );
    assert_fails(g.randint(5..5, 3, I64, d), &["5..5", "empty"]);
    assert_fails(g.randint(0..257, 3, U8, d), &["0..257", "U8"]);
    assert_fails(g.randint(-1..2, 3, U32, d), &["-1..2", "U32"]);
    assert_fails(g.randint(0..2, 3, F32, d), &["I64", "F32"]);
    assert_fails(g.bernoulli(1.5, 3, U8, d), &["[0, 1]", "1.5"]);
    assert_fails(g.bernoulli(nan, 3, U8, d), &["NaN"]);
    assert_fails(g.randperm((1 << 32) + 1, U32, d), &["4294967297", "U32"]);
    assert_fails(g.randperm(1 << 63, I64, d), &["too large"]);
    assert_fails(g.randperm(usize::MAX, I64, d), &["do not fit"]);
    assert_fails(g.rand(1 << 60, F32, CPU), &["out of memory"]);
    assert_eq!(g.state(), Generator::new(1).state());
    Ok(())
}

#[test]
fn it_serves_the_rand_crate() {
    let mut generator = Generator::from_seed(9u64.to_le_bytes());
    assert_eq!(generator.state(), Generator::seed_from_u64(9).state());
    assert_eq!(generator.state(), Generator::new(9).state());

    let mut filled = [0; 5003];
    let mut by_blocks = generator.clone();
    generator.fill_bytes(&mut filled);
    for block in filled.chunks(16) {
        assert_eq!(block[..8], by_blocks.next_u64().to_le_bytes());
    }
    assert_eq!(generator.state(), by_blocks.state());
    assert!((3..9).contains(&generator.random_range(3..9)));
}

#[needs(gpusim, gpu)]
#[test]
fn draws_are_one_launch_and_never_wait() {
    Process::simulated().run(|| {
        let (device, mut generator) = (candle_accelerator::device(0)?, Generator::new(1));
        for (name, draw) in every_draw().iter().filter(|(name, _)| name.ends_with("32")) {
            let counts = sim::counted(["kernel_launches", "host_synchronisations"], || {
                Ok(draw(&mut generator, 100, &device).map(drop)?)
            });
            // The dropout case also draws its input.
            assert_eq!(
                counts,
                [1 + u64::from(name.starts_with("dropout")), 0],
                "{name}"
            );
        }
        Ok(())
    });
}

on_each_device!(a_draw_with_several_packets_to_a_thread_equals_the_cpus);

fn a_draw_with_several_packets_to_a_thread_equals_the_cpus(device: &Device) -> Result<()> {
    let draw = |device| Generator::new(3).rand((3 << 19) + 5, DType::F32, device);
    assert_same(&draw(device)?, &draw(&Device::Cpu)?);
    Ok(())
}
