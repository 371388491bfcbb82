"""Ratios as an SVG: rows of panels, each with lines of the ratio against the size.

It has no background, and colours that stand out from both white and near-black.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from statistics import geometric_mean
from typing import NamedTuple

from results import Results, pretty_size

INK = "#767f8a"
# Each line has a mark of its own too, for those who cannot tell the colours apart.
STYLES = [
    ("#2f81f7", "m-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0"),
    ("#d9730d", "m-2.6-2.6h5.2v5.2h-5.2z"),
    ("#2da44e", "m0-3.6l3.4 6h-6.8z"),
    ("#a371f7", "m0-3.7l3.7 3.7l-3.7 3.7l-3.7-3.7z"),
    ("#e5484d", "m0 3.6l3.4-6h-6.8z"),
    ("#12a0ad", "m-1.2-3.6h2.4v2.4h2.4v2.4h-2.4v2.4h-2.4v-2.4h-2.4v-2.4h2.4z"),
    ("#db61a2", "m3.6 0l-6 3.4v-6.8z"),
    ("#9a8700", "m-3.6 0l6 3.4v-6.8z"),
    (INK, "m-4-1.5h8v3h-8z"),
]
WIDTH, LEFT, TOP, GAP = 900, 44, 104, 24
PANEL_HEIGHT, ROW_HEIGHT, NOTE_HEIGHT = 150, 222, 17
MIN_LABEL_GAP = 38
AXES = "Across: the size of a rank's larger buffer. Up: the peer's time over oxccl's. Below 1×, the peer is faster."


class Point(NamedTuple):
    line: str
    size: int
    ratio: float


@dataclass(frozen=True)
class Chart:
    title: str
    # Each panel's title and points. Points of one line and size are drawn as their mean and their range.
    rows: list[dict[str, list[Point]]]
    notes: list[str]


@dataclass(frozen=True)
class Panel:
    """Both axes are logarithmic."""

    left: float
    top: float
    width: float
    sizes: list[int]
    doublings: range

    def x(self, size: int) -> float:
        span = math.log(self.sizes[-1] / self.sizes[0])
        return self.left + 16 + (self.width - 32) * (math.log(size / self.sizes[0]) / span if span else 0.5)

    def y(self, ratio: float) -> float:
        return self.top + PANEL_HEIGHT * (self.doublings[-1] - math.log2(ratio)) / (len(self.doublings) - 1)


def chart_of(results: Results) -> Chart:
    """A row for each mode. With one panel in each, the modes go side by side."""
    by_mode: dict[str, dict[str, list[Point]]] = {}
    for job, ratios in results.ratios().items():
        points = [Point(r.ours.cell.collective, r.ours.cell.size, r.value) for r in ratios]
        # A barrier has no size.
        if points := [point for point in points if point.size]:
            by_mode.setdefault(job.mode, {})[job.title()] = points
    rows = list(by_mode.values())
    if all(len(row) == 1 for row in rows):
        rows = [{title: points for row in rows for title, points in row.items()}]
    *others, last = sorted({library for _, library in results.best} - {"oxccl"}, key=str.lower)
    peers = f"the {'faster' if len(others) == 1 else 'fastest'} of {', '.join(others)} and " * bool(others)
    return Chart(
        f"How many times as fast oxccl is as {peers}{last}", rows, [results.setup.get("machine", "")]
    )


def svg(chart: Chart) -> str:
    everything = [point for row in chart.rows for points in row.values() for point in points]
    names = list(dict.fromkeys(point.line for point in everything))
    if not 1 <= len(names) <= len(STYLES):
        raise RuntimeError(f"a plot has room for 1 to {len(STYLES)} calls with a size, and not {len(names)}")
    sizes = sorted({point.size for point in everything})
    logs = [math.log2(point.ratio) for point in everything]
    doublings = range(min(-1, math.floor(min(logs))), max(2, math.ceil(max(logs))) + 1)
    width = (WIDTH - LEFT) / max(map(len, chart.rows)) - GAP
    notes, bottom = [AXES, *filter(None, chart.notes)], TOP + len(chart.rows) * ROW_HEIGHT - 28
    height = bottom + len(notes) * NOTE_HEIGHT - 6

    parts = [f"<title>{escape(chart.title)}</title>"]
    parts += [text(LEFT, 22, chart.title, 'font-size="16" font-weight="bold"'), *legend(names)]
    for number, row in enumerate(chart.rows):
        for column, (title, points) in enumerate(row.items()):
            panel = Panel(LEFT + column * (width + GAP), TOP + number * ROW_HEIGHT, width, sizes, doublings)
            parts += [*heading(panel, title, points), *axes(panel, is_labelled=column == 0)]
            parts += lines(panel, points, names)
    parts += [text(LEFT, bottom + number * NOTE_HEIGHT, note) for number, note in enumerate(notes)]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" '
        f'role="img" font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{INK}">\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def legend(names: list[str]) -> Iterator[str]:
    x = LEFT + 4
    for style, name in enumerate(names):
        yield mark(style, x, 44) + text(x + 10, 48, name)
        x += 28 + 6 * len(name)


def heading(panel: Panel, title: str, points: list[Point]) -> Iterator[str]:
    ratios = [point.ratio for point in points]
    yield text(panel.left, panel.top - 25, title, 'font-size="13" font-weight="bold"')
    yield text(panel.left, panel.top - 9, f"mean {geometric_mean(ratios):.2f}×, worst {min(ratios):.2f}×")


def axes(panel: Panel, is_labelled: bool) -> Iterator[str]:
    level, bottom = panel.y(1), panel.top + PANEL_HEIGHT
    area = f'x="{panel.left:.1f}" y="{level:.1f}" width="{panel.width:.1f}" height="{bottom - level:.1f}"'
    yield f'<rect {area} fill-opacity="0.1"/>'
    for ratio in (2.0**doubling for doubling in panel.doublings):
        path = f"M{panel.left:.1f} {panel.y(ratio):.1f}h{panel.width:.1f}"
        yield f'<path d="{path}" stroke="{INK}" stroke-opacity="{1 if ratio == 1 else 0.25}"/>'
        if is_labelled:
            label = f"{ratio:g}×" if ratio >= 1 else f"1/{1 / ratio:g}×"
            yield text(panel.left - 6, panel.y(ratio) + 4, label, 'font-size="11" text-anchor="end"')
    last = -math.inf
    for size in panel.sizes:
        if panel.x(size) - last >= MIN_LABEL_GAP:
            last = panel.x(size)
            yield text(last, bottom + 16, pretty_size(size), 'font-size="10" text-anchor="middle"')


def lines(panel: Panel, points: list[Point], names: list[str]) -> Iterator[str]:
    has_ranges = len({(point.line, point.size) for point in points}) < len(points)
    # The first line is drawn last, and so lies on top.
    for style, name in reversed(list(enumerate(names))):
        # Bars side by side do not hide each other.
        shift = 3 * (style - (len(names) - 1) / 2) * has_ranges
        means, bars = [], ""
        for size in panel.sizes:
            if ratios := [point.ratio for point in points if (point.line, point.size) == (name, size)]:
                x = panel.x(size) + shift
                means.append((x, panel.y(geometric_mean(ratios))))
                bars += f"M{x:.1f} {panel.y(min(ratios)):.1f}V{panel.y(max(ratios)):.1f}" * (len(ratios) > 1)
        if means:
            path = "L".join(f"{x:.1f} {y:.1f}" for x, y in means)
            yield f'<path d="M{path}{bars}" fill="none" stroke="{STYLES[style][0]}" stroke-width="1.5"/>'
            yield "".join(mark(style, x, y) for x, y in means)


def mark(style: int, x: float, y: float) -> str:
    colour, shape = STYLES[style]
    return f'<path d="M{x:.1f} {y:.1f}{shape}" fill="{colour}"/>'


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'
