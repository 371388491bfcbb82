"""Times a bf16 all-reduce through `torch.distributed` on oxccl, beside the own kernels of vLLM and of DeepSpeed.

torchrun --nproc-per-node 8 beside_kernels.py --vllm SOURCE --deepspeed SOURCE --build FOLDER

It compiles both from their sources into FOLDER, for a CPU with AVX-512. Run it once with no launcher to do only that.
Each rank has one thread on one core, and rewrites its input before a call. A time is the median on the slowest rank.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import cpp_extension

SIZES = [8 << 10, 32 << 10, 128 << 10, 512 << 10, 2 << 20, 16 << 20]
VLLM_OPERATORS = """
#include "cpu/shm.cpp"
TORCH_LIBRARY(vllm_shm, library) {
    library.def("create", &init_shm_manager);
    library.def("join", &join_shm_manager);
    library.def("all_reduce(int handle, Tensor! data) -> ()", &shm_allreduce);
}
"""


def build(vllm: Path, deepspeed: Path, folder: Path) -> Any:
    """Gives DeepSpeed's module. Both register operators."""
    comm = next(deepspeed.glob("**/csrc/cpu/comm"))
    flags = ["-O3", "-fopenmp", "-march=native"]
    for name in "vllm", "deepspeed":
        (folder / name).mkdir(parents=True, exist_ok=True)
    source = folder / "vllm/operators.cpp"
    if not source.exists():
        source.write_text(VLLM_OPERATORS)
    includes = [str(vllm.resolve() / "csrc")]
    cpp_extension.load(
        "vllm_shm",
        [str(source)],
        flags,
        extra_include_paths=includes,
        build_directory=str(folder / "vllm"),
        is_python_module=False,
    )
    sources = [str(comm.resolve() / name) for name in ("shm.cpp", "shm_interface.cpp")]
    return cpp_extension.load("deepspeed_shm", sources, flags, build_directory=str(folder / "deepspeed"))


def microseconds(all_reduce: Callable[[torch.Tensor], object], size: int) -> float:
    tensor, times = torch.empty(size // 2, dtype=torch.bfloat16), []
    for _ in range(max(15, min(300, (60 << 20) // size))):
        tensor.fill_(1)
        dist.barrier()
        start = time.perf_counter()
        all_reduce(tensor)
        times.append(time.perf_counter() - start)
    if not tensor.eq(dist.get_world_size()).all():
        raise SystemExit("a sum is wrong")
    dist.all_reduce(slowest := torch.tensor(times[3:], dtype=torch.float64), dist.ReduceOp.MAX)
    return statistics.median(slowest.tolist()) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "--vllm", "--deepspeed", "--build":
        parser.add_argument(name, type=Path, required=True)
    options = parser.parse_args()
    deepspeed = build(options.vllm, options.deepspeed, options.build)
    if "RANK" not in os.environ:
        return

    torch.set_num_threads(1)
    dist.init_process_group("oxccl")
    rank, ranks, cores = dist.get_rank(), dist.get_world_size(), sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})
    os.environ["LOCAL_SIZE"] = str(ranks)
    deepspeed.initialize(ranks, rank)
    name = f"beside-kernels-{os.environ['MASTER_PORT']}"
    handle = torch.ops.vllm_shm.create(name, ranks, rank, 1)
    dist.barrier()
    torch.ops.vllm_shm.join(handle, name)
    calls = [
        lambda tensor: torch.ops.vllm_shm.all_reduce(handle, tensor),
        lambda tensor: torch.ops.deepspeed.inference_all_reduce_(tensor),
        lambda tensor: dist.all_reduce(tensor),
    ]
    say = print if rank == 0 else lambda line: None
    say(f"{ranks} ranks, in µs{'vLLM':>10}{'DeepSpeed':>10}{'oxccl':>10}{'ratio':>8}")
    for size in SIZES:
        *theirs, ours = times = [microseconds(call, size) for call in calls]
        say(
            f"{size >> 10:10} KiB" + "".join(f"{each:10.1f}" for each in times) + f"{min(theirs) / ours:8.2f}"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
