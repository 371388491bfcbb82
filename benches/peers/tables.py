"""The results as Markdown, padded so that it reads well on a terminal too."""

from collections.abc import Callable

from results import MODES, Ratio, Results, ceiling, mean, pretty_size


def report(results: Results) -> str:
    groups = results.ratios()
    parts = ["\n".join(f"- {name}: {value}" for name, value in results.setup.items())]
    for job, ratios in groups.items():
        parts.append(f"{job.title()}: oxccl's µs, and the fastest peer's time over that")
        parts.append(grid(ratios, lambda ratio: f"{digits(ratio.ours.time_us)} ({ratio.value:.2f})"))
        if any(ratio.ours.limit_us for ratio in ratios):
            parts += ["The share of the machine's limit that this reaches", grid(ratios, share)]
    summary = [["", "Ranks", "Mean", "Ceiling", "Worst", "Worst cell", "Against"]]
    for job, ratios in groups.items():
        worst = min(ratios, key=lambda ratio: ratio.value)
        where = f"{worst.ours.cell.collective}, {pretty_size(worst.ours.cell.size)}"
        summary.append(
            [
                MODES[job.mode],
                str(job.ranks) if job.hosts == 1 else job.layout(),
                f"{mean(ratios):.2f}",
                f"{most:.2f}" if (most := ceiling(ratios)) else "",
                f"{worst.value:.2f}",
                where,
                worst.theirs.library,
            ]
        )
    return "\n\n".join([*parts, table(summary)])


def digits(microseconds: float) -> str:
    return f"{microseconds:,.{2 if microseconds < 10 else 1 if microseconds < 100 else 0}f}"


def share(ratio: Ratio) -> str:
    return f"{ratio.ours.limit_us / ratio.ours.time_us:.0%}" if ratio.ours.limit_us else ""


def grid(ratios: list[Ratio], show: Callable[[Ratio], str]) -> str:
    cells = {(ratio.ours.cell.collective, ratio.ours.cell.size): show(ratio) for ratio in ratios}
    sizes, collectives = sorted({size for _, size in cells}), dict.fromkeys(name for name, _ in cells)
    rows = [[name, *(cells.get((name, size), "") for size in sizes)] for name in collectives]
    return table([["", *map(pretty_size, sizes)], *rows])


def table(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows))
    lines = [[row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in rows]
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
