#!/usr/bin/env python3
"""Build the tests and benchmarks with CUDA, and pack them for a machine with a real GPU.

That machine needs no Rust toolchain and no network. Set CUDA_COMPUTE_CAP to its card's capability.
"""

import argparse
import json
import lzma
import os
import platform
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import processes
from processes import ROOT

NAME = "candle-accelerator-gpu"
MAX_BYTES = 60_000_000
SCRIPTS = [
    "on_gpu.py",
    "cnn_step.py",
    "lora_step.py",
    "timed_steps.py",
    "training.py",
    "llama_step.py",
    "compare.py",
    "peers.py",
    "peer_cases.py",
    "processes.py",
    "results.py",
]
# Every executable holds the same kernels of candle's. With a window longer than one executable
# they are stored once, and the fastest preset is enough.
COMPRESSION = [{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 128 << 20}]


def output_of(*command: str) -> str:
    try:
        return subprocess.check_output(
            command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def stage(folder: Path, executables: dict[str, dict[str, Path]]) -> None:
    for kind, by_name in executables.items():
        (folder / "bin" / kind).mkdir(parents=True)
        for name, path in by_name.items():
            subprocess.run(["strip", "-o", folder / "bin" / kind / name, path], check=True)
    for data in ("tests/fixtures", "tests/reference"):
        shutil.copytree(ROOT / data, folder / data)
    for script in SCRIPTS:
        shutil.copy(ROOT / "scripts" / script, folder)
    shutil.copy(ROOT / "docs/real-gpu.md", folder / "README.md")
    build = {
        "commit": output_of("git", "describe", "--always", "--dirty"),
        "compiler": output_of("rustc", "--version"),
        "capability": os.environ["CUDA_COMPUTE_CAP"],
        "C library": " ".join(platform.libc_ver()),
    }
    (folder / "build.json").write_text(json.dumps(build, indent=1) + "\n")


def without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    return entry


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--out", type=Path, default=ROOT / "target" / f"{NAME}.tar.xz", help="the archive to write"
    )
    parser.add_argument(
        "--bench",
        action="append",
        default=[],
        metavar="NAME",
        help="pack only this file of benches/; repeatable",
    )
    args = parser.parse_args()
    if not os.environ.get("CUDA_COMPUTE_CAP"):
        parser.error("set CUDA_COMPUTE_CAP to the card's capability, such as 90 for an H100")
    if not shutil.which("strip"):
        parser.error("strip, from binutils, is not on the PATH")
    args.out.parent.mkdir(parents=True, exist_ok=True)

    # The card's machine may have two. If not, those tests say so.
    os.environ["TEST_TWO_GPUS"] = "1"
    executables = {
        "tests": processes.cargo_build(
            {"lib", "test"}, "test", "--no-run", "--features=cuda", "--lib", "--test=api"
        ),
        "examples": processes.cargo_build(
            {"example"}, "build", "--features=cuda", "--example=doctor"
        ),
        "benches": processes.build_benches(True, args.bench),
    }
    with tempfile.TemporaryDirectory(dir=args.out.parent) as scratch:
        folder, archive = Path(scratch, NAME), Path(scratch, "archive")
        stage(folder, executables)
        with (
            lzma.open(archive, "w", filters=COMPRESSION) as xz,
            tarfile.open(fileobj=xz, mode="w") as tar,
        ):
            tar.add(folder, NAME, filter=without_owner)
        size = archive.stat().st_size
        if size > MAX_BYTES:
            raise SystemExit(
                f"the bundle would be {size / 1e6:.1f} MB, over the limit of {MAX_BYTES / 1e6:.0f}"
            )
        archive.replace(args.out)
    print(f"{args.out}: {size / 1e6:.1f} MB. On the machine with the GPU:")
    print(f"  tar xf {args.out.name} && python3 {NAME}/on_gpu.py")


if __name__ == "__main__":
    main()
