"""A group for torchft's `Manager`, reconfigured as after a failure: oxccl run -n 2 -- python with_torchft.py"""

import os

import torch
import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

import oxccl.torch


class ProcessGroupOxccl(ProcessGroupWrapper):
    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        return oxccl.torch.ProcessGroup(store, rank, world_size, self._timeout)

    def getBackendName(self) -> str:
        return "torchft-oxccl"


rank, size, port = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
store = dist.TCPStore("127.0.0.1", port, size, is_master=rank == 0)
group, total = ProcessGroupOxccl(), torch.ones(1)
for quorum in range(2):
    group.configure(f"127.0.0.1:{port}/quorum{quorum}", f"replica{rank}", rank, size)
    group.allreduce([total], dist.ReduceOp.SUM).wait()
    # The next `configure` aborts this group.
    store.set(f"{quorum}/{rank}", "")
    store.wait([f"{quorum}/{peer}" for peer in range(size)])
if rank == 0:
    print(f"result: {size} ranks, total {total.item():g}")
group.barrier(dist.BarrierOptions()).wait()
