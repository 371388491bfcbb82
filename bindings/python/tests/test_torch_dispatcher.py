"""All of PyTorch sees the calls, and each device's tensors go to the backend that is named for it."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from ranks import PATIENCE, in_group
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import _oxccl_autoload
import oxccl.torch

IS_NEW = _oxccl_autoload.takes_python_backends()
functional = torch.ops._c10d_functional


def step(x):
    dist.all_reduce(y := x + 1)
    return 2 * y


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names += [operator._opname] if operator.namespace == "c10d" else []
        return operator(*args, **kwargs or {})


def test_tracing_keeps_the_call():
    @in_group(2)
    def _(rank):
        on_gloo = dist.new_group(backend="gloo")
        for options in {}, {"tracing_mode": "fake"}, {"pre_dispatch": True}:
            graph = make_fx(step, **options)(torch.zeros(2))
            assert "c10d" in str(graph.graph) and graph(torch.full([2], 1.0 * rank)).tolist() == [6, 6]
        # PyTorch cannot put a group in such a graph, whatever its backend.
        if hasattr(torch.jit, "trace"):
            with pytest.raises(RuntimeError, match="ProcessGroup"):
                torch.jit.trace(step, torch.ones(2), check_trace=False)

        dist.all_reduce(total := torch.ones(1), group=on_gloo)
        assert total == 2


def test_tensors_without_data_send_nothing():
    @in_group(2)
    def _(rank):
        if rank == 0:
            dist.all_reduce(torch.ones(2, device="meta"))
            with FakeTensorMode():
                dist.all_gather_into_tensor(torch.empty(4), step(torch.ones(2)))
        assert step(torch.ones(3)).tolist() == [8] * 3


def test_transforms():
    @in_group(2)
    def _(rank):
        def scaled(x):
            dist.all_reduce(scale := torch.tensor(rank + 1.0))
            return (scale * x).sum()

        assert torch.func.grad(scaled)(torch.ones(2)).tolist() == [3, 3]
        assert torch.func.vmap(scaled)(torch.ones(2, 2)).tolist() == [6, 6]


def test_modes_see_each_call_once():
    @in_group(2)
    def _(rank):
        one, two, before = torch.ones(1), torch.zeros(2), dist.group.WORLD._get_sequence_number_for_group()
        with Recorder() as recorder:
            dist.all_reduce(one, dist.ReduceOp.PRODUCT, async_op=True).get_future().wait()
            dist.all_to_all_single(two, torch.full([2], rank + 1.0), [1, 1], [1, 1])
            dist.broadcast(two, 1)
            dist.barrier()
            assert dist.recv(one, tag=3) == 0 if rank else not dist.send(one + 6, 1, tag=3)
        transfer = "recv_any_source_" if rank else "send"
        assert recorder.names == ["allreduce_", "alltoall_base_", "broadcast_", "barrier", transfer]
        assert (one.item(), two.tolist()) == (1 + 6 * rank, [1, 2])
        assert dist.group.WORLD._get_sequence_number_for_group() == before + 4

        with CommDebugMode() as mode:
            step(one)
        assert mode.get_comm_counts() == {torch.ops.c10d.allreduce_: 1}


def test_an_operator_can_be_called_directly():
    @in_group(2)
    def _(rank):
        value = torch.tensor([rank])
        _, work = torch.ops.c10d.broadcast_([value], dist.group.WORLD.boxed(), 1, 0)
        assert dist.Work.unbox(work).wait() and value == 1


def test_functional_collectives_that_write_to_a_given_tensor():
    @in_group(2)
    def _(rank):
        name = dist.group.WORLD.group_name
        functional.all_gather_into_tensor_out(
            torch.tensor([rank]), 2, name, out=(both := torch.tensor([7, 7]))
        )
        assert functional.wait_tensor(both).tolist() == [0, 1]


def test_a_functional_all_reduce_is_pending_until_its_wait_on_every_backend():
    @in_group(2)
    def _(rank):
        on_gloo = dist.new_group(backend="gloo")
        for group in dist.group.WORLD, on_gloo:
            for operator in functional.all_reduce, functional.all_reduce_:
                for op, expected in ("sum", 3), ("max", 2):
                    own = torch.full([2, 3], rank + 1.0)
                    # Rank 1 calls only after rank 0's call has returned.
                    if rank == 1:
                        dist.recv(torch.zeros(1), 0)
                    result = operator(
                        own if operator is functional.all_reduce_ else own.t(), op, group.group_name
                    )
                    if rank == 0:
                        dist.send(torch.zeros(1), 1)
                    assert functional.wait_tensor(result).eq(expected).all() and result.is_contiguous()
                    assert own.eq(expected if operator is functional.all_reduce_ else rank + 1).all()
        assert dist.group.WORLD._get_sequence_number_for_group() == 4


def test_functional_all_reduces_on_gloo_do_not_deadlock_beside_oxccl():
    @in_group(2)
    def _(rank):
        on_gloo = dist.new_group(backend="gloo")
        for _ in range(2000):
            total = functional.wait_tensor(functional.all_reduce(torch.ones(256), "sum", on_gloo.group_name))
            assert total[0] == 2


def test_ddps_built_in_hooks():
    @in_group(2)
    def _(rank):
        for hook in dist.BuiltinCommHookType.ALLREDUCE, dist.BuiltinCommHookType.FP16_COMPRESS:
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1 << 17, 1))
            model._register_builtin_comm_hook(hook)
            model(torch.full([1 << 17], rank + 1 + 2**-14)).backward()
            is_rounded = hook == dist.BuiltinCommHookType.FP16_COMPRESS
            assert model.module.weight.grad.eq(1.5 if is_rounded else 1.5 + 2**-14).all()


def test_each_device_has_the_backend_that_is_named_for_it():
    def sum_on(group):
        before = oxccl.torch._group.backend_of(group)._get_sequence_number_for_group()
        dist.all_reduce(total := torch.ones(1), group=group)
        return total.item(), oxccl.torch._group.backend_of(group)._get_sequence_number_for_group() - before

    @in_group(2)
    def _(rank):
        for names in "cpu:oxccl,cuda:gloo", "cuda:gloo,cpu:oxccl":
            group = dist.new_group(backend=names)
            assert sum_on(group) == (2, 1) and group._get_backend(torch.device("cuda")).name() == "gloo"
        for names in "cpu:gloo,cuda:oxccl", "cuda:oxccl,cpu:gloo":
            group, inbox = dist.new_group(backend=names), torch.zeros(1)
            assert sum_on(group) == (2, 0) and group._get_backend(torch.device("cuda")).name() == "oxccl"
            swap = [dist.P2POp(dist.isend, torch.ones(1), 1 - rank, group)]
            swap += [dist.P2POp(dist.irecv, inbox, 1 - rank, group)]
            assert all(work.wait() for work in dist.batch_isend_irecv(swap)) and inbox == 1
            dist.barrier(group)
            torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)(
                inbox
            ).backward()
        assert sum_on(dist.new_group(backend="cpu:fake,cuda:oxccl")) == (1, 0)


def test_split_and_shrink():
    @in_group(3)
    def _(rank):
        if not IS_NEW:
            with pytest.raises(NotImplementedError, match="needs PyTorch 2.16"):
                dist.distributed_c10d.shrink_group([(rank + 1) % 3])
            return
        part = dist.split_group(split_ranks=[[2, 0]])
        if rank != 1:
            dist.all_gather(ranks := [torch.tensor(0), torch.tensor(0)], torch.tensor(rank), part)
            assert ranks == [2, 0] and oxccl.torch.communicator(part).size == 2
        dist.barrier()
        if rank != 0:
            dist.distributed_c10d.shrink_group([0])
            dist.all_reduce(total := torch.tensor(rank))
            assert total == 3 and oxccl.torch.communicator().rank == rank - 1


def test_the_switch_gives_gloos_groups_to_oxccl(capfd):
    def switch_on(_rank):
        os.environ.update(OXCCL_REPLACE="gloo", GLOO_SOCKET_IFNAME="lo")
        _oxccl_autoload.replace_gloo()
        _oxccl_autoload.logging.getLogger("oxccl").addHandler(_oxccl_autoload.logging.StreamHandler())

    @in_group(2, prepare=switch_on, backend="gloo")
    def _(rank):
        for group in dist.group.WORLD, dist.new_group(), dist.new_group(backend="cpu:gloo,cuda:fake"):
            dist.all_reduce(total := torch.ones(1), group=group)
            assert total == 2 and oxccl.torch.communicator(group).size == 2
        assert dist.get_backend() == "gloo"
        dist.monitored_barrier()
        impatient = dist.new_group()
        if rank == 0:
            with pytest.raises(oxccl.TimeoutError, match="waiting for rank 1"):
                dist.monitored_barrier(impatient, timedelta(milliseconds=100))
        dist.barrier()

    assert capfd.readouterr().err.count("takes the place of Gloo") == 2


def test_without_the_switch_gloo_is_untouched():
    @in_group(1, backend="gloo")
    def _(_rank):
        with pytest.raises(oxccl.InvalidArgumentError, match="whose backend is"):
            oxccl.torch.communicator()


def test_the_switch_refuses_other_values():
    command = [sys.executable, "-c", "import _oxccl_autoload as it; it.replaces_gloo()"]
    variables = os.environ | {"OXCCL_REPLACE": "nccl"}
    job = subprocess.run(
        command, env=variables, capture_output=True, text=True, timeout=PATIENCE, check=False
    )
    assert "OXCCL_REPLACE is 'nccl', but must be gloo or off" in job.stderr
