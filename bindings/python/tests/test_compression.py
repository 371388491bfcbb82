"""Compression between hosts, as a call's option and as a process group's."""

import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import in_group
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import oxccl
import oxccl.torch

# Of a sum of two ranks, as a part of the sum of their greatest magnitudes.
BOUNDS = {"bf16": 1 / 127, "int8": 1 / 125}


def on_a_host_of_its_own(rank):
    os.environ |= {"OXCCL_HOST_ID": f"host {rank}", "OXCCL_IFACE": "lo"}


def test_a_call_names_its_compression():
    @in_group(2, prepare=on_a_host_of_its_own, pg_options={"compression": "int8"})
    def _(_rank):
        comm = oxccl.torch.communicator()
        # A third is no bf16, and is no level beside a 1000.
        values = np.tile(np.array([1 / 3, 1000], np.float32), 1 << 13)
        for compression, third in [(None, 0), ("off", values[0]), ("BF16", 171 / 512), ("int8", 0)]:
            whole, block = np.empty_like(values), np.empty(len(values) // 2, np.float32)
            comm.start.all_reduce(values, "avg", out=whole, compression=compression).wait()
            assert whole[:2].tolist() == [third, 1000]
            comm.reduce(values, root=comm.size - 1, out=whole, compression=compression)
            assert comm.rank == 0 or whole[:2].tolist() == [2 * third, 2000]
            comm.reduce_scatter(values, out=block, compression=compression)
            assert block[:2].tolist() == [values[0] + np.float32(third), 2000]

        with pytest.raises(oxccl.InvalidArgumentError, match='"fp4", but must be off, bf16 or int8'):
            comm.all_reduce(values, compression="fp4")
        with pytest.raises(oxccl.InvalidArgumentError, match="for sum and avg, not for max"):
            comm.all_reduce(values, "max", compression="int8")


@pytest.mark.parametrize("compression", BOUNDS)
def test_the_gradients_of_ddp_and_fsdp_are_compressed(compression):
    def gradient(wrap, rank):
        layer = nn.Linear(256, 128, bias=False)
        generator = torch.Generator().manual_seed(rank)
        inputs, weights = torch.rand(1, 256, generator=generator), torch.rand(128, generator=generator)
        model = wrap(layer)
        (model(inputs) * weights).sum().backward()
        return layer.weight.grad

    @in_group(2, prepare=on_a_host_of_its_own, pg_options={"compression": compression})
    def _(rank):
        exact = sum(gradient(lambda layer: layer, rank) for rank in range(2)) / 2
        replicated = gradient(DistributedDataParallel, rank)
        mesh = init_device_mesh("cpu", (2,))
        sharded = gradient(lambda layer: fully_shard(layer, mesh=mesh), rank).full_tensor()
        for found in replicated, sharded:
            assert BOUNDS[compression] / 20 < (found - exact).abs().max() <= BOUNDS[compression]
        dist.broadcast(first := replicated.clone(), 0)
        assert torch.equal(first, replicated)
