"""What binutils say about a shared object."""

import os
import re
import subprocess
from collections import Counter
from pathlib import Path

SECTION = re.compile(r"\] (\.\S+) +(\w+) +[0-9a-f]{16} [0-9a-f]+ ([0-9a-f]+)")
FUNCTION = re.compile(r"^([0-9a-f]+) ([0-9a-f]+) [tTW] (.*)", re.MULTILINE)
# The first path in a name, such as `<oxccl::Driver as core::ops::Drop>::drop`.
CRATE = re.compile(r"(\w+)(?:\[[0-9a-f]+\])?::")


def run(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True, env=os.environ | {"LC_ALL": "C"})


def sections(library: Path) -> dict[str, int]:
    """The bytes of the file in each section. They add up to its size."""
    found = SECTION.findall(run("readelf", "--wide", "--sections", library))
    sizes = {name: int(size, 16) for name, kind, size in found if kind != "NOBITS"}
    return sizes | {"(headers, padding)": library.stat().st_size - sum(sizes.values())}


def code_by_crate(unstripped: Path) -> dict[str, int]:
    """Inlined code counts for its caller, and functions that were merged count once."""
    symbols = run("nm", "--print-size", "--demangle", "--defined-only", unstripped)
    functions = {start: (size, name) for start, size, name in FUNCTION.findall(symbols)}
    sizes: Counter[str] = Counter()
    for size, name in functions.values():
        path = CRATE.search(name)
        sizes[path[1] if path else "(C names)"] += int(size, 16)
    return sizes


def exports(library: Path) -> list[str]:
    symbols = run("nm", "--dynamic", "--defined-only", library)
    return sorted(line.split()[-1] for line in symbols.splitlines())


def dynamic(library: Path, tag: str) -> list[str]:
    """The values of the dynamic section's entries with `tag`, such as NEEDED."""
    return re.findall(rf"\({tag}\).*\[(.*)\]", run("readelf", "--dynamic", library))


def glibc_needs(library: Path) -> dict[str, str]:
    """The glibc version that each imported symbol, or way of loading, needs."""
    imports = run("nm", "--dynamic", "--undefined-only", library)
    needs = dict(re.findall(r"(\w+)@+GLIBC_([0-9.]+)", imports))
    if ".relr.dyn" in sections(library):
        needs["packed relocations"] = "2.36"
    return needs
