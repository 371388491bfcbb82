"""The ratios as an SVG: a panel for each mode and number of ranks, with a line for each collective.

It has no background, and colours that stand out from both white and near-black.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

from results import COLLECTIVES, MODES, Ratio, Results, mean, pretty_size

INK = "#767f8a"
COLOURS = dict(zip(COLLECTIVES, ["#2f81f7", "#d9730d", "#2da44e", "#a371f7", "#e5484d", "#12a0ad"]))
# Each line has a mark of its own too, for those who cannot tell the colours apart.
MARKS = dict(
    zip(
        COLLECTIVES,
        [
            "m-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0",
            "m-2.6-2.6h5.2v5.2h-5.2z",
            "m0-3.6l3.4 6h-6.8z",
            "m0-3.7l3.7 3.7l-3.7 3.7l-3.7-3.7z",
            "m0 3.6l3.4-6h-6.8z",
            "m-1.2-3.6h2.4v2.4h2.4v2.4h-2.4v2.4h-2.4v-2.4h-2.4v-2.4h2.4z",
        ],
    )
)
WIDTH, LEFT, TOP, GAP = 900, 40, 92, 24
PANEL_HEIGHT, ROW_HEIGHT = 150, 212
MIN_LABEL_GAP = 38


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


def svg(results: Results) -> str:
    groups = results.ratios()
    everything = [ratio for ratios in groups.values() for ratio in ratios]
    modes, counts = list(dict.fromkeys(mode for mode, _ in groups)), sorted({ranks for _, ranks in groups})
    # With one number of ranks, the modes go side by side.
    columns, rows = (len(modes), 1) if len(counts) == 1 else (len(counts), len(modes))
    sizes = sorted({ratio.ours.cell.size for ratio in everything})
    logs = [math.log2(ratio.value) for ratio in everything]
    doublings = range(min(-1, math.floor(min(logs))), max(2, math.ceil(max(logs))) + 1)
    width, height = (WIDTH - LEFT) / columns - GAP, TOP + rows * ROW_HEIGHT - 14

    title = "How many times as fast oxccl is as the fastest of Intel MPI, Open MPI and oneCCL"
    parts = [f"<title>{title}</title>", text(LEFT, 22, title, 'font-size="16" font-weight="bold"')]
    parts += legend({ratio.ours.cell.collective for ratio in everything})
    for (mode, ranks), ratios in groups.items():
        row, column = divmod(modes.index(mode) * len(counts) + counts.index(ranks), columns)
        panel = Panel(LEFT + column * (width + GAP), TOP + row * ROW_HEIGHT, width, sizes, doublings)
        parts.append(
            text(
                panel.left,
                panel.top - 10,
                f"{MODES[mode]}, {ranks} ranks",
                'font-size="13" font-weight="bold"',
            )
        )
        parts.append(
            text(panel.left + width, panel.top - 10, f"mean {mean(ratios):.2f}×", 'text-anchor="end"')
        )
        parts += [*axes(panel, is_labelled=column == 0), *lines(panel, ratios)]
    parts.append(text(LEFT, height - 8, f"{results.setup.get('machine', '')}. Below 1×, a peer is faster."))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" '
        f'role="img" font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{INK}">\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def legend(collectives: set[str]) -> Iterator[str]:
    x = LEFT + 4
    for name in filter(collectives.__contains__, COLLECTIVES):
        yield mark(name, x, 44) + text(x + 10, 48, name)
        x += 40 + 6 * len(name)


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


def lines(panel: Panel, ratios: list[Ratio]) -> Iterator[str]:
    # All-reduce comes last, and so lies on top.
    for name in reversed(COLLECTIVES):
        points = [
            (panel.x(r.ours.cell.size), panel.y(r.value)) for r in ratios if r.ours.cell.collective == name
        ]
        if points:
            path = "L".join(f"{x:.1f} {y:.1f}" for x, y in points)
            yield f'<path d="M{path}" fill="none" stroke="{COLOURS[name]}" stroke-width="1.5"/>'
            yield "".join(mark(name, x, y) for x, y in points)


def mark(collective: str, x: float, y: float) -> str:
    return f'<path d="M{x:.1f} {y:.1f}{MARKS[collective]}" fill="{COLOURS[collective]}"/>'


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'
