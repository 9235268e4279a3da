"""One whole training step of a small Llama, beside PyTorch's from the same weights."""

import json
import re
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import processes
from results import duration, figure, place, table, text

BENCHES = ("training", "training_system")
TOKENS = 2048
# The machine's speed drifts, so the contenders take turns.
ROUNDS = 3
# The first steps fault memory in, load kernels or compile.
WARM_UP = 2
STEPS = 6
LOSS_TOLERANCE = {"f32": 1e-4, "bf16": 3e-2}
OURS = "fused model"
EAGER = ("PyTorch eager", "PyTorch eager, glibc keeping memory")
# Our speed is at least the first times eager PyTorch's, in at most the second times its memory.
TARGETS = (1.15, 0.7)


@dataclass
class Contender:
    label: str
    command: list[str]
    env: Mapping[str, str]
    seconds: list[float] = field(default_factory=list)
    peak: int | None = None
    loss: float = 0
    failure: str | None = None

    def run(self, deadline: float) -> None:
        outcome = processes.run([*self.command, f"--steps={STEPS}"], deadline, self.env)
        if outcome.status != 0:
            self.failure = outcome.cause()
            return
        report = json.loads(outcome.stdout.splitlines()[-1])
        self.seconds += report["seconds"][WARM_UP:]
        self.peak = max(self.peak or 0, report["peak"] or 0) or None
        self.loss = report["losses"][-1]

    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass
class Race:
    benches: Mapping[str, Path]
    """The executables of `BENCHES`."""
    device: str
    dtype: str
    threads: int
    env: Mapping[str, str] = field(default_factory=dict)
    """Extra variables for ours."""
    contenders: list[Contender] = field(default_factory=list)

    def run(self, deadline: float) -> None:
        with tempfile.TemporaryDirectory() as folder:
            start = Path(folder, "start.safetensors")
            self.contenders = self._contenders(start)
            ours = self.contenders[0]
            processes.run([*ours.command, f"--save={start}", "--steps=0"], deadline, ours.env)
            for _ in range(ROUNDS):
                for contender in self.contenders:
                    if contender.failure is None:
                        print(f"{self.title()}: {contender.label}", file=sys.stderr)
                        contender.run(deadline)

    def _contenders(self, start: Path) -> list[Contender]:
        own = {**self.env, "RAYON_NUM_THREADS": str(self.threads)}
        settings = [f"--device={self.device}", f"--dtype={self.dtype}"]
        caching, system = ([str(self.benches[name]), *settings] for name in BENCHES)
        script = Path(__file__).with_name("llama_step.py")
        torch = [
            sys.executable,
            str(script),
            str(start),
            settings[0],
            f"--threads={self.threads}",
        ]
        on_cpu = self.device == "cpu"
        rows = [
            (OURS, caching, own, True),
            ("fused model, system allocator", system, own, on_cpu),
            (EAGER[0], torch, {}, True),
            (EAGER[1], torch, processes.STEADY_HEAP, on_cpu),
            ("stock model with the changed line", [*caching, "--variant=changed-line"], own, True),
            ("stock model on candle-nn", [*caching, "--variant=stock"], own, True),
            ("PyTorch compiled", [*torch, "--compile"], processes.STEADY_HEAP, True),
        ]
        return [Contender(label, command, env) for label, command, env, runs in rows if runs]

    def title(self) -> str:
        return f"Training step, {self.dtype.upper()}, {place(self.device, self.threads)}"

    def finished(self) -> dict[str, Contender]:
        return {contender.label: contender for contender in self.contenders if contender.seconds}

    def disagrees(self) -> bool:
        losses = [contender.loss for contender in self.finished().values()]
        return not all(abs(loss / losses[0] - 1) <= LOSS_TOLERANCE[self.dtype] for loss in losses)

    def markdown(self, heading: str) -> str:
        finished = self.finished()
        eager = [finished[label] for label in EAGER if label in finished]
        fastest = min((contender.median() for contender in eager), default=None)
        least = min((contender.peak for contender in eager if contender.peak), default=None)
        rows = [
            [
                contender.label,
                duration(contender.median()),
                figure(fastest / contender.median()) if fastest else "",
                f"{contender.peak / 2**20:.0f} MiB" if contender.peak else "",
                figure(contender.peak / least) if contender.peak and least else "",
                f"{contender.loss:.4f}",
            ]
            for contender in finished.values()
        ]
        header = ["", "step", "speed", "peak memory", "memory", f"loss at step {STEPS}"]
        notes = [
            "*Speed* and *memory* are multiples of the best of eager PyTorch."
            + f" The fused model's targets are {TARGETS[0]} and {TARGETS[1]}."
            * (self.device == "cpu"),
            *["**The losses differ.**"] * self.disagrees(),
            *(
                f"Not measured: {contender.label}: {text(contender.failure)}"
                for contender in self.contenders
                if not contender.seconds
            ),
        ]
        return "\n\n".join([f"{heading} {self.title()}", table(header, rows), *notes]) + "\n"


def races(
    benches: Mapping[str, Path], device: str, threads: Sequence[int], pattern: str | None = None
) -> list[Race]:
    """Those that match, if the benchmark was built. A CPU takes BF16 only when it is asked for."""
    dtypes = [
        dtype
        for dtype in ("bf16", "f32")
        if re.search(pattern or "f32|cuda", f"llama_step/{device}/{dtype}/{TOKENS}")
    ]
    built = all(name in benches for name in BENCHES)
    return [Race(benches, device, dtype, count) for dtype in dtypes for count in threads if built]
