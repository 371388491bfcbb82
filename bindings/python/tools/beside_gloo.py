"""Times `torch.distributed` on Gloo and on oxccl, in one job: torchrun --nproc-per-node 8 beside_gloo.py

Backends take turns. A time is the median of the rounds, each the mean of back-to-back calls on the
slowest rank. At 1 KiB it also times PyTorch's backend that does nothing, which shows what PyTorch itself costs.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.testing._internal.distributed.fake_pg

SIZES = {"1 KiB": 1 << 10, "64 KiB": 1 << 16, "4 MiB": 1 << 22, "64 MiB": 1 << 26}
ROUNDS = 5

Call = Callable[[dist.ProcessGroup], object]


def calls_of(size: int, compiles: bool) -> dict[str, Call]:
    """`size` is the bytes of the larger tensor."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    block = torch.zeros(size // 4 // ranks)
    whole, other = block.repeat(ranks), block.repeat(ranks)

    def ping_pong(group: dist.ProcessGroup) -> None:
        for call in [dist.send, dist.recv][:: 1 - 2 * (rank % 2)] if rank ^ 1 < ranks else []:
            call(whole, rank ^ 1, group)

    def out_of_place(group: dist.ProcessGroup) -> torch.Tensor:
        return functional.wait_tensor(functional.all_reduce(whole, "sum", group))

    return {
        "all_reduce": lambda group: dist.all_reduce(whole, group=group),
        "async all_reduce": lambda group: dist.all_reduce(whole, group=group, async_op=True).wait(),
        "all_gather": lambda group: dist.all_gather_into_tensor(whole, block, group),
        "reduce_scatter": lambda group: dist.reduce_scatter_tensor(block, whole, group=group),
        "all_to_all": lambda group: dist.all_to_all_single(other, whole, group=group),
        "broadcast": lambda group: dist.broadcast(whole, 0, group),
        "send and back": ping_pong,
        "functional": out_of_place,
    } | ({"the same, Inductor": torch.compile(out_of_place, fullgraph=True)} if compiles else {})


def seconds_a_call(call: Call, group: dist.ProcessGroup, repeats: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call(group)
    slowest = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest) / repeats


def compare(call: Call, groups: list[dist.ProcessGroup], seconds: float) -> list[float]:
    for group in groups:
        call(group)
    repeats = [int(seconds / seconds_a_call(call, group, 2)) + 1 for group in groups]
    rounds = [
        [seconds_a_call(call, *each) for each in zip(groups, repeats, strict=True)] for _ in range(ROUNDS)
    ]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def check_sums(groups: list[dist.ProcessGroup], size: int) -> None:
    for group in groups:
        values = torch.arange(size // 4).remainder(1000).float()
        dist.all_reduce(total := values.clone(), group=group)
        if not torch.equal(total, values * dist.get_world_size()):
            raise SystemExit(f"{dist.get_backend(group)} gave a wrong sum")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--seconds", type=float, default=0.1, help="the length of a round")
    parser.add_argument("--compile", action="store_true", help="at 1 KiB, also time a call under Inductor")
    options = parser.parse_args()

    # The older names of some calls work in more versions.
    warnings.simplefilter("ignore", FutureWarning)
    dist.init_process_group("oxccl")
    groups = [dist.new_group(backend=backend) for backend in ("gloo", "oxccl", "fake")]
    say = print if dist.get_rank() == 0 else lambda line: None
    say(f"{dist.get_world_size()} ranks, PyTorch {torch.__version__}")
    say(f"{'':26}{'Gloo, µs':>12}{'oxccl, µs':>12}{'ratio':>8}{'empty, µs':>12}")
    for label in options.sizes:
        check_sums(groups[:2], SIZES[label])
        is_short = label == "1 KiB"
        for name, call in calls_of(SIZES[label], is_short and options.compile).items():
            theirs, ours, *empty = (
                1e6 * each for each in compare(call, groups[: 2 + is_short], options.seconds)
            )
            say(
                f"{name:18}{label:>8}{theirs:12.1f}{ours:12.1f}{theirs / ours:8.1f}"
                + "".join(f"{each:12.1f}" for each in empty)
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
