"""Running cargo and the programs that it builds."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Left to adapt, glibc can fall into returning memory to the system after every call, and PyTorch
# then pays for page faults that are no part of its work. Both sides get the same fixed limits.
STEADY_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


@dataclass(frozen=True)
class Outcome:
    status: int | None
    """None if it ran out of time."""
    stdout: str
    stderr: str

    def cause(self) -> str:
        """One line on why it failed."""
        if self.status is None:
            return "out of time"
        lines = [line.strip() for line in self.stderr.splitlines() if line.strip()]
        panics = [lines[at + 1] for at, line in enumerate(lines[:-1]) if "panicked at" in line]
        return (panics or lines[-1:] or [f"exit status {self.status}"])[0][:300]


def run(
    command: Sequence[str | Path], deadline: float, env: Mapping[str, str] | None = None
) -> Outcome:
    """Runs a command until `deadline` on the monotonic clock, and keeps what it printed."""
    if time.monotonic() >= deadline:
        return Outcome(None, "", "")
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        try:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=os.environ | dict(env or {}),
                start_new_session=True,
            )
        except OSError as error:
            return Outcome(127, "", str(error))
        try:
            status = child.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            status = None
        finally:
            if child.poll() is None:
                # Its whole group, since tests start processes of their own.
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
        stdout.seek(0)
        stderr.seek(0)
        return Outcome(status, *(file.read().decode(errors="replace") for file in (stdout, stderr)))


def cargo_build(kinds: set[str], *arguments: str) -> dict[str, Path]:
    """Runs cargo, and gives its executables of these target kinds by name."""
    command = ["cargo", *arguments, "--message-format=json-render-diagnostics"]
    built = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if built.returncode != 0:
        raise SystemExit(f"{' '.join(command[:-1])} failed")
    messages = map(json.loads, built.stdout.splitlines())
    return {
        message["target"]["name"]: Path(message["executable"])
        for message in messages
        if message.get("executable") and kinds.intersection(message["target"]["kind"])
    }


def build_benches(cuda: bool, names: Sequence[str]) -> dict[str, Path]:
    """The benchmarks whose names start so, or all if none is named."""
    targets = [f"--bench={name}*" for name in names or [""]]
    return cargo_build({"bench"}, "bench", "--no-run", *["--features=cuda"] * cuda, *targets)
