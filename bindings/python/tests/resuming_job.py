"""Loses a rank at step 3 of its first attempt, and exits with a future pending and no clean-up."""

import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("oxccl")
checkpoint = Path("checkpoint")
first, total = torch.load(checkpoint) if checkpoint.exists() else (0, torch.tensor(1))
if dist.get_rank() == 0:
    print("from step", first, flush=True)
for step in range(first, 6):
    dist.barrier()
    if (first, step, dist.get_rank()) == (0, 3, 1):
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(total)
    if dist.get_rank() == 0:
        torch.save((step + 1, total), checkpoint)
if dist.get_rank() == 0:
    print("total", total.item())
    dist.barrier(async_op=True).get_future()
