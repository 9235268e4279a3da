#!/usr/bin/env python3
"""Race the generate example against llama.cpp and PyTorch on SmolLM2-135M, and print a table.

It needs Linux, and the `compare` group of pyproject.toml, whose llama.cpp pip builds for this CPU.
It fails unless our greedy text from unrounded weights is transformers'.
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import compare
import processes
import training
from results import place, table

# Of 128 tokens.
PROMPT = " ".join(["The quick brown fox jumps over the lazy dog, and runs into the woods."] * 8)
NEW_TOKENS = 128
TARGET = "FP8 should be at least level with Q8_0, on the prompt and in decoding."
FIGURES = [
    r"prompt: \d+ tokens, ([\d.]+)",
    r"decoding: \d+ tokens, ([\d.]+)",
    r"([\d.]+) MiB resident",
]


def contenders(example: Path, model: str, ggufs: str, threads: int) -> dict[str, list[str]]:
    ours = [str(example), "--device=cpu", "--endless", f"--model={model}"]
    peer = [
        sys.executable,
        str(Path(__file__).with_name("peer_generate.py")),
        f"--threads={threads}",
    ]
    return {
        "ours, E4M3 by rows": [*ours, "--format=e4m3:row"],
        "llama.cpp, Q8_0": [*peer, f"--model={ggufs}/Q8_0.gguf"],
        "ours, MXFP4": [*ours, "--format=e2m1:mx-floor"],
        "ours, NVFP4": [*ours, "--format=e2m1:nvfp4"],
        "llama.cpp, Q4_0": [*peer, f"--model={ggufs}/Q4_0.gguf"],
        "ours, BF16": [*ours, "--dtype=bf16"],
        "PyTorch, BF16": [*peer, f"--model={model}", "--dtype=bfloat16"],
        "ours, F32": ours,
        "PyTorch, F32": [*peer, f"--model={model}"],
    }


def finished(command: list[str], threads: int) -> processes.Outcome:
    outcome = processes.run(command, time.monotonic() + 600, {"RAYON_NUM_THREADS": str(threads)})
    if outcome.status != 0:
        raise SystemExit(f"{' '.join(command[:2])}: {outcome.cause()}")
    return outcome


def race(commands: dict[str, list[str]], threads: int, rounds: int) -> str:
    reports: dict[str, list[str]] = {label: [] for label in commands}
    texts = set()
    # The machine's speed drifts, so the contenders take turns.
    for _ in range(rounds):
        for label, command in commands.items():
            print(f"{place('cpu', threads)}: {label}", file=sys.stderr)
            outcome = finished([*command, f"--new-tokens={NEW_TOKENS}", PROMPT], threads)
            reports[label].append(outcome.stderr)
            if label.endswith("F32"):
                texts.add(outcome.stdout)
    if len(texts) > 1:
        raise SystemExit("in F32, our text is not transformers':\n" + "\n".join(texts))

    def median(label: str, figure: str) -> str:
        return f"{statistics.median(map(float, re.findall(figure, ''.join(reports[label])))):.0f}"

    header = [place("cpu", threads), "prompt, tokens/s", "decoding, tokens/s", "resident, MiB"]
    return table(
        header, ([label, *(median(label, figure) for figure in FIGURES)] for label in commands)
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("filter", nargs="?", default="", type=re.compile, help="on the rows' names")
    parser.add_argument("--model", help="a folder with SmolLM2-135M (default: it is downloaded)")
    parser.add_argument(
        "--threads", type=int, action="append", help="repeatable (default: 1 and all)"
    )
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if min(args.threads or [1]) < 1 or args.rounds < 1:
        parser.error("--threads and --rounds must be above 0")

    example = processes.cargo_build({"example"}, "build", "--release", "--example=generate")[
        "generate"
    ]
    model = args.model or training.pretrained(time.monotonic() + 600)
    print(f"{compare.machine()}. {TARGET}")
    with tempfile.TemporaryDirectory() as ggufs:
        finished([sys.executable, str(Path(__file__).with_name("make_gguf.py")), model, ggufs], 1)
        for threads in args.threads or sorted({1, compare.cores()}):
            commands = contenders(example, model, ggufs, threads)
            chosen = {
                label: command for label, command in commands.items() if args.filter.search(label)
            }
            print(f"\n{race(chosen, threads, args.rounds)}", flush=True)


if __name__ == "__main__":
    main()
