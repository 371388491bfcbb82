"""Sends and receives of CPU tensors. The core matches them.

They have a communicator of their own with no timeout, because PyTorch times only the wait for a message.
"""

from __future__ import annotations

import contextlib
import math
from functools import partial

import torch.distributed as dist
from torch import Tensor

from .._communicator import Communicator
from .._errors import Error, TimeoutError
from .._native import Request, is_plain, start_message
from ._staging import Staging
from ._transfer_streams import Direction
from ._work import FINISHED, Finished, Work

USERS_TAGS = 1 << 63
"""The tags from here on are the backend's own."""


class Messages:
    batch: object = None
    """The batch of transfers on a GPU that has begun and not ended."""

    def __init__(self, comm: Communicator, timeout: float | None) -> None:
        self.timeout = timeout
        self._comm, self._handle = comm, comm._handle
        comm.timeout = None

    def send(self, tensor: Tensor, peer: int, tag: int, has_more: bool = False) -> dist.Work:
        """With `has_more`, the next transfer is of the same batch."""
        request = start_message(self._handle, True, tensor, peer, tag % USERS_TAGS)
        if request.succeeded():
            return FINISHED
        return Work([tensor], [partial(self._wait_for, request, "send", peer, tag)])

    def recv(self, tensor: Tensor, peer: int | None, tag: int, has_more: bool = False) -> dist.Work:
        # A shorter message leaves the rest of the tensor as it was.
        staging = None if is_plain(tensor) else Staging()
        plain = staging.update([tensor]) if staging else tensor
        # Made first, while the message may still be on its way.
        finished = Finished([tensor])
        request = start_message(self._handle, False, plain, peer, tag % USERS_TAGS)
        if not staging and (received := request.received()):
            finished.source = received.source
            return finished
        waits = [partial(self._wait_for, request, "recv", peer, tag)]
        return Work([tensor], waits, staging.finish if staging else None, source=partial(_source_of, request))

    def end_batch(self) -> None:
        """Transfers on the CPU start at once."""

    def check(self) -> None:
        """Raises the failure of a transfer that a stream may have waited for."""

    def is_idle(self) -> bool:
        """Whether every transfer of a CUDA tensor has finished, except receives that have no message."""
        return True

    def require_abort(self) -> None:
        self._handle.require_abort()

    def abort(self) -> None:
        self._comm.abort()

    def close(self) -> None:
        self._comm.close()

    def _wait_for(
        self, request: Request, direction: Direction, peer: int | None, tag: int, seconds: float
    ) -> bool:
        timeout = self.timeout
        if timeout is None or seconds != math.inf:
            return request.wait(seconds)
        if request.wait(timeout):
            return True
        error = self._timed_out(direction, peer, tag)
        # Once a message is under way, only the end of the communicator takes its tensor back from the engine.
        if not request.cancel():
            if request.done():
                return request.wait()
            self._handle.fail(str(error))
            with contextlib.suppress(Error):
                request.wait()
        raise error

    def _timed_out(self, direction: Direction, peer: int | None, tag: int) -> TimeoutError:
        verb = "send to" if direction == "send" else "recv from"
        whom = "any rank" if peer is None else f"rank {peer}"
        return TimeoutError(
            f"rank {self._comm.rank} timed out after {self.timeout:g} s in {verb} {whom} with tag {tag}"
        )


def _source_of(request: Request) -> int:
    received = request.received()
    assert received is not None
    return received.source
