"""Sends and receives with tags and from any rank, on the core's, which pair strictly in order.

A message is a header and then its bytes. While a receive could match a peer, the mailbox listens for that
peer's next header, and then takes the bytes straight into the tensor, or keeps them if no receive wants
them yet. A listener cannot be withdrawn, and may never hear anything. So the mailbox has a communicator
of its own, with no timeout, and times each wait itself. If a rank has a GPU, the bytes have another one, so
that no header waits for a kernel.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import threading
import time
from array import array
from collections import deque
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from _oxccl_autoload import NAME

from .._communicator import Communicator
from .._errors import (
    Error,
    InvalidArgumentError,
    InvalidUsageError,
    MismatchError,
    RankLostError,
    TimeoutError,
)
from .._native import Request
from ._staging import Staging, as_bytes
from ._streams import StreamWork
from ._transfer_streams import Direction, TransferStreams
from ._transfers import Transfer, buffered_bytes, claimants, kernels_of
from ._work import Work

# In place of a length. A goodbye ends a listener whose peer has left.
_GOODBYE, _CLEAR_TO_SEND = -1, -2

# In seconds: a new wait looks at the listeners often, and an old one leaves them to the watcher.
_EAGER_FOR, _EAGER_PAUSE, _LAZY_PAUSE = 0.002, 0.00005, 0.05
_WATCHER_PAUSES = (0.001, 0.01)
_WATCHER_STAYS = 0.1

_Item = TypeVar("_Item")

deferring: set[Mailbox] = set()
"""The mailboxes that have had a CUDA tensor since their last launch."""


def launch_deferred() -> None:
    """To be called before a stream is given a kernel that waits for a peer."""
    for mailbox in deferring.copy():
        mailbox.launch()


class Mailbox:
    def __init__(self, headers: Communicator, data: Communicator, timeout: float | None) -> None:
        """The communicators may be the same."""
        self.timeout = timeout
        self._comm, self._data = headers, data
        headers.timeout = data.timeout = None
        self._streams = TransferStreams(data._handle)
        self._buffered = buffered_bytes(data)
        self._lock = threading.Lock()
        self._unmatched: list[Transfer] = []
        self._early: list[Transfer] = []
        self._listeners: dict[int, tuple[Request, array[int]]] = {}
        self._gone: set[int] = set()
        # For each peer that has any.
        self._unopened: dict[int, deque[array[int]]] = {}
        self._claims: dict[int, deque[Transfer]] = {}
        self._uncleared: dict[int, deque[Transfer]] = {}
        # In the order in which their bytes travel.
        self._deferred: list[Transfer] = []
        self._is_launch_due = False
        # The last from each peer that has gone into the host's memory.
        self._host_receives: dict[int | None, Request] = {}
        self._open_batch: object = None
        # With the time of its launch. No host need wait for one, so the watcher times it.
        self._launched: dict[Transfer, float] = {}
        self._failure: Error | None = None
        self._watcher: threading.Thread | None = None
        self._last_posted = 0.0

    def send(self, tensor: Tensor, peer: int, tag: int, has_more: bool = False) -> Work:
        """With `has_more`, the next transfer is of the same batch."""
        self._check_peer("send", peer)
        send = self._new_transfer("send", peer, tag, Staging().read(tensor))
        with self._lock:
            if send.on_gpu is None:
                send.header = self._send_header(peer, tag, len(send.data))
                self._start_on_host(send)
            else:
                self._defer_send(send, peer)
            self._end_post(send, has_more)
        waits = [partial(self._wait, send)]
        return (
            Work([tensor], waits)
            if send.on_gpu is None
            else StreamWork(partial(self._join, send), [tensor], waits)
        )

    def recv(self, tensor: Tensor, peer: int | None, tag: int, has_more: bool = False) -> Work:
        if peer is not None:
            self._check_peer("recv", peer)
        staging = Staging()
        recv = self._new_transfer("recv", peer, tag, staging.write(tensor))
        recv.staging, recv.is_in_order = staging, peer is not None and tag == 0
        with self._lock:
            if early := next((early for early in self._early if recv.accepts(early.peer, early.tag)), None):
                self._early.remove(early)
                self._take_early(recv, early)
            else:
                self._unmatched.append(recv)
            self._end_post(recv, has_more)
        waits, source = [partial(self._wait, recv)], lambda: recv.peer or 0
        if recv.on_gpu is not None and not staging.copies_back:
            return StreamWork(partial(self._join, recv), [tensor], waits, source=source)
        if not tensor.is_cuda:
            return Work([tensor], waits, staging.finish, source=source)
        finish = partial(_finish_in, torch.cuda.current_stream(tensor.device), staging)
        return Work([tensor], waits, finish, source=source)

    def is_in_batch(self) -> bool:
        return self._open_batch is not None

    def end_batch(self) -> None:
        with self._lock:
            self._open_batch = None
            self._advance()

    def launch(self, waited_for: Transfer | None = None) -> None:
        with self._lock:
            self._open_batch = None
            self._advance(waited_for, must_launch=True)
            self._watch()

    def check(self) -> None:
        """Raises the failure of a transfer that a stream may have waited for."""
        if self._failure is not None:
            raise self._failure
        if self._launched:
            self._data._handle.check_calls()

    def is_idle(self) -> bool:
        """Whether every transfer of a CUDA tensor has finished, except receives that have no message."""
        with self._lock:
            self._launch_deferred()
        self._check_launched()
        return not (self._deferred or self._launched)

    def require_abort(self) -> None:
        self._data._handle.require_abort()

    def abort(self) -> None:
        self._comm.abort()
        self._data.abort()

    def close(self) -> None:
        with self._lock:
            self._fail_waiting(InvalidUsageError("the process group was destroyed during a transfer"))
            self._listeners.clear()
            self._host_receives.clear()
            self._launched.clear()
            self._streams.close()
            watcher, self._last_posted = self._watcher, 0
            # Between hosts, each goodbye would take a connection, and fail if its peer had left. There the
            # core ends the listeners, which leaves the goodbye that their headers start with.
            for peer in self._others() if self._comm.is_on_one_host else []:
                with contextlib.suppress(Error):
                    self._send_header(peer, 0, _GOODBYE)
        # First, since the watcher may be inside the driver behind a stream that only this lets go on.
        self._data.close()
        if watcher is not None and watcher is not threading.current_thread():
            watcher.join()
        self._comm.close()

    def _check_peer(self, name: str, peer: int) -> None:
        if not 0 <= peer < self._comm.size:
            raise InvalidArgumentError(f"{name}: peer {peer} is not among the {self._comm.size} ranks")

    def _others(self) -> list[int]:
        return [peer for peer in range(self._comm.size) if peer != self._comm.rank]

    def _new_transfer(self, direction: Direction, peer: int | None, tag: int, plain: Tensor) -> Transfer:
        data = as_bytes(plain).view(_type_for(tag)) if tag else as_bytes(plain)
        on_gpu = self._streams.prepare(direction, data)
        if on_gpu is not None:
            # The host has not waited for earlier transfers, so this is where it hears of their failure.
            self.check()
            self._comm._handle.check_calls()
            self._data._handle.check_calls()
        return Transfer(direction, peer, tag, data, on_gpu=on_gpu)

    # Waits. They take the lock.

    def _join(self, transfer: Transfer) -> None:
        assert transfer.on_gpu is not None
        self.launch(transfer)
        launch_deferred()
        # Only a receive that must see its header, or follow one on the host, has not been launched by now.
        self._wait(transfer, math.inf, until_launched=True)
        self._streams.join(transfer.on_gpu)
        self._wait(transfer, 0)

    def _wait(self, transfer: Transfer, seconds: float, until_launched: bool = False) -> bool:
        if seconds > 0 and transfer.request is None and transfer.direction == "send":
            self.launch(transfer)
        start = time.monotonic()
        while True:
            with self._lock:
                self._advance()
                if transfer.error is not None:
                    raise transfer.error
                bytes_, listener = transfer.request, self._listeners.get(transfer.peer)  # type: ignore[arg-type]
                if bytes_ is not None and until_launched:
                    return True
                is_unchecked = transfer.awaits_header and transfer.direction == "recv"
                header, needs_header = transfer.header, bytes_ is None or is_unchecked
                others_listen = len(self._listeners) > needs_header
            waited = time.monotonic() - start
            pause = _EAGER_PAUSE if others_listen and waited < _EAGER_FOR else _LAZY_PAUSE
            pause = max(min(pause, seconds - waited), 0)
            if bytes_ is not None and needs_header:
                # It raises their failure.
                bytes_.wait(0)
            if bytes_ is not None and not needs_header:
                if (header is None or header.wait(pause)) and bytes_.wait(pause):
                    return True
            elif listener is not None:
                with contextlib.suppress(Error):
                    listener[0].wait(pause)
            else:
                time.sleep(min(pause, waited / 10, _WATCHER_PAUSES[1]))
            if self.timeout is not None and waited > self.timeout:
                self._give_up(transfer)
            elif waited >= seconds:
                return False

    def _give_up(self, transfer: Transfer) -> None:
        """Only the end of the communicator takes a tensor back from the engine."""
        peer = "any rank" if transfer.peer is None else f"rank {transfer.peer}"
        verb = "send to" if transfer.direction == "send" else "recv from"
        error = TimeoutError(
            f"rank {self._comm.rank} timed out after {self.timeout:g} s in {verb} {peer} with tag {transfer.tag}"
        )
        with self._lock:
            self._unmatched = [recv for recv in self._unmatched if recv is not transfer]
            self._fail(transfer, error)
        if transfer.request is not None:
            with contextlib.suppress(Error):
                transfer.request.wait()

    # Matching. The caller holds the lock.

    def _end_post(self, transfer: Transfer, has_more: bool) -> None:
        if has_more and self._open_batch is None:
            self._open_batch = object()
        transfer.batch = self._open_batch
        if not has_more:
            self._open_batch = None
        if transfer.on_gpu is not None:
            deferring.add(self)
        self._advance()
        self._watch()

    def _advance(self, waited_for: Transfer | None = None, must_launch: bool = False) -> None:
        """Matches every header that has come, and launches what is due."""
        try:
            while self._unmatched or self._claims or self._uncleared:
                wanted = next((peer for peer in self._unopened if self._wants_message(peer)), None)
                if wanted is not None:
                    self._open(wanted, *_pop(self._unopened, wanted))
                    continue
                self._listen()
                heard = [peer for peer, (request, _) in self._listeners.items() if request.wait(0)]
                if not heard:
                    break
                for peer in heard:
                    self._hear(peer, self._listeners.pop(peer)[1])
        except Error as error:
            self._fail_waiting(error)
            if self._launched:
                self._fail(next(iter(self._launched)), error)
        if must_launch or (self._is_launch_due and self._open_batch is None):
            self._claim_messages(waited_for, must_launch)
            self._launch_deferred()
            self._is_launch_due = bool(self._deferred)
            if not self._deferred and (must_launch or not self._unmatched):
                deferring.discard(self)

    def _wants_message(self, peer: int) -> bool:
        return peer in self._claims or any(recv.peer in (peer, None) for recv in self._unmatched)

    def _listen(self) -> None:
        for peer in self._uncleared.keys() & self._gone:
            # The core decides whether such a send fails.
            for send in self._uncleared.pop(peer):
                self._clear(send)
        wanted = self._claims.keys() | self._uncleared.keys()
        for recv in list(self._unmatched):
            peers = set(self._others() if recv.peer is None else [recv.peer]) - self._gone
            if not peers:
                recv.error = _left(recv)
                self._unmatched.remove(recv)
            wanted |= peers
        for peer in wanted & self._gone:
            raise _left(self._claims[peer][0])
        for peer in wanted - self._listeners.keys():
            header = array("q", [0, _GOODBYE, 0])
            self._listeners[peer] = self._comm._handle.listen(header, peer), header

    def _send_header(self, peer: int, tag: int, length: int, wants_clearance: bool = False) -> Request:
        return self._comm.start.send(array("q", [tag, length, wants_clearance]), peer)

    def _hear(self, peer: int, header: array[int]) -> None:
        if header[1] == _GOODBYE:
            self._gone.add(peer)
        elif header[1] == _CLEAR_TO_SEND:
            self._clear(_pop(self._uncleared, peer))
        else:
            self._unopened.setdefault(peer, deque()).append(header)

    def _open(self, peer: int, tag: int, length: int, wants_clearance: int) -> None:
        clearance = self._send_header(peer, 0, _CLEAR_TO_SEND) if wants_clearance else None
        if peer in self._claims:
            self._check_claim(_pop(self._claims, peer), tag, length, clearance)
            return
        recv = next((recv for recv in self._unmatched if recv.accepts(peer, tag)), None)
        if recv is not None and len(recv.data) == length:
            recv.peer, recv.header = peer, clearance
            if recv.on_gpu is None:
                self._start_on_host(recv)
            else:
                self._deferred.append(recv)
                self._is_launch_due = True
        else:
            room = torch.empty(length, dtype=_type_for(tag), device="cpu")
            self._start_on_host(early := Transfer("recv", peer, tag, room, header=clearance))
            if recv is None:
                self._early.append(early)
                return
            self._take_early(recv, early)
        self._unmatched.remove(recv)

    def _take_early(self, recv: Transfer, early: Transfer) -> None:
        assert recv.staging is not None
        recv.peer, recv.request, recv.header = early.peer, early.request, early.header
        recv.staging.copies_back.insert(0, (recv.data, early.data))
        if len(recv.data) != len(early.data):
            recv.error = self._wrong_length(recv, len(early.data))

    def _check_claim(self, recv: Transfer, tag: int, length: int, clearance: Request | None) -> None:
        """The core finds these mismatches too, but cannot explain them."""
        recv.awaits_header, recv.header = False, clearance
        if tag != 0:
            error = MismatchError(
                f"ranks disagree: rank {recv.peer} sent tag {tag} first, but a CUDA tensor of "
                f"rank {self._comm.rank} took that message as tag 0: give each of them another tag"
            )
            self._fail(recv, error)
        elif length != len(recv.data):
            self._fail(recv, self._wrong_length(recv, length))

    def _wrong_length(self, recv: Transfer, length: int) -> MismatchError:
        return MismatchError(
            f"ranks disagree: rank {recv.peer} sent {length} bytes with tag {recv.tag}, "
            f"but rank {self._comm.rank} expects {len(recv.data)}"
        )

    def _start_on_host(self, transfer: Transfer) -> None:
        if any(map(transfer.shares_channel, self._deferred)):
            self._launch_deferred(may_hold_back=False)
            self._is_launch_due = True
        start = self._data.start.send if transfer.direction == "send" else self._data.start.recv
        assert transfer.peer is not None
        transfer.request = start(to_dlpack(transfer.data), transfer.peer)
        if transfer.direction == "recv" and self._data is not self._comm:
            self._host_receives[transfer.peer] = transfer.request

    def _fail(self, transfer: Transfer, error: Error) -> None:
        """Ends the sends and receives of every rank. A stream that waits for one stays stopped."""
        transfer.error = error
        if transfer.on_gpu is not None and self._failure is None:
            self._failure = error
        for comm in self._comm, self._data:
            comm._handle.fail(str(error))

    def _fail_waiting(self, error: Error) -> None:
        """Fails the transfers that wait for a header."""
        for transfer in itertools.chain(
            self._unmatched, self._deferred, *self._claims.values(), *self._uncleared.values()
        ):
            transfer.error = error
        if self._deferred:
            self._fail(self._deferred[0], error)
        for waiting in self._unmatched, self._deferred, self._claims, self._uncleared:
            waiting.clear()
        deferring.discard(self)

    # Launching. The caller holds the lock.

    def _defer_send(self, send: Transfer, peer: int) -> None:
        self._is_launch_due |= len(send.data) <= self._buffered and peer not in self._uncleared
        send.header = self._send_header(peer, send.tag, len(send.data), wants_clearance=True)
        send.awaits_header = True
        self._uncleared.setdefault(peer, deque()).append(send)
        self._deferred.append(send)

    def _clear(self, send: Transfer) -> None:
        send.awaits_header = False
        self._is_launch_due |= send.request is None

    def _claim_messages(self, waited_for: Transfer | None, must_launch: bool) -> None:
        # Kernels that are merely due end soon, and so the watcher can still launch a receive when its header comes.
        buffered = self._buffered if must_launch or self._streams.has_one_queue else math.inf
        for recv in claimants(self._unmatched, self._deferred, waited_for, buffered):
            assert recv.peer is not None
            recv.awaits_header = True
            self._claims.setdefault(recv.peer, deque()).append(recv)
            self._deferred.append(recv)
        self._unmatched = [recv for recv in self._unmatched if not recv.awaits_header]

    def _launch_deferred(self, may_hold_back: bool = True) -> None:
        # A receive on the host may copy from the device, and a kernel that waits for it could hold those copies up.
        self._host_receives = {peer: last for peer, last in self._host_receives.items() if not last.done()}
        busy = {("recv", peer) for peer in self._host_receives if may_hold_back}
        deferred = [each for each in self._deferred if (each.direction, each.peer) not in busy]
        self._deferred = [each for each in self._deferred if (each.direction, each.peer) in busy]
        incomplete = {self._open_batch, *(recv.batch for recv in self._unmatched + self._deferred)}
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
        """Sees to it that transfers are matched and timed while nobody waits. The caller holds the lock."""
        self._last_posted = time.monotonic()
        if self._is_busy() and self._watcher is None:
            self._watcher = threading.Thread(target=self._serve, name="oxccl-mailbox", daemon=True)
            self._watcher.start()

    def _serve(self) -> None:
        is_eager = True
        while True:
            time.sleep(_WATCHER_PAUSES[not is_eager])
            self._check_launched()
            with self._lock:
                self._advance()
                is_recent = time.monotonic() - self._last_posted < _WATCHER_STAYS
                is_eager = is_recent or bool(self._deferred)
                if not (self._is_busy() or is_recent):
                    self._watcher = None
                    return

    def _check_launched(self) -> None:
        """Forgets the transfers that have finished, and logs those that fail, since nobody may ask."""
        for transfer, start in self._launched.copy().items():
            try:
                # A sender stays for its clearance, which could not be sent to a rank that has left.
                if not self._wait(transfer, 0) or transfer.awaits_header:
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


def _pop(queues: dict[int, deque[_Item]], peer: int) -> _Item:
    item = queues[peer].popleft()
    if not queues[peer]:
        del queues[peer]
    return item


def _left(transfer: Transfer) -> RankLostError:
    who = "every other rank" if transfer.peer is None else f"rank {transfer.peer}"
    return RankLostError(f"{who} has left, but is needed for a {transfer.direction} with tag {transfer.tag}")


def _finish_in(stream: torch.cuda.Stream, staging: Staging) -> None:
    """Puts the results in place after the host has waited, and waits for that too."""
    with torch.cuda.stream(stream):
        staging.finish()
    stream.synchronize()
