"""Where the C library and its headers are, for packages that build on them."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent


def include_dir() -> Path:
    """The folder for `-I`, with `oneapi/ccl.h` and `oxccl.h`."""
    return _PACKAGE / "include"


def library_dir() -> Path:
    """The folder for `-L`, in which `-lccl` finds the library."""
    return _PACKAGE / "lib"


def library_path() -> Path:
    """`libccl.so.2` itself, to load before an extension that needs it."""
    return library_dir() / "libccl.so.2"
