"""Runs each library of the kit once, on this host, over loopback or shared memory alone."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import interfaces
from kit import PEERS, timer
from results import Cell, Figure

MPIS = ["Intel MPI", "Open MPI"]
WARMUP_CALLS = "2"
PATIENCE_SECONDS = 900

# The user's own settings for the peers would change the comparison unseen. Those for oxccl are recorded.
PEERS_VARIABLES = ("I_MPI_", "FI_", "CCL_", "OMPI_", "PRTE_", "PMIX_", "PMI_", "OPAL_")

# Who pins each rank to a CPU. Only the timer keeps to the affinity of this process.
Binding = Literal["launcher", "timer", "nobody"]


@dataclass(frozen=True)
class Run:
    kit: Path
    ranks: int
    mode: str
    collectives: list[str]
    sizes: list[int]
    seconds: float
    binding: Binding = "launcher"
    # Pretend ones, with shared memory inside each and loopback TCP between them.
    hosts: int = 1

    def mpis(self) -> list[str]:
        """Open MPI's launcher cannot take loopback addresses for hosts."""
        return MPIS if self.hosts == 1 else ["Intel MPI"]

    def cells(self, collectives: list[str]) -> list[Cell]:
        return [Cell(self.mode, self.ranks, each, size) for each in collectives for size in self.sizes]


def time_oxccl(run: Run, has_limits: bool) -> Iterator[Figure]:
    command = [str(run.kit / "oxccl"), "bench", "-n", str(run.ranks), "--per-call", "-w", WARMUP_CALLS]
    command += ["-s", ",".join(map(str, run.sizes)), "--time", f"{round(run.seconds * 1e6)}us", "--json", "-"]
    command += ["--windows"] * (run.mode == "windows") + ["--no-limits"] * (not has_limits)
    settings = oxccl_settings(run)
    # MPI has a broadcast only in place.
    for placement, is_broadcast in ("out-of-place", False), ("in-place", True):
        collectives = [each for each in run.collectives if (each == "broadcast") == is_broadcast]
        if collectives:
            document = json.loads(output_of([*command, f"--{placement}", ",".join(collectives)], settings))
            for cell, row in zip(run.cells(collectives), document["results"], strict=True):
                figures = row[placement.replace("-", "_")]
                yield Figure(cell, "oxccl", figures["time_us"], figures["limit_us"])


def oxccl_settings(run: Run) -> dict[str, str]:
    return {"OXCCL_TRANSPORT": "tcp" if run.mode == "tcp" else "auto", "OXCCL_IFACE": "lo"}


def time_peer(run: Run, peer: str) -> Iterator[Figure]:
    cells = run.cells(run.collectives)
    figures = run_timer(run, peer, [f"{cell.collective}:{cell.size}" for cell in cells])
    return (Figure(cell, peer, time) for cell, (time,) in zip(cells, figures))


def run_timer(run: Run, library: str, cells: list[str]) -> list[list[float]]:
    """Each cell's figures, from the timer of a peer or of one of oxccl's interfaces."""
    with tempfile.TemporaryDirectory(dir="/dev/shm", prefix="oxccl-compare-") as scratch:
        if library in PEERS:
            command, settings = open_mpi(run) if library == "Open MPI" else intel_mpi(run)
            command.append(str(timer(run.kit, library)))
        else:
            command, settings = oxccl(run, library, scratch)
        board = Path(scratch, "board")
        board.touch()
        command += ["-p"] * (run.binding == "timer") + [str(board), str(run.seconds), WARMUP_CALLS, *cells]
        said = output_of(command, settings)
    lines = [line.split()[1:] for line in said.splitlines() if line.startswith("cell ")]
    if [name for name, *_ in lines] != cells:
        raise RuntimeError(f"{library} did not time every cell:\n{said}")
    return [list(map(float, figures)) for _, *figures in lines]


def oxccl(run: Run, interface: str, scratch: str) -> tuple[list[str], dict[str, str]]:
    if not interfaces.program(run.kit, interface).exists():
        raise RuntimeError(f"the kit has no timer for {interface}: prepare it with `-i {interface}`")
    launcher = [str(run.kit / "oxccl"), "run", "-n", str(run.ranks), *["--pin"] * (run.binding == "launcher")]
    launcher.append("--")
    if run.hosts > 1:
        on_host = f'OXCCL_HOST_ID=host$((OXCCL_RANK / {run.ranks // run.hosts})) exec "$@"'
        launcher += ["sh", "-c", on_host, "sh"]
    command = [*launcher, *interfaces.command(run.kit, interface), *["-w"] * (run.mode == "windows")]
    trace = {"OXCCL_TRACE": scratch} if interface == "Traced" else {}
    return command, oxccl_settings(run) | {"LD_LIBRARY_PATH": ""} | trace


def intel_mpi(run: Run) -> tuple[list[str], dict[str, str]]:
    """It starts oneCCL too, which is fastest over MPI and with no worker thread."""
    root = run.kit / "intel"
    settings = {
        "PATH": f"{root}/bin:{os.environ.get('PATH', os.defpath)}",
        "LD_LIBRARY_PATH": f"{root}/lib",
        "I_MPI_ROOT": str(root),
        "I_MPI_HYDRA_IFACE": "lo",
        "I_MPI_FABRICS": "shm",
        "FI_PROVIDER_PATH": f"{root}/lib/libfabric",
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": "lo",
        "CCL_PLUGIN": "ONECCL_LEGACY_CPU",
        "CCL_ATL_TRANSPORT": "mpi",
        "CCL_WORKER_OFFLOAD": "0",
        "CCL_KVS_IFACE": "lo",
        "CCL_LOG_LEVEL": "error",
    }
    if run.mode == "tcp":
        settings.update(I_MPI_FABRICS="ofi", I_MPI_SHM="off", I_MPI_COLL_INTRANODE="pt2pt")
    if run.binding != "launcher":
        settings.update(I_MPI_PIN="0")
    if is_crowded(run):
        settings.update(I_MPI_THREAD_YIELD="2")
    place = ["-launcher", "fork", "-host", "127.0.0.1"]
    if run.hosts > 1:
        addresses = ",".join(f"127.0.0.{host + 1}" for host in range(run.hosts))
        place = ["-launcher", "ssh", "-launcher-exec", f"{run.kit}/local_shell.py", "-hosts", addresses]
        place += ["-ppn", str(run.ranks // run.hosts)]
        settings.update(I_MPI_FABRICS="ofi" if run.mode == "tcp" else "shm:ofi")
    return [f"{root}/bin/mpiexec.hydra", *place, "-n", str(run.ranks)], settings


def open_mpi(run: Run) -> tuple[list[str], dict[str, str]]:
    settings = {
        "LD_LIBRARY_PATH": "",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "tcp,self" if run.mode == "tcp" else "sm,self",
        "OMPI_MCA_btl_tcp_if_include": "lo",
    }
    # As oxccl does, it takes a thread of each core before any second one.
    unit = "core" if run.ranks <= physical_cores() else "hwthread"
    place = ["--use-hwthread-cpus", "--map-by", unit, "--bind-to", "hwthread"]
    if run.binding != "launcher":
        place = ["--oversubscribe", "--bind-to", "none"]
        settings.update(OMPI_MCA_mpi_yield_when_idle=str(int(is_crowded(run))))
    return [f"{run.kit}/openmpi/bin/mpirun", "--allow-run-as-root", *place, "-n", str(run.ranks)], settings


def is_crowded(run: Run) -> bool:
    """Neither MPI finds out by itself that it should then yield."""
    return run.ranks > len(os.sched_getaffinity(0))


def physical_cores() -> int:
    cpus = (Path(f"/sys/devices/system/cpu/cpu{cpu}") for cpu in os.sched_getaffinity(0))
    siblings = (cpu / "topology/thread_siblings_list" for cpu in cpus)
    return len({file.read_text() for file in siblings if file.exists()})


def output_of(command: list[str], settings: dict[str, str]) -> str:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(PEERS_VARIABLES)}
    pipe, nothing = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(
        command,
        env=inherited | settings,
        stdin=nothing,
        stdout=pipe,
        stderr=pipe,
        text=True,
        errors="replace",
    ) as job:
        try:
            output, errors = job.communicate(timeout=PATIENCE_SECONDS)
        finally:
            # Not SIGKILL, which would leave a launcher no time to end its ranks.
            job.terminate()
    if job.returncode != 0:
        raise RuntimeError(f"{output}{errors}{command[0]} failed with status {job.returncode}")
    return output
