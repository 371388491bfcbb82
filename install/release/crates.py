"""What Cargo says about the crates in a build."""

import json
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
LIBRARY, COMMAND = "oxccl-c", "oxccl-cli"


def cargo(*arguments: str) -> str:
    command = ["cargo", *arguments, "--locked", "--quiet"]
    return subprocess.check_output(command, cwd=ROOT, text=True)


def packages(*options: str) -> list[dict[str, Any]]:
    return list(json.loads(cargo("metadata", "--format-version=1", *options))["packages"])


def linked(roots: list[str], features: str) -> set[tuple[str, str]]:
    """The name and version of each crate in `roots`, given only `features`."""
    tree = cargo(
        "tree",
        *(f"--package={root}" for root in roots),
        "--no-default-features",
        f"--features={features}",
        "--edges=normal,no-proc-macro",
        "--prefix=none",
    )
    lines = (line.split() for line in tree.splitlines() if line)
    return {(name, version.removeprefix("v")) for name, version, *_ in lines}


def by_feature(package: str) -> dict[str, set[str]]:
    """The crates that each feature adds to a library, as symbols spell them."""
    library = next(each for each in packages("--no-deps") if each["name"] == package)
    always = linked([package], "")
    return {
        feature: {name.replace("-", "_") for name, _ in linked([package], feature) - always}
        for feature in library["features"]
        if feature != "default"
    }
