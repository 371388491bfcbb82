"""Joining, waiting, interrupting and leaving."""

import os
import signal
import sys
import threading
import weakref
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from ranks import PATIENCE, eventually, on_processes, on_threads

import oxccl


@pytest.fixture
def pair():
    return oxccl.Communicator.local(2, timeout=PATIENCE)


def press_ctrl_c_soon():
    """It takes another thread, which can run only once the wait has released the GIL, however late that is.

    The caller must have a process of its own, since its threads no longer take turns.
    """
    sys.setswitchinterval(PATIENCE)
    has_started = threading.Event()

    def press():
        has_started.wait()
        os.kill(os.getpid(), signal.SIGINT)

    threading.Timer(0.2, press).start()
    has_started.set()


def test_processes_join_by_id_and_split():
    id = oxccl.unique_id()

    @on_processes(3)
    def _(rank):
        with oxccl.Communicator.join(id, rank, 3, timeout=PATIENCE) as comm:
            assert (comm.rank, comm.size, comm.is_on_one_host) == (rank, 3, True)
            part = comm.split(None if rank == 1 else 7, key=-rank, timeout=99)
            assert (
                part is None if rank == 1 else (part.rank, part.size, part.timeout) == (1 - rank // 2, 2, 99)
            )


@pytest.mark.parametrize(
    ("given", "seconds"), [(3, 3), (1e-5, 1e-5), ("2 min", 120), (timedelta(minutes=1), 60), ("off", None)]
)
def test_settings(given, seconds):
    assert oxccl.Communicator.local(1, timeout=given, kernel_copy=False)[0].timeout == seconds


def test_bad_settings_and_ids():
    with pytest.raises(oxccl.InvalidArgumentError, match='"OXCCL_SPEED" is not a setting'):
        oxccl.Communicator.local(1, speed=3)
    with pytest.raises(oxccl.InvalidArgumentError, match="not a whole oxccl id"):
        oxccl.Communicator.join("nonsense", 0, 1)


def test_a_timeout_names_the_late_rank(pair):
    pair[0].timeout = 0.1
    with pytest.raises(TimeoutError, match="waiting for rank 1"):
        pair[0].barrier()
    with pytest.raises(oxccl.TimeoutError):
        pair[1].check()


@pytest.mark.parametrize(
    "wait",
    [lambda comm: comm.all_reduce(np.ones(9)), lambda comm: comm.split(0), lambda comm: comm.window(1)],
)
def test_ctrl_c_in_a_blocking_call_aborts(wait):
    @on_processes(1)
    def _(_rank):
        waiting, late = oxccl.Communicator.local(2, timeout=PATIENCE)
        press_ctrl_c_soon()
        with pytest.raises(KeyboardInterrupt):
            wait(waiting)
        with pytest.raises(oxccl.AbortedError, match="rank 0 aborted"):
            late.barrier()


def test_ctrl_c_ends_a_join():
    @on_processes(1)
    def _(_rank):
        press_ctrl_c_soon()
        with pytest.raises(KeyboardInterrupt):
            oxccl.Communicator.join(oxccl.unique_id(), 0, 2, timeout=PATIENCE)


def test_a_request_outlives_ctrl_c_and_a_timeout():
    @on_processes(1)
    def _(_rank):
        early, late = oxccl.Communicator.local(2, timeout=PATIENCE)
        data = np.ones(1 << 20)
        request = early.start.all_reduce(data)
        assert not request.wait(0.01) and not request.done()
        press_ctrl_c_soon()
        with pytest.raises(KeyboardInterrupt):
            request.wait()
        late.all_reduce(np.ones(1 << 20))
        assert request.wait() and (data == 2).all()


def test_a_dropped_request_keeps_its_array_until_it_is_done(pair):
    data = bytearray(1 << 22)
    pair[0].start.recv(data, 1)
    with pytest.raises(BufferError):
        data.clear()
    pair[1].send(b"x" * len(data), 0)
    pair[0].flush()
    assert data.count(b"x") == 1 << 22
    pair[0].close()
    data.clear()


def test_a_closed_communicator(pair):
    pair[0].close()
    pair[0].close()
    with pytest.raises(oxccl.InvalidUsageError, match="closed"):
        pair[0].barrier()
    with pytest.raises(oxccl.RankLostError, match="rank 0"):
        pair[1].barrier()


def test_a_start_up_can_be_polled_and_aborted():
    id = oxccl.unique_id()
    first = oxccl.Communicator.start_join(id, 0, 2, timeout=PATIENCE)
    assert not first.done()
    second = oxccl.Communicator.join(id, 1, 2, timeout=PATIENCE)
    eventually(first.done)
    assert (first.wait().rank, second.rank) == (0, 1)

    lonely = oxccl.Communicator.start_join(oxccl.unique_id(), 0, 2, timeout=PATIENCE)
    lonely.abort()
    with pytest.raises(oxccl.AbortedError):
        lonely.wait()


def test_a_minority_cannot_shrink():
    ranks = oxccl.Communicator.local(3)
    with pytest.raises(oxccl.NoQuorumError):
        ranks[0].shrink(0.1)


def test_a_killed_rank_is_named_and_left_behind():
    id = oxccl.unique_id()

    @on_processes(3, exit_codes=[0, -signal.SIGKILL, 0])
    def _(rank):
        comm = oxccl.Communicator.join(id, rank, 3, timeout=PATIENCE)
        if rank == 1:
            for peer in 0, 2:
                comm.recv(bytearray(1), peer)
            os.kill(os.getpid(), signal.SIGKILL)
        comm.send(b"!", 1)
        request = comm.start.barrier()
        eventually(request.done)
        with pytest.raises(oxccl.RankLostError, match="rank 1 died"):
            request.wait()
        comm, former_ranks = comm.shrink(PATIENCE)
        comm.all_reduce(total := np.array(rank))
        assert (former_ranks, comm.rank, total) == ([0, 2], rank // 2, 2)


def test_a_forked_child_is_refused_and_does_no_harm(pair):
    pending = pair[0].start.barrier()

    @on_processes(1)
    def _(_rank):
        for use in pair[0].barrier, pending.wait:
            with pytest.raises(oxccl.InvalidUsageError, match="forked child"):
                use()
        pair[0].abort()
        pair[0].close()

    pair[1].barrier()
    assert pending.wait()


def test_many_threads_wait_for_one_request():
    @on_threads(2)
    def _(comm):
        for _ in range(50):
            data, seen = np.ones(1 << 14), []
            request = comm.start.all_reduce(data)
            other = threading.Thread(target=lambda done=seen, waited=request: done.append(waited.wait()))
            other.start()
            assert request.wait()
            other.join()
            assert seen == [True] and (data == 2).all()


def test_dropped_windows_and_requests_leave_nothing_while_a_receive_is_pending():
    def mappings():
        return Path("/proc/self/maps").read_text().count("oxccl-heap")

    comm = oxccl.Communicator.local(1, timeout=PATIENCE)[0]
    pending, before = comm.start.recv(np.zeros(1), 0), mappings()
    arrays = []
    for _ in range(200):
        array = comm.zeros(8 << 20, "uint8")
        arrays.append(weakref.ref(array))
        comm.start.all_reduce(array[:10])
        comm.barrier()
    del array
    comm.barrier()
    comm.window(1)
    assert mappings() <= before + 1 and not any(array() is not None for array in arrays)
    comm.send(np.zeros(1), 0)
    assert pending.wait()


def test_one_sided_calls():
    @on_threads(2)
    def _(comm):
        peer, plain, window = 1 - comm.rank, comm.window(8), comm.window(24, one_sided=True)
        cells, back = np.frombuffer(window), np.zeros(2)
        cells[0] = 5 + comm.rank
        comm.put(cells[:1], peer, window, offset=16)
        comm.signal(peer, 3)
        comm.wait_signal(peer, 3)
        comm.get(back, peer, window, offset=8)
        comm.flush_puts()
        assert cells.tolist() == [5 + comm.rank, 0, 5 + peer] and back.tolist() == [0, 5 + comm.rank]
        for call, cause in [
            (lambda: comm.put(back, peer, window, 9), "16 bytes at offset 9 are outside the 24 bytes"),
            (lambda: comm.put(back, peer, window, -1), "at offset -1 are outside"),
            (lambda: comm.put(b"x", peer, plain), "not made with one_sided=True"),
            (lambda: comm.get(b"x", peer, window), "read-only"),
            (lambda: comm.signal(-1), "peer -1 is not among"),
        ]:
            with pytest.raises(oxccl.InvalidArgumentError, match=cause):
                call()


def test_ctrl_c_ends_a_wait_for_a_signal():
    @on_processes(1)
    def _(_rank):
        comm = oxccl.Communicator.local(1, timeout=PATIENCE)[0]
        comm.window(0, one_sided=True)
        press_ctrl_c_soon()
        with pytest.raises(KeyboardInterrupt):
            comm.wait_signal(0)
        with pytest.raises(oxccl.AbortedError):
            comm.check()
