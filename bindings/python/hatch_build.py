"""Builds the native module, the library and the command, and adds them to the wheel."""

import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# install/release.sh names its own, to share the build of the archives.
PROFILE = os.environ.get("WHEEL_CARGO_PROFILE", "release")


class NativeParts(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError("oxccl cannot be installed as editable: install it without -e")
        if platform.system() != "Linux":
            raise RuntimeError("oxccl runs on 64-bit Linux only")
        self._scratch = tempfile.TemporaryDirectory()
        root, prefix = Path(self.root), Path(self._scratch.name)
        install = [
            "bash",
            str(root / "install/install.sh"),
            f"--profile={PROFILE}",
            "--without=static,sycl,nccl,nccl-net",
            "--libdir=lib",
            "--destdir=",
        ]
        subprocess.run([*install, str(prefix)], check=True)
        module, library, command = prefix / "module.so", prefix / "lib/libccl.so.2.0", prefix / "bin/oxccl"
        subprocess.run([os.environ.get("STRIP", "strip"), "-o", module, _build_module(root)], check=True)

        # A wheel holds no symbolic links, so `-lccl` finds a linker script.
        script = prefix / "script"
        script.write_text("INPUT(libccl.so.2)\n")
        build_data["force_include"] |= {
            str(module): "oxccl/_native.abi3.so",
            str(library): "oxccl/lib/libccl.so.2",
            str(script): "oxccl/lib/libccl.so",
            str(prefix / "include"): "oxccl/include",
        }
        licences = ["bash", str(root / "xtask/run"), "licences", str(prefix / "licences")]
        if subprocess.run([*licences, "oxccl-c", "oxccl-cli", "oxccl-python"], check=False).returncode == 0:
            build_data["extra_metadata"][str(prefix / "licences/dependencies")] = "licences"
        else:
            self.app.display_warning("This wheel lacks its dependencies' licences: do not distribute it.")
        build_data["shared_scripts"][str(command)] = "oxccl"
        build_data["pure_python"] = False
        build_data["tag"] = f"cp311-abi3-{_platform_tag([module, library, command])}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def _build_module(root: Path) -> Path:
    target = Path(os.environ.get("CARGO_TARGET_DIR", root / "target")).resolve()
    build = [
        os.environ.get("CARGO", "cargo"),
        "build",
        "--locked",
        f"--profile={PROFILE}",
        "-p",
        "oxccl-python",
    ]
    # The stable ABI needs no interpreter, and pip's changes with each build, which would rebuild PyO3.
    variables = os.environ | {"PYO3_NO_PYTHON": "1", "CARGO_TARGET_DIR": str(target)}
    subprocess.run(build, cwd=root, env=variables, check=True)
    return target / os.environ.get("CARGO_BUILD_TARGET", "") / PROFILE / "liboxccl_native.so"


def _platform_tag(binaries: list[Path]) -> str:
    """They need only glibc and libgcc, so the newest glibc symbol decides."""
    machine = os.environ.get("CARGO_BUILD_TARGET", "").partition("-")[0] or platform.machine()
    contents = b"".join(binary.read_bytes() for binary in binaries)
    minors = [int(minor) for minor in re.findall(rb"\0GLIBC_2\.(\d+)", contents)]
    if b"\0GLIBC_ABI_DT_RELR\0" in contents:
        minors.append(36)
    return f"manylinux_2_{max(minors)}_{machine}" if minors else f"linux_{machine}"
