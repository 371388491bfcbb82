"""Times short steps on a machine that has other work, or too few CPUs, beside the MPIs."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tables import digits, table
from timing import MPIS, Run, run_timer


def report(run: Run, cpus: int, hogs: int, work_us: list[int]) -> str:
    """The ranks and the busy processes share the first `cpus` CPUs. This process stays confined to them."""
    shared = sorted(os.sched_getaffinity(0))[:cpus]
    os.sched_setaffinity(0, shared)
    cells = [f"steps:{work}" for work in work_us]
    rows = [["Work in a step", *(f"{work} µs" for work in work_us)]]
    with busy_processes([[shared[hog % cpus]] if run.binding == "timer" else shared for hog in range(hogs)]):
        for library in ["C", *MPIS]:
            figures = [f"{digits(mean)} ({digits(p99)})" for mean, p99 in run_timer(run, library, cells)]
            rows.append(["oxccl" if library == "C" else library, *figures])
    return f"The mean step in µs, and its 99th percentile\n\n{table(rows)}"


@contextmanager
def busy_processes(affinities: list[list[int]]) -> Iterator[None]:
    # Each ends by itself if this process is killed.
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    processes = [subprocess.Popen([sys.executable, "-c", spin]) for _ in affinities]
    try:
        for process, cpus in zip(processes, affinities):
            os.sched_setaffinity(process.pid, cpus)
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()
