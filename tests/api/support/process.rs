//! Running part of a test in a process of its own.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::{Result, cannot_run, require_gpus, sim};

const WHICH_RUN: &str = "TEST_CHILD_RUN";
const FINISHED: &str = "the child finished";
const PATIENCE: Duration = Duration::from_secs(600);

thread_local!(static RUNS: Cell<usize> = const { Cell::new(0) });

/// For tests that need the whole process: its environment, counts, memory figures or a capture.
///
/// The child runs the same test again from its start, skips the other `run` calls, and exits after
/// its own. So keep everything that touches a GPU inside the closures.
pub struct Process {
    command: Command,
    gpus: usize,
    simulated: bool,
    may_complain: bool,
}

impl Process {
    /// On this machine as it is.
    pub fn new() -> Self {
        let command = Command::new(std::env::current_exe().unwrap());
        Self {
            command,
            gpus: 0,
            simulated: false,
            may_complain: false,
        }
    }

    /// On a machine with at least `gpus` GPUs, real or not.
    pub fn with_gpus(gpus: usize) -> Self {
        Self {
            gpus,
            ..Self::new()
        }
    }

    /// On gpusim, in a CUDA build. Its `GPUSIM_*` variables describe the machine.
    pub fn simulated() -> Self {
        Self {
            simulated: true,
            ..Self::with_gpus(1)
        }
    }

    /// On gpusim, in any build.
    pub fn simulated_in_any_build() -> Self {
        Self {
            simulated: true,
            ..Self::new()
        }
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// For a test that provokes gpusim. Otherwise a complaint from it fails the test.
    pub fn may_complain(self) -> Self {
        Self {
            may_complain: true,
            ..self
        }
    }

    /// Runs `body` in the child, and gives all that it printed. `None` in a child that is for another call.
    #[track_caller]
    pub fn run(mut self, body: impl FnOnce() -> Result<()>) -> Option<String> {
        self.prepare(body)?;
        Some(self.finish_child())
    }

    /// As [`run`](Self::run), once for each value of a variable. Only the parent needs the values.
    #[track_caller]
    pub fn run_for_each(
        mut self,
        variable: &str,
        values: &[String],
        body: impl FnOnce() -> Result<()>,
    ) -> Vec<String> {
        let mut outputs = Vec::new();
        for value in self.prepare(body).map_or(&[][..], |()| values) {
            self.command.env(variable, value);
            outputs.push(self.finish_child());
        }
        outputs
    }

    /// In a child, runs `body` if it is the one meant. `Some` if this is a parent that can go on.
    fn prepare(&mut self, body: impl FnOnce() -> Result<()>) -> Option<()> {
        let run = RUNS.replace(RUNS.get() + 1).to_string();
        if let Ok(wanted) = std::env::var(WHICH_RUN) {
            if wanted == run {
                body().unwrap();
                println!("{FINISHED}");
                std::process::exit(0);
            }
            return None;
        }
        if self.simulated && !sim::is_running() {
            cannot_run("needs gpusim");
        }
        if self.gpus > 0 {
            require_gpus(self.gpus);
        }

        let test = std::thread::current().name().unwrap().to_owned();
        self.command
            .args([&test, "--exact", "--nocapture", "--include-ignored"])
            .env(WHICH_RUN, run);
        Some(())
    }

    #[track_caller]
    fn finish_child(&mut self) -> String {
        let mut log = tempfile::tempfile().unwrap();
        let mut child = self
            .command
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log.try_clone().unwrap())
            .spawn()
            .unwrap();
        let start = Instant::now();
        while child.try_wait().unwrap().is_none() {
            if start.elapsed() > PATIENCE {
                child.kill().unwrap();
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        let (status, mut output) = (child.wait().unwrap(), String::new());
        log.rewind().unwrap();
        log.read_to_string(&mut output).unwrap();

        let changed: Vec<_> = self.command.get_envs().collect();
        assert!(
            status.success() && output.contains(FINISHED),
            "{status} with {changed:?}:\n{output}"
        );
        assert!(
            self.may_complain || !output.contains("gpusim:"),
            "with {changed:?}:\n{output}"
        );
        output
    }
}
