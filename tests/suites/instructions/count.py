#!/usr/bin/env python3
"""Counts the instructions of short calls with callgrind, and fails if one has grown by 5%.

usage: count.py [--record] LIBCCL
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
RECORD = HERE / "counts.json"
MOST_GROWTH = 1.05


def count(library: Path, folder: Path) -> dict[str, int]:
    """The least of each call's counts, which leaves out its first time and any wait for another thread."""
    (folder / "libccl.so.2").symlink_to(library.resolve())
    build = ["cc", "-O2", "-Wall", "-Wextra", "-Werror", f"-I{HERE}/../../../bindings/c/include"]
    subprocess.run([*build, HERE / "calls.c", folder / "libccl.so.2", "-o", folder / "calls"], check=True)
    callgrind = [
        "valgrind",
        "--quiet",
        "--tool=callgrind",
        "--toggle-collect=counted",
        "--dump-after=counted",
    ]
    names = subprocess.check_output(
        [*callgrind, f"--callgrind-out-file={folder}/counts", folder / "calls"],
        # Without spinning, a call does the same whether or not each rank has a core.
        env={"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": str(folder), "OXCCL_SPIN": "off"},
        text=True,
        timeout=120,
    )
    counts: dict[str, int] = {}
    for number, name in enumerate(names.split(), 1):
        (total,) = re.findall(r"^totals: (\d+)$", (folder / f"counts.{number}").read_text(), re.MULTILINE)
        counts[name] = min(int(total), counts.get(name, sys.maxsize))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    parser.add_argument("--record", action="store_true", help=f"write the counts to {RECORD.name}")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        counts = count(options.library, Path(folder))
    if options.record:
        RECORD.write_text(json.dumps(counts, indent=2) + "\n")
    recorded = json.loads(RECORD.read_text())
    for name, instructions in counts.items():
        print(f"{name}: {instructions} instructions, {instructions / recorded[name] - 1:+.1%}")
    # A count far below the record would let the next growth through, or shows that nothing was counted.
    if changed := [name for name in recorded if not 0.75 < counts[name] / recorded[name] < MOST_GROWTH]:
        sys.exit(f"{', '.join(changed)}: if that is intended, run RECORD_COUNTS=1 tests/run.sh instructions")


if __name__ == "__main__":
    main()
