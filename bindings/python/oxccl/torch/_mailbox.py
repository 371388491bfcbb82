"""Sends and receives with tags and from any rank, on the core's, which pair strictly in order.

A message is a header and then its bytes. While a receive could match a peer, the mailbox listens for that
peer's next header, and then takes the bytes straight into the tensor, or keeps them if no receive wants
them yet. A listener cannot be withdrawn, and may never hear anything. So the mailbox has a communicator
of its own, with no timeout, and times each wait itself.

A receive into a CUDA tensor cannot be started when its header comes: by then the application may be inside the
driver, waiting for a send and keeping other threads out. So one with tag 0 takes its peer's next message, as in
NCCL, and checks the header afterwards. Any other goes through the host.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from array import array
from dataclasses import dataclass
from functools import partial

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
from ._streams import Errand, StreamWork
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
    header: array[int] | None = None
    """Of a receive that has not waited for it."""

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
        # With the time of its start. No host need wait for one, so the watcher times it.
        self._on_gpus: dict[_Transfer, float] = {}
        self._watcher: threading.Thread | None = None
        self._last_posted = 0.0

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        self._check_peer("send", peer)
        errand = self._errand_for(tensor)
        send = _Transfer("send to", peer, tag, as_bytes(Staging().read(tensor)))
        with self._lock:
            self._comm.start.send(array("q", [tag, len(send.data)]), peer)
            if errand is not None:
                self._start_on_gpu("send", send, errand)
                return StreamWork(errand.join, [tensor], [partial(self._wait, send)])
            send.request = self._comm.start.send(to_dlpack(send.data), peer)
        return Work([tensor], [partial(self._wait, send)])

    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> Work:
        if peer is not None:
            self._check_peer("recv", peer)
        errand, staging = self._errand_for(tensor), Staging()
        recv = _Transfer("recv from", peer, tag, as_bytes(staging.write(tensor)), staging)
        with self._lock:
            early = next((early for early in self._early if recv.accepts(early.peer, early.tag)), None)
            if errand is not None and early is None and self._take_next_header(recv):
                self._start_on_gpu("recv", recv, errand)
            else:
                self._match(recv, early)
        waits, source = [partial(self._wait, recv)], lambda: recv.peer or 0
        if errand is not None and not staging.copies_back:
            return StreamWork(errand.join, [tensor], waits, source=source)
        finish = staging.finish if errand is None else partial(errand.finish, staging)
        return Work([tensor], waits, finish, source=source)

    def flush(self) -> None:
        """Waits for the transfers of CUDA tensors."""
        for transfer in self._on_gpus.copy():
            with contextlib.suppress(Error):
                self._wait(transfer, math.inf)

    def abort(self) -> None:
        self._comm.abort()

    def close(self) -> None:
        with self._lock:
            self._fail_unmatched(InvalidUsageError("the process group was destroyed during a receive"))
            self._listeners.clear()
            self._on_gpus.clear()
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

    def _errand_for(self, tensor: Tensor) -> Errand | None:
        if not tensor.is_cuda:
            return None
        # The host has not waited for earlier transfers, so this is where it hears of their failure.
        self._comm.check()
        return Errand(tensor.device)

    def _start_on_gpu(self, name: str, transfer: _Transfer, errand: Errand) -> None:
        """The caller holds the lock."""
        call = name, to_dlpack(transfer.data), None, None, transfer.peer
        transfer.request = errand.run(self._comm._handle, call)
        self._on_gpus[transfer] = time.monotonic()
        self._watch()

    def _take_next_header(self, recv: _Transfer) -> bool:
        """Gives `recv` its peer's next message, unless another may want that. The caller holds the lock."""
        peer = recv.peer
        if peer is None or recv.tag != 0 or peer in self._gone or peer in self._listeners:
            return False
        recv.header = array("q", [0, 0])
        self._comm.start.recv(recv.header, peer)
        return True

    def _check_header(self, transfer: _Transfer) -> None:
        """After the bytes have come. The core has checked their length."""
        if transfer.header is not None and (tag := transfer.header[0]) != 0:
            self._comm.abort()
            raise MismatchError(
                f"ranks disagree: rank {transfer.peer} sent tag {tag} first, but a CUDA tensor of "
                f"rank {self._comm.rank} took that message as tag 0: give each of them another tag"
            )

    def _match(self, recv: _Transfer, early: _Transfer | None) -> None:
        """The caller holds the lock."""
        assert recv.staging is not None
        if recv.data.is_cuda:
            on_gpu, recv.data = recv.data, torch.empty_like(recv.data, device="cpu")
            recv.staging.copies_back.insert(0, (on_gpu, recv.data))
        if early is not None:
            self._early.remove(early)
            self._claim(recv, early)
        else:
            self._unmatched.append(recv)
            self._advance()
            self._watch()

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
                    self._check_header(transfer)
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
        """Sees to it that transfers are matched and timed while nobody waits. The caller holds the lock."""
        self._last_posted = time.monotonic()
        if (self._unmatched or self._on_gpus) and self._watcher is None:
            self._watcher = threading.Thread(target=self._serve, name="oxccl-mailbox", daemon=True)
            self._watcher.start()

    def _serve(self) -> None:
        is_recent = True
        while True:
            time.sleep(_WATCHER_PAUSES[not is_recent])
            self._check_gpus()
            with self._lock:
                self._advance()
                is_recent = time.monotonic() - self._last_posted < _WATCHER_STAYS
                if not (self._unmatched or self._on_gpus or is_recent):
                    self._watcher = None
                    return

    def _check_gpus(self) -> None:
        """Forgets the transfers that have finished, and logs those that fail, since nobody may ask."""
        for transfer, start in self._on_gpus.copy().items():
            assert transfer.request is not None
            try:
                if not transfer.request.wait(0):
                    if self.timeout is not None and time.monotonic() - start > self.timeout:
                        self._give_up(transfer)
                    continue
                self._check_header(transfer)
            except Error as error:
                logging.getLogger(NAME).error("%s", transfer.error or error)
            with self._lock:
                self._on_gpus.pop(transfer, None)
