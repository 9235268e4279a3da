//! Draws inside graphs.

use candle_accelerator::random::{self, Generator, TorchGenerator};
use candle_accelerator::{self as accel, Graph, nn};
use candle_core::{DType, Device, Tensor, Var};

use super::{alone_on_each_device, bytes};
use crate::support::*;

type Outputs = candle_core::Result<Vec<Tensor>>;

fn step((generator, x): &mut (Generator, Var), _: &[Tensor]) -> Outputs {
    let device = x.device();
    let dropped = nn::Dropout::new(0.5).forward(x, true)?;
    let gradient = dropped.sum_all()?.backward()?.remove(x).unwrap();
    Ok(vec![
        dropped.detach(),
        gradient,
        generator.randn(9, DType::F32, device)?,
        random::default_generator(device)?.rand(9, DType::F32, device)?,
        generator.truncated_normal(0.0, 1.0, 1.0..=3.0, 9, DType::F32, device)?,
        generator.randperm(20, DType::U32, device)?,
    ])
}

fn start(device: &Device) -> Result<(Generator, Var)> {
    random::manual_seed(1);
    Ok((Generator::new(2), Var::ones(99, DType::F32, device)?))
}

#[needs(gpu)]
#[test]
fn replays_draw_what_eager_code_would() {
    alone_on_each_device(|device| {
        let reseed_at = |index, generator: &mut Generator| {
            if index == 6 {
                random::manual_seed(3);
                generator.set_state(Generator::new(4).state());
            }
        };
        let (mut eager, mut expected) = (start(device)?, Vec::new());
        for index in 0..8 {
            reseed_at(index, &mut eager.0);
            expected.push(step(&mut eager, &[])?);
        }
        let end = (random::state(device)?, eager.0.state());

        // SAFETY: the process is alone on its GPU, and the graph owns all that the step uses.
        let mut graph = unsafe { Graph::capture(device, start(device)?, step) }?;
        for (index, expected) in expected.iter().enumerate() {
            reseed_at(index, &mut graph.state_mut().0);
            let got = graph.run(&[])?;
            assert!(
                got.iter().map(bytes).eq(expected.iter().map(bytes)),
                "run {index}"
            );
            // The input is all ones, so the gradient equals the output if the masks agree.
            assert_same(&got[1], &got[0]);
        }
        assert_eq!(graph.is_captured(), device.is_cuda());
        assert_eq!((random::state(device)?, graph.into_state().0.state()), end);
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn what_a_graph_cannot_hold_is_refused_by_name() {
    type Call = fn(&Tensor) -> candle_core::Result<()>;
    let calls: [(&str, Call); 5] = [
        ("multinomial", |x| {
            Generator::new(1).multinomial(x, 1, true).map(drop)
        }),
        ("TorchGenerator", |x| {
            TorchGenerator::new(1)
                .rand(1, x.dtype(), x.device())
                .map(drop)
        }),
        (
            "random::state",
            |x| Ok(random::state(x.device()).map(drop)?),
        ),
        ("random::set_state", |x| {
            Ok(random::set_state(x.device(), Generator::new(1).state())?)
        }),
        ("random::fork_rng", |_| random::fork_rng(|| Ok(()))),
    ];
    Process::with_gpus(1).run(|| {
        let device = accel::device(0)?;
        let x = Tensor::ones(4, DType::F32, &device)?;
        for (name, call) in calls {
            let step = |(): &mut (), inputs: &[Tensor]| call(&inputs[0]).map(|()| Vec::new());
            // SAFETY: the process is alone on its GPU, and the step uses only its input.
            let mut graph = unsafe { Graph::capture(&device, (), step) }?;
            let runs = (0..8).try_for_each(|_| graph.run(&[&x]).map(drop));
            assert_fails(runs, &[name, "cannot be captured"]);
        }
        Ok(())
    });
}
