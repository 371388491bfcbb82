"""The figures of a comparison, their file, and the ratios between them."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

# It goes up when a field changes its meaning or goes away, and not when one is added.
FORMAT = 1

MODES = {"plain": "Plain buffers", "windows": "Windows", "tcp": "Loopback TCP"}
COLLECTIVES = ["all-reduce", "all-gather", "reduce-scatter", "all-to-all", "broadcast", "reduce"]


class Job(NamedTuple):
    mode: str
    ranks: int
    hosts: int

    def layout(self) -> str:
        return f"{self.ranks} ranks" + f" on {self.hosts} hosts" * (self.hosts > 1)

    def title(self) -> str:
        return f"{MODES[self.mode]}, {self.layout()}"


class Cell(NamedTuple):
    mode: str
    ranks: int
    # In a sweep's results, any of its calls.
    collective: str
    size: int
    hosts: int = 1

    def for_peers(self) -> "Cell":
        """The peers have no windows, so their plain buffers stand against oxccl's."""
        return self._replace(mode="plain") if self.mode == "windows" else self

    def job(self) -> Job:
        return Job(self.mode, self.ranks, self.hosts)

    def order(self) -> tuple[int, int, int, int, str, int]:
        place = [*COLLECTIVES, self.collective].index(self.collective)
        return list(MODES).index(self.mode), self.hosts, self.ranks, place, self.collective, self.size


class Figure(NamedTuple):
    cell: Cell
    library: str
    time_us: float
    limit_us: float | None = None


class Ratio(NamedTuple):
    """oxccl beside the fastest peer."""

    ours: Figure
    theirs: Figure

    @property
    def value(self) -> float:
        return self.theirs.time_us / self.ours.time_us


@dataclass
class Results:
    # The machine, the versions and any settings, as text.
    setup: dict[str, str]
    best: dict[tuple[Cell, str], Figure] = field(default_factory=dict)

    def add(self, figure: Figure) -> None:
        """Keeps the least time, and the least limit, of all rounds."""
        known = self.best.get((figure.cell, figure.library), figure)
        limit = min(filter(None, [known.limit_us, figure.limit_us]), default=None)
        least = figure._replace(time_us=min(known.time_us, figure.time_us), limit_us=limit)
        self.best[figure.cell, figure.library] = least

    def peers_in(self, cell: Cell) -> list[Figure]:
        cell = cell.for_peers()
        return [each for each in self.best.values() if each.cell == cell and each.library != "oxccl"]

    def ratios(self) -> dict[Job, list[Ratio]]:
        groups: dict[Job, list[Ratio]] = {}
        for ours in sorted(self.best.values(), key=lambda figure: figure.cell.order()):
            if ours.library == "oxccl" and (peers := self.peers_in(ours.cell)):
                ratio = Ratio(ours, min(peers, key=lambda figure: figure.time_us))
                groups.setdefault(ours.cell.job(), []).append(ratio)
        return groups

    def save(self, file: Path) -> None:
        rows = [
            json.dumps(cell._asdict() | {"library": library, "time_us": time, "limit_us": limit})
            for cell, library, time, limit in self.best.values()
        ]
        head = f'{{"format": {FORMAT}, "setup": {json.dumps(self.setup)}, "figures": [\n'
        draft = file.with_name(file.name + ".part")
        draft.write_text(head + ",\n".join(rows) + "\n]}\n")
        draft.replace(file)


def mean(ratios: list[Ratio]) -> float:
    return geometric_mean(ratio.value for ratio in ratios)


def ceiling(ratios: list[Ratio]) -> float | None:
    """The mean of a library that reached the machine's limit in every cell, if all have one."""
    limits = [(ratio.theirs.time_us, ratio.ours.limit_us) for ratio in ratios]
    known = [time / limit for time, limit in limits if limit]
    return geometric_mean(known) if len(known) == len(ratios) else None


def load(files: list[Path]) -> Results:
    """Several files count as more cells, or more rounds, of one comparison."""
    merged, *others = map(load_one, files)
    for file, other in zip(files[1:], others):
        for name in sorted(merged.setup | other.setup):
            if merged.setup.get(name) != other.setup.get(name):
                first, second = merged.setup.get(name), other.setup.get(name)
                raise RuntimeError(f"{name} is {first!r} in {files[0]}, but {second!r} in {file}")
        for figure in other.best.values():
            merged.add(figure)
    return merged


def load_one(file: Path) -> Results:
    try:
        document = json.loads(file.read_text())
        if document["format"] != FORMAT:
            raise RuntimeError(f"{file} has format {document['format']}, and this script reads {FORMAT}")
        results = Results(dict(document["setup"]))
        for row in document["figures"]:
            cell = Cell(*((Cell._field_defaults | row)[name] for name in Cell._fields))
            results.add(Figure(cell, row["library"], float(row["time_us"]), row["limit_us"]))
        return results
    except (ValueError, KeyError, TypeError) as cause:
        raise RuntimeError(f"{file} does not hold the results of a comparison: {cause!r}") from cause


def pretty_size(size: int) -> str:
    units = [(30, "GiB"), (20, "MiB"), (10, "KiB")]
    shift, unit = next((each for each in units if size and size % (1 << each[0]) == 0), (0, "B"))
    return f"{size >> shift} {unit}"
