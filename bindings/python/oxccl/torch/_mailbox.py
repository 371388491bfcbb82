"""Sends and receives with tags and from any rank, on the core's, which pair strictly in order.

A message is a header and then its bytes. While a receive could match a peer, the mailbox listens for that
peer's next header, and then takes the bytes straight into the tensor, or keeps them if no receive wants
them yet. A listener cannot be withdrawn, and may never hear anything. So the mailbox has a communicator
of its own, with no timeout, and times each wait itself.
"""

from __future__ import annotations

import contextlib
import threading
import time
from array import array
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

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
from ._work import Work

_GOODBYE = -1
"""In place of a length. It ends a listener, which would otherwise fail when its peer has left."""

# In seconds: a new wait looks at the listeners often, and an old one leaves them to the watcher.
_EAGER_FOR, _EAGER_PAUSE, _LAZY_PAUSE = 0.002, 0.00005, 0.05
_WATCHER_PAUSES = (0.001, 0.01)
_WATCHER_STAYS = 0.1


@dataclass(eq=False)
class _Transfer:
    """A send, a receive, or a message that came before its receive."""

    verb: str
    peer: int | None
    tag: int
    data: Tensor
    staging: Staging | None = None
    request: Request | None = None
    """For the bytes. A receive has none until it is matched."""
    error: Error | None = None

    def accepts(self, peer: int | None, tag: int) -> bool:
        return self.peer in (peer, None) and self.tag == tag


class Mailbox:
    def __init__(self, comm: Communicator, timeout: float | None) -> None:
        self.timeout = timeout
        self._comm = comm
        comm.timeout = None
        self._lock = threading.Lock()
        self._unmatched: list[_Transfer] = []
        self._early: list[_Transfer] = []
        self._listeners: dict[int, tuple[Request, array[int]]] = {}
        self._gone: set[int] = set()
        self._watcher: threading.Thread | None = None
        self._last_posted = 0.0

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        self._check_peer("send", peer)
        send = _Transfer("send to", peer, tag, as_bytes(Staging().read(tensor)))
        with self._lock:
            self._comm.start.send(array("q", [tag, len(send.data)]), peer)
            send.request = self._comm.start.send(to_dlpack(send.data), peer)
        return Work([tensor], [partial(self._wait, send)])

    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> Work:
        if peer is not None:
            self._check_peer("recv", peer)
        staging = Staging()
        recv = _Transfer("recv from", peer, tag, as_bytes(staging.write(tensor)), staging)
        with self._lock:
            if early := next((early for early in self._early if recv.accepts(early.peer, early.tag)), None):
                self._early.remove(early)
                self._claim(recv, early)
            else:
                self._unmatched.append(recv)
                self._advance()
                self._watch()
        return Work([tensor], [partial(self._wait, recv)], staging.finish, source=lambda: recv.peer or 0)

    def abort(self) -> None:
        self._comm.abort()

    def close(self) -> None:
        with self._lock:
            self._fail_unmatched(InvalidUsageError("the process group was destroyed during a receive"))
            self._listeners.clear()
            watcher, self._last_posted = self._watcher, 0
            # Between hosts, a send to a peer that has left would fail the others' transfers.
            for peer in self._others() if self._comm.is_on_one_host else []:
                with contextlib.suppress(Error):
                    self._comm.start.send(array("q", [0, _GOODBYE]), peer)
        if watcher is not None and watcher is not threading.current_thread():
            watcher.join()
        self._comm.close()

    def _check_peer(self, name: str, peer: int) -> None:
        if not 0 <= peer < self._comm.size:
            raise InvalidArgumentError(f"{name}: peer {peer} is not among the {self._comm.size} ranks")

    def _others(self) -> list[int]:
        return [peer for peer in range(self._comm.size) if peer != self._comm.rank]

    def _wait(self, transfer: _Transfer, seconds: float) -> bool:
        start = time.monotonic()
        while True:
            with self._lock:
                self._advance()
                if transfer.error is not None:
                    raise transfer.error
                bytes_, listener = transfer.request, self._listeners.get(transfer.peer)  # type: ignore[arg-type]
                others_listen = len(self._listeners) > (bytes_ is None)
            waited = time.monotonic() - start
            pause = _EAGER_PAUSE if others_listen and waited < _EAGER_FOR else _LAZY_PAUSE
            pause = max(min(pause, seconds - waited), 0)
            if bytes_ is not None:
                if bytes_.wait(pause):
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

    def _give_up(self, transfer: _Transfer) -> None:
        """Only an abort takes a tensor back from the engine."""
        peer = "any rank" if transfer.peer is None else f"rank {transfer.peer}"
        with self._lock:
            self._comm.abort()
            self._unmatched = [recv for recv in self._unmatched if recv is not transfer]
            transfer.error = TimeoutError(
                f"rank {self._comm.rank} timed out after {self.timeout:g} s "
                f"in {transfer.verb} {peer} with tag {transfer.tag}"
            )
        if transfer.request is not None:
            with contextlib.suppress(Error):
                transfer.request.wait()

    def _advance(self) -> None:
        """Matches every header that has come. The caller holds the lock."""
        try:
            while self._unmatched:
                self._listen()
                heard = [peer for peer, (request, _) in self._listeners.items() if request.wait(0)]
                if not heard:
                    return
                for peer in heard:
                    self._open(peer, *self._listeners.pop(peer)[1])
        except Error as error:
            self._fail_unmatched(error)

    def _listen(self) -> None:
        for recv in list(self._unmatched):
            peers = set(self._others() if recv.peer is None else [recv.peer]) - self._gone
            if not peers:
                who = "every other rank" if recv.peer is None else f"rank {recv.peer}"
                recv.error = RankLostError(f"{who} has left, but is needed for a recv with tag {recv.tag}")
                self._unmatched.remove(recv)
            for peer in peers - self._listeners.keys():
                header = array("q", [0, 0])
                self._listeners[peer] = self._comm.start.recv(header, peer), header

    def _open(self, peer: int, tag: int, length: int) -> None:
        if length == _GOODBYE:
            self._gone.add(peer)
            return
        recv = next((recv for recv in self._unmatched if recv.accepts(peer, tag)), None)
        if recv is not None and len(recv.data) == length:
            recv.peer, recv.request = peer, self._comm.start.recv(to_dlpack(recv.data), peer)
        else:
            early = _Transfer("recv from", peer, tag, torch.empty(length, dtype=torch.uint8, device="cpu"))
            early.request = self._comm.start.recv(to_dlpack(early.data), peer)
            if recv is None:
                self._early.append(early)
                return
            self._claim(recv, early)
        self._unmatched.remove(recv)

    def _claim(self, recv: _Transfer, early: _Transfer) -> None:
        assert recv.staging is not None
        recv.peer, recv.request = early.peer, early.request
        recv.staging.copies_back.insert(0, (recv.data, early.data))
        if len(recv.data) != len(early.data):
            recv.error = MismatchError(
                f"ranks disagree: rank {early.peer} sent {len(early.data)} bytes with tag {early.tag}, "
                f"but rank {self._comm.rank} expects {len(recv.data)}"
            )

    def _fail_unmatched(self, error: Error) -> None:
        for recv in self._unmatched:
            recv.error = error
        self._unmatched.clear()

    def _watch(self) -> None:
        """Sees to it that receives are matched while nobody waits. The caller holds the lock."""
        self._last_posted = time.monotonic()
        if self._unmatched and self._watcher is None:
            self._watcher = threading.Thread(target=self._serve, name="oxccl-mailbox", daemon=True)
            self._watcher.start()

    def _serve(self) -> None:
        is_recent = True
        while True:
            time.sleep(_WATCHER_PAUSES[not is_recent])
            with self._lock:
                self._advance()
                is_recent = time.monotonic() - self._last_posted < _WATCHER_STAYS
                if not (self._unmatched or is_recent):
                    self._watcher = None
                    return
