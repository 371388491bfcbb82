"""Runs the installed PyTorch's own distributed tests on Gloo and on oxccl, and compares the outcomes.

Both get the same tests, since oxccl runs as under `OXCCL_REPLACE=gloo`. It needs `expecttest`.
The status is 1 if Gloo passes a test that oxccl does not.
"""

import argparse
import collections
import faulthandler
import multiprocessing
import os
import re
import sys
import tempfile
import time
import unittest
from pathlib import Path
from typing import Any

import _oxccl_autoload

BACKENDS = ("gloo", "oxccl")
OUTCOMES = ("passed", "failed", "skipped")
FORK = multiprocessing.get_context("fork")
FIRST_PORT = 24000


def load_suite(ranks: int) -> Any:
    """Tests choose their backends by name, on import."""
    os.environ |= {
        "BACKEND": "gloo",
        "WORLD_SIZE": str(ranks),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OXCCL_IFACE": "lo", "OXCCL_REPLACE": "off"}
    # Each test would take seconds to import these, and the second may start CUDA, which a child must not.
    import torch._dynamo
    import torch.testing._internal.common_device_type  # noqa: F401
    from torch.testing._internal import common_utils

    skip_if = common_utils.skip_but_pass_in_sandcastle_if
    common_utils.skip_but_pass_in_sandcastle_if = lambda condition, reason: skip_if(
        condition and not reason.startswith("Only MPI supports"), reason
    )
    from torch.testing._internal.distributed import distributed_test

    return distributed_test


def test_class(suite: Any) -> Any:
    def set_up(case: Any) -> None:
        suite.TestDistBackend.setUp(case)
        case._start_processes(FORK.Process)

    return type("Test", (suite.TestDistBackend, suite.DistributedTest._DistTestBase), {"setUp": set_up})


def run_test(suite: Any, backend: str, name: str, number: int, folder: Path) -> None:
    """In a process of its own, which leaves its output and its outcome in `folder`."""
    if backend == "oxccl":
        _oxccl_autoload.replace_gloo()
        # As for any other backend, the tests then do not look for Gloo's own events in the profiler.
        suite.PROFILING_SUPPORTED_BACKENDS = suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS = []
    suite.MASTER_PORT = FIRST_PORT + 2 * number
    with (folder / f"{name}.log").open("w") as log:
        for descriptor in 1, 2:
            os.dup2(log.fileno(), descriptor)
    faulthandler.enable()
    result = unittest.TextTestRunner().run(unittest.TestSuite([test_class(suite)(name)]))
    outcome = "failed" if not result.wasSuccessful() else "skipped" if result.skipped else "passed"
    (folder / f"{name}.outcome").write_text(outcome)


def run_tests(suite: Any, backend: str, names: list[str], jobs: int, folder: Path) -> dict[str, str]:
    folder.mkdir(parents=True)
    running: list[Any] = []
    for number, name in enumerate(names):
        while len(running := [process for process in running if process.is_alive()]) >= jobs:
            time.sleep(0.01)
        running.append(FORK.Process(target=run_test, args=[suite, backend, name, number, folder]))
        running[-1].start()
    for process in running:
        process.join()
    files = {name: folder / f"{name}.outcome" for name in names}
    return {name: file.read_text() if file.exists() else "failed" for name, file in files.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument(
        "--jobs", type=int, default=max(len(os.sched_getaffinity(0)) // 2, 1), help="tests at a time"
    )
    parser.add_argument(
        "--only", type=re.compile, default="", metavar="REGEX", help="the names of the tests to run"
    )
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="a new folder for each test's output")
    options = parser.parse_args()
    if min(options.ranks, options.jobs) < 1:
        parser.error("--ranks and --jobs must be at least 1")
    if options.logs and options.logs.exists():
        parser.error(f"{options.logs} exists already")

    suite = load_suite(options.ranks)
    names = list(filter(options.only.search, unittest.TestLoader().getTestCaseNames(test_class(suite))))
    if not names:
        parser.error("no test has such a name")
    logs, outcomes = options.logs or Path(tempfile.mkdtemp(prefix="pytorch-suite-")), {}
    for backend in BACKENDS:
        outcomes[backend] = run_tests(suite, backend, names, options.jobs, logs / backend)
        counts = collections.Counter(outcomes[backend].values())
        print(f"{backend}:", ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES), flush=True)

    pairs = {name: (outcomes["gloo"][name], outcomes["oxccl"][name]) for name in names}
    for name, (theirs, ours) in pairs.items():
        if ours != theirs or ours == "failed":
            print(f"{name}: {theirs} on Gloo, {ours} on oxccl")
    print(f"Each test's output is in {logs}")
    if "passed" not in outcomes["gloo"].values():
        sys.exit("Gloo passed no test, so this shows nothing")
    sys.exit(any(theirs == "passed" != ours for theirs, ours in pairs.values()))


if __name__ == "__main__":
    main()
