"""One of two ranks of NCCL on GPU 0: checks its results, and prints the times of an all-reduce.

plugin.py RANK MEETING-FILE [BYTES...]
"""

import statistics
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

# They reach NCCL's low-latency protocols and its simple one, with and without a remainder.
ELEMENTS = (1, 257, 20_001, 1 << 18, (3 << 20) + 5)


def values(rank: int, elements: int) -> torch.Tensor:
    return (torch.arange(elements, device="cuda") % 1009 * (rank + 1) + rank).float()


def check(rank: int, elements: int) -> None:
    both = [values(0, elements), values(1, elements)]
    total, gathered, received = both[rank].clone(), both[0].new_zeros(2 * elements), torch.zeros_like(both[0])
    dist.all_reduce(total)
    dist.all_gather_into_tensor(gathered, both[rank])
    swap = [dist.P2POp(dist.isend, both[rank], 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
    for work in dist.batch_isend_irecv(swap):
        work.wait()
    assert torch.equal(total, both[0] + both[1]), f"all-reduce of {elements}"
    assert torch.equal(gathered, torch.cat(both)), f"all-gather of {elements}"
    assert torch.equal(received, both[1 - rank]), f"send and receive of {elements}"


def microseconds(size: int) -> float:
    """From the call to the stream's completion: the median of the slower rank's times."""
    tensor, times = torch.zeros(size // 4, device="cuda"), []
    for _ in range(3 + (15 if size > 1 << 24 else 50)):
        torch.cuda.synchronize()
        start = time.perf_counter()
        dist.all_reduce(tensor)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    slowest = torch.tensor(times[3:], device="cuda")
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return statistics.median(slowest.tolist()) * 1e6


def main() -> None:
    rank, meeting, *sizes = sys.argv[1:]
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", f"file://{meeting}", timedelta(seconds=15), world_size=2, rank=int(rank))
    for elements in ELEMENTS:
        check(int(rank), elements)
    print("right results with NCCL", ".".join(map(str, torch.cuda.nccl.version())), flush=True)
    for size in sizes:
        print(f"time {size} {microseconds(int(size)):.0f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
