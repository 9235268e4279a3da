#!/usr/bin/env python3
"""Assembles PTX and reports each kernel's resources and machine code. It needs no GPU."""

import argparse
import csv
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from math import prod
from pathlib import Path
from typing import NamedTuple

# What one multiprocessor holds, by compute capability: warps, blocks, and KiB of shared memory.
LIMITS = {75: (32, 16, 64), 80: (64, 32, 164), 86: (48, 16, 100), 87: (48, 16, 164)}
LIMITS |= {89: (48, 24, 100), 90: (64, 32, 228), 100: (64, 32, 228), 120: (48, 24, 100)}

# The first pattern that matches the start of an opcode names its pipe.
PIPES = {
    "tensor": r"[A-Z]+MMA\b",
    "shared": r"LDS|STS|ATOMS|SHFL",
    "memory": r"LDG|STG|LDL|STL|(LD|ST|ATOMG?|REDG?)\b|UTMA|UBLK",
    "special": r"MUFU|(F2F|F2I|I2F|FRND|POPC|FLO|BREV)\b",
    "fp64": r"D(ADD|MUL|FMA|SETP|MNMX)",
    "fma": r"[FH](ADD|MUL|FMA)|IMAD|IMUL|IDP",
    "alu": r"I|VI|F|LOP|PLOP|PRMT|SHF|SEL|LEA|MOV|HSET|HMNMX|P2R|R2P|SGXT|BMSK|CS2R",
    "other": r"",
}
COUNTED = {"mma": PIPES["tensor"], "ldmatrix": r"LDSM", "async": r"LDGSTS|UTMA(LD|ST)G|UBLKCP"}
INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]{4,}\*/\s+(@!?\w+\s+)?([\w.]+)([^;]*);")


class Instruction(NamedTuple):
    guard: str
    opcode: str
    operands: str


@dataclass
class Code:
    """Counts of instructions as they are written, whether or not a given launch reaches them."""

    instructions: int
    body: int
    inner_loop: dict[str, int]
    largest_loop: dict[str, int]
    loads: dict[int, int]
    stores: dict[int, int]
    counts: dict[str, int]


@dataclass
class Kernel:
    file: str
    name: str
    arch: str
    registers: int
    spill_stores: int
    spill_loads: int
    local: int
    shared: int
    threads: int
    occupancy: float | None = None
    limited_by: str | None = None
    code: Code | None = None


def run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ValueError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout + done.stderr


def number(pattern: str, text: str) -> int:
    return int(found[1]) if (found := re.search(pattern, text)) else 0


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def occupancy(kernel: Kernel) -> tuple[float | None, str | None]:
    """The share of a multiprocessor's warps that can be resident, and what allows no more."""
    if (capability := number(r"(\d+)", kernel.arch)) not in LIMITS:
        return None, None
    most_warps, most_blocks, kib = LIMITS[capability]
    warps = round_up(kernel.threads, 32) // 32
    # The driver keeps 1 KiB of each block's shared memory from capability 8.0 on.
    shared = round_up(kernel.shared + 1024, 128) if capability >= 80 else kernel.shared
    blocks = {
        "warps": most_warps // warps,
        "blocks": most_blocks,
        # Each of four schedulers has 16,384 registers, which a warp takes 256 at a time.
        "registers": 16384 // round_up(32 * max(kernel.registers, 1), 256) * 4 // warps,
        "shared": 1024 * kib // round_up(max(shared, 1), 128 if capability >= 80 else 256),
    }
    limit = min(blocks, key=lambda resource: blocks[resource])
    return blocks[limit] * warps / most_warps, limit


def loops(code: list[Instruction], labels: dict[str, int]) -> list[set[int]]:
    """Each loop's instructions. A jump makes a loop only if every way to it passes its target."""
    before: list[list[int]] = [[] for _ in range(len(code) + 1)]
    for at, (guard, opcode, operands) in enumerate(code):
        if opcode.startswith(("BRA", "BRX", "CALL")):
            for label in re.findall(r"[\w.$]+", operands):
                before[labels.get(label, len(code))].append(at)
        ends = opcode.startswith(("BRA", "BRX", "EXIT", "RET"))
        if guard or not ends or (opcode.startswith("BRA") and "," in operands):
            before[at + 1].append(at)
    found = []
    for head in sorted(set(labels.values())):
        body = {head}
        for tail in (source for source in before[head] if source > head):
            seen, pending = {head}, [tail]
            while pending and (head == 0 or 0 not in seen):
                if (at := pending.pop()) not in seen:
                    seen.add(at)
                    pending += before[at]
            if (head == 0 or 0 not in seen) and any(head in before[at] for at in seen):
                body |= seen
        if len(body) > 1:
            found.append(body)
    return found


def analyse(listing: str) -> Code:
    code: list[Instruction] = []
    labels: dict[str, int] = {}
    for line in listing.splitlines():
        if (found := INSTRUCTION.match(line)) and found[2] != "NOP":
            code.append(Instruction(*found.groups("")))
        elif line.endswith(":"):
            labels[line[:-1].strip()] = len(code)

    def mix(bodies: list[set[int]]) -> dict[str, int]:
        largest = max([set(), *bodies], key=len)
        opcodes = [code[at].opcode for at in sorted(largest)]
        pipes = (next(pipe for pipe in PIPES if re.match(PIPES[pipe], op)) for op in opcodes)
        return dict(Counter(pipes).most_common())

    def widths(pattern: str) -> dict[int, int]:
        opcodes = (i.opcode for i in code if re.match(pattern, i.opcode))
        sizes = Counter((number(r"\.[US]?(\d+)\b", op) or 32) // 8 for op in opcodes)
        return dict(sorted(sizes.items(), reverse=True))

    every = loops(code, labels)
    inner = [body for body in every if not any(other < body for other in every)]
    counts = {key: sum(bool(re.match(p, i.opcode)) for i in code) for key, p in COUNTED.items()}
    loads, stores = widths(r"(LDG|LDGSTS|LD)\b"), widths(r"STG?\b")
    # Subroutines follow the kernel's own code. They hold rare cases, such as those of a division.
    body = min((at for label, at in labels.items() if label.startswith("$")), default=len(code))
    return Code(len(code), body, mix(inner), mix(every), loads, stores, counts)


def report(path: Path, options: argparse.Namespace) -> list[Kernel]:
    ptx = path.read_text(errors="replace")
    if not (target := re.search(r"^\s*\.target\s+(sm_\w+)", ptx, re.M)):
        raise ValueError(f"{path} is not PTX: it names no target")
    entries = dict(re.findall(r"\.entry\s+([\w$]+)([^{;]*)\{", ptx))
    if not (names := sorted(name for name in entries if re.search(options.match, name))):
        return []
    arch, listings = options.arch or target[1], {}
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernels.cubin"
        only = ["--entry", ",".join(names)] if len(names) < len(entries) else []
        log = run("ptxas", "-v", f"-arch={arch}", *only, "-o", cubin, path.resolve())
        if shutil.which("nvdisasm"):
            parts = re.split(r"\.section\s+\.text\.([\w$]+)", run("nvdisasm", "-c", cubin))
            listings = dict(zip(parts[1::2], parts[2::2], strict=True))
    kernels = []
    for name in names:
        said = re.search(rf"properties for {re.escape(name)}\n.*?Used \d+ reg[^\n]*", log, re.S)
        if not said:
            raise ValueError(f"ptxas said nothing about {name}")
        registers, stores, loads, frame, stack, shared = (
            number(rf"\b(\d+) (?:bytes )?{what}", said[0])
            for what in ("registers", "spill stores", "spill loads", "stack", "cumulative", "smem")
        )
        bound = re.search(r"\.(?:max|req)ntid([\d\s,]+)", entries[name])
        threads = options.threads or min(prod(map(int, bound[1].split(","))) if bound else 256, 256)
        memory = max(frame, stack), shared + options.dynamic_shared
        kernel = Kernel(path.name, name, arch, registers, stores, loads, *memory, threads)
        kernel.occupancy, kernel.limited_by = occupancy(kernel)
        kernel.code = analyse(listings[name]) if name in listings else None
        kernels.append(kernel)
    return kernels


def cells(k: Kernel) -> dict[str, str]:
    row: dict[str, object] = {"kernel": k.name, "regs": k.registers}
    row |= {"spill": f"{k.spill_stores}/{k.spill_loads}", "local": k.local, "shared": k.shared}
    row |= {"threads": k.threads}
    row["occupancy"] = "" if k.occupancy is None else f"{k.occupancy:.0%} {k.limited_by}"
    if code := k.code:
        row |= {"sass": code.instructions, "body": code.body, **code.counts}
        for title, sizes in ("loads", code.loads), ("stores", code.stores):
            row[title] = " ".join(f"{count}x{size}B" for size, count in sizes.items())
        row["largest loop"] = sum(code.largest_loop.values()) or ""
        pipes = ", ".join(f"{pipe} {count}" for pipe, count in code.inner_loop.items())
        row["inner loop"] = pipes and f"{sum(code.inner_loop.values())}: {pipes}"
    return {title: str(value) or "-" for title, value in row.items()}


class Budget(NamedTuple):
    """What a kernel may not exceed. One without a loop counts its body in both places."""

    spill: int
    largest_loop: int
    inner_loop: int

    @staticmethod
    def of(kernel: Kernel) -> "Budget":
        if not (code := kernel.code):
            raise ValueError("a table needs nvdisasm on PATH")
        # A short loop in a long kernel, such as a reduction's, is not where its time goes.
        sizes = (sum(loop.values()) for loop in (code.largest_loop, code.inner_loop))
        loops = (size if size >= code.body / 20 else code.body for size in sizes)
        return Budget(kernel.spill_stores + kernel.spill_loads, *loops)


def write_table(path: Path, kernels: list[Kernel]) -> None:
    with path.open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["kernel", *Budget._fields])
        table.writerows(sorted((kernel.name, *Budget.of(kernel)) for kernel in kernels))


def departures(path: Path, kernels: list[Kernel]) -> Iterator[str]:
    """How the kernels are worse than the table, or differ from its list."""
    with path.open(newline="") as file:
        table = {name: Budget(*map(int, rest)) for name, *rest in list(csv.reader(file))[1:]}
    for kernel in kernels:
        now = Budget.of(kernel)
        if not (before := table.pop(kernel.name, None)):
            yield f"{kernel.name} is not in the table"
            continue
        if now.spill > before.spill:
            yield f"{kernel.name} spills {now.spill} bytes, not {before.spill}"
        for loop, size, limit in zip(("largest", "inner"), now[1:], before[1:], strict=True):
            if 10 * size >= 11 * limit:
                yield f"the {loop} loop of {kernel.name} has {size} instructions, not {limit}"
    yield from (f"{name} is in the table, but was not built" for name in table)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("paths", nargs="+", type=Path, help="PTX files, or folders to search for them")
    add("--arch", help="such as sm_90a (default: each file's own target)")
    add("--match", default="", metavar="REGEX", help="only kernels whose names contain this")
    add("--threads", type=int, help="in a block (default: 256, or a lower launch bound)")
    add("--dynamic-shared", type=int, default=0, metavar="BYTES", help="that a launch asks for")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--strict", action="store_true", help="exit with 1 on any spill or local memory")
    add("--check", type=Path, metavar="TABLE", help="exit with 1 if a kernel is worse than this")
    add("--record", type=Path, metavar="TABLE", help="write the table that --check reads")
    options = parser.parse_args()
    if options.threads not in (None, *range(1, 1025)) or options.dynamic_shared < 0:
        parser.error("--threads goes from 1 to 1024, and --dynamic-shared from 0")
    if not shutil.which("ptxas"):
        parser.error("ptxas is not on PATH: it comes with the CUDA toolkit")
    if not shutil.which("nvdisasm"):
        print("nvdisasm is not on PATH, so instructions are not counted", file=sys.stderr)
    try:
        groups = [sorted(p.rglob("*.ptx")) if p.is_dir() else [p] for p in options.paths]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            reports = pool.map(lambda f: report(f, options), [f for files in groups for f in files])
        if not (kernels := [kernel for of_file in reports for kernel in of_file]):
            raise ValueError("found no kernel")
        if options.record:
            write_table(options.record, kernels)
            return 0
        if options.check:
            found = list(departures(options.check, kernels))
            print("\n".join(found) or f"all {len(kernels)} kernels keep to {options.check}")
            return 1 if found else 0
    except (OSError, TypeError, ValueError, re.error) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")

    if options.json:
        print(json.dumps([asdict(kernel) for kernel in kernels], indent=2))
    else:
        rows = [cells(kernel) for kernel in kernels]
        rows.insert(0, {title: title for title in max(rows, key=len)})
        sizes = {title: max(len(row.get(title, "")) for row in rows) for title in rows[0]}
        for row in rows:
            print("  ".join(text.ljust(sizes[title]) for title, text in row.items()).rstrip())
    failed = [k.name for k in kernels if k.local or k.spill_stores or k.spill_loads]
    if options.strict and failed:
        print(f"spills or local memory in: {', '.join(failed)}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
