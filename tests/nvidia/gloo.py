"""Times Gloo's all-reduce of CUDA tensors as `oxccl bench` times its own: back to back, in place.

torchrun --nproc-per-node 2 gloo.py BYTES
"""

import sys
import time

import torch
import torch.distributed as dist

ROUNDS = 3
CALLS = 10


def main() -> None:
    size = int(sys.argv[1])
    dist.init_process_group("gloo")
    tensor = torch.zeros(size // 4, dtype=torch.float32, device="cuda")
    times = []
    for _ in range(1 + ROUNDS):
        torch.cuda.synchronize()
        dist.barrier()
        start = time.perf_counter()
        for _ in range(CALLS):
            dist.all_reduce(tensor)
            torch.cuda.synchronize()
        elapsed = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(elapsed, op=dist.ReduceOp.MAX)
        times.append(round(elapsed.item() / CALLS * 1e6))
    if dist.get_rank() == 0:
        warm = times[1:]
        print(f"Gloo in PyTorch {torch.__version__}: {warm} us, best {min(warm)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
