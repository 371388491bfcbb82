"""Sends and receives in a group that has a GPU.

The core matches tags only for host memory, while kernels move bytes strictly in order. So a CUDA tensor is
*announced*: an empty message with its tag matches the receive, a header gives its length, and its bytes follow in
the core's plain order. Bytes that a receive for a later message has to pass over wait in the host's memory.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import os
import threading
import time
from array import array
from collections import deque
from collections.abc import Hashable
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from _oxccl_autoload import NAME

from .._communicator import Communicator
from .._errors import Error, InvalidArgumentError, InvalidUsageError, MismatchError, RankLostError
from .._native import Request, is_plain, start_message
from ._messages import USERS_TAGS, Messages
from ._staging import Staging, as_bytes
from ._streams import StreamWork
from ._transfer_streams import Direction, TransferStreams
from ._transfers import Transfer, buffered_bytes, claimants, kernels_of
from ._work import Finished, Work

_HEADER, _CLEAR_TO_SEND = USERS_TAGS, USERS_TAGS + 1

# In seconds: a new wait looks for headers often, and an old one leaves them to the watcher.
_EAGER_FOR, _EAGER_PAUSE, _LAZY_PAUSE = 0.002, 0.00005, 0.05
_WATCHER_PAUSES = (0.001, 0.01)
_WATCHER_STAYS = 0.1

_Key = TypeVar("_Key", bound=Hashable)
_Item = TypeVar("_Item")

_deferring: set[CudaMessages] = set()
"""Those that have had a CUDA tensor since their last launch."""


def launch_deferred() -> None:
    """To be called before a stream is given a kernel that waits for a peer."""
    for messages in _deferring.copy() if _deferring else ():
        messages.launch()


def messages_on(comm: Communicator, timeout: float | None) -> Messages:
    """A collective."""
    ranks = array("B", _gpu_state() * comm.size)
    comm.all_gather(ranks)
    if not any(ranks[::2]):
        return Messages(comm, timeout)
    return CudaMessages(comm, timeout, {rank for rank in range(comm.size) if ranks[2 * rank + 1]})


def _gpu_state() -> list[bool]:
    """Whether this rank has a GPU, and whether it uses it."""
    return [torch.cuda.device_count() > 0, torch.cuda.is_initialized()]


class CudaMessages(Messages):
    def __init__(self, comm: Communicator, timeout: float | None, gpu_users: set[int]) -> None:
        super().__init__(comm, timeout)
        self._streams = TransferStreams(comm._handle)
        self._buffered = buffered_bytes(comm)
        self._process, self._lock = os.getpid(), threading.Lock()
        # A receive can claim a message only if it is sure to be announced. So a rank announces even CPU tensors with
        # tag 0 to the ranks that used a GPU when the group was made, and to those that it has announced anything to.
        self._announces_to = gpu_users
        self._announcers = set(range(comm.size) if comm.rank in gpu_users else ())
        # Ordered sets, and queues for each key that has any.
        self._unmatched: dict[Transfer, None] = {}
        self._early: dict[tuple[int, int], deque[Transfer]] = {}
        self._unopened: dict[int, deque[array[int]]] = {}
        self._claims: dict[int, deque[Transfer]] = {}
        self._uncleared: dict[int, deque[Transfer]] = {}
        self._listener: tuple[Request, array[int]] | None = None
        # In the order in which their bytes travel.
        self._deferred: list[Transfer] = []
        self._is_launch_due = False
        # The last from each peer that has gone into the host's memory.
        self._host_receives: dict[int | None, Request] = {}
        # With the time of its launch. No host need wait for one, so the watcher times it.
        self._launched: dict[Transfer, float] = {}
        self._failure: Error | None = None
        self._watcher: threading.Thread | None = None
        self._last_posted = 0.0

    def send(self, tensor: Tensor, peer: int, tag: int, has_more: bool = False) -> dist.Work:
        if not (
            self._streams.takes(tensor) or (tag == 0 and peer in self._announces_to) or tensor.numel() == 0
        ):
            if self.batch is not None and not has_more:
                self.end_batch()
            return super().send(tensor, peer, tag)
        send = self._new_transfer("send", peer, tag, tensor if is_plain(tensor) else Staging().read([tensor]))
        with self._lock:
            self._announce(send, peer)
            self._end_post(send, has_more)
        waits = [partial(self._wait, send)]
        return (
            StreamWork(partial(self._join, send), [tensor], waits) if send.on_gpu else Work([tensor], waits)
        )

    def recv(self, tensor: Tensor, peer: int | None, tag: int, has_more: bool = False) -> dist.Work:
        staging = Staging()
        plain = tensor if is_plain(tensor) else staging.update([tensor])
        match = None
        if not self._streams.takes(tensor) and self.batch is None:
            finished = Finished([tensor])
            match = start_message(self._handle, False, plain, peer, tag % USERS_TAGS)
            if plain is tensor and (received := match.received()) and received.nbytes:
                finished.source = received.source
                return finished
        recv = self._new_transfer("recv", peer, tag, plain)
        recv.staging, recv.is_in_order = staging, peer is not None and tag == 0
        # For a message that is not announced. Its pages are touched only then.
        recv.room = torch.empty_like(recv.data, device="cpu") if recv.on_gpu else recv.data
        with self._lock:
            recv.match = match or start_message(self._handle, False, recv.room, peer, recv.tag)
            self._unmatched[recv] = None
            self._end_post(recv, has_more)
        waits, source = [partial(self._wait, recv)], lambda: recv.peer or 0
        if not recv.on_gpu:
            return Work([tensor], waits, staging.finish, source=source)
        finish = self._streams.finisher(tensor.device, staging)
        return StreamWork(partial(self._join, recv), [tensor], waits, finish, source=source)

    def end_batch(self) -> None:
        with self._lock:
            self.batch = None
            self._advance()

    def launch(self, waited_for: Transfer | None = None) -> None:
        with self._lock:
            self.batch = None
            self._advance(waited_for, must_launch=True)
            self._watch()

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self._launched:
            self._handle.check_calls()

    def is_idle(self) -> bool:
        with self._lock:
            self._launch_deferred()
        self._check_launched()
        return not (self._deferred or self._launched)

    def close(self) -> None:
        with self._lock:
            self._fail_waiting(InvalidUsageError("the process group was destroyed during a transfer"))
            self._listener = None
            self._host_receives.clear()
            self._launched.clear()
            self._streams.close()
            watcher, self._last_posted = self._watcher, 0
        # First, since the watcher may be inside the driver behind a stream that only this lets go on.
        super().close()
        if watcher is not None and watcher is not threading.current_thread():
            watcher.join()

    def _new_transfer(self, direction: Direction, peer: int | None, tag: int, plain: Tensor) -> Transfer:
        # The lock may have been held at the fork.
        if os.getpid() != self._process:
            raise InvalidUsageError("a forked child cannot use its parent's process group")
        if peer is not None and not 0 <= peer < self._comm.size:
            raise InvalidArgumentError(f"{direction}: peer {peer} is not among the {self._comm.size} ranks")
        data = as_bytes(plain).view(_type_for(tag)) if tag else as_bytes(plain)
        on_gpu = self._streams.prepare(direction, data) if self._streams.takes(data) else None
        if on_gpu is not None:
            # The host has not waited for earlier transfers, so this is where it hears of their failure.
            self.check()
            self._handle.check_calls()
        return Transfer(direction, peer, tag % USERS_TAGS, data, on_gpu=on_gpu)

    # Waits. They take the lock.

    def _join(self, transfer: Transfer) -> bool:
        """Makes the current stream wait. False if the host has to wait instead, for copies that follow the bytes."""
        assert transfer.on_gpu is not None
        self.launch(transfer)
        launch_deferred()
        # Only a receive that must see its header, or follow one on the host, has not been launched by now.
        self._wait(transfer, math.inf, until_launched=True)
        if transfer.on_gpu.end is not None:
            self._streams.join(transfer.on_gpu)
            self._wait(transfer, 0)
        return not (transfer.staging and transfer.staging.copies_back) and transfer.on_gpu.end is not None

    def _wait(self, transfer: Transfer, seconds: float, until_launched: bool = False) -> bool:
        if seconds > 0 and transfer.request is None and transfer.direction == "send":
            self.launch(transfer)
        start = time.monotonic()
        while True:
            with self._lock:
                if transfer.match is not None:
                    self._check_match(transfer)
                self._advance()
                if transfer.error is not None:
                    raise transfer.error
                bytes_, match, listener = transfer.request, transfer.match, self._listener
                if bytes_ is not None and until_launched:
                    return True
                is_alone = len(self._unmatched) <= (transfer in self._unmatched) and not self._uncleared
            waited = time.monotonic() - start
            pause = _EAGER_PAUSE if not is_alone and waited < _EAGER_FOR else _LAZY_PAUSE
            pause = max(min(pause, seconds - waited), 0)
            if match is not None:
                if bytes_ is not None:
                    # It raises their failure.
                    bytes_.wait(0)
                with contextlib.suppress(Error):
                    (listener[0] if listener and match.done() else match).wait(pause)
            elif bytes_ is None:
                time.sleep(min(pause, waited / 10, _WATCHER_PAUSES[1]))
            elif bytes_.wait(pause):
                return True
            if seconds == math.inf and self.timeout is not None and waited > self.timeout:
                self._give_up(transfer)
            elif waited >= seconds:
                return False

    def _give_up(self, transfer: Transfer) -> None:
        error = self._timed_out(transfer.direction, transfer.peer, transfer.tag)
        with self._lock:
            if transfer in self._unmatched and transfer.match is not None and transfer.match.cancel():
                transfer.error = error
            else:
                self._fail(transfer, error)
            self._unmatched.pop(transfer, None)
            transfer.match = None
        if transfer.request is not None:
            with contextlib.suppress(Error):
                transfer.request.wait()

    # Announcements. The caller holds the lock.

    def _announce(self, send: Transfer, peer: int) -> None:
        self._announces_to.add(peer)
        # In this order, so that a receive which wants the message has matched it when the header comes.
        self._comm.start.send(b"", peer, tag=send.tag)
        self._comm.start.send(array("Q", [send.tag, len(send.data), bool(send.on_gpu)]), peer, tag=_HEADER)
        if send.on_gpu is None:
            self._start_on_host(send)
            return
        self._is_launch_due |= len(send.data) <= self._buffered and peer not in self._uncleared
        send.clearance = self._comm.start.recv(bytearray(), peer, tag=_CLEAR_TO_SEND)
        self._uncleared.setdefault(peer, deque()).append(send)
        self._deferred.append(send)

    def _end_post(self, transfer: Transfer, has_more: bool) -> None:
        if has_more and self.batch is None:
            self.batch = object()
        transfer.batch = self.batch
        if not has_more:
            self.batch = None
        if transfer.on_gpu is not None:
            _deferring.add(self)
        self._advance()
        self._watch()

    def _advance(self, waited_for: Transfer | None = None, must_launch: bool = False) -> None:
        """Opens every header that has come for a receive, and launches what is due."""
        try:
            self._hear_clearances()
            self._hear_headers()
            for peer in list(self._unopened):
                while peer in self._unopened and self._wants_message(peer):
                    self._open(peer, *_pop(self._unopened, peer))
            if self._early:
                self._check_matches()
        except Error as error:
            self._fail_waiting(error)
            if self._launched:
                self._fail(next(iter(self._launched)), error)
        if must_launch or (self._is_launch_due and self.batch is None):
            self._claim_messages(waited_for, must_launch)
            self._launch_deferred()
            self._is_launch_due = bool(self._deferred)
            if not self._deferred and (must_launch or not self._unmatched):
                _deferring.discard(self)

    def _hear_clearances(self) -> None:
        # One that has failed counts too: the core decides whether the send to a rank that has left fails.
        for peer, sends in list(self._uncleared.items()):
            while sends and sends[0].clearance is not None and sends[0].clearance.done():
                send = _pop(self._uncleared, peer)
                send.clearance = None
                self._is_launch_due |= send.request is None

    def _hear_headers(self) -> None:
        """It listens only while there is a receive."""
        while (is_wanted := bool(self._unmatched or self._claims)) or self._listener:
            if self._listener is None:
                header = array("Q", [0, 0, 0])
                self._listener = self._comm.start.recv(header, None, tag=_HEADER), header
            request, header = self._listener
            if not (request.done() or (not is_wanted and request.cancel())):
                return
            self._listener = None
            # If it has failed, so have the receives.
            if not (received := request.received()):
                return
            self._announcers.add(received.source)
            self._unopened.setdefault(received.source, deque()).append(header)

    def _wants_message(self, peer: int) -> bool:
        return peer in self._claims or any(recv.peer in (peer, None) for recv in self._unmatched)

    def _open(self, peer: int, tag: int, length: int, wants_clearance: int) -> None:
        if wants_clearance:
            # A sender stays for its clearance unless it has failed.
            with contextlib.suppress(RankLostError):
                self._comm.start.send(b"", peer, tag=_CLEAR_TO_SEND)
        if peer in self._claims:
            self._check_claim(_pop(self._claims, peer), tag, length)
            return
        recv = self._first_announced(peer, tag)
        if recv is None or (peer, tag) in self._early or len(recv.data) < length:
            room = torch.empty(length, dtype=_type_for(tag), device="cpu")
            self._start_on_host(early := Transfer("recv", peer, tag, room))
            self._early.setdefault((peer, tag), deque()).append(early)
            return
        del self._unmatched[recv]
        recv.peer, recv.match, recv.room, recv.data = peer, None, None, recv.data[:length]
        if recv.on_gpu is None:
            self._start_on_host(recv)
        else:
            recv.on_gpu.data = recv.data
            self._deferred.append(recv)
            self._is_launch_due = True

    def _first_announced(self, peer: int, tag: int) -> Transfer | None:
        """The oldest receive that has matched an announcement of `peer` with `tag`."""

        def search() -> Transfer | None:
            return next(
                (each for each in self._unmatched if each.tag == tag and each.announcer() == peer), None
            )

        # The core goes on matching during a search. Once one receive is seen to have matched, so have older ones.
        return search() and search()

    def _check_matches(self) -> None:
        for unmatched in list(self._unmatched):
            self._check_match(unmatched)
        for key in list(self._early):
            while key in self._early and (recv := self._first_announced(*key)):
                early = _pop(self._early, key)
                self._take_from_host(recv, early.peer, early.request, early.data)

    def _check_match(self, recv: Transfer) -> None:
        """Ends a receive that has failed, or whose message was not announced."""
        assert recv.match is not None and recv.room is not None
        try:
            received = recv.match.wait(0) and recv.match.received()
        except Error as error:
            self._unmatched.pop(recv, None)
            recv.error, recv.match = error, None
            if recv.has_claimed:
                self._fail(recv, error)
            return
        if received and received.nbytes and recv in self._unmatched:
            self._take_from_host(recv, received.source, recv.match, recv.room[: received.nbytes])

    def _take_from_host(
        self, recv: Transfer, peer: int | None, request: Request | None, data: Tensor
    ) -> None:
        assert recv.staging is not None
        del self._unmatched[recv]
        recv.peer, recv.request, recv.match, recv.room = peer, request, None, None
        if len(recv.data) < len(data):
            recv.error = self._wrong_length(recv, len(data), "has room for")
        elif data.data_ptr() != recv.data.data_ptr():
            recv.staging.copies_back.insert(0, (recv.data[: len(data)], data))

    def _check_claim(self, recv: Transfer, tag: int, length: int) -> None:
        """The core finds these mismatches too, but cannot explain them."""
        recv.match = recv.room = None
        if tag != 0:
            error = MismatchError(
                f"ranks disagree: rank {recv.peer} sent tag {tag} first, but a CUDA tensor of "
                f"rank {self._comm.rank} took that message as tag 0: give each of them another tag"
            )
            self._fail(recv, error)
        elif length != len(recv.data):
            self._fail(recv, self._wrong_length(recv, length, "expects"))

    def _wrong_length(self, recv: Transfer, length: int, verb: str) -> MismatchError:
        return MismatchError(
            f"ranks disagree: rank {recv.peer} sent {length} bytes with tag {recv.tag}, "
            f"but rank {self._comm.rank} {verb} {len(recv.data)}"
        )

    def _start_on_host(self, transfer: Transfer) -> None:
        if any(map(transfer.shares_channel, self._deferred)):
            self._launch_deferred(may_hold_back=False)
            self._is_launch_due = True
        assert transfer.peer is not None
        transfer.request = self._streams.start_on_host(transfer.direction, transfer.data, transfer.peer)
        if transfer.direction == "recv":
            self._host_receives[transfer.peer] = transfer.request

    def _fail(self, transfer: Transfer, error: Error) -> None:
        """Ends the sends and receives of every rank. A stream that waits for one stays stopped."""
        transfer.error = error
        if transfer.on_gpu is not None and self._failure is None:
            self._failure = error
        self._handle.fail(str(error))

    def _fail_waiting(self, error: Error) -> None:
        """Fails the transfers that wait for a header."""
        for transfer in itertools.chain(
            self._unmatched, self._deferred, *self._claims.values(), *self._uncleared.values()
        ):
            transfer.error, transfer.match = error, None
        if self._deferred:
            self._fail(self._deferred[0], error)
        for waiting in self._unmatched, self._deferred, self._claims, self._uncleared:
            waiting.clear()
        _deferring.discard(self)

    # Launching. The caller holds the lock.

    def _claim_messages(self, waited_for: Transfer | None, must_launch: bool) -> None:
        self._check_matches()
        # Kernels that are merely due end soon, and so the watcher can still launch a receive when its header comes.
        buffered = self._buffered if must_launch or self._streams.has_one_queue else math.inf
        for recv in claimants(self._unmatched, self._deferred, waited_for, buffered):
            # A message that has come early is this receive's, though the core may not have said so yet.
            if recv.peer is not None and recv.peer in self._announcers and (recv.peer, 0) not in self._early:
                del self._unmatched[recv]
                recv.has_claimed = True
                self._claims.setdefault(recv.peer, deque()).append(recv)
                self._deferred.append(recv)

    def _launch_deferred(self, may_hold_back: bool = True) -> None:
        # A receive on the host may copy from the device, and a kernel that waits for it could hold those copies up.
        self._host_receives = {peer: last for peer, last in self._host_receives.items() if not last.done()}
        busy = {("recv", peer) for peer in self._host_receives if may_hold_back}
        deferred = [each for each in self._deferred if (each.direction, each.peer) not in busy]
        self._deferred = [each for each in self._deferred if (each.direction, each.peer) in busy]
        incomplete = {self.batch, *(recv.batch for recv in [*self._unmatched, *self._deferred])}
        for transfers in kernels_of(deferred, incomplete, self._streams.has_one_queue):
            self._launch(transfers)

    def _launch(self, transfers: list[Transfer]) -> None:
        parts = []
        for transfer in transfers:
            assert transfer.on_gpu is not None and transfer.peer is not None
            transfer.on_gpu.peer = transfer.peer
            parts.append(transfer.on_gpu)
        try:
            requests = self._streams.launch(parts)
        except RuntimeError as cause:
            for transfer in transfers:
                self._fail(transfer, cause if isinstance(cause, Error) else Error(str(cause)))
            return
        for transfer, request in zip(transfers, requests, strict=True):
            transfer.request, self._launched[transfer] = request, time.monotonic()

    # The watcher.

    def _is_busy(self) -> bool:
        return bool(self._unmatched or self._deferred or self._launched)

    def _watch(self) -> None:
        """Sees to it that transfers are launched and timed while nobody waits. The caller holds the lock."""
        self._last_posted = time.monotonic()
        if self._is_busy() and self._watcher is None:
            self._watcher = threading.Thread(target=self._serve, name="oxccl-transfers", daemon=True)
            self._watcher.start()

    def _serve(self) -> None:
        is_eager = True
        while True:
            time.sleep(_WATCHER_PAUSES[not is_eager])
            self._check_launched()
            with self._lock:
                is_recent = time.monotonic() - self._last_posted < _WATCHER_STAYS
                if not is_recent:
                    self._check_matches()
                self._advance()
                is_eager = is_recent or bool(self._deferred)
                if not (self._is_busy() or is_recent):
                    self._watcher = None
                    return

    def _check_launched(self) -> None:
        """Forgets the transfers that have finished, and logs those that fail, since nobody may ask."""
        for transfer, start in self._launched.copy().items():
            try:
                # A sender stays for its clearance, which could not be sent to a rank that has left.
                if not self._wait(transfer, 0) or transfer.clearance is not None:
                    if self.timeout is not None and time.monotonic() - start > self.timeout:
                        self._give_up(transfer)
                    continue
            except Error as error:
                logging.getLogger(NAME).error("%s", error)
                with self._lock:
                    self._fail(transfer, error)
            with self._lock:
                self._launched.pop(transfer, None)


def _type_for(tag: int) -> torch.dtype:
    """The core compares types. So a receive that has claimed a message with a tag fails before its stream goes on."""
    return torch.int8 if tag else torch.uint8


def _pop(queues: dict[_Key, deque[_Item]], key: _Key) -> _Item:
    item = queues[key].popleft()
    if not queues[key]:
        del queues[key]
    return item
