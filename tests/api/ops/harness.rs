//! Running one entry of the table at one size.

use candle_core::{DType, Device, Tensor, Var};
use rand::prelude::*;

use super::plain::Array;
use crate::support::{Result, values};

/// Two leading axes and a width, which each entry turns into the shapes of its inputs.
pub type Size = [usize; 3];

/// Odd, aligned, single, and empty on each axis.
pub const SMALL: [Size; 6] = [
    [2, 3, 37],
    [3, 2, 16],
    [1, 1, 1],
    [0, 3, 5],
    [2, 0, 5],
    [2, 3, 0],
];

pub enum Input {
    Floats(Vec<usize>),
    /// Floats of which no two neighbours are equal, for the largest to have a slope.
    Unequal(Vec<usize>),
    /// Floats that never want a gradient.
    Constants(Vec<usize>),
    /// Indices below a limit.
    Indices(Vec<usize>, usize, DType),
}

pub type Function = Box<dyn Fn(&[Tensor]) -> candle_core::Result<Tensor> + Sync>;
pub type Definition = Box<dyn Fn(&[Array]) -> Array + Sync>;

pub struct Entry {
    pub name: String,
    pub inputs: Box<dyn Fn(Size) -> Vec<Input> + Sync>,
    pub ours: Function,
    pub plain: Definition,
    /// Sizes at which its kernels take other paths.
    pub large: &'static [Size],
    /// False for an op that draws afresh in a graph.
    pub repeats: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lying {
    Contiguous,
    /// With a gap before each row, so that none is aligned.
    Offset,
    /// With the first two axes swapped in memory.
    Swapped,
    /// With the last two axes swapped in memory.
    Transposed,
    /// With the first slice repeated.
    Broadcast,
}

impl Lying {
    fn apply(self, x: &Tensor) -> candle_core::Result<Tensor> {
        let last = x.rank() - 1;
        let swapped = |a, b| x.transpose(a, b)?.contiguous()?.transpose(a, b);
        match self {
            Self::Contiguous => Ok(x.clone()),
            Self::Offset => {
                x.pad_with_zeros(last, 1, 0)?
                    .contiguous()?
                    .narrow(last, 1, x.dim(last)?)
            }
            Self::Swapped => swapped(0, last.min(1)),
            Self::Transposed => swapped(last.saturating_sub(1), last),
            Self::Broadcast => x.narrow(0, 0, 1)?.broadcast_as(x.shape()),
        }
    }
}

pub struct Outcome {
    pub output: Tensor,
    pub gradients: Vec<Option<Tensor>>,
}

impl Outcome {
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.gradients.iter().flatten().chain([&self.output])
    }
}

pub struct Case<'a> {
    entry: &'a Entry,
    size: Size,
    kinds: Vec<Input>,
    arrays: Vec<Array>,
    cotangent: Array,
}

/// Values between -2 and 2 that every dtype holds exactly, and that are at no function's kink.
fn floats(dims: &[usize], rng: &mut StdRng) -> Array {
    Array::new(dims, |_| {
        (f64::from(rng.random_range(-64..64)) + 0.5) / 32.0
    })
}

impl<'a> Case<'a> {
    pub fn new(entry: &'a Entry, size: Size) -> Self {
        let (kinds, mut rng) = ((entry.inputs)(size), StdRng::seed_from_u64(11));
        let arrays: Vec<_> = (kinds.iter())
            .map(|kind| match kind {
                Input::Floats(dims) | Input::Constants(dims) => floats(dims, &mut rng),
                Input::Unequal(dims) => {
                    Array::new(dims, |at| ((at * 37 % 127) as f64 - 63.5) / 32.0)
                }
                Input::Indices(dims, limit, _) => {
                    Array::new(dims, |_| rng.random_range(0..*limit) as f64)
                }
            })
            .collect();
        let cotangent = floats(&(entry.plain)(&arrays).dims, &mut rng);
        Self {
            entry,
            size,
            kinds,
            arrays,
            cotangent,
        }
    }

    pub fn layouts(&self) -> &'static [Lying] {
        use Lying::*;
        match self.size.contains(&0) {
            true => &[Contiguous],
            false => &[Contiguous, Offset, Swapped, Transposed, Broadcast],
        }
    }

    pub fn inputs(
        &self,
        device: &Device,
        dtype: DType,
        tracked: &dyn Fn(usize) -> bool,
    ) -> Result<Vec<Tensor>> {
        let input = |(index, array): (usize, &Array)| match self.kinds[index] {
            Input::Indices(.., dtype) => array.tensor(dtype, device),
            Input::Floats(_) | Input::Unequal(_) if tracked(index) => {
                variable(&array.tensor(dtype, device)?)
            }
            _ => array.tensor(dtype, device),
        };
        self.arrays.iter().enumerate().map(input).collect()
    }

    pub fn cotangent(&self, device: &Device) -> Result<Tensor> {
        self.cotangent.tensor(DType::F32, device)
    }

    /// The op of `views`, and the gradients of the `leaves` that they were made from.
    pub fn differentiate(
        &self,
        leaves: &[Tensor],
        views: &[Tensor],
        cotangent: &Tensor,
    ) -> candle_core::Result<Outcome> {
        let output = (self.entry.ours)(views)?;
        let weighted = match output.elem_count() {
            // On a GPU, candle can neither sum an empty tensor nor start a backward pass from one.
            0 => candle_accelerator::nn::loss::mse(&output, &output.detach())?,
            _ => (&output * cotangent.to_dtype(output.dtype())?)?,
        };
        let store = weighted.backward()?;
        let gradients = leaves.iter().map(|leaf| store.get(leaf).cloned()).collect();
        Ok(Outcome { output, gradients })
    }

    pub fn run(
        &self,
        device: &Device,
        dtype: DType,
        lying: Lying,
        tracked: &dyn Fn(usize) -> bool,
    ) -> Result<Outcome> {
        let leaves = self.inputs(device, dtype, tracked)?;
        let views: Vec<_> = leaves
            .iter()
            .map(|leaf| lying.apply(leaf))
            .collect::<Result<_, _>>()?;
        let outcome = self.differentiate(&leaves, &views, &self.cotangent(device)?);
        Ok(outcome.map_err(|error| error.context(self.label(dtype, lying)))?)
    }

    fn label(&self, dtype: DType, lying: Lying) -> String {
        format!(
            "{} at {:?} in {dtype:?}, {lying:?}",
            self.entry.name, self.size
        )
    }

    pub fn check(&self, device: &Device, lying: Lying) -> Result<()> {
        let seen = |array: &Array| match lying {
            Lying::Broadcast => Array::new(&array.dims, |index| {
                array.values[index % (array.values.len() / array.dims[0])]
            }),
            _ => array.clone(),
        };
        let expected = (self.entry.plain)(&self.arrays.iter().map(seen).collect::<Vec<_>>());
        let exact = self.run(&Device::Cpu, DType::F64, lying, &|_| true)?;
        for (dtype, tolerance) in [
            (DType::F64, 1e-6),
            (DType::F32, 2e-5),
            (DType::F16, 4e-3),
            (DType::BF16, 3e-2),
        ] {
            // candle sums the gradient of a broadcast in its own dtype, and the terms may cancel.
            let tolerance = if lying == Lying::Broadcast {
                8.0 * tolerance
            } else {
                tolerance
            };
            let (label, outcome) = (
                self.label(dtype, lying),
                self.run(device, dtype, lying, &|_| true)?,
            );
            assert_eq!(outcome.output.dims(), expected.dims, "{label}");
            assert_near(
                &values(&outcome.output),
                &expected.values,
                tolerance,
                &label,
            );
            for (index, kind) in self.kinds.iter().enumerate() {
                let (Input::Floats(dims) | Input::Unequal(dims)) = kind else {
                    continue;
                };
                let label = format!("gradient {index} of {label}");
                let [got, exact] = [&outcome, &exact]
                    .map(|outcome| outcome.gradients[index].as_ref().expect(&label));
                assert_eq!((got.dims(), got.dtype()), (&dims[..], dtype), "{label}");
                assert_near(&values(got), &values(exact), tolerance, &label);
            }
        }
        Ok(())
    }

    /// Along a few single elements of each input, and along one direction that moves them all.
    pub fn check_finite_differences(&self) -> Result<()> {
        const STEP: f64 = 1e-5;
        let outcome = self.run(&Device::Cpu, DType::F64, Lying::Contiguous, &|_| true)?;
        let mut rng = StdRng::seed_from_u64(3);
        for (index, gradient) in outcome.gradients.iter().enumerate() {
            let Some(gradient) = gradient.as_ref().map(values) else {
                continue;
            };
            let dims = &self.arrays[index].dims;
            let singles = (0..gradient.len()).step_by(gradient.len() / 7 + 1);
            let singles = singles.map(|chosen| Array::new(dims, |at| f64::from(at == chosen)));
            for direction in singles.chain([floats(dims, &mut rng)]) {
                let at = |step: f64| {
                    let mut arrays = self.arrays.clone();
                    arrays[index] = Array::new(dims, |at| {
                        self.arrays[index].values[at] + step * direction.values[at]
                    });
                    dot(&(self.entry.plain)(&arrays).values, &self.cotangent.values)
                };
                // The mean of nothing is NaN whatever the inputs are.
                let slope = if at(0.0).is_nan() {
                    0.0
                } else {
                    (at(STEP) - at(-STEP)) / (2.0 * STEP)
                };
                let label = format!(
                    "gradient {index} of {}",
                    self.label(DType::F64, Lying::Contiguous)
                );
                assert_near(&[dot(&gradient, &direction.values)], &[slope], 1e-5, &label);
            }
        }
        Ok(())
    }
}

fn variable(tensor: &Tensor) -> Result<Tensor> {
    let variable = match tensor.elem_count() {
        0 => Var::zeros(tensor.shape(), tensor.dtype(), tensor.device())?,
        _ => Var::from_tensor(tensor)?,
    };
    Ok(variable.into_inner())
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Within `tolerance` of the largest expected magnitude, or of a tenth if that is more.
fn assert_near(got: &[f64], expected: &[f64], tolerance: f64, label: &str) {
    let bound = tolerance
        * expected
            .iter()
            .fold(0.1, |largest: f64, x| largest.max(x.abs()));
    assert_eq!(got.len(), expected.len(), "{label}");
    for (index, (a, b)) in got.iter().zip(expected).enumerate() {
        let near = (a - b).abs() <= bound || a.is_nan() && b.is_nan();
        assert!(
            near,
            "{label}: element {index} is {a:e}, not {b:e} ± {bound:e}"
        );
    }
}
