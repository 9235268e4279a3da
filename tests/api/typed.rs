//! The typed kinds.

use candle_accelerator::cuda::kind::{self, Kind};
use candle_accelerator::cuda::{
    self, BFloat16Tensor, BoolTensor, ByteTensor, CharTensor, DoubleTensor, Float8Tensor,
    FloatTensor, HalfTensor, IntTensor, LongTensor, Typed,
};
use candle_accelerator::{self as accel, Error, Unavailable, platform};
use candle_core::{DType, Device, Tensor, Var};
use float8::F8E4M3;
use half::{bf16, f16};
use rand::prelude::*;

use crate::platform::machine;
use crate::support::{Process, Result, assert_fails, gpus, require_gpus, sim, values};

macro_rules! for_each_kind {
    ($name:ident => $body:expr) => {
        for_each_kind!($name in Float Double Half BFloat16 Float8 Byte Char Int Long Bool => $body)
    };
    ($name:ident in $($kind:ident)+ => $body:expr) => {$({
        type $name = kind::$kind;
        $body;
    })+};
}

/// Any element, exactly.
#[derive(Clone, Copy, Debug)]
enum Number {
    Real(f64),
    Whole(i64),
}

use Number::{Real, Whole};

/// The conversions that `cast` promises, on the host.
trait Value: Copy {
    fn number(self) -> Number;
    fn of(number: Number) -> Self;
}

macro_rules! value {
    ($($type:ty),+ => |$value:ident| $number:expr, |$any:ident| $of:expr) => {$(
        #[allow(clippy::unnecessary_cast)]
        impl Value for $type {
            fn number(self) -> Number {
                let $value = self;
                $number
            }
            fn of($any: Number) -> Self {
                $of
            }
        }
    )+};
}

value!(f32, f64 => |x| Real(x as f64), |n| match n { Real(x) => x as Self, Whole(i) => i as Self });
value!(u8, i8, i32, i64 => |i| Whole(i as i64), |n| match n { Real(x) => x as Self, Whole(i) => i as Self });
value!(f16, bf16 => |x| Real(x.to_f64()), |n| Self::from_f32(rounded_to_odd(n)));
value!(F8E4M3 => |x| Real(x.to_f32().into()), |n| Self::from_f32(rounded_to_odd(n)));
value!(bool => |b| Whole(b.into()), |n| f64::of(n) != 0.0);

/// The f32 from which a narrower float rounds as it would from the exact number.
fn rounded_to_odd(number: Number) -> f32 {
    let near = f32::of(number);
    let order = match number {
        Real(x) => x.partial_cmp(&near.into()),
        Whole(i) => Some(i128::from(i).cmp(&(near as i128))),
    };
    match order {
        Some(order) if near.to_bits() & 1 == 0 && order.is_gt() => near.next_up(),
        Some(order) if near.to_bits() & 1 == 0 && order.is_lt() => near.next_down(),
        _ => near,
    }
}

/// Edges, values that double rounding gets wrong, and random ones of every size.
fn samples<V: Value>() -> Vec<V> {
    let past_a_tie = |bits: i32| 1.0 + 2f64.powi(-bits) + 2f64.powi(-40);
    let reals = [
        0.0,
        0.5,
        0.999,
        2.5,
        127.9,
        128.0,
        255.5,
        256.0,
        448.0,
        465.0,
        65520.0,
        3e9,
        1e19,
        1e39,
        1e-3,
        1e-7,
        1e-40,
        1e-300,
        f64::INFINITY,
        f64::NAN,
        past_a_tie(4),
        past_a_tie(8),
        past_a_tie(11),
    ];
    let wholes = [
        1,
        127,
        128,
        255,
        256,
        2049,
        (1 << 30) + (1 << 22) + 1,
        (1 << 62) + (1 << 54) + 1,
        i64::MAX,
    ];
    let mut rng = StdRng::seed_from_u64(0);
    let mut numbers = vec![
        Whole(i64::MIN),
        Whole(i32::MIN.into()),
        Whole(i32::MAX.into()),
    ];
    numbers.extend(reals.into_iter().flat_map(|x| [Real(x), Real(-x)]));
    numbers.extend(wholes.into_iter().flat_map(|i| [Whole(i), Whole(-i)]));
    for _ in 0..300 {
        numbers.push(Real(
            rng.random_range(-1.0..1.0) * 2f64.powi(rng.random_range(-12..20)),
        ));
        numbers.push(Whole(rng.random::<i64>() >> rng.random_range(0..64)));
    }
    numbers.into_iter().map(V::of).collect()
}

fn numbers<V: Value>(values: &[V]) -> Vec<Number> {
    values.iter().map(|value| value.number()).collect()
}

/// Asserts that each of `got` is the `rule`'s result for its input.
fn assert_converted(
    inputs: &[Number],
    got: &[Number],
    rule: fn(Number) -> Number,
    kinds: [&str; 2],
) {
    assert_eq!(got.len(), inputs.len());
    for (&input, got) in inputs.iter().zip(got) {
        // As text, NaN equals itself and -0 differs from 0.
        assert_eq!(
            format!("{got:?}"),
            format!("{:?}", rule(input)),
            "{input:?}, {kinds:?}"
        );
    }
}

/// Whether this GPU has the capability that the kind needs, which must be what the kind says.
fn is_expected<K: Kind>() -> bool {
    let least = match K::DTYPE {
        DType::BF16 => 80,
        DType::F8E4M3 => 89,
        _ => 0,
    };
    let built_without = K::DTYPE == DType::BF16 && option_env!("BUILD_TARGET") == Some("75");
    let expected = platform::current().has_capability(least, 0) && !built_without;
    assert_eq!(Typed::<K>::is_available(), expected, "{}", K::NAME);
    expected
}

#[needs(gpu)]
#[test]
fn every_kind_is_made_and_read_back() -> Result<()> {
    fn check<K: Kind<Value: Value>>() -> Result<()> {
        if !is_expected::<K>() {
            assert_fails(Typed::<K>::ones(1), &[K::NAME, "capability"]);
            return Ok(());
        }
        let [zero, one] = [0, 1].map(|i| K::Value::of(Whole(i)));
        assert_eq!(Typed::<K>::zeros((3, 7))?.to_vec()?, [zero; 21]);
        assert_eq!(Typed::<K>::ones((3, 7))?.to_vec()?, [one; 21]);
        assert_eq!(Typed::<K>::ones(())?.to_vec()?, [one]);
        assert_eq!(
            Typed::<K>::from_slice(&[], (2, 0))?
                .cast::<kind::Int>()?
                .dims(),
            [2, 0]
        );
        assert_eq!(Typed::<K>::ones((2, 0))?.to_vec()?, []);
        let all = samples::<K::Value>();
        let back = Typed::<K>::from_slice(&all, all.len())?.to_vec()?;
        assert_converted(&numbers(&all), &numbers(&back), |same| same, [K::NAME; 2]);
        assert_fails(
            Typed::<K>::from_slice(&[one], (2, 2)),
            &[K::NAME, "4 values", "got 1"],
        );
        assert_fails(Typed::<K>::zeros((1 << 40, 1 << 40)), &["too large"]);
        Ok(())
    }
    require_gpus(1);
    for_each_kind!(K => check::<K>()?);
    Ok(())
}

#[needs(gpu)]
#[test]
fn every_kind_converts_to_every_other() -> Result<()> {
    fn check<S: Kind, T: Kind<Value: Value>>(source: &Typed<S>, inputs: &[Number]) -> Result<()> {
        if is_expected::<T>() {
            let got = numbers(&source.cast::<T>()?.to_vec()?);
            assert_converted(
                inputs,
                &got,
                |input| T::Value::of(input).number(),
                [S::NAME, T::NAME],
            );
        } else {
            assert_fails(source.cast::<T>(), &[T::NAME, "capability"]);
        }
        Ok(())
    }
    fn check_from<S: Kind<Value: Value>>() -> Result<()> {
        if is_expected::<S>() {
            let all = samples::<S::Value>();
            let (source, inputs) = (Typed::<S>::from_slice(&all, all.len())?, numbers(&all));
            for_each_kind!(K => check::<S, K>(&source, &inputs)?);
        }
        Ok(())
    }
    require_gpus(1);
    for_each_kind!(K => check_from::<K>()?);
    Ok(())
}

#[needs(gpu)]
#[test]
fn a_view_converts_like_its_copy() -> Result<()> {
    require_gpus(1);
    let x = IntTensor::from_slice(&Vec::from_iter(-30..30), (6, 10))?;
    let offset = x.flatten_all()?.narrow(0, 1, 50)?;
    let broadcast = x.narrow(1, 3, 1)?.broadcast_as((6, 4))?;
    for view in [x.t()?, offset, broadcast] {
        let converted: DoubleTensor = IntTensor::try_from(view.clone())?.cast()?;
        assert_eq!(
            (converted.dims(), converted.to_vec()?),
            (view.dims(), values(&view))
        );
    }
    Ok(())
}

#[needs(gpu)]
#[test]
fn bytes_mean_what_their_kind_says() -> Result<()> {
    require_gpus(1);
    let bytes = Tensor::from(ByteTensor::from_slice(&[0, 2, 255], 3)?);
    let mask = BoolTensor::try_from(bytes.clone())?;
    assert_eq!(mask.to_vec()?, [false, true, true]);
    assert_eq!(mask.cast::<kind::Byte>()?.to_vec()?, [0, 1, 1]);
    let chars = CharTensor::from_bits(bytes)?;
    let numbers: LongTensor = chars.cast()?;
    assert_eq!(
        (numbers.to_vec()?, chars.bits().to_vec1::<u8>()?),
        (vec![0, 2, -1], vec![0, 2, 255])
    );
    assert_eq!(format!("{chars:?}"), "CharTensor([3], cuda:0)");
    assert_fails(
        CharTensor::from_bits(numbers.into()),
        &["U8", "I64 on cuda:0"],
    );
    Ok(())
}

#[needs(gpu)]
#[test]
fn gradients_flow_between_float_kinds() -> Result<()> {
    let [gpu] = gpus();
    let x = Var::new(&[1f32, -2.0], &gpu)?;
    let y: DoubleTensor = FloatTensor::try_from(x.as_tensor().clone())?.cast()?;
    let gradients = y.sqr()?.backward()?;
    assert_eq!(gradients.get(&x).unwrap().to_vec1::<f32>()?, [2.0, -4.0]);
    assert!(!y.cast::<kind::Int>()?.track_op());
    Ok(())
}

#[needs(gpusim, gpu)]
#[test]
fn kinds_use_the_current_gpu_and_never_wait_to_convert() {
    Process::simulated().env("GPUSIM_GPUS", "2").run(|| {
        assert!(HalfTensor::is_available() && accel::supports_dtype(0, DType::F16));
        let x = accel::with_device(1, || HalfTensor::zeros(4))?;
        let waits = sim::counted(["host_synchronisations"], || {
            assert!(
                x.cast::<kind::Float>()?
                    .device()
                    .same_device(&accel::device(1)?)
            );
            Ok(())
        });
        assert_eq!((waits, sim::count("contexts_created")), ([0], 1));
        Ok(())
    });
}

#[test]
fn try_from_names_what_it_wanted_and_got() -> Result<()> {
    let host = Tensor::zeros(2, DType::F32, &Device::Cpu)?;
    assert_fails(
        HalfTensor::try_from(host.clone()),
        &["HalfTensor", "F16 on a cuda", "F32 on cpu"],
    );
    assert_fails(
        FloatTensor::try_from(host),
        &["F32 on a cuda", "F32 on cpu"],
    );
    Ok(())
}

#[test]
fn without_a_gpu_each_kind_says_so_by_name() {
    fn check<K: Kind>() -> Result<()> {
        let cause = if cfg!(feature = "cuda") {
            "CUDA is not available"
        } else {
            "--features cuda"
        };
        assert_fails(Typed::<K>::availability(), &[K::NAME, cause]);
        let error = Error::from(Typed::<K>::zeros(1).unwrap_err());
        assert!(
            matches!(error, Error::Unavailable(Unavailable::Kind { kind, .. }) if kind == K::NAME)
        );
        assert!(!Typed::<K>::is_available() && !accel::supports_dtype("cuda", K::DTYPE));
        assert!(accel::supports_dtype("cpu", K::DTYPE));
        Ok(())
    }
    Process::new()
        .env("CUDA_VISIBLE_DEVICES", "")
        .may_complain()
        .run(|| {
            for_each_kind!(K => check::<K>()?);
            assert_fails(accel::dtype_availability("cpu", DType::F4), &["F4"]);
            Ok(())
        });
}

#[needs(gpu)]
#[test]
fn an_old_gpu_is_refused_with_its_capability() {
    machine("h100,t4").run(|| {
        cuda::availability()?;
        assert!(Float8Tensor::is_available());
        assert_fails(
            accel::dtype_availability(1, DType::BF16),
            &["cuda:1", "7.5"],
        );
        // Only a build for 7.5 can select the T4.
        if cuda::set_device(1).is_ok() {
            assert_fails(
                BFloat16Tensor::availability(),
                &["BFloat16Tensor", "8.0", "7.5"],
            );
        }
        Ok(())
    });
}
