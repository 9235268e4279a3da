"""The results of a comparison, as a Markdown table and an SVG chart."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

# With the colours of Okabe and Ito, which stay distinct for colour-blind readers.
COLUMNS = {
    "ours": ("ours", "#d55e00"),
    "candle": ("stock candle", "#009e73"),
    "eager": ("PyTorch eager", "#56b4e9"),
    "compiled": ("PyTorch compiled", "#0072b2"),
}


class Id(NamedTuple):
    """A benchmark's name."""

    case: str
    device: str
    dtype: str
    elements: int

    @classmethod
    def parse(cls, text: str) -> "Id":
        case, device, dtype, elements = text.split("/")
        return cls(case, device, dtype, int(elements))

    def __str__(self) -> str:
        return "/".join(map(str, self))

    def of(self, case: str) -> "Id":
        return self._replace(case=case)


@dataclass
class Run:
    """All that was measured with one number of threads."""

    title: str
    seconds: dict[Id, dict[str, float]] = field(default_factory=dict)
    """By benchmark, then by "ours" or a peer's name."""
    skipped: dict[str, list[str]] = field(default_factory=dict)
    """By reason."""

    def skip(self, what: object, reason: str) -> None:
        self.skipped.setdefault(reason, []).append(str(what))


def text(value: object) -> str:
    """Keeps foreign text from acting as Markdown."""
    return re.sub(r"([\\`*_<>\[\]|&])", r"\\\1", " ".join(str(value).split()))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}" if value > 0 else "0"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    units = (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6))
    unit, size = next((unit for unit in units if seconds >= unit[1]), ("ns", 1e-9))
    return f"{figure(seconds / size)} {unit}"


def place(device: str, threads: int) -> str:
    return "GPU" if device == "cuda" else f"CPU, {threads} thread" + "s" * (threads > 1)


def size(elements: int) -> str:
    is_large_power = elements >= 4096 and elements.bit_count() == 1
    return f"2^{elements.bit_length() - 1}" if is_large_power else str(elements)


def row(run: Run, name: Id) -> list[str]:
    times = run.seconds[name]
    ours = times["ours"]
    clone = run.seconds.get(name.of("clone"), {}).get("ours") if is_elementwise(name) else None
    best = min((seconds for peer, seconds in times.items() if peer != "ours"), default=None)
    lead = (
        ""
        if best is None
        else f"{figure(best / ours)}"
        if best > ours
        else f"**{figure(best / ours)}**"
    )
    others = [
        f"{peer} {duration(seconds)}" for peer, seconds in times.items() if peer not in COLUMNS
    ]
    return [
        f"`{name.case}`",
        name.dtype.upper(),
        size(name.elements),
        *(duration(times.get(peer)) for peer in COLUMNS),
        ", ".join(others),
        lead,
        figure(ours / clone) if clone else "",
    ]


def is_elementwise(name: Id) -> bool:
    """Whether its size counts the elements of one tensor, so that a clone is its yardstick."""
    others = ("adamw", "allocate", "attention", "linear_step", "matmul", "mlp_step", "upload")
    return name.elements >= 4096 and not name.case.startswith(others)


def markdown(runs: Sequence[Run], heading: str) -> str:
    parts = [
        "*Lead* is the fastest peer's time over ours, in bold where we are not ahead. "
        "*Clones* is our time over that of candle's copy of a tensor of the same size."
    ]
    header = [
        "case",
        "dtype",
        "size",
        *(label for label, _ in COLUMNS.values()),
        "others",
        "lead",
        "clones",
    ]
    for run in runs:
        names = sorted(name for name, times in run.seconds.items() if "ours" in times)
        parts += [f"{heading} {run.title}", table(header, (row(run, name) for name in names))]
        reasons = [
            f"- {text(what[0])}{f' and {len(what) - 1} more' * (len(what) > 1)}: {text(reason)}"
            for reason, what in run.skipped.items()
        ]
        parts += ["Not measured:", "\n".join(reasons)] if reasons else []
    return "\n\n".join(parts) + "\n"


def chart(run: Run, names: Sequence[Id], path: Path) -> None:
    """Each peer's time as a multiple of ours, on a logarithmic axis."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    picture = Figure(figsize=(8, 1.4 + 0.27 * len(names)), layout="constrained")
    axes = picture.subplots()
    axes.axvline(1, color=COLUMNS["ours"][1], label="ours")
    peers = [peer for peer in COLUMNS if peer != "ours"]
    for peer, marker in zip(peers, "soD", strict=True):
        measured = [
            (at, run.seconds[name]) for at, name in enumerate(names) if peer in run.seconds[name]
        ]
        ratios = [times[peer] / times["ours"] for _, times in measured]
        label, colour = COLUMNS[peer]
        if measured:
            axes.plot(ratios, [at for at, _ in measured], marker, color=colour, label=label)
    labels = [f"{name.case}, {name.dtype.upper()}, {size(name.elements)}" for name in names]
    axes.set_yticks(range(len(names)), labels)
    axes.set(xscale="log", ylim=(len(names) - 0.5, -0.5), title=run.title)
    axes.set_xlabel("time as a multiple of ours (further right is slower)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.grid(color="0.9")
    picture.legend(loc="outside lower center", ncols=len(COLUMNS), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        picture.savefig(path, metadata={"Date": None})
