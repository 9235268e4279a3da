"""Timing a peer's training steps, and printing them as benches/training does."""

import argparse
import contextlib
import json
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor


def resident(field: str) -> int | None:
    """A figure in bytes of the process's memory, which Linux keeps."""
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s*(\d+)", status.read_text() if status.exists() else "")
    return 1024 * int(found[1]) if found else None


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("start", type=Path, help="what the benchmark wrote with --save")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--autocast", action="store_true", help="multiply in BF16")
    return parser


def run(
    args: argparse.Namespace,
    build: Callable[[], tuple[list[Tensor], Callable[[], Tensor]]],
    rate: float,
    make_optimiser: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW,
) -> None:
    """`build` gives the parameters, and what computes the loss."""
    torch.set_num_threads(args.threads)
    # An optimiser's first step imports much of PyTorch, which is the interpreter's memory.
    spare = torch.ones(1, requires_grad=True)
    spare.grad = torch.ones(1)
    make_optimiser([spare], fused=True).step()
    before = resident("VmRSS")

    parameters, forward = build()
    optimiser = make_optimiser(parameters, rate, fused=True)
    # The peak is that of the steps, and not that of loading.
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    seconds, losses = [], []
    for _ in range(args.steps):
        started = time.perf_counter()
        with torch.autocast(args.device, torch.bfloat16, args.autocast):
            loss = forward()
        torch.autograd.backward(loss)
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - started)
    highest = resident("VmHWM")
    peak = highest - before if highest and before else None
    if args.device != "cpu":
        peak = torch.cuda.max_memory_allocated()
    print(json.dumps({"seconds": seconds, "losses": losses, "peak": peak}))
