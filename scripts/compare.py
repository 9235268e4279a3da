#!/usr/bin/env python3
"""Run our benchmarks and the peers on the same work, and write a table and a chart.

Run it with a Python that has the `compare` group of pyproject.toml; a peer that is missing is
reported. By default the headline cases run at every size, in F32 and BF16, with one thread and with
all. The other cases run at one size, with one thread. Whole training steps, whose cases
are llama_step, cnn_step and lora_step, come first.
"""

import argparse
import importlib.util
import json
import os
import platform
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import processes
import results
import training
from results import Id, Run

# These print reports of their own.
STANDALONE = {*training.BENCHES, "decoding", "recompute"}
HEADLINES = {"clone", "fake_e4m3", "dynamic_e4m3", "mxfp8_fake", "rand", "randn", "dropout"}
USUAL_ELEMENTS = {"cpu": 2**20, "cuda": 2**28}
SAMPLED = ["--warm-up-time=0.05", "--measurement-time=0.15", "--nresamples=1001"]
# Criterion's ten samples would take many seconds for each of the long cases.
UNTIL_STEADY = ["--quick", "--measurement-time=1", "--nresamples=1001"]


STOCK = (".candle", ".candle_flash")


def stock_twins(name: Id) -> list[Id]:
    """The benchmarks that may do the same work in stock candle."""
    # The uploads that also compute have no twin.
    family = name.case if "compute" in name.case else name.case.partition(".")[0]
    return [name.of(family + way) for way in STOCK]


def is_stock(name: Id) -> bool:
    return name.case.endswith(STOCK)


def is_usual(name: Id) -> bool:
    return name.elements == USUAL_ELEMENTS[name.device] or not results.is_elementwise(name)


def is_long(name: Id) -> bool:
    heavy = name.case.startswith(("attention", "matmul", "linear_step", "nn_"))
    return name.device == "cpu" and (heavy or name.elements >= 2**24)


@dataclass
class Comparison:
    benches: Iterable[Path]
    device: str
    seconds: float
    pattern: str | None = None
    quick: bool = False
    threads: Sequence[int] = (1,)
    env: Mapping[str, str] = field(default_factory=dict)
    """Extra variables for our benchmarks."""
    versions: str = "No peer ran"

    def measure(self) -> list[Run]:
        deadline = time.monotonic() + self.seconds
        bench_of = self._list(deadline)
        runs = []
        for done, threads in enumerate(self.threads):
            run = Run(results.place(self.device, threads))
            names = [name for name in bench_of if self._is_wanted(name, first=done == 0)]
            names += [name.of("clone") for name in names if results.is_elementwise(name)]
            names = [name for name in bench_of if name in names]
            # Whatever happens, the peers get their share of the time.
            halfway = (time.monotonic() + deadline) / 2
            self._measure_ours(run, names, bench_of, threads, halfway)
            self._measure_peers(run, threads, deadline)
            runs.append(run)
        return runs

    def _list(self, deadline: float) -> dict[Id, Path]:
        bench_of, complaints = {}, set()
        for bench in self.benches:
            listed = processes.run([bench, "--bench", "--list"], deadline, self.env)
            if listed.status != 0:
                raise LookupError(f"{bench.name} cannot list its cases: {listed.cause()}")
            complaints.update(listed.stderr.splitlines())
            for name in re.findall(
                rf"^(\S+/{self.device}/\w+/\d+): benchmark$", listed.stdout, re.M
            ):
                bench_of[Id.parse(name)] = bench
        if not any(self._is_wanted(name, first=True) for name in bench_of):
            reason = f"no benchmark on {self.device} matches {self.pattern or 'the selection'}"
            raise LookupError("; ".join([reason, *sorted(complaints)]))
        return bench_of

    def _is_wanted(self, name: Id, first: bool) -> bool:
        if is_stock(name):
            return False
        if self.pattern is not None:
            return bool(re.search(self.pattern, str(name)))
        if self.quick:
            return name.case in HEADLINES and is_usual(name) and name.dtype == "f32"
        if first:
            return name.case in HEADLINES or is_usual(name)
        return name.case in HEADLINES or (is_long(name) and is_usual(name) and name.dtype == "f32")

    def _measure_ours(
        self, run: Run, names: list[Id], bench_of: dict[Id, Path], threads: int, deadline: float
    ) -> None:
        wanted = {*names, *(twin for name in names for twin in stock_twins(name))}
        groups: dict[tuple[bool, Path], list[Id]] = {}
        for name in filter(wanted.__contains__, bench_of):
            groups.setdefault((is_long(name), bench_of[name]), []).append(name)
        seconds: dict[Id, float] = {}
        for (long, bench), group in sorted(groups.items()):
            print(f"{run.title}: {len(group)} of ours in {bench.name}", file=sys.stderr)
            command: list[str | Path] = [bench, "--bench", *(UNTIL_STEADY if long else SAMPLED)]
            env = {**self.env, **processes.STEADY_HEAP, "RAYON_NUM_THREADS": str(threads)}
            seconds |= criterion(run, command, group, env, deadline)
        for name in filter(seconds.__contains__, names):
            run.seconds[name] = {"ours": seconds[name]}
            if stock := [seconds[twin] for twin in stock_twins(name) if twin in seconds]:
                run.seconds[name]["candle"] = min(stock)

    def _measure_peers(self, run: Run, threads: int, deadline: float) -> None:
        if not run.seconds:
            return
        print(f"{run.title}: the peers", file=sys.stderr)
        command = [
            sys.executable,
            str(Path(__file__).with_name("peers.py")),
            f"--threads={threads}",
        ]
        command += [f"--compile={name}" for name in run.seconds if self._is_compiled(name, threads)]
        outcome = processes.run(
            command + list(map(str, run.seconds)), deadline, processes.STEADY_HEAP
        )
        for line in re.findall(r'^\{".*\}$', outcome.stdout, re.M):
            row = json.loads(line)
            if "versions" in row:
                self.versions = row["versions"]
            elif "seconds" in row:
                run.seconds[Id.parse(row["id"])][row["peer"]] = row["seconds"]
            else:
                run.skip(row["id"], f"{row['peer']}: {row['skipped']}")
        if outcome.status != 0:
            run.skip("the peers that have no figure", outcome.cause())

    def _is_compiled(self, name: Id, threads: int) -> bool:
        """Each compilation takes seconds, and is for one size, dtype and number of threads."""
        if self.quick or self.pattern is not None:
            return not self.quick
        if name.case in HEADLINES:
            return threads == 1 or name.elements > 4096
        return self.device == "cuda" or (threads == 1 and name.dtype == "f32")

    def write(self, runs: Sequence[Run], folder: Path, heading: str) -> str:
        """Writes the chart and the raw figures, and gives the table."""
        raw = {run.title: {str(name): times for name, times in run.seconds.items()} for run in runs}
        (folder / "comparison.json").write_text(json.dumps(raw, indent=1) + "\n")
        parts = [f"{results.text(machine())}. {results.text(self.versions)}."]
        first = runs[0]
        compared = [name for name, times in first.seconds.items() if len(times) > 1]
        usual = [name for name in compared if is_usual(name) and name.case != "clone"]
        # The F32 figure of each case's largest size, or else its BF16 figure.
        usual.sort(key=lambda name: (name.case, name.dtype == "f32", name.elements))
        charted = list({name.case: name for name in usual}.values()) or compared
        if charted and importlib.util.find_spec("matplotlib"):
            results.chart(first, charted, folder / "comparison.svg")
            parts.append("![Each peer's time as a multiple of ours](comparison.svg)")
        else:
            parts.append(
                f"There is no chart: {'matplotlib is missing' if charted else 'no peer ran'}."
            )
        return "\n\n".join([*parts, results.markdown(runs, heading)])


def criterion(
    run: Run, command: list[str | Path], names: list[Id], env: dict[str, str], deadline: float
) -> dict[Id, float]:
    """Each benchmark's median. One that panics is reported, and the rest still run."""
    seconds: dict[Id, float] = {}
    while names:
        with tempfile.TemporaryDirectory() as home:
            pattern = f"^({'|'.join(re.escape(str(name)) for name in names)})$"
            outcome = processes.run([*command, pattern], deadline, env | {"CRITERION_HOME": home})
            for folder in Path(home).glob("*/new"):
                try:
                    name = json.loads((folder / "benchmark.json").read_text())["full_id"]
                    sample = json.loads((folder / "sample.json").read_text())
                except (OSError, ValueError):
                    continue  # It was cut short while it wrote them.
                calls = zip(sample["times"], sample["iters"], strict=True)
                seconds[Id.parse(name)] = (
                    statistics.median(time / count for time, count in calls) / 1e9
                )
        names = [name for name in names if name not in seconds]
        if names:
            run.skip(names.pop(0), outcome.cause())
    return seconds


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.*)", info.read_text() if info.exists() else "", re.M)
    return f"{model[1] if model else platform.machine()}, {cores()} cores"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "filter",
        nargs="?",
        type=re.compile,
        help="a regular expression on CASE/DEVICE/DTYPE/ELEMENTS; . runs all",
    )
    parser.add_argument("--device", choices=list(USUAL_ELEMENTS), default="cpu")
    parser.add_argument(
        "--quick",
        action="store_true",
        help="the headlines at one size, with one thread and no torch.compile",
    )
    parser.add_argument(
        "--threads", type=int, action="append", help="repeatable (default: 1 and all)"
    )
    parser.add_argument(
        "--bench",
        action="append",
        default=[],
        metavar="NAME",
        help="build only this file of benches/; repeatable",
    )
    parser.add_argument(
        "--cuda-build", action="store_true", help="use the cuda feature for the CPU too"
    )
    parser.add_argument(
        "--minutes", type=float, default=60, help="stop measuring after this long (default: 60)"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=processes.ROOT / "target" / "comparison",
        help="the folder to write to",
    )
    args = parser.parse_args()
    if min(args.threads or [1]) < 1 or not 0 < args.minutes < 1e6:
        parser.error("--threads and --minutes must be above 0")
    on_gpu = args.device == "cuda"
    args.out.mkdir(parents=True, exist_ok=True)

    benches = processes.build_benches(on_gpu or args.cuda_build, args.bench)
    threads = args.threads or ([cores()] if on_gpu else [1] if args.quick else sorted({1, cores()}))
    pattern, start = args.filter and args.filter.pattern, time.monotonic()
    deadline = start + 60 * args.minutes
    races = [] if args.quick else training.races(benches, args.device, threads, pattern)
    for race in races:
        race.run(deadline)
    parts = ["# Comparison with the peers\n", *(race.markdown("##") for race in races)]

    others = [path for name, path in benches.items() if name not in STANDALONE]
    seconds = deadline - time.monotonic()
    comparison = Comparison(others, args.device, seconds, pattern, args.quick, threads)
    runs = []
    try:
        runs = comparison.measure()
        parts += ["## Single ops\n", comparison.write(runs, args.out, "###")]
    except LookupError as error:
        if not races:
            raise SystemExit(str(error)) from None
    page = "\n".join(parts)
    (args.out / "comparison.md").write_text(page, encoding="utf-8")
    print(page)
    print(f"measured for {time.monotonic() - start:.0f} s, and wrote {args.out}", file=sys.stderr)
    if not all(run.seconds for run in runs) or not all(race.finished() for race in races):
        raise SystemExit("none of our benchmarks ran")
    if any(race.disagrees() for race in races):
        raise SystemExit("the training steps do not reach the same loss")


if __name__ == "__main__":
    main()
