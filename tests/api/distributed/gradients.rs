//! Backward passes through the collectives.

use candle_accelerator::random::Generator;

use super::*;

in_each_world!(
    gradients_are_those_of_all_the_losses,
    an_empty_input_gets_an_empty_gradient
);

/// Rank `rank`'s result from the stacked inputs of all, in candle's own ops.
fn defined(call: &str, all: &Tensor, rank: usize) -> candle_core::Result<Tensor> {
    let size = all.dim(0)?;
    let part = |whole: Tensor| Ok(whole.chunk(size, 0)?.remove(rank));
    match call.split_once(' ') {
        Some(("scattered", reduction)) => part(defined(reduction, all, rank)?),
        _ => match call {
            "sum" => all.sum(0),
            "mean" => all.mean(0),
            "min" => all.min(0),
            "max" => all.max(0),
            "broadcast" => all.get(size - 1),
            "all_gather" => all.flatten_to(1),
            _ => all.chunk(size, 1)?[rank].flatten_to(1),
        },
    }
}

fn gradients_are_those_of_all_the_losses(world: &Communicator) -> Result<()> {
    let (size, cpu) = (world.world_size(), &Device::Cpu);
    let all = Var::from_tensor(&Generator::new(0).randn((size, 4, 3), DType::F32, cpu)?)?;
    let own = Var::from_tensor(
        &all.get(world.rank())?
            .t()?
            .detach()
            .force_contiguous()?
            .to_device(world.device())?,
    )?;
    let x = own.t()?;
    let mut results = vec![
        ("broadcast".to_owned(), world.broadcast(&x, size - 1)?),
        ("all_gather".into(), world.all_gather(&x)?),
        ("all_to_all".into(), world.all_to_all(&x)?),
    ];
    for reduction in [
        Reduction::Sum,
        Reduction::Mean,
        Reduction::Min,
        Reduction::Max,
    ] {
        let name = format!("{reduction:?}").to_lowercase();
        results.push((
            format!("scattered {name}"),
            world.reduce_scatter(&x, reduction)?,
        ));
        results.push((name, world.all_reduce(&x, reduction)?));
    }
    let loss = |result: &Tensor, rank: usize| {
        let weights =
            Generator::new(1 + rank as u64).randn(result.shape(), DType::F32, result.device())?;
        (result * weights)?.sum_all()
    };
    for (call, result) in results {
        let losses = (0..size).map(|rank| loss(&defined(&call, &all, rank)?, rank));
        let total = Tensor::stack(&losses.collect::<Result<Vec<_>, _>>()?, 0)?.sum_all()?;
        let expected = total.backward()?.get(&all).unwrap().get(world.rank())?;
        let got = loss(&result, world.rank())?.backward()?;
        assert_close(&got.get(&own).unwrap().t()?, &expected, 1e-5);
    }

    // A scalar, whose maximum all the ranks hold.
    let tie = Var::new(3f32, world.device())?;
    for (result, expected) in [
        (world.all_reduce(&tie, Reduction::Max)?, 1),
        (world.all_gather(&tie)?, size),
    ] {
        assert_eq!(
            result.backward()?.get(&tie).unwrap().to_scalar::<f32>()?,
            expected as f32
        );
    }
    Ok(())
}

fn an_empty_input_gets_an_empty_gradient(world: &Communicator) -> Result<()> {
    let vars = VarMap::new();
    let (empty, full) = (
        Var::zeros((2, 0), DType::F32, world.device())?,
        Var::new(&[1f32], world.device())?,
    );
    let mut grads = GradStore::default();
    for (name, var) in [("empty", &empty), ("full", &full)] {
        vars.data().lock().unwrap().insert(name.into(), var.clone());
        grads.insert(var, var.as_detached_tensor());
    }
    world.broadcast_vars(&vars, 0)?;
    world.average_gradients(&vars, &mut grads)?;
    world.average_gradients_by_rows(&vars, &mut grads, 1)?;
    assert_eq!(grads.get(&empty).unwrap().dims(), [2, 0]);
    assert_eq!(values(grads.get(&full).unwrap()), [1.0]);

    let gathered = world.all_gather(&empty)?;
    assert!(gathered.track_op());
    // On a GPU, candle's `backward` cannot start from an empty tensor.
    if world.device().is_cpu() {
        assert_eq!(gathered.backward()?.get(&empty).unwrap().dims(), [2, 0]);
    }
    Ok(())
}

#[needs(two_gpus)]
#[test]
fn backward_passes_that_do_not_pair_up_are_refused() {
    in_a_world_of_two(|world| {
        let x = Var::new(&[1f32, 2.0], world.device())?;
        let twins = [world.all_gather(&x)?, world.all_gather(&x)?];
        assert_fails(
            twins[world.rank()].backward(),
            &[
                "backward pass of call 1, all_gather",
                "backward pass of call 2",
            ],
        );
        drop(world);
        assert_fails(twins[0].backward(), &["all_gather", "has been dropped"]);
        Ok(())
    });
}
