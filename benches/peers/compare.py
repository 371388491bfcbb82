#!/usr/bin/env python3
"""Times oxccl beside Intel MPI, Open MPI and oneCCL on this host. docs/performance.md has the method."""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import busy as busy_machine
import interfaces
import kit
import logs
import plot
import sweep as sweeps
import tables
from interfaces import INTERFACES
from results import COLLECTIVES, MODES, Results, load
from timing import Binding, Run, time_oxccl, time_peer

T = TypeVar("T")

# MPI's counts are ints.
MAX_SIZE = 4 << 30
MAX_RANKS = 256

DEFAULT_KIT = kit.HERE if (kit.HERE / "oxccl").exists() else kit.PROJECT / ".tools/peers"


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(description=__doc__)
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(action: Callable[[argparse.Namespace], None]) -> Callable[..., object]:
        about = action.__doc__
        added = commands.add_parser(action.__name__, help=about, description=about)
        added.set_defaults(action=action)
        if action not in (report, draw):
            added.add_argument("--kit", type=Path, default=DEFAULT_KIT, metavar="DIR", help="(%(default)s)")
        if action in (run, report):
            added.add_argument("--plot", type=Path, metavar="FILE", help="also draw the ratios as an SVG")
        return added.add_argument

    all_interfaces = ", ".join(INTERFACES)
    option = command(prepare)
    option("--oxccl", type=Path, metavar="FILE", help="the command to time (a release build of this source)")
    option("-i", "--interfaces", type=names_in(INTERFACES), help=f"for sweep and busy: of {all_interfaces}")
    option("--profile", default="release", help="cargo's (release)")
    option("--pack", type=Path, metavar="FILE", help="also write the kit as a .tar.gz, for another machine")

    option = command(run)
    option("-n", "--ranks", type=list_of(count), default="2", help="such as 2,8: at most one a CPU (2)")
    option("-m", "--modes", type=names_in(MODES), default="all", help=f"of {', '.join(MODES)} (all)")
    option(
        "-c",
        "--collectives",
        type=names_in(COLLECTIVES),
        default="all",
        help=f"of {', '.join(COLLECTIVES)} (all)",
    )
    option("-s", "--sizes", type=list_of(size), default="8,1K,16K,256K,4M,64M", help="(%(default)s)")
    option("-r", "--rounds", type=count, default=2, help="each library keeps its best of so many (2)")
    option("-t", "--time", type=duration, default="50ms", help="for each cell in each round (50ms)")
    option("--limits", action="store_true", help="also show the share of the machine's limits")
    option("-o", "--output", type=Path, metavar="FILE", help="store the results, after each library's turn")

    option = command(sweep)
    option("-n", "--ranks", type=list_of(count), default="2", help="such as 3,7: at most one a CPU (2)")
    option("--hosts", type=count, default=1, help="pretend ones, with loopback TCP between them (1)")
    option("-m", "--modes", type=names_in(MODES), default="plain", help=f"of {', '.join(MODES)} (plain)")
    option(
        "-c",
        "--calls",
        type=names_in(sweeps.CALLS),
        default="all",
        help=f"of {', '.join(sweeps.CALLS)} (all)",
    )
    option("-i", "--interfaces", type=names_in(INTERFACES), default="all", help=f"of {all_interfaces} (all)")
    option("-s", "--sizes", type=list_of(size), default="100,40004,3000004", help="(%(default)s)")
    option("-r", "--rounds", type=count, default=2, help="each library keeps its best of so many (2)")
    option("-t", "--time", type=duration, default="5ms", help="for each cell in each round (5ms)")
    option("-o", "--output", type=Path, metavar="FILE", help="store the times of the C API and the MPIs")

    option = command(busy)
    option("-n", "--ranks", type=count, default=2, help="(2)")
    option("--cpus", type=count, default=2, help="that the ranks and the busy processes share (2)")
    option("--hogs", type=int, default=1, choices=range(9), metavar="N", help="busy processes (1)")
    option("--pin", action="store_true", help="bind each rank and each busy process to one CPU")
    option("-w", "--work", type=list_of(count), default="1,20,100,1000", help="µs in a step (%(default)s)")
    option("-t", "--time", type=duration, default="1s", help="for each of those (1s)")

    command(report)("files", type=Path, nargs="+", metavar="FILE")

    option = command(draw)
    option("logs", type=Path, nargs="+", metavar="LOG")
    option("--plot", type=Path, required=True, metavar="FILE", help="the SVG to write")
    option("--note", default="", help="a line under the plot, such as the machine's name")
    return top


def prepare(options: argparse.Namespace) -> None:
    """Fetch the peers and build oxccl, into a folder that needs only Python to run."""
    kit.prepare(options.kit.resolve(), options.oxccl, options.profile)
    if options.interfaces:
        interfaces.prepare(options.kit.resolve(), options.interfaces, options.profile)
    if options.pack:
        kit.pack(options.kit, options.pack)


def run(options: argparse.Namespace) -> None:
    """Time every library, in turns, and print the ratios."""
    folder, cpus = find_kit(options), require_cpus(options.ranks)
    require_writable(options.output, options.plot)

    # The peers have no windows, so one run on plain buffers serves both modes.
    peers_modes = dict.fromkeys("tcp" if mode == "tcp" else "plain" for mode in options.modes)
    turns = [(mode, peer) for mode in peers_modes for peer in kit.PEERS] + [
        (m, "oxccl") for m in options.modes
    ]
    results = Results(describe_setup(folder, cpus))
    for ranks in options.ranks:
        for number in range(1, options.rounds + 1):
            for mode, library in sorted(turns, key=lambda turn: turn[0] == "tcp"):
                print(
                    f"{ranks} ranks, round {number} of {options.rounds}, {mode}: {library}", file=sys.stderr
                )
                one = Run(folder, ranks, mode, options.collectives, options.sizes, options.time)
                for figure in (
                    time_oxccl(one, options.limits) if library == "oxccl" else time_peer(one, library)
                ):
                    results.add(figure)
                if options.output:
                    results.save(options.output)
    show(results, options.plot)


def sweep(options: argparse.Namespace) -> None:
    """Time every kind of call through each interface, beside the faster MPI."""
    folder, cpus = find_kit(options), require_cpus(options.ranks)
    require_writable(options.output)
    if any(ranks % options.hosts for ranks in options.ranks):
        raise RuntimeError(f"--hosts is {options.hosts}, but must divide each number of ranks")
    # Intel's launcher would give each pretend host the same CPUs.
    binding: Binding = "launcher" if options.hosts == 1 else "timer"
    chosen = list(dict.fromkeys(["C", *options.interfaces]))
    all_sweeps = [
        # Only the C API's timer has windows.
        sweeps.Sweep(
            Run(folder, ranks, mode, options.calls, options.sizes, options.time, binding, options.hosts),
            ["C"] if mode == "windows" else chosen,
        )
        for mode in options.modes
        for ranks in options.ranks
    ]
    # `run` times the Rust API, so its files and these must not be merged.
    results = Results(describe_setup(folder, cpus) | {"interface": "C"})
    for each in all_sweeps:
        for _ in range(options.rounds):
            each.add_round()
        for figure in each.figures():
            results.add(figure)
        if options.output:
            results.save(options.output)
    print(sweeps.report(all_sweeps))


def busy(options: argparse.Namespace) -> None:
    """Time short steps beside busy processes, or with more ranks than CPUs."""
    if options.cpus > (cpus := len(os.sched_getaffinity(0))) or options.ranks > MAX_RANKS:
        raise RuntimeError(f"--cpus can be at most {cpus}, and -n at most {MAX_RANKS}")
    one = Run(
        find_kit(options), options.ranks, "plain", [], [], options.time, "timer" if options.pin else "nobody"
    )
    print(busy_machine.report(one, options.cpus, options.hogs, options.work))


def find_kit(options: argparse.Namespace) -> Path:
    folder: Path = options.kit.resolve()
    if not all(kit.timer(folder, peer).exists() for peer in kit.PEERS):
        raise RuntimeError(f"there is no kit in {folder}: run `{sys.argv[0]} prepare` first")
    return folder


def require_cpus(all_ranks: list[int]) -> int:
    cpus = len(os.sched_getaffinity(0))
    for ranks in all_ranks:
        if not 2 <= ranks <= min(cpus, MAX_RANKS):
            raise RuntimeError(f"-n is {ranks}, but must be from 2 to {MAX_RANKS}, and there are {cpus} CPUs")
    return cpus


def require_writable(*files: Path | None) -> None:
    for file in filter(None, files):
        if file.is_dir() or not os.access(file.parent, os.W_OK):
            raise RuntimeError(f"cannot write {file}")


def draw(options: argparse.Namespace) -> None:
    """Plot what tests/nvidia/compare.py or beside_gloo.py has printed."""
    options.plot.write_text(plot.svg(logs.chart_of(options.logs, options.note)), encoding="utf-8")


def report(options: argparse.Namespace) -> None:
    """Print the ratios in stored results, from one machine."""
    show(load(options.files), options.plot)


def show(results: Results, picture: Path | None) -> None:
    if not results.ratios():
        raise RuntimeError("no cell has a time for both oxccl and a peer")
    if picture:
        picture.write_text(plot.svg(plot.chart_of(results)), encoding="utf-8")
    print(tables.report(results))


def describe_setup(folder: Path, cpus: int) -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    version = subprocess.check_output([folder / "oxccl", "info"], text=True).splitlines()[0]
    settings = {name: value for name, value in os.environ.items() if name.startswith("OXCCL_")}
    settings.pop("OXCCL_SECRET", None)
    machine = f"{model[1] if model else 'Unknown processor'}, {cpus} CPUs"
    return {"machine": machine, "oxccl": version.removeprefix("oxccl ")} | kit.VERSIONS | settings


def list_of(read: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: list(dict.fromkeys(map(read, text.split(","))))


def names_in(known: Iterable[str]) -> Callable[[str], list[str]]:
    def squeeze(text: str) -> str:
        return re.sub(r"[-_\s]", "", text.lower())

    def name(text: str) -> str:
        for each in known:
            if squeeze(each) == squeeze(text):
                return each
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(known)}")

    return lambda text: list(known) if squeeze(text) == "all" else list_of(name)(text)


def count(text: str) -> int:
    if not re.fullmatch(r"\s*0*[1-9][0-9]*\s*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def size(text: str) -> int:
    found = re.fullmatch(r"\s*(\d+\.?\d*)\s*([kmg]?)i?b?\s*", text.lower())
    value = int(float(found[1]) * 1024 ** ["", "k", "m", "g"].index(found[2])) if found else 0
    if not 1 <= value <= MAX_SIZE:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size from 1 to 4G, such as 8, 4K or 1.5 MiB")
    return value


def duration(text: str) -> float:
    found = re.fullmatch(r"\s*(\d*\.?\d+)\s*(|s|ms|us)\s*", text.lower())
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 50ms or 0.2s")
    return float(found[1]) * {"ms": 1e-3, "us": 1e-6}.get(found[2], 1)


if __name__ == "__main__":
    arguments = parser().parse_args()
    try:
        arguments.action(arguments)
    except (RuntimeError, OSError, subprocess.SubprocessError) as error:
        sys.exit(f"compare: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
