"""Copies the licences of oxccl and of all that is linked into it to a folder."""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import crates

LICENCE_FILE = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)


def rustc(question: str) -> str:
    return subprocess.check_output(["rustc", "--print", question], text=True).strip()


def copy(files: list[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copyfile(file, folder / file.name)


def rust_docs() -> Path:
    return Path(rustc("sysroot"), "share/doc/rust")


def licence_files(package: dict[str, Any]) -> list[Path]:
    """Its own, or if it was published without any, the standard texts of those that it names."""
    contents = Path(package["manifest_path"]).parent.iterdir()
    own = [file for file in contents if file.is_file() and LICENCE_FILE.match(file.name)]
    named = set(re.findall(r"[\w.-]+", package["license"] or "")) - {"AND", "OR", "WITH"}
    files = own or [rust_docs() / f"licenses/{name}.txt" for name in named]
    if not files or not all(file.exists() for file in files):
        sys.exit(f"licences: there is no text for the licence of the crate {package['name']}")
    return files


def copy_standard_library(folder: Path) -> str:
    notices = rust_docs() / "COPYRIGHT-library.html"
    if not notices.exists():
        sys.exit(f"licences: there is no {notices}: use a toolchain from rustup")
    copy([notices], folder / "rust")
    return "rust (the standard library): MIT OR Apache-2.0"


def copy_crates(roots: list[str], features: str, folder: Path) -> list[str]:
    linked = crates.linked(roots, features)
    index = []
    for package in crates.packages(f"--filter-platform={rustc('host-tuple')}"):
        if package["source"] and (package["name"], package["version"]) in linked:
            name = f"{package['name']}-{package['version']}"
            copy(licence_files(package), folder / name)
            facts = [package["license"], *package["authors"], package["repository"]]
            index.append(f"{name}: {'; '.join(filter(None, facts))}")
    return sorted(index)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--features", required=True, help="all those of the build")
    parser.add_argument("--also", nargs="*", default=[], help="more packages")
    options = parser.parse_args()
    roots = [crates.LIBRARY, crates.COMMAND, *options.also]

    copy([crates.ROOT / "LICENSE"], options.folder)
    folder = options.folder / "dependencies"
    index = [
        copy_standard_library(folder),
        *copy_crates(roots, options.features, folder),
    ]
    (folder / "INDEX").write_text("\n".join(index) + "\n")


if __name__ == "__main__":
    main()
