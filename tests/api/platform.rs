//! `platform` and the queries in `cuda`, on simulated machines.

use candle_accelerator::cuda::{self, CudaContext, StandardCudaContext};
use candle_accelerator::platform::{self, Link, Source};
use candle_accelerator::{self as accel, Error, Unavailable};
use candle_core::{DType, Tensor};

use crate::support::{Process, Result, assert_fails, require_gpus, sim};

const LIST: &str = "CUDA_VISIBLE_DEVICES";
const ORDER: &str = "CUDA_DEVICE_ORDER";
const FOUR: &str = "h100,h100,h100,h100";
const MIXED: &str = "t4,h100,a100,h100";

/// A simulated machine with these models, in PCI order.
pub fn machine(models: &str) -> Process {
    Process::simulated_in_any_build()
        .env("GPUSIM_MODEL", models)
        .env("GPUSIM_GPUS", models.split(',').count().to_string())
}

/// The machine's UUIDs in PCI order, from a process of their own.
fn uuids_of(models: &str) -> Vec<String> {
    let printed = machine(models).env(ORDER, "PCI_BUS_ID").run(|| {
        let platform = platform::current();
        for ordinal in 0..platform.device_count() {
            println!("\n{}", platform.uuid(ordinal)?);
        }
        Ok(())
    });
    // The children of later runs get nothing here, and are handed the list instead.
    let text = printed.or_else(|| std::env::var("MACHINE_UUIDS").ok());
    let words = text.iter().flat_map(|text| text.split_whitespace());
    let uuids = words.filter(|word| word.starts_with("GPU-"));
    uuids.map(String::from).collect()
}

/// Checks that each list shows the GPUs with these physical ids: from NVML, from the driver alone,
/// and with NVML refusing. `A` to `D` stand for UUIDs, and `a` to `d` for prefixes of them.
fn check_lists(models: &str, order: &str, rows: &[(Option<&str>, &[usize])]) {
    let uuids = uuids_of(models);
    let expand = |entry: &str| match (entry.as_bytes(), uuids.is_empty()) {
        (&[letter @ b'A'..=b'D'], false) => uuids[usize::from(letter - b'A')].clone(),
        (&[letter @ b'a'..=b'd'], false) => uuids[usize::from(letter - b'a')][..12].to_owned(),
        _ => entry.to_owned(),
    };
    let sources = [
        ("GPUSIM_NVML", "1"),
        ("GPUSIM_NVML", "0"),
        ("GPUSIM_FAIL", "nvmlDeviceGetUUID:3"),
    ];
    for &(list, expected) in rows {
        for (name, value) in sources {
            let mut process = machine(models).env(ORDER, order).env(name, value);
            if let Some(list) = list {
                let entries: Vec<_> = list.split(',').map(expand).collect();
                process = process.env(LIST, entries.join(","));
            }
            let process = process.env("MACHINE_UUIDS", uuids.join(" "));
            process.may_complain().run(|| {
                check_gpus(&uuids, expected)?;
                // Asking about a link starts the driver, whose numbering then takes over.
                let _ = platform::current().link(0, 1);
                let available = cuda::availability();
                check_gpus(&uuids, expected)?;
                if cfg!(feature = "cuda") && expected.is_empty() {
                    assert_fails(available, &[LIST]);
                }
                assert_eq!(sim::count("contexts_created"), 0);
                Ok(())
            });
        }
    }
}

fn check_gpus(uuids: &[String], expected: &[usize]) -> Result<()> {
    let platform = platform::current();
    assert_eq!(platform.device_count(), expected.len());
    for (ordinal, &physical) in expected.iter().enumerate() {
        assert_eq!(platform.uuid(ordinal)?, uuids[physical]);
        if platform.source() == Source::Nvml {
            assert_eq!(platform.physical_id(ordinal)?, physical);
        }
    }
    let words = if expected.is_empty() { LIST } else { "visible" };
    assert_fails(platform.name(expected.len()), &[words]);
    Ok(())
}

const UUID_ROWS: [(Option<&str>, &[usize]); 8] = [
    (Some("A,A"), &[]),
    (Some("A,a"), &[]),
    (Some("B,A"), &[1, 0]),
    (Some("b,a"), &[1, 0]),
    (Some("C,GPU-00000000,A"), &[2]),
    (Some("C,GPU-,A"), &[2]),
    (Some("A,1"), &[0]),
    (Some("MIG-00000000-0000-0000-0000-000000000000"), &[]),
];

/// Lists of indices, and the places that they pick in the driver's order.
const INDEX_ROWS: [(Option<&str>, &[usize]); 15] = [
    (None, &[0, 1, 2, 3]),
    (Some(""), &[]),
    (Some("-1"), &[]),
    (Some("7"), &[]),
    (Some("3,1"), &[3, 1]),
    (Some(" 3, 1"), &[3, 1]),
    (Some("3,1,"), &[3, 1]),
    (Some("+3,1x"), &[3, 1]),
    (Some("2,7,1"), &[2]),
    (Some("2,-1,1"), &[2]),
    (Some("2,x,1"), &[2]),
    (Some("2,,1"), &[2]),
    (Some("1,2,1"), &[]),
    (Some("0,B"), &[0]),
    (Some("0"), &[0]),
];

#[needs(gpusim)]
#[test]
fn ordinals_on_a_uniform_machine() {
    check_lists(
        FOUR,
        "FASTEST_FIRST",
        &[&INDEX_ROWS[..], &UUID_ROWS].concat(),
    );
}

#[needs(gpusim)]
#[test]
fn ordinals_on_a_mixed_machine_in_pci_order() {
    check_lists(MIXED, "PCI_BUS_ID", &[&INDEX_ROWS[..], &UUID_ROWS].concat());
}

#[needs(gpusim)]
#[test]
fn ordinals_on_a_mixed_machine_fastest_first() {
    let fastest_first = [1, 3, 2, 0];
    let physical = |places: &[usize]| Vec::from_iter(places.iter().map(|&at| fastest_first[at]));
    let moved = INDEX_ROWS.map(|(list, places)| (list, physical(places)));
    let rows = moved.iter().map(|(list, ids)| (*list, &ids[..]));
    check_lists(
        MIXED,
        "FASTEST_FIRST",
        &Vec::from_iter(rows.chain(UUID_ROWS)),
    );
}

#[needs(gpusim)]
#[test]
fn both_sources_give_the_same_facts() {
    for (nvml, source) in [("1", Source::Nvml), ("0", Source::Driver)] {
        let process = machine("t4,h100").env("GPUSIM_MEMORY", "2G");
        process.env("GPUSIM_NVML", nvml).run(|| {
            let platform = platform::current();
            assert_eq!(platform.source(), source);
            assert_eq!(platform.name(0)?, "NVIDIA H100 80GB HBM3");
            assert_eq!(platform.name(1)?, "Tesla T4");
            assert_eq!((platform.physical_id(0)?, platform.physical_id(1)?), (1, 0));
            assert_eq!(platform.physical_count(), 2);
            assert_eq!(platform.total_memory(1)?, 2 << 30);
            assert_eq!(platform.capability(1)?, (7, 5).into());
            assert!(platform.has_capability((8, 0), 0) && platform.has_capability(75, 1));
            assert!(!platform.has_capability(80, 1) && !platform.has_capability(0, 2));
            assert!(platform.supports_async_output(None));
            assert!(platform.supports_async_output(Some(false)));
            assert!(!platform.supports_async_output(Some(true)));
            assert_eq!(sim::count("contexts_created"), 0);
            Ok(())
        });
    }
}

#[needs(gpusim)]
#[test]
fn without_nvml_physical_ids_come_from_the_list() {
    let process = machine(FOUR).env("GPUSIM_NVML", "0");
    process.env(LIST, "3,1").run(|| {
        let platform = platform::current();
        assert_eq!((platform.physical_id(0)?, platform.physical_id(1)?), (3, 1));
        assert_eq!(platform.physical_count(), 4);
        Ok(())
    });
}

#[needs(gpusim)]
#[test]
fn nvml_starts_once_and_the_driver_not_at_all() {
    machine(FOUR).env(LIST, "3,1").run(|| {
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| assert_eq!(platform::current().device_count(), 2));
            }
        });
        let platform = platform::current();
        platform.name(0)?;
        platform.uuid(0)?;
        platform.total_memory(1)?;
        assert_eq!(
            (platform.physical_id(0)?, platform.physical_count()),
            (3, 4)
        );
        assert!(platform.is_full_nvlink(&[0, 1]) && platform.warnings().is_empty());
        assert_eq!((sim::count("nvmlInit"), sim::count("cuInit")), (1, 0));
        Ok(())
    });
}

#[needs(gpusim)]
#[test]
fn links_between_gpus() {
    let cases = [
        ("GPUSIM_NVSWITCH", "0", Link::NvLink),
        ("GPUSIM_NVSWITCH", "1", Link::NvLink),
        ("GPUSIM_NVLINK", "0", Link::Peer),
        ("GPUSIM_NVML", "0", Link::Peer),
        ("GPUSIM_P2P", "0", Link::Host),
    ];
    for (name, value, link) in cases {
        machine(FOUR).env(name, value).run(|| {
            let platform = platform::current();
            assert_eq!(platform.link(3, 1)?, link);
            assert_eq!(
                platform.is_full_nvlink(&[0, 1, 2, 3, 1]),
                link == Link::NvLink
            );
            assert!(platform.is_full_nvlink(&[2]) && !platform.is_full_nvlink(&[0, 4]));
            assert_fails(platform.link(0, 4), &["cuda:4"]);
            assert_fails(platform.link(1, 1), &["both ends"]);
            Ok(())
        });
    }
    // Ordinals 0 and 1 are the H100s, which are not neighbours on the bus.
    machine(MIXED).run(|| {
        assert!(platform::current().is_full_nvlink(&[0, 1]));
        assert!(!platform::current().is_full_nvlink(&[0, 1, 2]));
        Ok(())
    });
}

#[needs(gpusim)]
#[test]
fn warnings_name_the_variable() {
    let cases: [(_, _, _, &[&str]); 7] = [
        (
            MIXED,
            LIST,
            "0",
            &["mixed", "Tesla T4", "CUDA_DEVICE_ORDER=PCI_BUS_ID"],
        ),
        (FOUR, LIST, "2,7,1", &[LIST, "cut short", "\"7,1\""]),
        (FOUR, LIST, "1,2,1", &[LIST, "no GPU"]),
        (FOUR, ORDER, "pci", &[ORDER]),
        (FOUR, LIST, "3,1,", &[]),
        (FOUR, LIST, "-1", &[]),
        (MIXED, ORDER, "PCI_BUS_ID", &[]),
    ];
    for (models, name, value, words) in cases {
        machine(models).env(name, value).may_complain().run(|| {
            let mut warnings = platform::current().warnings();
            warnings.retain(|warning| !warning.contains("CUDA_COMPUTE_CAP"));
            assert_eq!(warnings.len(), words.len().min(1), "{warnings:?}");
            assert!(
                words.iter().all(|word| warnings[0].contains(word)),
                "{warnings:?}"
            );
            Ok(())
        });
    }
}

#[test]
fn the_build_decides_what_cuda_reports() {
    assert_eq!(cuda::version().is_some(), cfg!(feature = "cuda"));
    assert_eq!(cuda::is_available(), cuda::availability().is_ok());
    assert_fails(cuda::properties("cpu"), &["expected a CUDA device"]);
    if !cfg!(feature = "cuda") {
        let reason = cuda::availability().unwrap_err();
        assert!(matches!(
            reason,
            Error::Unavailable(Unavailable::NotCompiled)
        ));
        assert_fails(cuda::properties(0), &["--features cuda"]);
        assert_fails(cuda::memory_info("cuda"), &["--features cuda"]);
        assert_eq!(cuda::memory_info_all().unwrap(), []);
    }
}

#[needs(gpu)]
#[test]
fn properties_agree_with_the_platform() -> Result<()> {
    require_gpus(1);
    let (context, platform) = (StandardCudaContext, platform::current());
    assert!(context.is_available() && cuda::version() <= Some(platform.driver_version()?));
    assert_eq!(context.device_count(), platform.device_count());
    for (ordinal, memory) in cuda::memory_info_all()?.into_iter().enumerate() {
        let properties = context.properties(ordinal)?;
        assert_eq!(
            (properties.ordinal, properties.uuid),
            (ordinal, platform.uuid(ordinal)?)
        );
        assert_eq!(properties.capability, platform.capability(ordinal)?);
        assert_eq!(properties.total_memory, memory.free + memory.used);
        assert!(properties.multiprocessor_count > 0);
    }
    let beyond = format!("cuda:{}", cuda::device_count());
    assert_fails(cuda::properties(&beyond), &[&beyond]);
    assert_fails(cuda::memory_info(&beyond), &[&beyond]);
    Ok(())
}

#[needs(gpusim, gpu)]
#[test]
fn asking_opens_no_unused_gpu() {
    let ask = || -> Result<()> {
        cuda::properties("cuda")?;
        cuda::memory_info(0)?;
        cuda::memory_info_all()?;
        StandardCudaContext.memory_stats(0)?;
        StandardCudaContext.reset_peak_memory_stats(0)?;
        accel::manual_seed(7);
        cuda::manual_seed(7);
        cuda::manual_seed_all(7);
        Ok(cuda::empty_cache()?)
    };
    Process::simulated().env("GPUSIM_GPUS", "2").run(|| {
        assert_eq!(sim::counted(["contexts_created"], ask), [0]);
        Tensor::zeros(4, DType::F32, &accel::device(1)?)?;
        ask()?;
        assert_eq!(sim::count("contexts_created"), 1);
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn memory_info_sees_an_allocation_from_either_source() {
    for nvml in ["1", "0"] {
        let process = Process::simulated().env("GPUSIM_GPUS", "2");
        process.env("GPUSIM_NVML", nvml).run(|| {
            let device = accel::device(1)?;
            let before = cuda::memory_info_all()?;
            let tensor = Tensor::zeros(64 << 20, DType::U8, &device)?;
            let after = cuda::memory_info_all()?;
            assert_eq!(after[0], before[0]);
            assert!(after[1].used >= before[1].used + (64 << 20));
            assert_eq!(after[1].total, cuda::properties(&device)?.total_memory);
            // The thread's context is still that of its tensors.
            assert_eq!(tensor.narrow(0, 0, 2)?.to_vec1::<u8>()?, [0, 0]);
            Ok(())
        });
    }
}

#[needs(gpusim, gpu)]
#[test]
fn a_failing_driver_call_is_an_error_and_leaves_no_context() {
    Process::simulated()
        .env("GPUSIM_NVML", "0")
        .may_complain()
        .run(|| {
            let unopened = cuda::memory_info(0)?;
            for call in [
                "cuDeviceGet",
                "cuDevicePrimaryCtxRetain",
                "cuCtxPushCurrent",
                "cuMemGetInfo",
            ] {
                sim::fail(&format!("{call}:999"));
                assert_fails(cuda::memory_info(0), &[call, "CUDA_ERROR_UNKNOWN"]);
                sim::fail("");
                let [created] = sim::counted(["contexts_created"], || {
                    assert_eq!(cuda::memory_info(0)?, unopened);
                    Ok(())
                });
                assert_eq!(created, 1, "a context outlived a failure of {call}");
            }
            Ok(())
        });
}

#[needs(gpusim, gpu)]
#[test]
fn only_the_first_question_reaches_the_driver() {
    const MARK: &str = "<mark>";
    let trace = Process::simulated()
        .env("GPUSIM_TRACE", "1")
        .may_complain()
        .run(|| {
            for _ in 0..2 {
                eprintln!("{MARK}");
                assert!(cuda::is_available() && cuda::device_count() > 0);
                cuda::current_device()?;
                let _scope = accel::set_device("cuda")?;
                assert!(accel::current_device().is_cuda());
            }
            eprintln!("{MARK}");
            Ok(())
        });
    if let Some(trace) = trace {
        let rounds: Vec<_> = trace.split(MARK).collect();
        assert!(rounds[1].contains("cuInit"), "{trace}");
        assert_eq!(rounds[2].trim(), "");
    }
}

#[needs(gpusim)]
#[test]
fn the_doctor_describes_the_machine_and_opens_nothing() {
    for nvml in ["1", "0"] {
        let process = machine(MIXED)
            .env(LIST, "1,0,9,\x1b[2J")
            .env("LOCAL_RANK", "1")
            .env("HOME", "/home/made-up-user")
            .env("NVIDIA_DRIVER_CAPABILITIES", "/home/made-up-user/sockets");
        process.env("GPUSIM_NVML", nvml).run(|| {
            let report = accel::doctor();
            let text = report.to_string();
            let lines: Vec<_> = text
                .lines()
                .map(|line| Vec::from_iter(line.split_whitespace()).join(" "))
                .collect();
            let mut expected = vec![
                "libcuda.so.1 the driver found at",
                "LOCAL_RANK \"1\"",
                "was cut short",
            ];
            expected.extend(match nvml {
                "1" => [
                    "cuda:0 3 NVIDIA H100 80GB HBM3 9.0",
                    "cuda:0 - NVLink",
                    "2 visible of 4",
                ],
                _ => [
                    "NVIDIA H100 80GB HBM3 9.0",
                    "cuda:0 - peer",
                    "found, but fails",
                ],
            });
            expected.extend(match cfg!(feature = "cuda") {
                true => [
                    "cuda:1, because it is the GPU of this rank",
                    "target sm_",
                    "BoolTensor: available",
                ],
                false => ["cpu, because", "features none", "--features cuda"],
            });
            for words in expected {
                assert!(
                    lines.iter().any(|line| line.contains(words)),
                    "no {words:?} in:\n{text}"
                );
            }
            assert!(!text.contains('\x1b'));
            let uuid = platform::current().uuid(0)?;
            assert!(
                text.contains(&uuid[..12]) && !text.contains(&uuid[..14]),
                "{text}"
            );
            assert!(
                text.contains("\"~/sockets\"") && !text.contains("made-up-user"),
                "{text}"
            );
            assert_eq!(report.warnings(), platform::current().warnings());
            assert_eq!(sim::count("contexts_created"), 0);
            Ok(())
        });
    }
}
