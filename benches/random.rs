//! Draws and dropout, beside a clone, a fill and stock candle.
//!
//! | Case, in F32 | Target on one CPU thread at 2^20 | Target on a GPU |
//! |---|---|---|
//! | `rand`, `uniform` | 3 clones with AVX-512, 8 with AVX2 | 90% of the speed of `fill` |
//! | `randn`, `normal` | 5 clones with AVX-512, 12 with AVX2 | level with PyTorch |
//! | `dropout` | 5 times faster than `.candle` | 90% of the speed of `clone` |
//! | `randperm`, `multinomial`, `.torch_generator` | level with PyTorch | |
//! | the other distributions | twice as fast as PyTorch | |

mod support;

use candle_accelerator as accel;
use candle_accelerator::random::{Generator, TorchGenerator};
use candle_core::{DType, Device, Result, Tensor};
use criterion::Criterion;

/// The length of a row of weights.
const COLUMNS: usize = 1024;

/// Each case makes a tensor like its input, whose values are uniform in [0, 1).
type Case<G> = (&'static str, fn(&mut G, &Tensor) -> Result<Tensor>);

const FLOATS: &[Case<Generator>] = &[
    ("clone", |_, x| x.copy()),
    ("fill", |_, x| {
        accel::with_device(x.device(), || accel::ones(x.shape(), x.dtype()))
    }),
    ("rand", |g, x| g.rand(x.shape(), x.dtype(), x.device())),
    ("rand.candle", |_, x| x.rand_like(0.0, 1.0)),
    ("randn", |g, x| g.randn(x.shape(), x.dtype(), x.device())),
    ("randn.candle", |_, x| x.randn_like(0.0, 1.0)),
    ("uniform", |g, x| {
        g.uniform(-0.3..1.7, x.shape(), x.dtype(), x.device())
    }),
    ("normal", |g, x| {
        g.normal(0.3, 1.7, x.shape(), x.dtype(), x.device())
    }),
    ("truncated_normal", |g, x| {
        g.truncated_normal(0.0, 1.0, -2.0..=2.0, x.shape(), x.dtype(), x.device())
    }),
    ("bernoulli", |g, x| {
        g.bernoulli(0.3, x.shape(), x.dtype(), x.device())
    }),
    ("dropout", |g, x| g.dropout(x, 0.1)),
    ("dropout.candle", |_, x| candle_nn::ops::dropout(x, 0.1)),
    ("multinomial", |g, x| g.multinomial(x, COLUMNS, true)),
    ("multinomial_one", |g, x| g.multinomial(x, 1, false)),
    ("multinomial_distinct", |g, x| g.multinomial(x, 64, false)),
];

const INTEGERS: &[Case<Generator>] = &[
    ("randint", |g, x| {
        g.randint(0..1000, x.shape(), DType::I64, x.device())
    }),
    ("randperm", |g, x| {
        g.randperm(x.elem_count(), DType::I64, x.device())
    }),
    // Just above a power of two, half of all images are out of range.
    ("randperm.worst", |g, x| {
        g.randperm(x.elem_count() + 1, DType::I64, x.device())
    }),
];

const TORCH_FLOATS: &[Case<TorchGenerator>] = &[
    ("rand.torch_generator", |g, x| {
        g.rand(x.shape(), x.dtype(), x.device())
    }),
    ("randn.torch_generator", |g, x| {
        g.randn(x.shape(), x.dtype(), x.device())
    }),
    ("bernoulli.torch_generator", |g, x| {
        g.bernoulli(0.3, x.shape(), x.dtype(), x.device())
    }),
    ("dropout.torch_generator", |g, x| g.dropout(x, 0.1)),
];

const TORCH_INTEGERS: &[Case<TorchGenerator>] = &[
    ("randint.torch_generator", |g, x| {
        g.randint(0..1000, x.shape(), DType::I64, x.device())
    }),
    ("randperm.torch_generator", |g, x| {
        g.randperm(x.elem_count(), DType::I64, x.device())
    }),
];

fn measure_all<G>(
    criterion: &mut Criterion,
    cases: &[Case<G>],
    seeded: fn(u64) -> G,
    (device, dtype, elements): (&Device, DType, usize),
) {
    for &(name, work) in cases {
        // cuRAND has no 16-bit types.
        if matches!(name, "rand.candle" | "randn.candle")
            && device.is_cuda()
            && dtype == DType::BF16
        {
            continue;
        }
        support::measure(criterion, (name, device, dtype, elements), || {
            let float = if dtype.is_float() { dtype } else { DType::F32 };
            let x = Generator::new(0).rand((elements / COLUMNS, COLUMNS), float, device)?;
            let mut generator = seeded(1);
            Ok(move || work(&mut generator, &x))
        });
    }
}

fn main() {
    let mut criterion = support::criterion();
    for device in support::devices() {
        for &elements in support::sizes(&device) {
            for dtype in [DType::F32, DType::BF16, DType::I64] {
                let (ours, torch) = match dtype {
                    DType::I64 => (INTEGERS, TORCH_INTEGERS),
                    _ => (FLOATS, TORCH_FLOATS),
                };
                let setting = (&device, dtype, elements);
                measure_all(&mut criterion, ours, Generator::new, setting);
                if device.is_cpu() {
                    measure_all(&mut criterion, torch, TorchGenerator::new, setting);
                }
            }
        }
    }
    criterion.final_summary();
}
