//! The communicator: collectives, start-up and failures.

use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::time::Duration;

use candle_accelerator::distributed::{Communicator, Config, Reduction};
use candle_accelerator::{self as accel, Error};
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::VarMap;

use crate::support::*;

const LOOPBACK: &str = "127.0.0.1";
const REDUCIBLE: [DType; 8] = [
    DType::U8,
    DType::U32,
    DType::I32,
    DType::I64,
    DType::F16,
    DType::BF16,
    DType::F32,
    DType::F64,
];

/// Runs `body` for each rank on a thread of its own.
fn on_threads<R: Send, T: Send>(
    ranks: impl IntoIterator<Item = R>,
    body: impl Fn(R) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = ranks
            .into_iter()
            .map(|rank| scope.spawn(|| body(rank)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

fn on_two_ranks(body: impl Fn(Communicator) -> Result<()> + Sync) -> Result<()> {
    on_threads(Communicator::for_devices([0, 1])?, body)
        .into_iter()
        .collect()
}

/// Real NCCL may deadlock when other threads use its GPUs, so each world gets a process.
fn in_a_world_of_two(body: impl Fn(Communicator) -> Result<()> + Sync) {
    Process::with_gpus(2).run(|| on_two_ranks(body));
}

/// Turns each `fn name(&Communicator) -> Result<()>` into a test for each kind of world.
macro_rules! in_each_world {
    ($($name:ident),+) => {$(
        mod $name {
            use super::*;

            fn alone(device: &Device) -> Result<()> {
                super::$name(&Communicator::new(&Config::default(), device)?)
            }
            on_each_device!(alone);

            #[needs(two_gpus)]
            #[test]
            fn two_gpus() {
                in_a_world_of_two(|world| super::$name(&world));
            }
        }
    )+};
}

// After the macro, which it uses.
mod data_parallel;
mod failures;
mod gradients;

in_each_world!(
    reductions_match_the_host,
    moves_match_the_host,
    scalars_and_empty_tensors_work,
    results_are_copies,
    bad_arguments_leave_the_communicator_usable
);

/// Variables of several sizes and dtypes, whose values depend on the rank.
fn model(rank: usize, device: &Device) -> Result<VarMap> {
    let of = |dtype| sample(rank, dtype, &Device::Cpu);
    let values = [
        ("a", of(DType::F32)?),
        ("b", of(DType::BF16)?),
        ("c", of(DType::F32)?.get(1)?.narrow(0, 0, 3)?),
        ("d", of(DType::F32)?.get(2)?.get(1)?),
        ("e", of(DType::BF16)?.get(3)?),
        ("steps", of(DType::I64)?),
    ];
    let vars = VarMap::new();
    for (name, value) in values {
        let var = Var::from_tensor(&value.force_contiguous()?.to_device(device)?)?;
        vars.data().lock().unwrap().insert(name.into(), var);
    }
    Ok(vars)
}

fn var(vars: &VarMap, name: &str) -> Var {
    vars.data().lock().unwrap()[name].clone()
}

/// Each is its variable's value. Only rank 0 has one for `c`, and nobody for `e`.
fn gradients(rank: usize, vars: &VarMap) -> GradStore {
    let mut grads = GradStore::default();
    for name in ["a", "b", "d"]
        .into_iter()
        .chain((rank == 0).then_some("c"))
    {
        grads.insert(&var(vars, name), var(vars, name).as_detached_tensor());
    }
    grads
}

/// Small whole numbers that every dtype holds, and that differ between ranks.
fn sample(rank: usize, dtype: DType, device: &Device) -> Result<Tensor> {
    let values = (0..24).map(|index| ((index * (3 + 2 * rank) + rank) % 8) as f32);
    Ok(Tensor::from_iter(values, &Device::Cpu)?
        .reshape((6, 4))?
        .to_dtype(dtype)?
        .to_device(device)?)
}

type View = fn(&Tensor) -> candle_core::Result<Tensor>;
const VIEWS: [View; 4] = [
    |x| Ok(x.clone()),
    |x| x.t(),
    |x| x.narrow(0, 1, 4),
    |x| x.narrow(1, 1, 1)?.broadcast_as((6, 3)),
];

/// This rank's input, and every rank's in F32 on the CPU.
fn inputs(world: &Communicator, dtype: DType, view: View) -> Result<(Tensor, Vec<Tensor>)> {
    let all =
        (0..world.world_size()).map(|rank| Ok(view(&sample(rank, DType::F32, &Device::Cpu)?)?));
    Ok((
        view(&sample(world.rank(), dtype, world.device())?)?,
        all.collect::<Result<_>>()?,
    ))
}

fn own_part(world: &Communicator, whole: &Tensor) -> Result<Tensor> {
    Ok(whole.chunk(world.world_size(), 0)?.remove(world.rank()))
}

fn reductions_match_the_host(world: &Communicator) -> Result<()> {
    for (dtype, view) in REDUCIBLE.into_iter().zip(VIEWS.into_iter().cycle()) {
        let (mine, all) = inputs(world, dtype, view)?;
        let all = Tensor::stack(&all, 0)?;
        let mean = dtype.is_float().then_some((Reduction::Mean, all.mean(0)?));
        let exact = [
            (Reduction::Sum, all.sum(0)?),
            (Reduction::Min, all.min(0)?),
            (Reduction::Max, all.max(0)?),
        ];
        for (reduction, expected) in exact.into_iter().chain(mean) {
            let expected = expected.to_dtype(dtype)?;
            assert_same(&world.all_reduce(&mine, reduction)?, &expected);
            assert_same(
                &world.reduce_scatter(&mine, reduction)?,
                &own_part(world, &expected)?,
            );
        }
    }
    Ok(())
}

fn moves_match_the_host(world: &Communicator) -> Result<()> {
    let root = world.world_size() - 1;
    for dtype in [DType::F8E4M3, DType::I16, DType::F32, DType::I64] {
        for view in VIEWS {
            let (mine, all) = inputs(world, dtype, view)?;
            let parts: Vec<_> = all
                .iter()
                .map(|x| own_part(world, x))
                .collect::<Result<_>>()?;
            assert_same(&world.broadcast(&mine, root)?, &all[root].to_dtype(dtype)?);
            assert_same(
                &world.all_gather(&mine)?,
                &Tensor::cat(&all, 0)?.to_dtype(dtype)?,
            );
            assert_same(
                &world.all_to_all(&mine)?,
                &Tensor::cat(&parts, 0)?.to_dtype(dtype)?,
            );
        }
    }
    Ok(world.barrier()?)
}

fn scalars_and_empty_tensors_work(world: &Communicator) -> Result<()> {
    let size = world.world_size();
    let rank = Tensor::new(world.rank() as u32, world.device())?;
    assert_eq!(
        world.all_gather(&rank)?.to_vec1::<u32>()?,
        Vec::from_iter(0..size as u32)
    );
    assert_eq!(
        world
            .all_reduce(&rank, Reduction::Max)?
            .to_scalar::<u32>()?,
        size as u32 - 1
    );
    let empty = sample(0, DType::F32, world.device())?.narrow(1, 4, 0)?;
    assert_eq!(world.all_gather(&empty)?.dims(), [6 * size, 0]);
    assert_eq!(
        world.reduce_scatter(&empty, Reduction::Sum)?.dims(),
        [6 / size, 0]
    );
    Ok(())
}

fn results_are_copies(world: &Communicator) -> Result<()> {
    let var = Var::new(&[1f32, 2.0], world.device())?;
    let result = world.broadcast(&var, 0)?;
    var.set(&Tensor::new(&[5f32, 6.0], world.device())?)?;
    assert!(!accel::no_grad(|| world.broadcast(&var, 0))?.track_op());
    assert_eq!(result.to_vec1::<f32>()?, [1.0, 2.0]);
    Ok(())
}

fn bad_arguments_leave_the_communicator_usable(world: &Communicator) -> Result<()> {
    let of = |dtype| sample(0, dtype, world.device());
    let x = of(DType::F32)?;
    assert_fails(world.broadcast(&x, 2), &["broadcast", "no rank 2"]);
    assert_fails(world.broadcast_vars(&VarMap::new(), 2), &["no rank 2"]);
    assert_fails(
        world.all_reduce(&of(DType::I16)?, Reduction::Sum),
        &["cannot reduce I16"],
    );
    assert_fails(
        world.all_reduce(&of(DType::U8)?, Reduction::Mean),
        &["mean of U8"],
    );
    assert_fails(
        world.all_to_all(&x.get(0)?.get(0)?),
        &["all_to_all", "first axis"],
    );
    if world.world_size() > 1 {
        assert_fails(
            world.reduce_scatter(&x.narrow(0, 0, 3)?, Reduction::Sum),
            &["[3, 4]", "2 rank"],
        );
        assert_fails(
            world.all_gather(&sample(0, DType::F32, &Device::Cpu)?),
            &["its tensor is on cpu"],
        );
    }
    let vars = model(0, world.device())?;
    let mut grads = GradStore::default();
    grads.insert(&var(&vars, "a"), x.t()?);
    assert_fails(
        world.average_gradients(&vars, &mut grads),
        &["\"a\" is F32 [6, 4]", "F32 [4, 6]"],
    );
    Ok(world.barrier()?)
}

#[needs(two_gpus)]
#[test]
fn a_stock_handle_is_ordered_with_the_collective() {
    in_a_world_of_two(|world| {
        let stock = Device::new_cuda(world.rank())?;
        let sum = world.all_reduce(&sample(0, DType::F32, &stock)?.t()?, Reduction::Sum)?;
        assert!(sum.device().same_device(&stock));
        assert_same(&sum, &(sample(0, DType::F32, &Device::Cpu)?.t()? * 2.0)?);
        Ok(())
    });
}

#[test]
fn worlds_that_make_no_sense_are_refused() {
    let new = |config| Communicator::new(&config, "cpu");
    assert_fails(new(Config::new(2, 2)), &["no rank 2 in a world of 2"]);
    assert_fails(new(Config::new(0, 0)), &["no rank 0"]);
    assert_fails(new(Config::new(0, usize::MAX)), &["at most 65536 ranks"]);
    assert_fails(new(Config::new(0, 2)), &["needs a GPU", "cpu"]);
    assert_fails(
        Communicator::for_devices(["cpu"; 0]),
        &["at least one device"],
    );
    assert_fails(Communicator::for_devices(["cpu"; 2]), &["needs a GPU"]);
    assert_eq!(
        Communicator::for_devices(["cpu"]).unwrap()[0].world_size(),
        1
    );
}

#[needs(gpu)]
#[test]
fn two_ranks_cannot_share_a_gpu() {
    Process::with_gpus(1).run(|| {
        assert_fails(
            Communicator::for_devices([0, 0]),
            &["cuda:0 is listed twice"],
        );
        Ok(())
    });
}

/// Taken from the system, and given back for rank 0 to listen on.
fn free_port() -> u16 {
    TcpListener::bind((LOOPBACK, 0))
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
}

/// What each process of [`processes_meet_through_the_launchers_variables`] runs. Alone, it is a
/// world of one.
#[test]
fn one_process_of_a_job() -> Result<()> {
    let world = Communicator::from_env()?;
    scalars_and_empty_tensors_work(&world)?;
    data_parallel::gradients_are_averaged_even_if_some_are_missing(&world)?;
    println!("rank {} of {}", world.rank(), world.world_size());
    Ok(world.barrier()?)
}

#[needs(two_gpus)]
#[test]
fn processes_meet_through_the_launchers_variables() -> Result<()> {
    require_gpus(2);
    for [rank_name, local_name, size_name, host_name] in [
        ["RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"],
        [
            "SLURM_PROCID",
            "SLURM_LOCALID",
            "SLURM_NTASKS",
            "SLURM_STEP_NODELIST",
        ],
    ] {
        let master_port = (free_port() - 137).to_string();
        let outputs = on_threads(["0", "1"], |rank| {
            Command::new(std::env::current_exe()?)
                .args([
                    "distributed::one_process_of_a_job",
                    "--exact",
                    "--nocapture",
                ])
                .envs([(rank_name, rank), (local_name, rank), (size_name, "2")])
                .envs([(host_name, LOOPBACK), ("MASTER_PORT", &master_port)])
                .stdin(Stdio::null())
                .output()
        });
        for (rank, output) in outputs.into_iter().enumerate() {
            let output = output?;
            let said =
                String::from_utf8_lossy(&output.stdout).contains(&format!("rank {rank} of 2"));
            assert!(output.status.success() && said, "{output:?}");
        }
    }
    Ok(())
}

#[needs(gpusim, gpu)]
#[test]
fn a_rank_that_never_comes_is_named() {
    Process::simulated().run(|| {
        let config = Config::new(0, 2).address(LOOPBACK, free_port());
        let outcome = Communicator::new(&config.startup_timeout(Duration::from_millis(50)), 0);
        assert!(matches!(outcome, Err(Error::Distributed { .. })));
        assert_fails(outcome, &["rank 1 did not arrive"]);
        Ok(())
    });
}
