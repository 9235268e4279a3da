"""Whole training steps beside PyTorch's from the same weights: a Llama, a CNN and LoRA."""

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
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The machine's speed drifts, so the contenders take turns.
ROUNDS = 3
# The first steps fault memory in, load kernels or compile.
WARM_UP = 2
STEPS = 6
LOSS_TOLERANCE = {"f32": 1e-4, "bf16": 3e-2, "autocast": 3e-2}
OURS = "fused model"
EAGER = ("PyTorch eager", "PyTorch eager, glibc keeping memory")
# Each case's title, tokens or images, and dtypes. With autocast, only the products are BF16.
CASES = {
    "llama_step": ("Training step", 2048, ["f32", "bf16", "autocast"]),
    "cnn_step": ("Residual CNN's step", 32, ["f32", "autocast"]),
    "lora_step": ("LoRA step on SmolLM2-135M", 64, ["f32", "bf16"]),
}
# On a CPU, as multiples of eager PyTorch's figures.
TARGETS = {
    ("llama_step", "f32"): "a speed of 1.15 (1.6 on AMD with AVX-512), in 0.7 of the memory",
    ("llama_step", "bf16"): "a speed of 1, where the CPU has BF16 instructions",
    ("cnn_step", "f32"): "a speed of 1, in no more memory",
    ("lora_step", "f32"): "a speed of 1.3, in no more memory",
}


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
    case: str
    device: str
    dtype: str
    threads: int
    env: Mapping[str, str] = field(default_factory=dict)
    """Extra variables for ours."""
    contenders: list[Contender] = field(default_factory=list)

    def run(self, deadline: float) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.contenders = self._contenders(folder, deadline)
            ours = self.contenders[0]
            processes.run([*ours.command, f"--save={folder}", "--steps=0"], deadline, ours.env)
            for _ in range(ROUNDS):
                for contender in self.contenders:
                    if contender.failure is None:
                        print(f"{self.title()}: {contender.label}", file=sys.stderr)
                        contender.run(deadline)

    def _contenders(self, start: str, deadline: float) -> list[Contender]:
        own = {**self.env, "RAYON_NUM_THREADS": str(self.threads)}
        autocast, is_lora = self.dtype == "autocast", self.case == "lora_step"
        shared = [f"--device={self.device}", *["--autocast"] * autocast]
        dtype = f"--dtype={'f32' if autocast else self.dtype}"
        script = str(Path(__file__).with_name(f"{self.case}.py"))
        torch = [sys.executable, script, start, *shared, f"--threads={self.threads}"]
        settings = [*shared, dtype, *["--cnn"] * (self.case == "cnn_step")]
        if is_lora:
            model = pretrained(deadline)
            settings.append(f"--lora={model}")
            torch += [f"--model={model}", dtype]
        caching, system = ([str(self.benches[name]), *settings] for name in BENCHES)
        on_cpu = self.device == "cpu"
        # To keep a run short, only the headline races have every contender.
        is_main = self.case == "llama_step" and not autocast and (self.dtype == "f32" or not on_cpu)
        changed, stock = ([*caching, f"--variant={name}"] for name in ["changed-line", "stock"])
        rows = [
            (OURS, caching, own, True),
            ("fused model, system allocator", system, own, on_cpu and is_main),
            (EAGER[0], torch, {}, True),
            (EAGER[1], torch, processes.STEADY_HEAP, on_cpu),
            ("stock model with the changed line", changed, own, is_main),
            ("stock model on candle-nn", stock, own, is_main),
            ("PyTorch compiled", [*torch, "--compile"], processes.STEADY_HEAP, is_main),
        ]
        return [Contender(label, command, env) for label, command, env, runs in rows if runs]

    def title(self) -> str:
        dtype = "autocast to BF16" if self.dtype == "autocast" else self.dtype.upper()
        return f"{CASES[self.case][0]}, {dtype}, {place(self.device, self.threads)}"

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
        target = TARGETS.get((self.case, self.dtype)) if self.device == "cpu" else None
        notes = [
            "*Speed* and *memory* are multiples of the best of eager PyTorch."
            + f" The fused model's target is {target}." * bool(target),
            *["**The losses differ.**"] * self.disagrees(),
            *(
                f"Not measured: {contender.label}: {text(contender.failure)}"
                for contender in self.contenders
                if not contender.seconds
            ),
        ]
        return "\n\n".join([f"{heading} {self.title()}", table(header, rows), *notes]) + "\n"


def pretrained(deadline: float) -> str:
    """The folder of `PRETRAINED`, which is fetched once. If that fails, so does each contender."""
    fetch = (
        "import pathlib, sys, huggingface_hub as hub\n"
        "files = [hub.hf_hub_download(sys.argv[1], name) for name in sys.argv[2:]]\n"
        "print(pathlib.Path(files[0]).parent)"
    )
    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    command = [sys.executable, "-c", fetch, PRETRAINED, *files]
    return processes.run(command, deadline).stdout.strip() or PRETRAINED


def races(
    benches: Mapping[str, Path], device: str, threads: Sequence[int], pattern: str | None = None
) -> list[Race]:
    """Those that match, if the benchmark was built."""
    return [
        Race(benches, case, device, dtype, count)
        for case, (_, tokens, dtypes) in CASES.items()
        for dtype in dtypes
        for count in threads
        if re.search(pattern or "", f"{case}/{device}/{dtype}/{tokens}")
        if all(name in benches for name in BENCHES)
    ]
