//! One report on the build and the machine.

mod redact;

use std::{env, fmt, fs};

use self::redact::{with_short_uuids, without_home};
use crate::device::default_location;
use crate::env::{Environment, Process};
use crate::error::{Bytes, Error, Location, Result, Unavailable};
use crate::platform::{self, Build, DRIVER_LIBRARY, NVML_LIBRARY, Platform, Source};
use crate::tensor::typed::Typed;
use crate::tensor::typed::kind::{self, Kind};

const NCCL_LIBRARY: &str = "libnccl.so.2";

const VARIABLES: [&str; 11] = [
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "CANDLE_DEVICE",
    "FAIRSEQ2_DEVICE",
    "LOCAL_RANK",
    "SLURM_LOCALID",
    "LOCAL_WORLD_SIZE",
    "NVIDIA_VISIBLE_DEVICES",
    "NVIDIA_DRIVER_CAPABILITIES",
    "CUDA_MPS_PIPE_DIRECTORY",
    "LD_LIBRARY_PATH",
];

/// Describes this build and this machine, for a person who wonders where the GPU went.
///
/// ```
/// let report = candle_accelerator::doctor();
/// println!("{report}");
/// assert_eq!(report.cuda_is_available(), candle_accelerator::cuda::is_available());
/// ```
///
/// It cannot fail and creates no context. It may start the driver, and it loads the libraries that
/// it lists.
pub fn doctor() -> DoctorReport {
    let availability = platform::availability();
    let (platform, build) = (platform::current(), Build::current());
    let warnings = platform.warnings();
    let mut report = DoctorReport {
        cuda_is_available: availability.is_ok(),
        sections: vec![
            ("Summary", summary(&availability)),
            ("Build", build_facts(build.as_ref())),
            ("Libraries", libraries(platform, build.as_ref())),
            ("Machine", machine(platform)),
            ("GPUs", gpus(platform)),
            ("Links", links(platform)),
            ("Variables", variables()),
            ("Tensor kinds", kinds(availability.is_ok())),
            ("Warnings", or_none(warnings.iter().map(|text| row([text])))),
        ],
        warnings,
    };
    let home = env::home_dir();
    let tables = report.sections.iter_mut().map(|(_, table)| table);
    for cell in tables.flatten().flatten() {
        *cell = with_short_uuids(&without_home(cell, home.as_deref()));
    }
    report
}

/// What [`doctor`] found. Print it, or attach `to_string()` to a bug report: it has `~` for the
/// home folder, and only the start of each GPU's UUID.
///
/// The text is for people, and its layout may change. Programs ask [`platform`] and
/// [`cuda`](crate::cuda).
#[derive(Clone, Debug, Default)]
pub struct DoctorReport {
    cuda_is_available: bool,
    warnings: Vec<String>,
    sections: Vec<(&'static str, Table)>,
}

impl DoctorReport {
    /// Whether a GPU could be used.
    pub fn cuda_is_available(&self) -> bool {
        self.cuda_is_available
    }

    /// The [platform's warnings](Platform::warnings).
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

impl fmt::Display for DoctorReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {}",
            env!("CARGO_PKG_NAME"),
            env!("CARGO_PKG_VERSION")
        )?;
        for (title, table) in self.sections.iter().filter(|(_, table)| !table.is_empty()) {
            write!(f, "\n\n{title}")?;
            for row in table {
                f.write_str("\n")?;
                for (column, cell) in row.iter().enumerate() {
                    let is_last = column + 1 == row.len();
                    let width = if is_last { 0 } else { width(table, column) };
                    write!(f, "  {cell:width$}")?;
                }
            }
        }
        Ok(())
    }
}

type Table = Vec<Vec<String>>;

fn width(table: &Table, column: usize) -> usize {
    let cells = table.iter().filter_map(|row| row.get(column));
    cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
}

fn row<const N: usize>(cells: [&str; N]) -> Vec<String> {
    cells.map(String::from).into()
}

fn or_none(rows: impl Iterator<Item = Vec<String>>) -> Table {
    let table: Table = rows.collect();
    if table.is_empty() {
        vec![row(["none"])]
    } else {
        table
    }
}

fn or_unknown(answer: Result<impl ToString>) -> String {
    answer.map_or_else(|_| "?".into(), |answer| answer.to_string())
}

fn summary(availability: &Result<()>) -> Table {
    let status = match availability {
        Ok(()) => "CUDA is available".into(),
        Err(reason) => reason.to_string(),
    };
    let device = match default_location() {
        Ok((location, reason)) => format!("{}, because {reason}", Location(location)),
        Err(error) => format!("none: {error}"),
    };
    vec![row(["status", &status]), row(["default device", &device])]
}

fn build_facts(build: Option<&Build>) -> Table {
    let host = format!("{} {}", env::consts::ARCH, env::consts::OS);
    let Some(build) = build else {
        return vec![row(["features", "none"]), row(["host", &host])];
    };
    let linking = match build.lazy_libraries {
        Some(_) => "lazy: starts without NVIDIA's libraries",
        None => "dynamic: needs NVIDIA's libraries to start",
    };
    vec![
        row(["features", "cuda"]),
        row(["host", &host]),
        row(["toolkit", &format!("CUDA {}", build.toolkit)]),
        row(["target", &build.target.to_string()]),
        row(["linking", linking]),
    ]
}

fn libraries(platform: &Platform, build: Option<&Build>) -> Table {
    let mut wanted = vec![
        (DRIVER_LIBRARY, "the driver"),
        (NVML_LIBRARY, "NVML, optional"),
    ];
    if let Some(build) = build {
        let toolkit = build.lazy_libraries.iter().flatten();
        wanted.extend(toolkit.map(|&name| (name, "the toolkit")));
        wanted.push((NCCL_LIBRARY, "NCCL, optional"));
    }
    let describe = |(name, role)| {
        let state = match (platform::load_library(name), platform.nvml_failure()) {
            (Ok(_), Some(cause)) if name == NVML_LIBRARY => format!("found, but fails: {cause}"),
            (Ok(_), _) => mapped_path(name).map_or("found".into(), |at| format!("found at {at:?}")),
            (Err(cause), _) if cause.starts_with(name) && cause.contains("No such file") => {
                "missing".into()
            }
            (Err(cause), _) => format!("missing: {}", cause.escape_debug()),
        };
        row([name, role, &state])
    };
    wanted.into_iter().map(describe).collect()
}

/// The file behind a loaded library, on Linux. Its name may end with a longer version.
fn mapped_path(name: &str) -> Option<String> {
    let stem = format!("/{}.so", name.split_once(".so")?.0);
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let line = maps.lines().find(|line| line.contains(&stem))?;
    Some(line[line.find('/')?..].into())
}

fn machine(platform: &Platform) -> Table {
    let driver = match (platform.driver_version(), platform.driver_release()) {
        (Ok(cuda), Some(release)) => format!("{release}, for CUDA up to {cuda}"),
        (Ok(cuda), None) => format!("for CUDA up to {cuda}"),
        (Err(Error::Unavailable(Unavailable::NoDriver { .. })), _) => "none".into(),
        (Err(Error::Unavailable(Unavailable::StubDriver)), _) => "only the toolkit's stub".into(),
        (Err(error), _) => error.to_string(),
    };
    let (visible, all) = (platform.device_count(), platform.physical_count());
    let count = match platform.source() {
        Source::Nvml => format!("{visible} visible of {all}, according to NVML"),
        Source::Driver => format!("{visible} visible, according to the driver"),
        Source::None => "none".into(),
    };
    vec![row(["driver", &driver]), row(["GPUs", &count])]
}

fn gpus(platform: &Platform) -> Table {
    let describe = |ordinal| {
        vec![
            format!("cuda:{ordinal}"),
            or_unknown(platform.physical_id(ordinal)),
            or_unknown(platform.name(ordinal)),
            or_unknown(platform.capability(ordinal)),
            or_unknown(platform.total_memory(ordinal).map(Bytes)),
            or_unknown(platform.uuid(ordinal)),
        ]
    };
    let mut table: Table = (0..platform.device_count()).map(describe).collect();
    if !table.is_empty() {
        table.insert(
            0,
            row([
                "ordinal",
                "physical id",
                "name",
                "capability",
                "memory",
                "UUID",
            ]),
        );
    }
    table
}

fn links(platform: &Platform) -> Table {
    let ordinals = 0..platform.device_count();
    if ordinals.len() < 2 {
        return Table::new();
    }
    // Row and column `None` are the headings.
    let axis = || [None].into_iter().chain(ordinals.clone().map(Some));
    let cell = |from, to| match (from, to) {
        (None, None) => String::new(),
        (None, Some(ordinal)) | (Some(ordinal), None) => format!("cuda:{ordinal}"),
        (Some(a), Some(b)) if a == b => "-".into(),
        (Some(a), Some(b)) => or_unknown(platform.link(a, b)),
    };
    axis()
        .map(|from| axis().map(|to| cell(from, to)).collect())
        .collect()
}

/// Values are quoted and escaped, which also shows stray spaces and line ends.
fn variables() -> Table {
    let describe = |name| {
        let value = Process.raw(name).map(|value| format!("{value:?}"));
        // The first three are worth a line even when they are unset.
        let value = value.or_else(|| VARIABLES[..3].contains(&name).then(|| "unset".into()))?;
        Some(row([name, &value]))
    };
    VARIABLES.into_iter().filter_map(describe).collect()
}

fn kinds(cuda_is_available: bool) -> Table {
    fn check<K: Kind>() -> (&'static str, Result<()>) {
        (K::NAME, Typed::<K>::availability())
    }
    if !cuda_is_available {
        return vec![row(["none, because CUDA is not available"])];
    }
    let outcomes = [
        check::<kind::Float>(),
        check::<kind::Double>(),
        check::<kind::Half>(),
        check::<kind::BFloat16>(),
        check::<kind::Float8>(),
        check::<kind::Byte>(),
        check::<kind::Char>(),
        check::<kind::Int>(),
        check::<kind::Long>(),
        check::<kind::Bool>(),
    ];
    let mut groups: Vec<(String, Vec<&str>)> = Vec::new();
    for (name, outcome) in outcomes {
        let state = match outcome {
            Ok(()) => "available".into(),
            Err(Error::Unavailable(Unavailable::Kind { cause, .. })) => {
                format!("not available: {cause}")
            }
            Err(error) => format!("not available: {error}"),
        };
        match groups.iter_mut().find(|group| group.0 == state) {
            Some((_, names)) => names.push(name),
            None => groups.push((state, vec![name])),
        }
    }
    let describe =
        |(state, names): (String, Vec<_>)| vec![format!("{}: {state}", names.join(", "))];
    groups.into_iter().map(describe).collect()
}
