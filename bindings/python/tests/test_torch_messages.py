"""Sends and receives through `torch.distributed`."""

import multiprocessing
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import PATIENCE, in_group

import oxccl
from oxccl.torch import _cuda_messages
from oxccl.torch._transfer_streams import batch_continues

LARGE = 1 << 21
TRANSPORTS = pytest.mark.parametrize(
    "settings", [{}, {"transport": "tcp", "iface": "lo"}], ids=["shm", "tcp"]
)
HOSTS = pytest.mark.parametrize("hosts", [1, 2, 6], ids=["shm", "mixed", "tcp"])
NOTICE = 1.0
"""Seconds, within which a rank notices that another has gone."""


@pytest.fixture(autouse=True, params=[False, True], ids=["cpu", "beside_a_gpu"])
def with_and_without_a_gpu(request, monkeypatch):
    """In a group that has a GPU, CPU tensors with tag 0 to every second rank are announced."""
    is_odd = lambda: int(multiprocessing.current_process().name.rpartition("-")[2]) % 2 == 1
    monkeypatch.setattr(_cuda_messages, "_gpu_state", lambda: [request.param, request.param and is_odd()])


def on_hosts(size, hosts, **options):
    """Like `in_group`, with the ranks dealt out to pretend hosts on loopback."""

    def place(rank):
        os.environ.update(OXCCL_HOST_ID=str(rank % hosts), OXCCL_IFACE="lo")

    return in_group(size, prepare=place, **options)


@TRANSPORTS
def test_a_ring_in_one_batch(settings):
    @in_group(3, pg_options=settings)
    def _(rank):
        peers = [(rank + 1) % 3, (rank - 1) % 3, rank]
        inboxes = [torch.zeros(2, LARGE // 2).t() for _ in peers]
        sends = [dist.P2POp(dist.isend, torch.full((LARGE,), rank + 1.0), peer) for peer in peers]
        receives = [dist.P2POp(dist.irecv, inbox, peer) for inbox, peer in zip(inboxes, peers, strict=True)]
        for work in dist.batch_isend_irecv(sends + receives):
            work.wait()
        assert all(inbox.eq(peer + 1).all() for inbox, peer in zip(inboxes, peers, strict=True))


@TRANSPORTS
def test_tags_pair_out_of_order_and_equal_tags_in_order(settings):
    @in_group(2, pg_options=settings)
    def _(rank):
        messages = [
            (7, torch.arange(LARGE)),
            (7, torch.tensor(True)),
            (0, torch.empty(0)),
            (3, torch.tensor([2j])),
        ]
        if rank == 0:
            for work in [dist.isend(tensor, 1, tag=tag) for tag, tensor in messages]:
                work.wait()
            dist.send_object_list(["text"], 1)
        else:
            for tag, tensor in [messages[index] for index in (3, 0, 2, 1)]:
                dist.recv(inbox := torch.zeros_like(tensor), 0, tag=tag)
                assert torch.equal(inbox, tensor)
            dist.recv_object_list(objects := [None], 0)
            assert objects == ["text"]


@HOSTS
def test_receives_from_any_rank_outlast_senders_that_leave(hosts):
    @on_hosts(6, hosts)
    def _(rank):
        if rank in (1, 4):
            dist.send(torch.tensor(rank), 0)
        elif rank == 5:
            time.sleep(2 * NOTICE)
            dist.send(torch.tensor(rank), 0)
        elif rank == 0:
            time.sleep(NOTICE / 2)
            inbox = torch.tensor(0)
            assert sorted((dist.recv(inbox), inbox.item()) for _ in range(3)) == [(1, 1), (4, 4), (5, 5)]
            with pytest.raises(oxccl.RankLostError, match="rank 3 has left"):
                dist.recv(inbox, 3)
            with pytest.raises(oxccl.RankLostError, match="every other rank has left"):
                dist.recv(inbox)


@HOSTS
def test_a_rank_may_leave_after_a_receive_from_any_rank(hosts):
    @on_hosts(3, hosts)
    def _(rank):
        data = torch.tensor(rank)
        if rank == 0:
            assert dist.recv(data) == 1
        elif rank == 1:
            dist.send(data, 0)
            time.sleep(NOTICE)
            dist.send(data, 2)
        else:
            assert dist.recv(data) == 1
        assert data == 1


@HOSTS
@pytest.mark.parametrize(("source", "dies"), [(None, True), (1, True), (1, False)])
def test_a_receive_fails_if_its_peer_goes(hosts, source, dies):
    has_failed = multiprocessing.get_context("fork").Event()

    @on_hosts(3, hosts, exit_codes=[0, -signal.SIGKILL * dies, 0])
    def _(rank):
        dist.barrier()
        if rank == 0:
            with pytest.raises(oxccl.RankLostError, match="rank 1 died" if dies else "rank 1 has left"):
                dist.recv(torch.tensor(0), source)
            has_failed.set()
        elif rank == 2:
            assert has_failed.wait(PATIENCE)
        elif dies:
            signal.raise_signal(signal.SIGKILL)


@TRANSPORTS
def test_a_receive_goes_on_during_a_collective(settings):
    @in_group(2, pg_options=settings)
    def _(rank):
        data = torch.full((LARGE,), rank)
        future = dist.irecv(data).get_future() if rank == 0 else None
        dist.barrier()
        if rank == 1:
            dist.send(data, 0)
        dist.barrier()
        assert rank == 1 or future.wait()[0].eq(1).all()
        dist.barrier()


def test_a_receive_may_be_longer_than_its_message_and_a_shorter_one_fails_alone():
    @in_group(2)
    def _(rank):
        if rank == 0:
            for length in 3, 2, 2, 0:
                dist.send(torch.ones(length), 1)
            return
        with pytest.raises(oxccl.MismatchError, match="sent 12 bytes with tag 0, but rank 1 has room for 8"):
            dist.recv(torch.zeros(2), 0)
        for inbox, ones in (
            (torch.full([3], 7.0), 2),
            (torch.full([3, 2], 7.0)[:, 0], 2),
            (torch.full([3], 7.0), 0),
        ):
            dist.recv(inbox, 0)
            assert inbox.tolist() == [1] * ones + [7] * (3 - ones)


def test_a_receive_that_never_matches_holds_up_nothing():
    @in_group(2)
    def _(rank):
        group = dist.new_group(timeout=timedelta(seconds=PATIENCE))
        group.set_timeout(timedelta(milliseconds=50))
        late, never = (
            dist.irecv(inbox := torch.zeros(1), 1 - rank, group),
            dist.irecv(torch.zeros(1), group=group, tag=1),
        )
        # Only a wait is timed.
        time.sleep(0.2)
        group.set_timeout(timedelta(seconds=PATIENCE))
        dist.send(torch.ones(1), 1 - rank, group)
        assert late.wait() and inbox == 1
        dist.destroy_process_group(group)
        with pytest.raises(oxccl.Error):
            never.wait()


def test_a_wait_may_be_longer_than_the_timeout_of_its_group():
    @in_group(2)
    def _(rank):
        dist.barrier()
        if rank == 0:
            dist.group.WORLD.set_timeout(timedelta(milliseconds=50))
            assert dist.irecv(inbox := torch.zeros(1), 1).wait(timedelta(seconds=PATIENCE)) and inbox == 1
        else:
            time.sleep(0.3)
            dist.send(torch.ones(1), 0)


def test_a_group_is_left_although_a_work_is_kept():
    @in_group(2)
    def _(rank):
        group = dist.new_group()
        if rank == 0:
            kept = dist.irecv(torch.zeros(1), 1, group, tag=1)
            dist.destroy_process_group(group)
        else:
            with pytest.raises(oxccl.RankLostError, match="rank 0 has left"):
                dist.recv(torch.zeros(1), 0, group, tag=1)
        dist.barrier()
        assert rank == 1 or kept.is_completed()


def test_a_batch_ends_with_its_last_transfer_on_a_device():
    @in_group(1)
    def _(rank):
        answers = []

        def note(tensor, *args, **kwargs):
            answers.append(batch_continues([tensor.device.type]))

        tensors = [torch.zeros(1, device=device) for device in ("cpu", "meta", "meta", "cpu")]
        ops = [dist.P2POp(dist.isend, tensor, 0) for tensor in tensors]
        for op in ops:
            op.op = note
        dist.batch_isend_irecv(ops)
        assert answers == [True, True, False, False]


@pytest.mark.parametrize(("call", "words"), [(dist.recv, "recv from"), (dist.send, "send to")])
def test_timeouts(call, words):
    @in_group(2)
    def _(rank):
        if rank == 0:
            dist.group.WORLD.set_timeout(timedelta(milliseconds=100))
            with pytest.raises(oxccl.TimeoutError, match=f"after 0.1 s in {words} rank 1 with tag 5"):
                call(torch.ones(LARGE), 1, tag=5)
            dist.group.WORLD.set_timeout(timedelta(minutes=2))
        dist.barrier()
