"""When the backend launches the transfers of CUDA tensors. There is no GPU: threads play its streams."""

import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import PATIENCE, eventually, in_group
from torch.utils.dlpack import to_dlpack

import oxccl
from oxccl.torch import _cuda_messages, _transfer_streams
from oxccl.torch._backend import Backend
from oxccl.torch._group import backend_of
from oxccl.torch._transfer_streams import batch_continues
from oxccl.torch._transfers import Transfer

SHORT, LONG = 3, (1 << 20) + 1
LENGTHS = pytest.mark.parametrize("length", [SHORT, LONG], ids=["short", "long"])


class Launched:
    """The request of a transfer whose stream may not have got to it."""

    def __init__(self, kernel):
        self.kernel = kernel

    def wait(self, seconds=None):
        try:
            error = self.kernel.exception(seconds)
        except TimeoutError:
            return False
        if error:
            raise error
        return True

    def done(self):
        return self.kernel.done()


class Gpu:
    """Stands in for `TransferStreams`, and takes every tensor for a CUDA tensor."""

    has_one_queue = False

    def __init__(self, handle):
        self.handle, self.kernels, self.joined, self.last = handle, [], [], {}
        self.queues = defaultdict(lambda: ThreadPoolExecutor(1))
        self.driver = threading.Lock()

    def takes(self, tensor):
        return True

    def finisher(self, device, staging):
        return staging.finish

    def prepare(self, direction, data):
        return _transfer_streams.DeviceTransfer(direction, data, None)

    def launch(self, transfers):
        calls = [(each.direction, each.data, each.peer) for each in transfers]
        with self.driver:
            self.kernels.append(kernel := self.run_in_order(self.has_one_queue or calls[0][::2], calls))
        for transfer in transfers:
            transfer.end = kernel
        return [Launched(kernel) for _ in transfers]

    def start_on_host(self, direction, data, peer):
        return Launched(self.run_in_order(("host", direction, peer), [(direction, data, peer)]))

    def run_in_order(self, queue, calls):
        """As in the core, a call follows its channel's last, whether that runs in a stream or on the host."""

        def run():
            for earlier in before:
                earlier.result()
            arguments = [(direction, to_dlpack(data), None, None, peer) for direction, data, peer in calls]
            for request in [self.handle.start(*each) for each in arguments]:
                request.wait()

        channels = [(direction, peer) for direction, _, peer in calls]
        before = [self.last[channel] for channel in channels if channel in self.last]
        future = self.queues[queue].submit(run)
        self.last.update(dict.fromkeys(channels, future))
        return future

    def join(self, transfer):
        self.joined.append(transfer.end)

    def close(self):
        pass

    def synchronize_stream(self):
        for kernel in self.joined:
            kernel.result(PATIENCE / 4)

    def load_kernel(self):
        """As CUDA does at a kernel's first launch, it waits for the device and keeps other threads out."""
        with self.driver:
            for kernel in self.kernels:
                kernel.result(PATIENCE / 4)


@pytest.fixture(autouse=True)
def with_a_gpu(monkeypatch):
    post = Backend._post

    def post_as_for_a_gpu(backend, direction, tensors, peer, tag):
        """Only CUDA tensors, and those of a batch that has begun, are looked at for a batch."""
        backend._messages.batch = backend._messages.batch or (object() if batch_continues(["cpu"]) else None)
        return post(backend, direction, tensors, peer, tag)

    monkeypatch.setattr(_cuda_messages, "TransferStreams", Gpu)
    monkeypatch.setattr(_cuda_messages, "_gpu_state", lambda: [True, True])
    monkeypatch.setattr(Backend, "_post", post_as_for_a_gpu)


def gpu():
    return backend_of(dist.group.WORLD)._messages._streams


def finish(*works):
    assert all(work.wait() for work in works)
    gpu().synchronize_stream()


def leave():
    """The group waits for its transfers only after real CUDA tensors."""
    eventually(backend_of(dist.group.WORLD)._messages.is_idle)


@LENGTHS
@pytest.mark.parametrize("sends_first", [False, True])
@pytest.mark.parametrize("has_one_queue", [False, True])
def test_the_device_may_be_waited_for_between_the_halves_of_a_swap(
    length, sends_first, has_one_queue, monkeypatch
):
    monkeypatch.setattr(Gpu, "has_one_queue", has_one_queue)

    @in_group(3)
    def _(rank):
        for step in range(5):
            sent, received = torch.full([length], rank + step + 1.0), torch.zeros(length)
            halves = [(dist.irecv, received, (rank - 1) % 3), (dist.isend, sent, (rank + 1) % 3)]
            works = []
            for post, tensor, peer in halves[:: -1 if sends_first else 1]:
                works.append(post(tensor, peer))
                gpu().load_kernel()
            finish(*works)
            assert received.eq((rank - 1) % 3 + step + 1).all()
            leave()


@LENGTHS
def test_the_device_may_be_waited_for_between_sends_whose_receives_came_first(length):
    @in_group(2)
    def _(rank):
        received = [torch.zeros(length) for _ in range(3)]
        works = [dist.irecv(room, 1 - rank) for room in received]
        for part in range(3):
            works.append(dist.isend(torch.full([length], part + 1.0), 1 - rank))
            eventually(lambda part=part: received[part].eq(part + 1).all())
            gpu().load_kernel()
        finish(*works)
        leave()


def test_only_the_first_short_send_is_launched_without_its_receiver():
    @in_group(2)
    def _(rank):
        works = [dist.isend(torch.full([SHORT], part + 1.0), 1 - rank) for part in range(40)]
        assert len(gpu().kernels) == 1
        gpu().load_kernel()
        dist.barrier()
        received = torch.zeros(40, SHORT)
        finish(*works, *[dist.irecv(room, 1 - rank) for room in received])
        assert received[:, 0].tolist() == list(range(1, 41))
        leave()


def test_a_receive_on_the_host_follows_a_kernel_that_starts_late():
    @in_group(2)
    def _(rank):
        data = torch.tensor([[1.0], [2.0]]) * (rank == 0)
        if rank == 0:
            finish(*[dist.isend(row, 1) for row in data])
        else:
            gpu().queues["recv", 0].submit(time.sleep, 0.3)
            first = dist.irecv(data[0], 0)
            eventually(lambda: gpu().kernels)
            gpu().takes = lambda _: False
            finish(first, dist.irecv(data[1], 0))
        assert data.flatten().tolist() == [1, 2]
        leave()


@pytest.mark.parametrize("receives", [1, 2])
def test_order_holds_when_the_core_matches_between_two_looks(receives, monkeypatch):
    """The first receive seems unmatched until the second has been looked at, or for 50 looks."""
    announcer, looks = Transfer.announcer, []

    def late(recv):
        looks.append(recv)
        return announcer(recv) if len(set(looks)) > 1 or len(looks) > 50 else None

    monkeypatch.setattr(Transfer, "announcer", late)

    @in_group(2)
    def _(rank):
        data = torch.tensor([[1.0], [2.0], [3.0]]) * (rank == 0)
        works = [dist.isend(row, 1) for row in data[:2] if rank == 0]
        dist.barrier()
        if rank == 0:
            time.sleep(0.2)
            finish(*works, dist.isend(data[2], 1))
        else:
            finish(*[dist.irecv(row, 0) for row in data[:receives]])
            finish(*[dist.irecv(row, 0) for row in data[receives:]])
        assert data.flatten().tolist() == [1, 2, 3]
        leave()


@LENGTHS
def test_a_batch_is_one_kernel(length):
    @in_group(3)
    def _(rank):
        pairs = [(peer, part) for peer in range(3) if peer != rank for part in range(2)]
        for step in range(5):
            received = [torch.zeros(length) for _ in pairs]
            ops = [
                dist.P2POp(dist.isend, torch.full([length], rank + 10.0 * part), peer) for peer, part in pairs
            ]
            ops += [
                dist.P2POp(dist.irecv, room, peer) for room, (peer, _) in zip(received, pairs, strict=True)
            ]
            finish(*dist.batch_isend_irecv(ops))
            assert [room.unique().item() for room in received] == [peer + 10 * part for peer, part in pairs]
            assert len(gpu().kernels) == step + 1
        leave()


@LENGTHS
def test_transfers_go_on_while_nobody_waits(length):
    @in_group(2)
    def _(rank):
        data = torch.full([length], rank + 1.0)
        work = (dist.irecv if rank else dist.isend)(data, 1 - rank)
        eventually(lambda: data.eq(1).all())
        dist.barrier()
        assert work.wait(timedelta(seconds=PATIENCE))
        leave()


def test_a_wait_returns_before_the_peer_has_called_and_holds_up_no_other_transfer():
    @in_group(2)
    def _(rank):
        answer, parts = torch.full([SHORT], rank * 7.0), [torch.full([LONG], 1.0 - rank) for _ in range(2)]
        if rank == 0:
            work = dist.irecv(answer, 1)
            dist.send(parts[0], 1)
            dist.barrier()
            gpu().load_kernel()
            dist.send(parts[1], 1)
            finish(work)
        else:
            dist.barrier()
            for part in parts:
                finish(dist.irecv(part, 0))
            finish(dist.isend(answer, 0))
        assert answer.eq(7).all() and all(part.eq(1).all() for part in parts)
        leave()


@LENGTHS
def test_tags_and_any_rank(length):
    @in_group(2)
    def _(rank):
        if rank == 0:
            finish(*[dist.isend(torch.full([length], tag + 1.0), 1, tag=tag) for tag in (1, 2, 0)])
        for tag, source in [(2, 0), (1, None), (0, 0)] if rank else []:
            work = dist.irecv(received := torch.zeros(length), source, tag=tag)
            finish(work)
            assert received.eq(tag + 1).all() and work._source_rank() == 0
        leave()


def test_a_receive_that_claims_a_message_with_a_tag_fails_on_the_device():
    @in_group(2)
    def _(rank):
        work = dist.irecv(torch.zeros(SHORT), 0) if rank else None
        assert not work or work.wait()
        dist.barrier()
        if rank == 0:
            dist.isend(torch.ones(SHORT), 1, tag=5)
        else:
            with pytest.raises(oxccl.Error, match="ranks disagree"):
                gpu().synchronize_stream()
            with pytest.raises(oxccl.MismatchError):
                work.wait(timedelta(seconds=PATIENCE))
        dist.barrier()


def test_a_receive_takes_a_shorter_message_and_one_that_was_not_announced(monkeypatch):
    monkeypatch.setattr(_cuda_messages, "_gpu_state", lambda: [True, False])

    @in_group(2)
    def _(rank):
        for is_on_gpu, tag in (False, 0), (True, 1), (False, 1):
            if rank == 0:
                gpu().takes = lambda _, is_on_gpu=is_on_gpu: is_on_gpu
                finish(dist.isend(torch.ones(2), 1, tag=tag))
            else:
                finish(dist.irecv(received := torch.zeros(3), 0, tag=tag))
                assert received.tolist() == [1, 1, 0]
        leave()
