//! The platform on fake sources, for the machines that cannot be simulated.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use candle_core::DType;

use super::availability::Usable;
use super::build::Target;
use super::source::BusId;
use super::*;
use crate::error::Unavailable;

#[derive(Clone, Copy)]
struct Gpu {
    name: &'static str,
    uuid: &'static str,
    bus: u32,
    capability: u32,
    memory: usize,
    partitioned: bool,
}

const fn gpu(name: &'static str, uuid: &'static str, bus: u32, capability: u32) -> Gpu {
    Gpu {
        name,
        uuid,
        bus,
        capability,
        memory: 80,
        partitioned: false,
    }
}

const T4: Gpu = gpu("T4", "GPU-7", 1, 75);
const A: Gpu = gpu("A100", "GPU-a", 2, 80);
const B: Gpu = gpu("A100", "GPU-b", 3, 80);
const H100: Gpu = gpu("H100", "GPU-f", 4, 90);

/// Plays either library, with the GPUs in that library's order.
#[derive(Clone, Default)]
struct Fake {
    gpus: Vec<Gpu>,
    refuses: &'static str,
    failure: Option<Unavailable>,
    installed: Vec<Gpu>,
    started: Arc<AtomicBool>,
}

impl Fake {
    fn of(gpus: &[Gpu]) -> Self {
        let gpus = gpus.into();
        Self {
            gpus,
            ..Self::default()
        }
    }

    fn get(&self, query: &'static str, index: usize) -> Result<Gpu> {
        if query == self.refuses {
            return Err(Error::unsupported(query, "refused"));
        }
        Ok(self.gpus[index])
    }
}

fn bus_id(gpu: &Gpu) -> BusId {
    BusId {
        domain: 0,
        bus: gpu.bus,
        device: 0,
    }
}

impl Gpus for Fake {
    fn name(&self, index: usize) -> Result<String> {
        Ok(self.get("name", index)?.name.into())
    }
    fn uuid(&self, index: usize) -> Result<String> {
        Ok(self.get("uuid", index)?.uuid.into())
    }
    fn bus_id(&self, index: usize) -> Result<BusId> {
        Ok(bus_id(&self.get("bus_id", index)?))
    }
    fn capability(&self, index: usize) -> Result<Capability> {
        Ok(self.get("capability", index)?.capability.into())
    }
    fn total_memory(&self, index: usize) -> Result<usize> {
        Ok(self.get("memory", index)?.memory)
    }
    fn memory(&self, index: usize) -> Result<MemoryInfo> {
        Ok(MemoryInfo::new(1, self.total_memory(index)?))
    }
}

impl Nvml for Fake {
    fn count(&self) -> Result<usize> {
        self.get("count", 0).map(|_| self.gpus.len())
    }
    fn is_partitioned(&self, index: usize) -> Result<bool> {
        Ok(self.get("mig", index)?.partitioned)
    }
    fn has_nvlink(&self, a: usize, b: usize) -> Result<bool> {
        Ok(self.get("nvlink", a)?.name == self.gpus[b].name)
    }
    fn driver_release(&self) -> Result<String> {
        Ok("570.1".into())
    }
}

impl Driver for Fake {
    fn version(&self) -> Result<Version, Unavailable> {
        self.failure.clone().map_or(Ok(Version::new(12, 8)), Err)
    }
    fn is_started(&self) -> bool {
        self.started.load(Ordering::Relaxed)
    }
    fn start(&self) -> Result<usize, Unavailable> {
        self.started.store(true, Ordering::Relaxed);
        self.version().map(|_| self.gpus.len())
    }
    fn multiprocessors(&self, _: usize) -> Result<usize> {
        Ok(108)
    }
    fn can_access_peer(&self, from: usize, to: usize) -> Result<bool> {
        Ok(self.gpus[from].name == self.gpus[to].name)
    }
    fn installed(&self) -> Vec<BusId> {
        self.installed.iter().map(bus_id).collect()
    }
}

type Env = &'static [(&'static str, &'static str)];

fn platform(nvml: Option<Fake>, driver: &Fake, env: Env) -> Platform {
    let nvml = nvml.ok_or_else(|| "not found".to_owned());
    Platform::new(nvml, driver.clone(), move |name| env.raw(name))
}

fn uuids(platform: &Platform) -> Vec<String> {
    let ordinals = 0..platform.device_count();
    ordinals.map(|i| platform.uuid(i).unwrap()).collect()
}

#[test]
fn the_driver_starts_only_where_nvml_is_unsure() {
    const LIST: &str = DEVICE_CONTROL_ENV_VAR;
    let cases: [(&[Gpu], Env, &[Gpu], bool); 8] = [
        (&[A, B], &[(LIST, "1")], &[B], false),
        (&[B, A], &[], &[A, B], false),
        (
            &[T4, A],
            &[("CUDA_DEVICE_ORDER", "PCI_BUS_ID")],
            &[T4, A],
            false,
        ),
        (&[T4, A], &[(LIST, "GPU-a")], &[A], false),
        (&[T4, A], &[], &[A, T4], true),
        (&[A, B], &[("CUDA_DEVICE_ORDER", "pci")], &[], true),
        (&[A, B], &[(LIST, "GPU-A, GPU-b")], &[A, B], true),
        (&[A, B], &[("CUDA_MPS_PIPE_DIRECTORY", "/mps")], &[B], true),
    ];
    for (machine, env, visible, starts) in cases {
        let driver = Fake::of(visible);
        let found = uuids(&platform(Some(Fake::of(machine)), &driver, env));
        assert_eq!(
            found,
            Vec::from_iter(visible.iter().map(|gpu| gpu.uuid)),
            "{env:?}"
        );
        assert_eq!(driver.is_started(), starts, "{env:?}");
    }
}

#[test]
fn the_list_is_read_afresh_until_the_driver_starts() {
    let (driver, list) = (Fake::of(&[B]), Arc::new(Mutex::new("0,1")));
    let shared = list.clone();
    let platform = Platform::new(Ok(Fake::of(&[A, B])), driver.clone(), move |name| {
        (name == DEVICE_CONTROL_ENV_VAR).then(|| shared.lock().unwrap().to_string())
    });
    assert_eq!(uuids(&platform), [A.uuid, B.uuid]);
    *list.lock().unwrap() = "1";
    assert_eq!(uuids(&platform), [B.uuid]);
    driver.start().unwrap();
    *list.lock().unwrap() = "0";
    assert_eq!(uuids(&platform), [B.uuid]);
}

#[test]
fn a_mig_instance_is_described_by_the_driver() {
    let card = Gpu {
        partitioned: true,
        ..B
    };
    let instance = Gpu {
        name: "A100 MIG 1g.10gb",
        uuid: "GPU-1",
        memory: 10,
        ..B
    };
    let env = &[(DEVICE_CONTROL_ENV_VAR, "MIG-1")];
    let platform = platform(Some(Fake::of(&[A, card])), &Fake::of(&[instance]), env);
    assert_eq!(uuids(&platform), ["MIG-1"]);
    assert_eq!(platform.name(0).unwrap(), instance.name);
    assert_eq!(platform.total_memory(0).unwrap(), 10);
    assert_eq!(platform.memory(0).unwrap().total, 10);
    assert_eq!(
        (platform.physical_id(0).unwrap(), platform.physical_count()),
        (1, 2)
    );
    assert_eq!(platform.list_warning(), None);
}

#[test]
fn the_driver_answers_whatever_nvml_refuses() {
    for refuses in [
        "count",
        "name",
        "uuid",
        "bus_id",
        "capability",
        "memory",
        "mig",
        "nvlink",
    ] {
        let nvml = Fake {
            refuses,
            ..Fake::of(&[A, B])
        };
        let platform = platform(
            Some(nvml),
            &Fake::of(&[B, A]),
            &[(DEVICE_CONTROL_ENV_VAR, "1,0")],
        );
        assert_eq!(platform.source(), Source::Nvml);
        assert_eq!(uuids(&platform), [B.uuid, A.uuid], "{refuses}");
        assert_eq!(platform.name(0).unwrap(), "A100");
        assert_eq!(platform.total_memory(0).unwrap(), 80);
        assert!(platform.has_capability(80, 1) && !platform.has_capability((8, 1), 1));
        assert_eq!(
            (platform.physical_id(0).unwrap(), platform.physical_count()),
            (1, 2)
        );
        assert_ne!(platform.link(0, 1).unwrap(), Link::Host);
    }
}

#[test]
fn without_nvml_the_kernel_modules_list_gives_physical_ids() {
    let env = &[(DEVICE_CONTROL_ENV_VAR, "GPU-b")];
    let listed = Fake {
        installed: vec![T4, A, B, H100],
        ..Fake::of(&[B])
    };
    let known = platform(None, &listed, env);
    assert_eq!(known.source(), Source::Driver);
    assert_eq!(
        (known.physical_id(0).unwrap(), known.physical_count()),
        (2, 4)
    );
    assert!(
        known
            .warnings()
            .iter()
            .any(|warning| warning.contains("NVML"))
    );

    let unknown = platform(None, &Fake::of(&[B]), env);
    assert!(matches!(
        unknown.physical_id(0),
        Err(Error::Unsupported { .. })
    ));
    assert_eq!(unknown.physical_count(), 1);
}

#[test]
fn without_a_driver_only_nvml_can_answer() {
    let stub = Fake {
        failure: Some(Unavailable::StubDriver),
        ..Fake::default()
    };
    stub.start().unwrap_err();
    assert_eq!(
        uuids(&platform(Some(Fake::of(&[A, B])), &stub, &[])),
        [A.uuid, B.uuid]
    );

    let bare = platform(None, &stub, &[(DEVICE_CONTROL_ENV_VAR, "0")]);
    assert_eq!(
        (bare.source(), bare.device_count(), bare.physical_count()),
        (Source::None, 0, 0)
    );
    assert!(matches!(
        bare.name(0),
        Err(Error::Unavailable(Unavailable::StubDriver))
    ));
    assert!(!bare.has_capability(0, 0) && !bare.supports_async_output(None));
    assert!(bare.warnings().is_empty());
}

fn usable(toolkit: (u32, u32), target: &'static str, gpus: &[Gpu]) -> Result<Usable, Unavailable> {
    let build = Build {
        toolkit: toolkit.into(),
        target: Target::parse(target).unwrap(),
        lazy_libraries: None,
    };
    let env: Env = &[];
    Usable::find(&build, &Fake::of(gpus), &env, |_| None)
}

#[test]
fn a_driver_older_than_the_toolkit_is_refused() {
    assert!(usable((12, 8), "80", &[A]).is_ok() && usable((11, 9), "80", &[A]).is_ok());
    for (toolkit, text) in [((12, 9), "CUDA 12.9"), ((13, 0), "CUDA 13.0")] {
        let message = usable(toolkit, "80", &[A]).unwrap_err().to_string();
        let words = ["CUDA 12.8", text, "update the driver"];
        assert!(words.iter().all(|word| message.contains(word)), "{message}");
    }
}

#[test]
fn machine_code_runs_only_within_its_generation() {
    let l4 = gpu("L4", "GPU-4", 5, 89);
    // The T4 runs nothing at all.
    assert!(
        !usable((12, 8), "80", &[A, l4, T4])
            .unwrap()
            .lacks_machine_code()
    );
    let mixed = usable((12, 8), "80", &[l4, H100]).unwrap();
    assert!(mixed.lacks_machine_code() && mixed.gpu(1).is_ok() && mixed.machine_code(0).is_ok());
    let message = mixed.machine_code(1).unwrap_err().to_string();
    assert!(message.contains("CUDA_COMPUTE_CAP=90"), "{message}");
}

#[test]
fn a_dtype_needs_both_the_gpu_and_the_target() {
    let reason = |target, ordinal, dtype| {
        let usable = usable((12, 8), target, &[T4, A, H100]).unwrap();
        usable
            .dtype(ordinal, dtype)
            .err()
            .map(|error| error.to_string())
    };
    assert_eq!(reason("75", 0, DType::F16), None);
    assert_eq!(reason("80", 1, DType::BF16), None);
    assert_eq!(reason("75", 2, DType::F8E4M3), None);
    let refused = [
        (
            "75",
            0,
            DType::BF16,
            "BF16 needs compute capability 8.0, but cuda:0 has 7.5",
        ),
        (
            "80",
            1,
            DType::F8E4M3,
            "needs compute capability 8.9, but cuda:1 has 8.0",
        ),
        (
            "75",
            1,
            DType::BF16,
            "built for 7.5; rebuild with CUDA_COMPUTE_CAP=80",
        ),
        (
            "80",
            0,
            DType::F32,
            "7.5 and cannot run kernels built for 8.0 (sm_80)",
        ),
        ("80", 3, DType::F32, "only 3 GPUs"),
    ];
    for (target, ordinal, dtype, words) in refused {
        let message = reason(target, ordinal, dtype).unwrap();
        assert!(message.contains(words), "{message}");
    }
}
