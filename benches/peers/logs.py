"""Reads the tables that the comparisons with NCCL and with Gloo print, so that they can be drawn."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from plot import Chart, Point

NCCL_HEAD = re.compile(r"(\d+) (threads|processes|hosts)((?: +\d+)+)")
NCCL_ROW = re.compile(r"(stream|graph) +([a-z_]+)(.*)")
# Wide cells may touch, but a ratio has two decimals.
NCCL_CELL = re.compile(r"-|(\d+\.\d)(?:/(\d+\.\d)=\d+\.\d\d)?")
GLOO_HEAD = re.compile(r"(\d+) ranks, PyTorch .*")
GLOO_ROW = re.compile(r"(\S.*?) +(\d+) ([KM])iB +(\d+\.\d) +(\d+\.\d) .*")
NCCL_COLUMNS = 4


class Timing(NamedTuple):
    ranks: int
    call: str
    size: int
    ours_us: float
    theirs_us: float
    # On a GPU, what the ranks are, and whether the calls are in a stream or a graph.
    mode: str = ""
    way: str = ""

    @property
    def ratio(self) -> float:
        return self.theirs_us / self.ours_us


def beside_nccl(log: str) -> Iterator[Timing]:
    """From tests/nvidia/compare.py. Cells that lack either time are left out."""
    head = None
    for line in log.splitlines():
        head = NCCL_HEAD.fullmatch(line) or head
        if head and (row := NCCL_ROW.fullmatch(line)):
            for size, (ours, theirs) in zip(head[3].split(), NCCL_CELL.findall(row[3])):
                if theirs:
                    yield Timing(int(head[1]), row[2], int(size), float(ours), float(theirs), head[2], row[1])


def beside_gloo(log: str) -> Iterator[Timing]:
    """From bindings/python/tools/beside_gloo.py."""
    head = None
    for line in log.splitlines():
        head = GLOO_HEAD.fullmatch(line) or head
        if head and (row := GLOO_ROW.fullmatch(line)):
            size = int(row[2]) << {"K": 10, "M": 20}[row[3]]
            yield Timing(int(head[1]), row[1], size, float(row[5]), float(row[4]))


def chart_of(files: list[Path], note: str) -> Chart:
    log = "\n".join(file.read_text(encoding="utf-8", errors="replace") for file in files)
    nccl, gloo = list(beside_nccl(log)), list(beside_gloo(log))
    if bool(nccl) == bool(gloo):
        raise RuntimeError("the logs must have ratios to either NCCL or Gloo")
    return nccl_chart(nccl, note) if nccl else gloo_chart(gloo, note)


def nccl_chart(timings: list[Timing], note: str) -> Chart:
    """A panel for each call."""
    panels: dict[str, list[Point]] = {}
    for each in timings:
        panels.setdefault(each.call, []).append(Point(f"{each.mode}, in a {each.way}", each.size, each.ratio))
    items, counts = list(panels.items()), sorted({each.ranks for each in timings})
    rows = [dict(items[first : first + NCCL_COLUMNS]) for first in range(0, len(items), NCCL_COLUMNS)]
    ranks = f"{', '.join(map(str, counts))} ranks"
    marks = f"A mark is the mean for {ranks}, and its bar is their range." if len(counts) > 1 else f"{ranks}."
    return Chart("How many times as fast oxccl is as NCCL", rows, [marks, note])


def gloo_chart(timings: list[Timing], note: str) -> Chart:
    """A panel for each number of ranks."""
    panels: dict[str, list[Point]] = {}
    for each in sorted(timings, key=lambda each: each.ranks):
        panels.setdefault(f"{each.ranks} ranks", []).append(Point(each.call, each.size, each.ratio))
    return Chart("How many times as fast oxccl is as Gloo, in PyTorch", [panels], [note])
