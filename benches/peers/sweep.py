"""Times every kind of call through each of oxccl's interfaces, beside the faster MPI."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import geometric_mean, median
from typing import NamedTuple

from results import COLLECTIVES, MODES, Cell, Figure, Job, pretty_size
from tables import digits, table
from timing import MPIS, Run, run_timer

PATTERNS = ["round-trip", "shift", "mesh", "burst", "grouped"]
UNEVEN = ["all-gather-v", "reduce-scatter-v", "all-to-all-v", "gather-v", "scatter-v"]
SET_UP = ["window", "split", "join"]
WITHOUT_DATA = ["barrier", "split", "join"]
CALLS = [
    *COLLECTIVES,
    "gather",
    "scatter",
    "barrier",
    *UNEVEN,
    "request",
    *PATTERNS,
    "tagged",
    *SET_UP,
    "types",
]

# With their numbers in the C API.
INTEGERS = {"i8": 0, "u8": 1, "i16": 14, "u16": 15, "i32": 2, "u32": 3, "i64": 4, "u64": 5}
FLOATS = {"f16": 6, "bf16": 9, "f32": 7, "f64": 8}
OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4}
BITWISE_OPS = {"and": 0x100, "or": 0x101, "xor": 0x102}

# Up to this size, the table gives what an interface adds. Beyond it that is lost in noise, and it gives a ratio.
SHORT_BYTES = 1024
WORST_CELLS = 12


class Row(NamedTuple):
    call: str
    size: int
    # The type and the op of an all-reduce, as the timer takes them.
    suffix: str = ""

    def cell(self) -> str:
        return f"{'all-reduce' if self.suffix else self.call}:{self.size}{self.suffix}"

    def label(self) -> str:
        return self.call if self.call in WITHOUT_DATA else f"{self.call}, {pretty_size(self.size)}"

    def is_short(self) -> bool:
        return self.size <= SHORT_BYTES and self.call not in SET_UP


def rows_of(calls: list[str], sizes: list[int]) -> list[Row]:
    rows = [
        Row(call, size)
        for call in calls
        if call != "types"
        for size in ([0] if call in WITHOUT_DATA else sizes)
    ]
    for types, ops in [(INTEGERS, OPS | BITWISE_OPS), (FLOATS, OPS)] * ("types" in calls):
        rows += [
            Row(f"{op} of {name}", size, f":{types[name]}:{ops[op]}")
            for name in types
            for op in ops
            for size in sizes
        ]
    return rows


@dataclass
class Sweep:
    """Of one mode and one number of ranks."""

    run: Run
    interfaces: list[str]

    def __post_init__(self) -> None:
        self.times: dict[Row, dict[str, float]] = defaultdict(dict)

    def add_round(self) -> None:
        rows = rows_of(self.run.collectives, self.run.sizes)
        for library in [*self.run.mpis(), *self.interfaces]:
            print(f"{self.run.ranks} ranks, {self.run.mode}: {library}", file=sys.stderr)
            # All interfaces have the same kernels.
            own = [row for row in rows if not row.suffix or library in [*MPIS, "C"]]
            figures = run_timer(self.run, library, [row.cell() for row in own]) if own else []
            for row, figure in zip(own, figures):
                if figure:
                    self.times[row][library] = min(figure[0], self.times[row].get(library, figure[0]))

    def figures(self) -> Iterator[Figure]:
        """Of the C API and the MPIs."""
        for row, times in self.times.items():
            cell = Cell(self.run.mode, self.run.ranks, row.call, row.size, self.run.hosts)
            yield Figure(cell, "oxccl", times["C"])
            yield from (Figure(cell.for_peers(), mpi, times[mpi]) for mpi in MPIS if mpi in times)

    def ratios(self) -> dict[Row, float]:
        """The faster MPI's time over that of the C API."""
        return {row: mpi / times["C"] for row, times in self.times.items() if (mpi := faster_mpi(times))}

    def report(self) -> str:
        others, ratios = self.interfaces[1:], self.ratios()
        lines = [["", "C, µs", "MPI, µs", "Ratio", *others]]
        for row, times in self.times.items():
            beside_mpi = (
                [digits(ratios[row] * times["C"]), f"{ratios[row]:.2f}"] if row in ratios else ["", ""]
            )
            lines.append(
                [
                    row.label(),
                    digits(times["C"]),
                    *beside_mpi,
                    *(beside_c(row, times, each) for each in others),
                ]
            )
        title = Job(self.run.mode, self.run.ranks, self.run.hosts).title()
        return (
            f"{title}. Other interfaces add so many µs to the C API's time, or multiply it.\n\n{table(lines)}"
        )

    def summary(self) -> list[str]:
        ratios = self.ratios()
        worst = min(ratios, key=ratios.__getitem__, default=None)
        beside_mpi = (
            [f"{geometric_mean(ratios.values()):.2f}", f"{ratios[worst]:.2f}", worst.label()]
            if worst
            else [""] * 3
        )
        return [
            MODES[self.run.mode],
            str(self.run.ranks),
            *beside_mpi,
            *map(self.added_by, self.interfaces[1:]),
        ]

    def added_by(self, interface: str) -> str:
        """To the median short call."""
        short = (times for row, times in self.times.items() if row.is_short() and interface in times)
        added = [times[interface] - times["C"] for times in short]
        return f"{median(added):+.2f}" if added else ""


def faster_mpi(times: dict[str, float]) -> float | None:
    return min((times[mpi] for mpi in MPIS if mpi in times), default=None)


def beside_c(row: Row, times: dict[str, float], interface: str) -> str:
    if interface not in times:
        return ""
    return (
        f"{times[interface] - times['C']:+.2f}" if row.is_short() else f"{times[interface] / times['C']:.2f}x"
    )


def report(sweeps: list[Sweep]) -> str:
    others = max((sweep.interfaces[1:] for sweep in sweeps), key=len)
    head = ["", "Ranks", "Mean", "Worst", "Worst cell", *others]
    summary = [(sweep.summary() + [""] * len(others))[: len(head)] for sweep in sweeps]
    gaps = sorted(
        (ratio, row.label(), MODES[sweep.run.mode], str(sweep.run.ranks))
        for sweep in sweeps
        for row, ratio in sweep.ratios().items()
    )
    worst = [
        ["Furthest behind MPI", "", "Ranks", "Ratio"],
        *([*where, f"{ratio:.2f}"] for ratio, *where in gaps[:WORST_CELLS]),
    ]
    return "\n\n".join([*(sweep.report() for sweep in sweeps), table([head, *summary]), table(worst)])
