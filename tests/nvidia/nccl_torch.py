"""PyTorch's own NCCL backend, with two ranks on GPU 0. Each rank works out the right results alone.

The mode is `bound`, which gives the process group its device, so that subgroups are splits, or `lazy`.
"""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from nccl_cases import MEETING, PEER, RANK, noting, run
from nccl_parity import check_dead_peer, check_graphs, check_overlap_in_a_graph
from torch.distributed.fsdp import fully_shard

GPU = torch.device("cuda", 0)
IS_BOUND = sys.argv[3] == "bound"

# One for each route that data takes.
COUNTS = (6, 3 << 19)

assert_close = noting(torch.testing.assert_close)


def inputs(count, dtype=torch.float32):
    """Those of both ranks, on the host. They are small integers, so that results are exact."""
    return torch.randint(1, 9, (2, count), generator=torch.Generator().manual_seed(count)).to(dtype)


def own(both):
    return both[RANK].to(GPU, copy=True)


def empty(count):
    return torch.zeros(count, device=GPU)


def check(actual, expected):
    assert_close(actual.cpu(), expected, rtol=0, atol=0, check_dtype=False)


def start():
    torch.cuda.set_device(GPU)
    dist.init_process_group(
        "nccl",
        init_method=f"file://{MEETING}/store",
        rank=RANK,
        world_size=2,
        timeout=timedelta(seconds=30),
        device_id=GPU if IS_BOUND else None,
    )
    dist.barrier()


def all_reduce():
    op = dist.ReduceOp
    for count in COUNTS:
        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8):
            tensor = own(both := inputs(count, dtype))
            dist.all_reduce(tensor)
            check(tensor, both[0] + both[1])
        both = inputs(count)
        for how, expected in (
            (op.PRODUCT, both.prod(0)),
            (op.MAX, both.amax(0)),
            (op.MIN, both.amin(0)),
            (op.AVG, both.mean(0)),
            (dist._make_nccl_premul_sum(0.25), both.sum(0) / 4),
            (dist._make_nccl_premul_sum(torch.tensor([RANK + 2.0], device=GPU)), 2 * both[0] + 3 * both[1]),
        ):
            dist.all_reduce(tensor := own(both), how)
            check(tensor, expected)


def stream_order():
    """Kernels before and after each call, and no wait on the host until the end."""
    for count in COUNTS:
        tensor, expected = own(both := inputs(count)), both.sum(0)
        for _ in range(8):
            work = dist.all_reduce(tensor, async_op=True)
            work.wait()
            tensor.mul_(0.5).add_(RANK)
        check(tensor, (expected + 7) / 2 + RANK)


def rooted():
    for count in COUNTS:
        both = inputs(count)
        dist.broadcast(tensor := own(both), 1)
        check(tensor, both[1])
        dist.reduce(tensor := own(both), 1)
        check(tensor, both.sum(0) if RANK == 1 else both[0])
        parts = [empty(count), empty(count)]
        dist.gather(own(both), parts if RANK == 0 else None, 0)
        dist.scatter(tensor, parts[::-1] if RANK == 0 else None, 0)
        check(tensor, both[PEER])


def in_blocks():
    for count in COUNTS:
        both, half = inputs(count), count // 2
        dist.all_gather_into_tensor(tensor := empty(2 * count), own(both))
        check(tensor, both.flatten())
        dist.reduce_scatter_tensor(tensor := empty(half), own(both))
        check(tensor, both.sum(0).chunk(2)[RANK])
        dist.all_to_all_single(tensor := empty(count), own(both))
        check(tensor, both.chunk(2, dim=1)[RANK].flatten())
        # Each rank keeps nothing, and rank 0 also sends one element less.
        sent, received = [0, 0], [0, 0]
        sent[PEER], received[PEER] = count - PEER, count - RANK
        dist.all_to_all_single(tensor := empty(count - RANK), own(both)[: count - PEER], received, sent)
        check(tensor, both[PEER][: count - RANK])


def odd_things():
    dist.all_reduce(empty(0))
    both = inputs(5, torch.uint8)
    gathered = torch.zeros(10, dtype=torch.uint8, device=GPU)
    dist.all_gather_into_tensor(gathered.view(torch.float8_e4m3fn), own(both).view(torch.float8_e4m3fn))
    check(gathered, both.flatten())
    dist.all_gather_object(objects := [None, None], "x" * RANK)
    assert objects == ["", "x"], objects


def point_to_point():
    for count in COUNTS:
        both, tensor = inputs(count), empty(count)
        for sender in (0, 1):
            dist.send(own(both), PEER) if RANK == sender else dist.recv(tensor, PEER)
        check(tensor, both[PEER])
        calls = [dist.P2POp(dist.isend, own(both), PEER), dist.P2POp(dist.irecv, tensor.zero_(), PEER)]
        for work in dist.batch_isend_irecv(calls):
            work.wait()
        check(tensor, both[PEER])


def subgroups():
    both = inputs(COUNTS[0])
    groups = [(dist.new_group([0, 1]), both.sum(0)), (dist.new_group([1]), both[1])]
    if IS_BOUND:
        groups.append((dist.split_group(split_ranks=[[0], [1]]), both[RANK]))
    for group, expected in groups:
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            dist.all_reduce(tensor := own(both), group=group)
            check(tensor, expected)
            dist.destroy_process_group(group)


def train_beside_one_process(distribute, whole):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 512), torch.nn.Tanh(), torch.nn.Linear(512, 512), torch.nn.Linear(512, 3)]
    alone = torch.nn.Sequential(*layers).double()
    together = distribute(copy.deepcopy(alone).to(GPU))
    batches = torch.randn(3, 2, 8, 64, dtype=torch.float64)
    for model, data in ((alone, batches.flatten(1, 2)), (together, batches[:, RANK].to(GPU))):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for batch in data:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    for actual, expected in zip(together.parameters(), alone.parameters(), strict=True):
        assert_close(whole(actual).detach().cpu(), expected.detach(), rtol=1e-9, atol=1e-12)


def ddp():
    def distribute(model):
        return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)

    train_beside_one_process(distribute, lambda parameter: parameter)


def fsdp2():
    def distribute(model):
        for module in (model[0], model[2], model):
            fully_shard(module)
        return model

    train_beside_one_process(distribute, lambda parameter: parameter.full_tensor())


def graphs():
    """A bound group has its communicator already, so its first call can be in the capture."""
    check_graphs(dist.new_group([0, 1]) if IS_BOUND else dist.group.WORLD, check)


def overlapping_calls_in_a_graph():
    check_overlap_in_a_graph(dist.group.WORLD, check)


def finish():
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    collectives = [all_reduce, stream_order, rooted, in_blocks, odd_things, point_to_point]
    cases = [start, *collectives, subgroups, ddp, fsdp2, graphs, overlapping_calls_in_a_graph, finish]
    if not IS_BOUND:
        # Each rank runs one such job meanwhile, since those mostly wait.
        job = ThreadPoolExecutor().submit(check_dead_peer, "nccl", ["item", "replay"][RANK])

        def dead_peer():
            job.result()

        cases.append(dead_peer)
    run(cases)
