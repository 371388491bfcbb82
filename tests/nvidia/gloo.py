"""Times Gloo's all-reduce of CUDA tensors, for opencl.sh.

torchrun --nproc-per-node 2 gloo.py BYTES...

Each line has the bytes, and the median in microseconds of a call, and of a call with a kernel before it.
"""

import sys
import time

import torch
import torch.distributed as dist


def median_time(tensor: torch.Tensor, *, produces: bool) -> int:
    calls = 3 if tensor.nbytes > 100 << 20 else 15
    times = torch.zeros(1 + calls, dtype=torch.float64)
    for call in range(1 + calls):
        dist.barrier()
        start = time.perf_counter()
        if produces:
            tensor.fill_(1)
        dist.all_reduce(tensor)
        torch.cuda.synchronize()
        times[call] = time.perf_counter() - start
    dist.all_reduce(times, op=dist.ReduceOp.MAX)
    return round(times[1:].median().item() * 1e6)


def main() -> None:
    dist.init_process_group("gloo")
    for size in map(int, sys.argv[1:]):
        tensor = torch.ones(size // 4, dtype=torch.float32, device="cuda")
        times = [median_time(tensor, produces=produces) for produces in (False, True)]
        if dist.get_rank() == 0:
            print("Gloo", size, *times, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
