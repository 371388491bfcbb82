#!/usr/bin/env python3
"""Reports what one of oxccl's stripped libraries holds, and fails if it breaks a limit."""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import crates
import elf

FORMAT = 1
# Each SONAME, and its folder in bindings/.
BINDINGS = {"libccl.so.2": "c", "libnccl.so.2": "nccl", "libnccl-net.so": "nccl-net"}
MAY_BE_NEEDED = re.compile(r"lib(c|m|dl|rt|util|pthread|gcc_s)\.so\.\d|ld-linux-.*")
PARTS = {"sections": "section", "crates": "crate", "features": "feature"}
MOST_CAUSES = 8

Sizes = dict[str, dict[str, int]]


@dataclass
class Report:
    size: int
    sizes: Sizes
    soname: list[str]
    needed: list[str]
    search_path: list[str]
    glibc: str
    exports: list[str]


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in version.split("."))


def soname_of(library: Path) -> str:
    """The one that it should have, by the name of its file."""
    for soname in BINDINGS:
        if library.name.partition(".")[0] == soname.partition(".")[0]:
            return soname
    raise ValueError(f"{library.name} is none of {', '.join(BINDINGS)}")


def measure(library: Path, unstripped: Path) -> Report:
    code = elf.code_by_crate(unstripped)
    if not code:
        raise ValueError(f"{unstripped} has no symbols: give the unstripped library")
    by_feature = crates.by_feature(f"oxccl-{BINDINGS[soname_of(library)]}")
    features = {feature: sum(code.get(crate, 0) for crate in added) for feature, added in by_feature.items()}
    sizes = {"sections": elf.sections(library), "crates": code, "features": features}
    return Report(
        size=library.stat().st_size,
        sizes={part: dict(largest_first(each)) for part, each in sizes.items()},
        soname=elf.dynamic(library, "SONAME"),
        needed=elf.dynamic(library, "NEEDED"),
        search_path=elf.dynamic(library, "RUNPATH") + elf.dynamic(library, "RPATH"),
        glibc=max(elf.glibc_needs(library).values(), key=numbers, default="0"),
        exports=elf.exports(library),
    )


def largest_first(sizes: dict[str, int]) -> list[tuple[str, int]]:
    return sorted(sizes.items(), key=lambda row: (-row[1], row[0]))


def read_baseline(file: Path) -> Sizes:
    recorded = json.loads(file.read_text())
    if recorded.get("format") != FORMAT:
        raise ValueError(f"{file} is not an audit of format {FORMAT}: record it again")
    return {part: recorded["sizes"][part] for part in PARTS}


def write_json(file: Path, content: dict[str, object]) -> None:
    file.write_text(json.dumps({"format": FORMAT} | content, indent=2) + "\n")


def table(name: str, report: Report, baseline: Sizes) -> Iterator[str]:
    yield f"{name} has {report.size:,} bytes, and runs on glibc {report.glibc}."
    for part, heading in PARTS.items():
        yield f"\n{heading.capitalize():<24}{'Bytes':>10}{'Change':>10}"
        for row, size in report.sizes[part].items():
            change = size - baseline[part].get(row, 0) if baseline else 0
            yield f"{row:<24}{size:>10,}" + (f"{change:>+10,}" if change else "")
    yield f"\nNeeded: {' '.join(report.needed)}"
    yield f"\nExported ({len(report.exports)}): {' '.join(report.exports)}"


def growth(report: Report, baseline: Sizes) -> str:
    grown = {
        f"{heading} {name}": size - baseline.get(part, {}).get(name, 0)
        for part, heading in PARTS.items()
        for name, size in report.sizes[part].items()
    }
    causes = [f"{name} +{size:,}" for name, size in largest_first(grown) if size > 0]
    return ", ".join(causes[:MOST_CAUSES]) or "nothing since the baseline"


def faults(report: Report, baseline: Sizes, limits: argparse.Namespace) -> Iterator[str]:
    if limits.budget is not None and report.size > limits.budget:
        yield (
            f"it has {report.size:,} bytes, {report.size - limits.budget:,} over its "
            f"budget. What grew: {growth(report, baseline)}"
        )
    soname = soname_of(limits.library)
    abi = crates.ROOT / "bindings" / BINDINGS[soname] / "tests/abi.txt"
    pinned = set(re.findall(r"^export (\w+)$", abi.read_text(), re.MULTILINE))
    if stray := sorted(set(report.exports) - pinned):
        yield f"it exports what {abi.name} does not list: {', '.join(stray)}"
    if lost := sorted(pinned - set(report.exports)):
        yield f"it no longer exports {', '.join(lost)}"
    if new := [name for name in report.needed if not MAY_BE_NEEDED.fullmatch(name)]:
        yield f"it needs a new library: {', '.join(new)}"
    if report.soname != [soname]:
        yield f"its SONAME is {report.soname}, not {soname}"
    if report.search_path:
        yield f"it looks for libraries in {', '.join(report.search_path)}"
    if limits.glibc is not None and numbers(report.glibc) > limits.glibc:
        needs = elf.glibc_needs(limits.library).items()
        late = [name for name, version in needs if numbers(version) > limits.glibc]
        yield f"it needs glibc {report.glibc}, for {', '.join(late)}"


def byte_count(text: str) -> int:
    return int(text.replace(",", ""))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("library", type=Path, help="the stripped library")
    add("--symbols", type=Path, required=True, help="the same, before it was stripped")
    add("--budget", type=byte_count, help="the most bytes that it may have")
    add("--glibc", type=numbers, help="the oldest glibc that it must run on")
    add("--baseline", type=Path, help="an earlier report in JSON, to compare with")
    add("--record", action="store_true", help="write the baseline first")
    add("--json", type=Path, help="write the report to this file too")
    options = parser.parse_args()
    if options.record and not options.baseline:
        parser.error("--record needs --baseline")
    return options


def main() -> None:
    options = parse_options()
    report = measure(options.library, options.symbols)
    if options.record:
        write_json(options.baseline, {"sizes": report.sizes})
    baseline = read_baseline(options.baseline) if options.baseline else {}
    found = list(faults(report, baseline, options))
    if options.json:
        write_json(options.json, asdict(report) | {"faults": found})
    print("\n".join(table(soname_of(options.library), report, baseline)), flush=True)
    if found:
        sys.exit("\n".join(f"audit: {options.library.name}: {each}" for each in found))


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"audit: {error}")
