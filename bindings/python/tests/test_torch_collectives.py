"""The collectives of `torch.distributed`."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import eventually, in_group
from torch.distributed import ReduceOp
from torch.testing import assert_close

import oxccl.torch

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

LAYOUTS = {
    "plain": torch.clone,
    "strided": lambda tensor: torch.stack([tensor, tensor], -1)[..., 0],
    "parameter": lambda tensor: torch.nn.Parameter(tensor.clone(), tensor.is_floating_point()),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.complex64, torch.bool])
@pytest.mark.parametrize("async_op", [False, True])
def test_every_collective_in_every_layout(dtype, async_op):
    @in_group(3)
    def _(rank):
        values = (torch.arange(36).reshape(3, 3, 2, 2) * 7 % 5).to(dtype)
        values = values * (1 + 2j) if dtype.is_complex else values
        for lay_out in LAYOUTS.values():
            check_collectives(rank, values, lay_out, async_op)


def check_collectives(rank, values, lay_out, async_op):
    """`values[i][j]` is what rank i has for rank j."""
    own, total = values[rank], values[0] + values[1] + values[2]
    rows = [1, 0, 2]

    def make(like):
        return [make(each) for each in like] if isinstance(like, list) else lay_out(like)

    def blank(like):
        return [blank(each) for each in like] if isinstance(like, list) else lay_out(torch.zeros_like(like))

    def call(collective, *args, **options):
        if work := collective(*args, async_op=async_op, **options):
            work.wait()

    def updates(collective, given, expected, **options):
        call(collective, target := make(given), **options)
        assert_close(target, expected)

    def fills(collective, given, expected, *args, **options):
        call(collective, target := blank(expected), make(given), *args, **options)
        assert_close(target, expected)

    updates(dist.all_reduce, own, total)
    updates(dist.all_reduce_coalesced, [own, own[0]], [total, total[0]])
    updates(dist.broadcast, own, values[1], src=1)
    updates(dist.reduce, own, total if rank == 2 else own, dst=2)
    fills(dist.all_gather, own, list(values))
    fills(dist.all_gather, own[: rows[rank]], [values[peer, : rows[peer]] for peer in range(3)])
    fills(dist.all_gather_into_tensor, own, values.flatten(0, 1))
    fills(dist.all_gather_coalesced, [own, own[0]], [[each, each[0]] for each in values])
    fills(dist.reduce_scatter, list(own), total[rank])
    fills(dist.reduce_scatter, list(own.split(rows)), total.split(rows)[rank])
    fills(dist.reduce_scatter_tensor, own, total[rank : rank + 1])
    fills(dist.all_to_all, list(own), list(values[:, rank]))
    fills(dist.all_to_all, list(own.split(rows)), [each.split(rows)[rank] for each in values])
    fills(dist.all_to_all_single, own, values[:, rank])
    mine = torch.cat([each.split(rows)[rank] for each in values])
    fills(dist.all_to_all_single, own, mine, [rows[rank]] * 3, rows)
    fills(dist.all_to_all_single, own, values[:, rank], *([[1] * 3] * 2 if rank else []))

    for blocks in list(own), list(own.split(rows)):
        theirs = [
            each[: len(block)] if block.dim() == 3 else each[0]
            for each, block in zip(values, blocks, strict=True)
        ]
        call(dist.gather, make(theirs[rank]), gathered := blank(theirs) if rank == 1 else None, dst=1)
        assert_close(gathered, theirs if rank == 1 else None)
        call(dist.scatter, block := blank(theirs[rank]), make(theirs) if rank == 2 else None, src=2)
        assert_close(block, theirs[rank])
    if hasattr(dist, "gather_single"):
        call(dist.gather_single, make(own), gathered := blank(values) if rank == 1 else None, dst=1)
        assert_close(gathered, values if rank == 1 else None)
    call(dist.barrier)


def test_every_op():
    @in_group(2)
    def _(rank):
        for op, inputs, expected in [
            (ReduceOp.SUM, [6, 3], 9),
            (ReduceOp.AVG, [6.0, 3.0], 4.5),
            (ReduceOp.PRODUCT, [6, 3], 18),
            (ReduceOp.MIN, [6, 3], 3),
            (ReduceOp.MAX, [6, 3], 6),
            (ReduceOp.BAND, [6, 3], 2),
            (ReduceOp.BOR, [6, 3], 7),
            (ReduceOp.BXOR, [6, 3], 5),
            (ReduceOp.MIN, [True, False], False),
            (ReduceOp.BXOR, [True, False], True),
            (ReduceOp.AVG, [6j, 3 + 0j], 1.5 + 3j),
            (dist._make_nccl_premul_sum(0.5), [6.0, 3.0], 4.5),
            (dist._make_nccl_premul_sum(torch.tensor([rank + 1.0])), [6, 3], 12),
        ]:
            given = torch.tensor([inputs[rank]] * 2)
            dist.reduce_scatter_tensor(block := given[:1].clone(), given, op)
            dist.all_reduce(given, op)
            assert given.tolist() == [expected] * 2 and block.item() == expected


def test_unusual_tensors():
    @in_group(2)
    def _(rank):
        whole = torch.arange(4.0) + rank
        dist.reduce_scatter_tensor(whole[:2], whole)
        assert whole[:2].tolist() == [[1, 3], [5, 7]][rank]
        for own in rank, 1 - rank:
            whole = torch.full((2,), float(rank))
            dist.all_gather_into_tensor(whole, whole[own : own + 1])
            assert whole.tolist() == [0, 1]

        conjugate = torch.tensor([1 + 5j]) if rank else torch.tensor([1 + 2j]).conj()
        dist.reduce(conjugate, 1)
        assert rank == 0 or conjugate.item() == 2 + 3j

        with torch.inference_mode():
            frozen = torch.ones(2, 3).t()
            work = dist.all_reduce(frozen, async_op=True)
        assert_close(work.get_future().wait(), [torch.full((3, 2), 2.0)])

        wrapped = functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD)
        dist.all_reduce(wrapped)
        assert wrapped.item() == 4

        sparse = torch.tensor([[1.0, 2.0], [0, 0], [rank, 0]]).to_sparse(1)
        dist.all_reduce(sparse)
        assert sparse.to_dense().tolist() == [[2, 4], [0, 0], [1, 0]]

        shared = oxccl.torch.zeros((3, 1 << 16), torch.float16).add_(rank + 1)
        dist.all_reduce(shared)
        assert shared.shape == (3, 1 << 16) and shared.eq(3).all() and oxccl.torch.zeros(0).numel() == 0
        dist.all_reduce(torch.empty(0))


def test_objects_and_subgroups():
    @in_group(3)
    def _(rank):
        names = [{"rank": "x" * peer} for peer in range(3)]
        dist.all_gather_object(everyone := [None] * 3, names[rank])
        dist.gather_object(names[rank], at_root := [None] * 3 if rank == 1 else None, dst=1)
        dist.broadcast_object_list(told := [names[rank]], src=2)
        dist.scatter_object_list(dealt := [None], names, src=0)
        assert (everyone, at_root, told, dealt) == (
            names,
            names if rank == 1 else None,
            names[2:],
            [names[rank]],
        )

        ends = dist.new_group([0, 2], group_desc="ends")
        if rank != 1:
            dist.broadcast(value := torch.tensor(rank), src=2, group=ends)
            assert (value, ends.size(), dist.get_backend(ends), ends.group_desc) == (2, 2, "oxccl", "ends")
            dist.destroy_process_group(ends)
        alone, _ = dist.new_subgroups(1)
        dist.all_reduce(value := torch.tensor(rank), group=alone)
        assert value == rank


@pytest.mark.parametrize("device", [None, torch.device("cpu")])
def test_the_coalescing_manager(device):
    @in_group(2)
    def _(rank):
        sums, wholes, blocks = [torch.ones(1), torch.ones(2)], torch.zeros(2, 2), torch.zeros(2, 1)
        for calls in [
            [(dist.all_reduce, each) for each in sums],
            [(dist.all_gather_into_tensor, whole, torch.tensor([rank + 1.0])) for whole in wholes],
            [(dist.reduce_scatter_tensor, block, whole) for block, whole in zip(blocks, wholes, strict=True)],
        ]:
            with dist._coalescing_manager(device=device, async_ops=True) as manager:
                for collective, *tensors in calls:
                    collective(*tensors)
            manager.wait()
        assert torch.cat(sums).eq(2).all() and blocks.eq(2 * rank + 2).all()


def test_the_short_forms_of_the_methods():
    @in_group(2)
    def _(rank):
        group, value, both = (
            dist.group.WORLD,
            torch.tensor([rank + 2]),
            [torch.tensor([0]), torch.tensor([0])],
        )
        group.allgather(both, value).wait()
        group.allreduce([value], ReduceOp.PRODUCT).wait()
        group.reduce(value, 1, op=ReduceOp.SUM).wait()
        group.broadcast(value, root=1).wait()
        group.barrier().wait()
        assert value == 12 and both == [2, 3]


def test_work_goes_on_while_nobody_waits():
    @in_group(2)
    def _(rank):
        for lay_out in LAYOUTS["plain"], LAYOUTS["strided"]:
            large = lay_out(torch.ones(1 << 21))
            if rank == 0:
                work = dist.all_reduce(large, async_op=True)
                assert not work.is_completed()
                dist.send(torch.ones(1), 1)
                eventually(lambda tensor=large: tensor.eq(2).all())
                assert work.wait() and work.is_completed() and work.result()[0] is large
            else:
                dist.recv(torch.ones(1), 0)
                dist.all_reduce(large)


def test_a_callback_may_wait_for_another_collective():
    @in_group(2)
    def _(rank):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        if rank == 1:
            dist.recv(torch.ones(1), 0)
        chained = dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(again)
        if rank == 0:
            dist.send(torch.ones(1), 1)
        assert chained.wait().eq(4).all()


def test_a_callback_may_wait_for_a_future_that_is_behind_its_own():
    @in_group(2)
    def _(rank):
        if rank == 1:
            dist.recv(torch.ones(1), 0)
        works = [dist.all_reduce(torch.full((1 << 20,), value), async_op=True) for value in (1.0, 10.0)]
        first, second = (work.get_future() for work in works)
        chained = first.then(lambda done: done.value()[0] + second.wait()[0])
        if rank == 0:
            dist.send(torch.ones(1), 1)
        assert chained.wait().eq(22).all()


def test_a_barrier_waits_for_the_gpu_unless_the_group_has_had_only_cpu_tensors():
    uses = [
        lambda group: dist.all_reduce(torch.ones(1), group=group),
        lambda group: dist.broadcast(torch.ones(1), 0, group),
        lambda group: (dist.recv if group.rank() else dist.send)(torch.ones(1), 1 - group.rank(), group),
    ]

    def waits(group, has_cuda):
        current_stream = mock.Mock()
        with mock.patch.multiple(torch.cuda, is_initialized=lambda: has_cuda, current_stream=current_stream):
            dist.barrier(group)
        return current_stream().record_event().query.called

    @in_group(2)
    def _(_rank):
        for use in uses:
            group = dist.new_group()
            assert waits(group, has_cuda=True) and not waits(group, has_cuda=False)
            use(group)
            assert not waits(group, has_cuda=True)


def test_the_profiler_sees_calls():
    @in_group(1)
    def _(_rank):
        with torch.autograd.profiler.profile() as profile:
            dist.all_reduce(torch.ones(1))
        assert "oxccl:all_reduce" in [event.name for event in profile.function_events]


def test_8_bit_floats_are_rounded_once_and_saturate():
    @in_group(3)
    def _(rank):
        # To add the ones in turn would lose both.
        for dtype, large in [(torch.float8_e4m3fn, 16), (torch.float8_e5m2, 8)]:
            greatest = torch.finfo(dtype).max
            own = torch.tensor([1 if rank else large, greatest, rank]).to(dtype)
            total = [large + 2, greatest, 3]
            for tensor in [own.clone(), own.repeat_interleave(2)[::2]]:
                dist.all_reduce(tensor)
                assert tensor.tolist() == total
            dist.reduce_scatter_tensor(part := torch.zeros(1, dtype=dtype), own)
            assert part.tolist() == [total[rank]]
            dist.all_reduce(own, ReduceOp.MAX)
            assert own.tolist() == [large, greatest, 2]
