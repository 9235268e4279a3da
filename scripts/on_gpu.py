#!/usr/bin/env python3
"""Check candle-accelerator on this machine's GPU, and write one report. It runs in a bundle.

The parts are the tests, the same under compute-sanitizer, and a training step and the benchmarks
beside PyTorch. A part that runs alone replaces only its own section of the report. The exit status
is 1 if something failed, or if no GPU can be used.
"""

import argparse
import importlib.util
import json
import os
import re
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import compare
import processes
import training
from results import table, text

BUNDLE = Path(__file__).resolve().parent
TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
SANITIZER_TOOLS = ["memcheck", "racecheck"]
EXCERPT_LINES = 100
# How a test fails when this machine lacks what it needs.
CANNOT_RUN = re.compile(r"^cannot run here: (.*)$", re.M)
IS_REHEARSAL = "GPUSIM" in os.environ


@dataclass(frozen=True)
class Section:
    verdict: str
    """It starts with "FAILED" if the product is at fault."""
    details: str = ""


def verbatim(output: str) -> str:
    """An indented block, which no output can end early."""
    return "\n".join(f"    {line}" for line in output.strip().splitlines()[:EXCERPT_LINES])


def library_path() -> str:
    """The user's own folders, then the toolkit's, then those of PyTorch's wheels."""
    wheels = importlib.util.find_spec("nvidia")
    roots = wheels.submodule_search_locations or [] if wheels else []
    folders = [
        TOOLKIT / "lib64",
        *(lib for root in roots for lib in sorted(Path(root).glob("*/lib"))),
    ]
    own = os.environ.get("LD_LIBRARY_PATH", "")
    return os.pathsep.join(
        filter(None, [own, *(str(folder) for folder in folders if folder.is_dir())])
    )


def executables(kind: str) -> list[Path]:
    return sorted((BUNDLE / "bin" / kind).iterdir())


@dataclass(frozen=True)
class Tally:
    """What became of each test."""

    outcomes: dict[str, tuple[str, str]]
    """By name: passed, failed, skipped or unfinished, and why."""
    problems: list[str]

    def section(self) -> Section:
        counts = Counter(outcome for outcome, _ in self.outcomes.values())
        summary = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
        grouped: dict[tuple[str, str], list[str]] = {}
        for name, outcome in self.outcomes.items():
            if outcome[0] != "passed":
                grouped.setdefault(outcome, []).append(name)
        rows = [
            (
                outcome,
                text(why),
                len(names),
                text(", ".join(names if outcome == "failed" else names[:3])),
            )
            for (outcome, why), names in sorted(grouped.items())
        ]
        details = [table(["outcome", "why", "tests", "such as"], rows)] if rows else []
        if counts["failed"] or self.problems:
            verdict = "FAILED"
        elif counts["unfinished"] or not counts["passed"]:
            verdict = "incomplete"
        else:
            verdict = "passed"
        return Section(
            f"{verdict} ({summary or 'no test matches'})", "\n\n".join(details + self.problems)
        )


@dataclass(frozen=True)
class Target:
    out: Path
    env: dict[str, str]
    test_filter: str
    bench_filter: str | None

    def run_tests(
        self, label: str, deadline: float, wrapper: Sequence[str] = (), skip: Sequence[str] = ()
    ) -> Tally:
        tally = Tally({}, [])
        selection = [self.test_filter, *(f"--skip={part}" for part in skip)]
        binaries = executables("tests")
        for done, binary in enumerate(binaries):
            listed = processes.run([binary, "--list", *selection], time.monotonic() + 30, self.env)
            names = re.findall(r"^(\S+): test$", listed.stdout, re.M)
            if listed.status != 0:
                tally.problems.append(f"{text(binary.name)} does not start: {text(listed.cause())}")
            if not names:
                continue
            # Each later binary is left a tenth of the time.
            spare = (len(binaries) - done - 1) * (deadline - time.monotonic()) / 10
            threads = f"--test-threads={min(compare.cores(), 8)}"
            ran = processes.run([*wrapper, binary, threads, *selection], deadline - spare, self.env)
            (self.out / f"{label}-{binary.name}.log").write_text(
                ran.stdout + ran.stderr, encoding="utf-8"
            )
            outcomes = read_outcomes(ran)
            tally.outcomes.update(
                {name: outcomes.get(name, ("unfinished", ran.cause())) for name in names}
            )
            failures = [output for _, output in failures_of(ran)]
            faults = [output for output in failures if not CANNOT_RUN.search(output)]
            tally.problems.extend(f"A failure:\n\n{verbatim(fault)}" for fault in faults[:10])
            if ran.status and not failures:
                tally.problems.append(
                    f"{text(binary.name)} ended with status {ran.status}: {text(ran.cause())}"
                )
        return tally

    def tests(self, deadline: float) -> Section:
        return self.run_tests("tests", deadline).section()

    def sanitizer(self, deadline: float) -> Section:
        name = "compute-sanitizer"
        program = shutil.which(name) or shutil.which(name, path=TOOLKIT / "bin")
        if program is None:
            return Section(f"skipped: {name} is neither on the PATH nor in CUDA_HOME")
        if IS_REHEARSAL:
            return Section(f"skipped: {name} cannot run on the simulator")
        verdicts, details = [], []
        for done, tool in enumerate(SANITIZER_TOOLS):
            share = (deadline - time.monotonic()) / (len(SANITIZER_TOOLS) - done)
            for stale in self.out.glob(f"{tool}.*.log"):
                stale.unlink()
            wrapper = [
                program,
                f"--tool={tool}",
                "--target-processes=all",
                f"--log-file={self.out / tool}.%p.log",
            ]
            # Some tests make calls fail on purpose, and some never touch the GPU.
            wrapper += ["--report-api-errors=no", "--require-cuda-init=no", "--print-limit=20"]
            tally = self.run_tests(tool, time.monotonic() + share, wrapper, skip=["::cpu"])
            log = "".join(
                path.read_text(errors="replace") for path in self.out.glob(f"{tool}.*.log")
            )
            if refusal := re.search(
                r"Device not supported|Unable to find injection library.*", log
            ):
                return Section(f"skipped: {name} cannot run here ({text(refusal[0])})")
            # Its summary is missing from a run that was cut short, so look for the findings.
            if re.search(r"^=+ (?!COMPUTE-SANITIZER$|(ERROR|RACECHECK) SUMMARY: 0 )\S", log, re.M):
                tally.problems.append(f"{tool} reports:\n\n{verbatim(log)}")
            section = tally.section()
            verdicts.append(f"{section.verdict} under {tool}")
            details += [f"### {tool}", section.details or "No findings."]
        return Section("; ".join(sorted(verdicts)), "\n\n".join(details))

    def training_step(self, deadline: float) -> Section:
        benches = {path.name: path for path in executables("benches")}
        # The LoRA step needs a download, so it runs only if it is asked for.
        pattern = self.bench_filter or "llama|cnn"
        races = training.races(benches, "cuda", [compare.cores()], pattern)
        if not races:
            return Section("skipped: it is not in this bundle, or not selected")
        for done, race in enumerate(races):
            race.env = self.env
            race.run(time.monotonic() + (deadline - time.monotonic()) / (len(races) - done))
        verdict = f"{sum(len(race.finished()) for race in races)} measured"
        if any(race.disagrees() or training.OURS not in race.finished() for race in races):
            verdict = f"FAILED ({verdict})"
        return Section(verdict, "\n".join(race.markdown("###") for race in races))

    def decoding(self, deadline: float) -> Section:
        benches = [path for path in executables("benches") if path.name == "decoding"]
        if not benches or not re.search(self.bench_filter or "", "decoding/cuda/"):
            return Section("skipped: it is not in this bundle, or not selected")
        sizes = ["--side=128", "--bytes=100000"] * IS_REHEARSAL
        outcome = processes.run([benches[0], "cuda", *sizes], deadline, self.env)
        if outcome.status == 0:
            return Section("measured", outcome.stdout)
        verdict = "unfinished" if outcome.status is None else "FAILED"
        return Section(f"{verdict}: {text(outcome.cause())}", outcome.stdout)

    def benchmarks(self, deadline: float) -> Section:
        seconds, threads = deadline - time.monotonic(), [compare.cores()]
        comparison = compare.Comparison(
            [path for path in executables("benches") if path.name not in compare.STANDALONE],
            "cuda",
            seconds,
            self.bench_filter,
            threads=threads,
            env=self.env,
        )
        try:
            [run] = comparison.measure()
        except LookupError as error:
            return Section(f"skipped: {text(error)}")
        compared = sum(bool(times.keys() - {"ours", "candle"}) for times in run.seconds.values())
        verdict = f"{len(run.seconds)} measured, {compared} of them beside PyTorch"
        verdict += f"; {sum(map(len, run.skipped.values()))} not measured" * bool(run.skipped)
        return Section(
            verdict if run.seconds else f"FAILED ({verdict})",
            comparison.write([run], self.out, "###"),
        )

    def machine(self) -> tuple[bool, Section]:
        """Whether a GPU can be used, and what this machine and this build are."""
        command: list[str | Path] = [BUNDLE / "bin/examples/doctor", "--require-cuda"]
        doctor = processes.run(command, time.monotonic() + 25, self.env)
        build = json.loads((BUNDLE / "build.json").read_text())
        built = ", ".join(f"{key} {value}" for key, value in build.items())
        facts = [text(f"Built with {built}. Run on {compare.machine()}.")]
        if IS_REHEARSAL:
            facts.append("**This is a rehearsal on a simulator. Its times mean nothing.**")
        details = "\n\n".join([*facts, verbatim(doctor.stdout + doctor.stderr)])
        is_usable = doctor.status == 0
        return is_usable, Section(
            "a GPU can be used" if is_usable else "FAILED: no GPU can be used", details
        )


def failures_of(ran: processes.Outcome) -> list[tuple[str, str]]:
    """Each failed test's name and output."""
    pattern = r"^---- (\S+) stdout ----$.*?(?=^---- \S+ stdout|^failures:\n    )"
    return [(found[1], found[0]) for found in re.finditer(pattern, ran.stdout, re.M | re.S)]


def read_outcomes(ran: processes.Outcome) -> dict[str, tuple[str, str]]:
    words = {"ok": "passed", "FAILED": "failed", "ignored": "skipped"}
    # A failed test's output, further down, may quote the lines of a process that it started.
    lines = ran.stdout.partition("\nfailures:\n")[0]
    found = re.findall(
        r"^test (\S+) (?:- should panic )?\.\.\. (ok|FAILED|ignored),? ?(.*)$", lines, re.M
    )
    outcomes = {name: (words[word], why) for name, word, why in found}
    for name, output in failures_of(ran):
        if why := CANNOT_RUN.search(output):
            outcomes[name] = ("skipped", why[1])
    return outcomes


# Each with its limit in minutes. Together they stay under ten.
PARTS: dict[str, tuple[Callable[[Target, float], Section], float]] = {
    "tests": (Target.tests, 2.0),
    "sanitizer": (Target.sanitizer, 2.5),
    "training": (Target.training_step, 2.5),
    "decoding": (Target.decoding, 0.5),
    "benchmarks": (Target.benchmarks, 2.5),
}


def record(out: Path, name: str, section: Section) -> None:
    """Rewrites the report after each part, so that an interrupted run leaves one."""
    print(f"{name}: {section.verdict}", flush=True)
    saved = out / "sections.json"
    sections = json.loads(saved.read_text()) if saved.exists() else {}
    sections[name] = [section.verdict, section.details]
    saved.write_text(json.dumps(sections))
    ordered = {part: Section(*sections.get(part, ["not run"])) for part in ["machine", *PARTS]}
    summary = table(
        ["part", "result"], ((part, section.verdict) for part, section in ordered.items())
    )
    bodies = [
        f"## {part.capitalize()}\n\n{section.details}"
        for part, section in ordered.items()
        if section.details
    ]
    report = "\n\n".join(["# candle-accelerator on a GPU", summary, *bodies])
    (out / "report.md").write_text(report + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)"
    )
    parser.add_argument(
        "--tests", default="", metavar="TEXT", help="only the tests whose names hold this"
    )
    parser.add_argument(
        "--benches",
        type=re.compile,
        metavar="REGEX",
        help="only the benchmarks whose CASE/DEVICE/DTYPE/ELEMENTS matches",
    )
    parser.add_argument(
        "--minutes", type=float, help="the limit of each part (default: 0.5 to 2.5)"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("gpu-report"),
        help="the folder to write to (default: gpu-report)",
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"unknown part {unknown.pop()!r}; the parts are {', '.join(PARTS)}")
    if args.minutes is not None and not 0 < args.minutes < 1e6:
        parser.error("--minutes must be above 0")
    if not (BUNDLE / "build.json").exists():
        parser.error("run this from an unpacked bundle, which scripts/bundle.py makes")
    out = args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    # The tests name their data files relative to this.
    os.chdir(BUNDLE)

    target = Target(
        out, {"LD_LIBRARY_PATH": library_path()}, args.tests, args.benches and args.benches.pattern
    )
    has_gpu, machine = target.machine()
    record(out, "machine", machine)
    failed = not has_gpu
    deadline = time.monotonic()
    for name, (part, minutes) in PARTS.items():
        if has_gpu and name in (args.parts or PARTS):
            # Time that one part leaves goes to the next.
            deadline += 60 * (args.minutes or minutes)
            section = part(target, deadline)
            record(out, name, section)
            failed |= section.verdict.startswith("FAILED")
    print(f"wrote {out / 'report.md'}")
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
