"""Each way to train in parallel ends with the weights of a single process."""

import copy

import pytest
import torch
import torch._dynamo  # Once, here, and not in each rank.
import torch.distributed as dist
from ranks import in_group
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

BATCH = 12


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 32), nn.Tanh(), nn.Linear(32, 7), nn.Tanh(), nn.Linear(7, 1))


def train(model, share=0, shares=1, workers=0):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(6 * BATCH, 5, generator=generator)[share::shares]
    data = TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _epoch in range(2):
        for batch, target in DataLoader(data, BATCH // shares, num_workers=workers):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(batch), target).backward()
            optimizer.step()


def weights(model):
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()]


def assert_trained(model):
    reference = make_model()
    untrained = copy.deepcopy(reference)
    train(reference)
    assert not any(map(torch.allclose, weights(reference), weights(untrained)))
    assert_close(weights(model), weights(reference))


def shard(model, mesh):
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh)
    return model


def split_tensors(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def test_ddp_with_forked_loaders():
    @in_group(3)
    def _(rank):
        model = make_model()
        nn.init.constant_(model[0].weight[:rank], 9)
        train(DistributedDataParallel(model, bucket_cap_mb=0.0001), rank, 3, workers=1)
        assert_trained(model)


@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=["sharded", "hybrid"])
def test_fsdp2_and_its_checkpoint(shape, tmp_path):
    size = torch.Size(shape).numel()

    @in_group(size)
    def _(rank):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
        model, restored = shard(make_model(), mesh), shard(make_model(), mesh)
        train(model, rank, size)
        checkpoint.async_save(model.state_dict(), checkpoint_id=tmp_path).result()
        checkpoint.load(restored.state_dict(), checkpoint_id=tmp_path)
        assert_trained(restored)


@pytest.mark.slow
def test_compiled_fsdp2():
    @in_group(2)
    def _(rank):
        model = shard(make_model(), init_device_mesh("cpu", (2,)))
        train(torch.compile(model), rank, 2)
        assert_trained(model)


@pytest.mark.parametrize("compiler", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_tensor_parallelism(compiler):
    @in_group(2)
    def _(_rank):
        model = split_tensors(make_model(), init_device_mesh("cpu", (2,)))
        train(torch.compile(model, backend=compiler, fullgraph=True) if compiler else model)
        assert_trained(model)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_ddp_and_collectives(compiler):
    @in_group(2)
    def _(rank):
        model = make_model()
        train(torch.compile(DistributedDataParallel(model), backend=compiler), rank, 2)
        assert_trained(model)

        @torch.compile(backend=compiler, fullgraph=True)
        def mix(own):
            total, whole, dealt, block = own + 1, torch.empty(4), torch.empty(4), torch.empty(2)
            dist.all_reduce(total)
            dist.all_gather_into_tensor(whole, total * own)
            dist.all_to_all_single(dealt, whole)
            dist.reduce_scatter_tensor(block, dealt)
            return block

        assert mix(torch.tensor([1.0, 2.0]) * (rank + 1)).tolist() == [15, 48]

        @torch.compile(backend=compiler)
        def with_graph_breaks(own):
            dist.all_reduce(own, async_op=True).wait()
            (dist.recv if rank else dist.send)(doubled := own * 2 - rank, 1 - rank)
            return dist.all_reduce(doubled, async_op=True).get_future().wait()[0] + 1

        assert with_graph_breaks(torch.ones(1)) == 9
