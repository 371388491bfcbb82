"""Adds to the kit a timer for each of oxccl's interfaces."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from kit import PROJECT, SOURCES, build, compile_timer

# The others are compared with the first.
INTERFACES = ["C", "Rust", "C++", "NCCL", "Python", "Traced"]
FOLDER = "interfaces"


def command(kit: Path, interface: str) -> list[str]:
    if interface == "Python":
        return [sys.executable, str(kit / FOLDER / "arrays.py")]
    return [str(program(kit, interface))]


def program(kit: Path, interface: str) -> Path:
    names = {"Python": "arrays.py", "Traced": "timer-c"}
    return kit / FOLDER / names.get(interface, f"timer-{interface.lower()}")


def prepare(kit: Path, interfaces: list[str], profile: str) -> None:
    folder = kit / FOLDER
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()

    def add_library(name: str, *target: str) -> str:
        (folder / name).parent.mkdir(exist_ok=True)
        strip = os.environ.get("STRIP", "strip")
        subprocess.run([strip, "-o", folder / name, build(profile, *target)], check=True)
        return str(folder / name)

    def add_timer(interface: str, *arguments: str) -> None:
        compile_timer(program(kit, interface), *arguments, "-Wl,-rpath,$ORIGIN")

    c_api = [f"-I{PROJECT}/bindings/c/include", add_library("libccl.so.2", "-p", "oxccl-c")]
    add_timer("C", "-DOXCCL", f"{SOURCES}/oneccl.c", *c_api)
    if "C++" in interfaces:
        add_timer("C++", f"-I{PROJECT}/bindings/cpp/include", f"{SOURCES}/oneccl.cpp", *c_api, "-lstdc++")
    if "NCCL" in interfaces:
        library = add_library("libnccl.so.2", "-p", "oxccl-nccl")
        add_timer("NCCL", f"-I{PROJECT}/bindings/nccl/include", f"{SOURCES}/nccl.c", library)
    if "Rust" in interfaces:
        # The crate that is linked last sets the passes of LTO, and a program's default has the vectoriser.
        as_a_program = ["--config", "profile.release.package.oxccl.opt-level=3"]
        add_library("librust.so", "-p", "oxccl", "--example", "timer", *as_a_program)
        add_timer("Rust", f"-L{folder}", "-lrust")
    if "Python" in interfaces:
        shutil.copytree(PROJECT / "bindings/python/oxccl", folder / "oxccl")
        add_library("oxccl/_native.abi3.so", "-p", "oxccl-python")
        shutil.copy(SOURCES / "arrays.py", folder)
        compile_timer(folder / "libtimer.so", "-shared", "-fPIC", has_main=False)
