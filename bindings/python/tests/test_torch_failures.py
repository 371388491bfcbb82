"""What `torch.distributed` raises, and how a job starts again."""

import logging
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import PATIENCE, eventually, in_group, on_processes, torchrun

import oxccl
import oxccl.torch
from _oxccl_autoload import takes_python_backends
from oxccl.torch._group import backend_of

MOMENT = timedelta(milliseconds=200)


def wait_for_the_end():
    with pytest.raises(oxccl.Error):
        dist.recv(torch.ones(1), 0)


def test_bad_arguments_leave_the_group_usable():
    @in_group(2)
    def _(_rank):
        one = torch.ones(1)
        for call, error, message in [
            (lambda: dist.all_reduce(one, dist.ReduceOp.BAND), ValueError, "op and is for integers"),
            (lambda: dist.all_reduce(one.bool(), dist.ReduceOp.AVG), TypeError, "not defined for bool"),
            (lambda: dist.all_gather([one], one), ValueError, "1 tensors, but the group has 2 ranks"),
            (lambda: dist.all_to_all_single(one, one), ValueError, "1 rows do not divide"),
            (lambda: dist.all_reduce(one.to_sparse(), dist.ReduceOp.MAX), ValueError, "only be summed"),
            (lambda: dist.isend(one, group_dst=2), ValueError, "peer 2 is not among"),
            (lambda: dist.new_group(pg_options="fast"), TypeError, "a dict of settings"),
        ]:
            with pytest.raises(error, match=message):
                call()
        dist.all_reduce(one)
        assert one == 2


def test_the_id_is_made_with_the_settings():
    @in_group(2)
    def _(rank):
        oxccl.torch._rendezvous.host_label = lambda: f"host {rank}"
        with pytest.raises(oxccl.Error, match=["no-such-interface", "rank 0 could not make"][rank]):
            dist.new_group(pg_options={"iface": "no-such-interface"})


def test_a_group_on_one_host_gets_ids_that_open_no_port():
    store = dist.HashStore()

    def share(rank):
        return oxccl.torch._rendezvous.share_ids(store, rank, 3, 2, lambda: "with a port", PATIENCE)

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(share, range(3))
    assert others == [first, first] and [id.rsplit("-")[-1] for id in first] == ["local", "local"]


def test_the_store_does_not_let_in_a_rank_without_the_secret():
    @in_group(2)
    def _(rank):
        os.environ["OXCCL_SECRET"] = ["ours", ""][rank]
        with pytest.raises(oxccl.Error, match=["waiting for rank 1", "OXCCL_SECRET differs"][rank]):
            dist.new_group(timeout=timedelta(seconds=3))


def test_a_slow_callback_does_not_turn_a_clean_end_into_an_abort():
    @in_group(2)
    def _(rank):
        group = dist.new_group()
        if rank == 1:
            dist.recv(torch.ones(1), 0)
        future = dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
        if rank == 0:
            future.then(lambda _: time.sleep(1.5))
            dist.send(torch.ones(1), 1)
            dist.broadcast(torch.ones(1), 0, group=group)
            dist.destroy_process_group(group)
        dist.barrier()
        if rank == 1:
            value = torch.zeros(1)
            dist.broadcast(value, 0, group=group)
            assert value == 1


def test_a_process_that_ends_with_a_collective_pending_finishes_it():
    @in_group(2)
    def _(rank):
        time.sleep(rank / 2)
        dist.all_reduce(total := torch.ones(1 << 22), async_op=rank == 0)
        assert rank == 0 or total.eq(2).all()
        # So that `in_group` does not destroy it.
        dist.is_initialized = lambda: False


def test_a_disagreement_reaches_the_work_and_its_future():
    @in_group(2)
    def _(rank):
        work = dist.all_reduce(torch.ones(rank + 1), async_op=True)
        with pytest.raises(RuntimeError, match="ranks disagree"):
            work.get_future().wait()
        with pytest.raises(oxccl.MismatchError, match=r"count=1.*count=2|count=2.*count=1"):
            work.wait()
        # From PyTorch 2.16, `exception` is not passed on to a backend in Python.
        assert work.is_completed() and (takes_python_backends() or isinstance(work.exception(), oxccl.Error))


def test_a_death_reaches_ddp():
    @in_group(2, exit_codes=[0, -signal.SIGKILL])
    def _(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="rank 1 died"):
            loss.backward()


def fail_unnoticed(rank):
    """With no GPU, a collective on the CPU stands in for one that only a stream waits for."""
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    torch.cuda.is_current_stream_capturing = lambda: False
    backend_of(dist.group.WORLD)._guard.note_gpu(torch.device("cuda", 0))
    return dist.all_reduce(torch.ones(1), async_op=True)


@pytest.mark.parametrize("is_news", [True, False])
def test_destroying_a_group_raises_a_failure_on_a_gpu_if_that_is_news(is_news):
    @in_group(2, exit_codes=[0, -signal.SIGKILL])
    def _(rank):
        work = fail_unnoticed(rank)
        with pytest.raises(oxccl.RankLostError, match="rank 1 died"):
            dist.destroy_process_group() if is_news else work.wait()
        dist.destroy_process_group()


def test_a_program_that_returns_after_a_failure_on_a_gpu_fails(capfd):
    @in_group(2, exit_codes=[1, -signal.SIGKILL])
    def _(rank):
        fail_unnoticed(rank)
        logging.getLogger("oxccl").addHandler(logging.StreamHandler())
        # So that `in_group` does not destroy it.
        dist.is_initialized = lambda: False

    assert "ending the process: the process group has failed: rank 1 died" in capfd.readouterr().err


def shorten_and_reduce():
    dist.group.WORLD.set_timeout(MOMENT)
    dist.all_reduce(torch.ones(1))


def shorten_as_for_gloo_and_reduce():
    dist.distributed_c10d._set_pg_timeout(MOMENT)
    dist.all_reduce(torch.ones(1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (shorten_and_reduce, "after 200 ms .* waiting for rank 1"),
        (shorten_as_for_gloo_and_reduce, "after 200 ms .* waiting for rank 1"),
        (lambda: dist.group.WORLD.monitored_barrier(MOMENT), "after 200 ms .* waiting for rank 1"),
        (lambda: dist.group.WORLD.monitored_barrier(timedelta(0)), "after 1 ms .* waiting for rank 1"),
        (lambda: dist.group.WORLD.barrier(timeout=MOMENT).wait(), "after 0.2 s in a collective"),
        (lambda: dist.new_group(timeout=MOMENT), "set-up timed out after 0.2 s, waiting for rank 1"),
    ],
)
def test_timeouts(call, message):
    @in_group(2)
    def _(rank):
        if rank == 1:
            return wait_for_the_end()
        with pytest.raises(oxccl.TimeoutError, match=message):
            call()


def test_a_wait_that_times_out_can_be_repeated():
    @in_group(2)
    def _(rank):
        if rank == 1:
            dist.recv(torch.ones(1), 0)
        work = dist.barrier(async_op=True)
        if rank == 0:
            with pytest.raises(oxccl.TimeoutError, match="the call goes on"):
                work.wait(MOMENT)
            dist.send(torch.ones(1), 1)
        assert work.wait()


def test_abort_fails_pending_work_on_every_rank():
    @in_group(2)
    def _(rank):
        if rank == 0:
            dist.recv(torch.ones(1), 1)
            dist.distributed_c10d._abort_process_group()
            return
        works = [dist.barrier(async_op=True), dist.irecv(torch.ones(1), 0)]
        dist.isend(torch.ones(1), 0)
        for work in works:
            eventually(work.is_completed)
            with pytest.raises(oxccl.AbortedError, match="rank 0 aborted"):
                work.wait()


def test_a_store_may_hold_the_keys_of_failed_and_finished_groups(tmp_path):
    def start(rank, timeout):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        dist.init_process_group("oxccl", store=store, rank=rank, world_size=3, timeout=timeout)

    for lonely in 0, 2:

        @on_processes(1)
        def _(_rank, rank=lonely):
            with pytest.raises(oxccl.TimeoutError):
                start(rank, MOMENT)

    @on_processes(3)
    def _(rank):
        for _ in range(3):
            start(rank, timedelta(seconds=PATIENCE))
            dist.all_reduce(total := torch.ones(1))
            assert total == 3
            dist.destroy_process_group()


def test_torchrun_resumes_a_job_that_never_imports_oxccl(tmp_path):
    output = torchrun(tmp_path, "--max-restarts=1", Path(__file__).with_name("resuming_job.py"))
    assert output.splitlines() == ["from step 0", "from step 3", "total 64"]
