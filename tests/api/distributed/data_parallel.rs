//! Data-parallel steps: the same start, averaged gradients and statistics, and uneven data.

use candle_accelerator::distributed::Sampler;
use candle_accelerator::nn;
use candle_accelerator::random::Generator;

use super::*;

in_each_world!(
    gradients_are_averaged_even_if_some_are_missing,
    a_step_without_gradients_stays_one,
    uneven_batches_count_by_their_rows,
    running_statistics_end_equal_and_get_no_gradient,
    a_rank_that_skips_its_pass_gets_the_others_statistics
);

fn assert_averaged(world: &Communicator, vars: &VarMap, grads: &GradStore) -> Result<()> {
    for name in ["a", "b", "c", "d"] {
        let own = var(vars, name);
        let mut sum = Tensor::zeros(own.shape(), own.dtype(), &Device::Cpu)?;
        for rank in 0..world.world_size() {
            let theirs = model(rank, &Device::Cpu)?;
            if let Some(grad) = gradients(rank, &theirs).get(&var(&theirs, name)) {
                sum = (sum + grad)?;
            }
        }
        assert_same(
            grads.get(&own).unwrap(),
            &(sum / world.world_size() as f64)?,
        );
    }
    for unused in ["e", "steps"] {
        assert!(grads.get(&var(vars, unused)).is_none(), "{unused}");
    }
    Ok(())
}

pub(super) fn gradients_are_averaged_even_if_some_are_missing(world: &Communicator) -> Result<()> {
    let vars = model(world.rank(), world.device())?;
    let mut grads = gradients(world.rank(), &vars);
    let strided = var(&vars, "a")
        .detach()
        .t()?
        .to_device(&Device::Cpu)?
        .force_contiguous()?;
    grads.insert(&var(&vars, "a"), strided.to_device(world.device())?.t()?);
    world.average_gradients(&vars, &mut grads)?;
    assert_averaged(world, &vars, &grads)
}

#[needs(gpusim, gpu)]
#[test]
fn each_bucket_is_one_call_and_adds_no_wait() {
    // Under 100 bytes `a` travels alone; with no room at all, every used variable does.
    for (bucket_size, buckets) in [(1 << 20, 2), (100, 3), (0, 4)] {
        Process::simulated().run(|| {
            let mut ranks = Vec::new();
            for world in Communicator::for_devices([0, 1])? {
                let vars = model(world.rank(), world.device())?;
                ranks.push((
                    gradients(world.rank(), &vars),
                    vars,
                    world.with_bucket_size(bucket_size),
                ));
            }
            let counts = sim::counted(["ncclAllReduce", "host_synchronisations"], || {
                let outcomes = on_threads(&mut ranks, |(grads, vars, world)| {
                    world.average_gradients(vars, grads)
                });
                Ok(outcomes.into_iter().collect::<accel::Result<()>>()?)
            });
            // For each call, gpusim's NCCL counts two launches, and itself waits once.
            let calls = 2 * buckets;
            assert_eq!(counts, [2 * calls, calls]);
            ranks
                .iter()
                .try_for_each(|(grads, vars, world)| assert_averaged(world, vars, grads))
        });
    }
}

#[needs(two_gpus)]
#[test]
fn variables_are_broadcast_only_if_the_ranks_agree_on_them() {
    in_a_world_of_two(|world| {
        let vars = model(world.rank(), world.device())?;
        let assert_from = |rank| -> Result<()> {
            for (name, expected) in model(rank, &Device::Cpu)?.data().lock().unwrap().iter() {
                assert_same(&var(&vars, name), expected);
            }
            Ok(())
        };
        let extra = Var::new(0f32, world.device())?;
        vars.data()
            .lock()
            .unwrap()
            .insert(format!("only_on_{}", world.rank()), extra);
        assert_fails(world.broadcast_vars(&vars, 1), &["ranks 0 and 1 differ"]);
        assert_from(world.rank())?;

        vars.data()
            .lock()
            .unwrap()
            .retain(|name, _| !name.starts_with("only"));
        world.broadcast_vars(&vars, 1)?;
        assert_from(1)
    });
}

fn a_step_without_gradients_stays_one(world: &Communicator) -> Result<()> {
    let (vars, mut grads) = (model(world.rank(), world.device())?, GradStore::default());
    world.average_gradients(&vars, &mut grads)?;
    world.average_gradients_by_rows(&vars, &mut grads, 0)?;
    assert_eq!(grads.get_ids().count(), 0);
    Ok(())
}

#[needs(two_gpus)]
#[test]
fn statistics_that_only_one_rank_knows_of_are_an_error() {
    in_a_world_of_two(|world| {
        let (vars, device) = (VarMap::new(), world.device());
        let layer = nn::batch_norm(1, 1e-5, nn::VarBuilder::zeros(DType::F32, device))?;
        if world.rank() == 0 {
            layer.forward_train(&Tensor::full(10f32, (2, 1), device)?)?;
        }
        let average = || world.average_gradients(&vars, &mut GradStore::default());
        assert_fails(average(), &["2 running statistics", "0 running statistics"]);
        world.broadcast_vars(&vars, 0)?;
        average()?;
        assert_eq!(values(layer.running_mean()), [1.0]);
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn running_out_of_memory_leaves_every_ranks_gradients_alone() {
    Process::simulated().may_complain().run(|| {
        let mut ranks = Vec::new();
        for world in Communicator::for_devices([0, 1])? {
            let vars = model(world.rank(), world.device())?;
            ranks.push((
                gradients(world.rank(), &vars),
                vars,
                world.with_bucket_size(0),
            ));
        }
        for first in 1.. {
            sim::fail(&format!("cuMemAllocAsync:2@{first}+"));
            let outcomes = on_threads(&mut ranks, |(grads, vars, world)| {
                world.average_gradients(vars, grads)
            });
            sim::fail("");
            if outcomes.iter().all(Result::is_ok) {
                assert!(first > 8, "each of four buckets has a result on each rank");
                break;
            }
            for (outcome, (grads, vars, _)) in outcomes.into_iter().zip(&ranks) {
                assert_fails(outcome, &["out of memory"]);
                for name in ["a", "b", "d"] {
                    assert_same(grads.get(&var(vars, name)).unwrap(), &var(vars, name));
                }
            }
        }
        (ranks.iter()).try_for_each(|(grads, vars, world)| assert_averaged(world, vars, grads))
    });
}

fn uneven_batches_count_by_their_rows(world: &Communicator) -> Result<()> {
    let (vars, device) = (VarMap::new(), world.device());
    let layer = nn::linear(
        3,
        2,
        nn::var_builder_with(Generator::new(0), &vars, DType::F32, device),
    )?;
    let data = Generator::new(1).randn((7, 3), DType::F32, device)?;
    let gradients = |rows: &[u32]| match rows {
        [] => Ok(GradStore::default()),
        _ => data
            .index_select(&Tensor::new(rows, device)?, 0)?
            .apply(&layer)?
            .sqr()?
            .mean_all()?
            .backward(),
    };
    // On two ranks, the second one's last batch is short, and then empty.
    for batch in [2, 3] {
        let own = Sampler::new(7, batch, 5)?.on_rank(world.rank(), world.world_size())?;
        for (own, all) in own
            .epoch(1)?
            .zip(Sampler::new(7, batch * world.world_size(), 5)?.epoch(1)?)
        {
            let mut grads = gradients(&own)?;
            world.average_gradients_by_rows(&vars, &mut grads, own.len())?;
            assert_close(
                grads.get(layer.weight()).unwrap(),
                gradients(&all)?.get(layer.weight()).unwrap(),
                1e-5,
            );
        }
    }
    Ok(())
}

fn running_statistics_end_equal_and_get_no_gradient(world: &Communicator) -> Result<()> {
    let (vars, device) = (VarMap::new(), world.device());
    let own = nn::batch_norm(
        1,
        1e-5,
        nn::var_builder(&vars, DType::F32, device).pp("own"),
    )?;
    let frozen = nn::batch_norm(
        1,
        1e-5,
        nn::VarBuilder::zeros(DType::F32, device).pp("frozen"),
    )?;
    let (x, ranks) = (
        Tensor::full(10.0 * world.rank() as f32, (2, 1), device)?,
        world.world_size() as f64,
    );
    let mut grads = (own.forward_train(&x)? + frozen.forward_train(&x)?)?.backward()?;
    world.average_gradients(&vars, &mut grads)?;
    for layer in [&own, &frozen] {
        assert_eq!(values(layer.running_mean()), [(ranks - 1.0) / 2.0]);
        assert!(grads.get(layer.running_mean()).is_none());
    }
    Ok(())
}

#[test]
fn a_sampler_deals_each_row_once_in_equal_steps() -> Result<()> {
    for (rows, batch, ranks) in [
        (0, 2, 2),
        (1, 4, 3),
        (12, 2, 3),
        (101, 7, 4),
        (5, usize::MAX, 2),
    ] {
        let mut seen = Vec::new();
        for rank in 0..ranks {
            let sampler = Sampler::new(rows, batch, 3)?.on_rank(rank, ranks)?;
            assert_eq!(
                sampler.epoch(2)?.count(),
                rows.div_ceil(batch.saturating_mul(ranks))
            );
            seen.extend(sampler.epoch(2)?.flatten());
        }
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..rows as u32));
    }
    let order =
        |seed, epoch| Vec::from_iter(Sampler::new(50, 8, seed).unwrap().epoch(epoch).unwrap());
    assert!(order(0, 0) == order(0, 0) && order(0, 0) != order(0, 1) && order(0, 1) != order(1, 0));
    assert_fails(Sampler::new(5, 0, 0), &["Sampler", "at least one"]);
    assert_fails(Sampler::new(5, 1, 0)?.on_rank(2, 2), &["rank"]);
    Ok(())
}

fn a_rank_that_skips_its_pass_gets_the_others_statistics(world: &Communicator) -> Result<()> {
    let (vars, device) = (VarMap::new(), world.device());
    let layer = nn::batch_norm(1, 1e-5, nn::VarBuilder::zeros(DType::BF16, device))?;
    world.broadcast_vars(&vars, 0)?;
    let rows = if world.rank() == 0 { 2 } else { 0 };
    if rows > 0 {
        layer.forward_train(&Tensor::full(
            half::bf16::from_f32(10.0),
            (rows, 1),
            device,
        )?)?;
    }
    world.average_gradients_by_rows(&vars, &mut GradStore::default(), rows)?;
    assert_eq!(values(layer.running_mean()), [1.0]);
    Ok(())
}
