"""Collectives on CUDA tensors, which streams wait for and the host does not."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from ._compiler import never_compiled
from ._staging import Staging
from ._work import Wait, Work, seconds_of

# In seconds.
_SPIN, _LONGEST_PAUSE = 0.001, 0.01


def current_handle(device: int) -> int:
    """The current `CUstream`. `torch.cuda.current_stream` would take longer than the launch."""
    return torch._C._cuda_getCurrentRawStream(device)


def new_side_stream(device: torch.device) -> torch.cuda.Stream:
    # PyTorch hands out each priority's streams in turn, and applications mostly take the usual one.
    return torch.cuda.Stream(device, priority=-1)


def poll_until(is_done: Callable[[], bool], check: Callable[[], None], seconds: float = math.inf) -> bool:
    """A `Wait` for a GPU. It polls, since a failed call stops its stream and CUDA's own waits would not end."""
    start = time.monotonic()
    while True:
        # In this order, because an abort lets the stream go on.
        has_ended = is_done()
        check()
        waited = time.monotonic() - start
        if has_ended or waited >= seconds:
            return has_ended
        if waited > _SPIN:
            time.sleep(min(waited / 50, _LONGEST_PAUSE))


@never_compiled
class SideCall:
    """A collective in a side stream, after the work that the current stream has now."""

    def __init__(self, side: torch.cuda.Stream, device: torch.device, is_captured: bool) -> None:
        self._tensors: list[Tensor] = []
        self.side, self.device, self.is_captured = side, device, is_captured
        self._origin = torch.cuda.current_stream(device)
        side.wait_stream(self._origin)

    def finish(self, tensors: list[Tensor], staging: Staging | None) -> None:
        """To be called after the launch, with the tensors that the kernels use."""
        self._tensors = tensors
        if staging and staging.copies_back:
            self._tensors += [tensor for tensor, _ in staging.copies_back]
            with torch.cuda.stream(self.side):
                staging.finish()
        self.end = self.side.record_event()

    def join(self) -> None:
        current = torch.cuda.current_stream(self.device)
        current.wait_event(self.end)
        if current == self._origin:
            # From here on, that stream's own order keeps the allocator from reusing them too early.
            self._tensors = []

    def __del__(self) -> None:
        for tensor in self._tensors:
            tensor.record_stream(self.side)


@never_compiled
class StreamWork(Work):
    """Its `wait` orders the current stream, and blocks the host only if it is given a timeout."""

    def __init__(self, join: Callable[[], bool], *args: Any, **kwargs: Any) -> None:
        """`join` makes the current stream wait, and raises a failure that is known already.

        If it gives False, the host waits.
        """
        super().__init__(*args, **kwargs)
        self._join = join

    def wait(self, timeout: timedelta | None = None) -> bool:
        if seconds_of(timeout) is not None or self._error is not None:
            super().wait(timeout)
        try:
            is_ordered = self._join()
        except Exception as error:
            self.on_error(error)
            raise
        return is_ordered or super().wait()


@never_compiled
class CollectiveWork(StreamWork):
    """Its future is complete at once, and orders the stream of whoever uses the results."""

    def __init__(
        self, call: SideCall, check: Callable[[], None], results: list[Tensor], waits: Sequence[Wait]
    ) -> None:
        def join() -> bool:
            call.join()
            check()
            return True

        def wait_for_end(seconds: float) -> bool:
            return poll_until(call.end.query, check, seconds)

        # A captured call has not started, and to query its event would end the capture.
        super().__init__(join, results, [] if call.is_captured else [*waits, wait_for_end])
        self._call = call

    def get_future(self) -> Future[list[Tensor]]:
        if self.exception() is not None:
            return super().get_future()
        future: Future[list[Tensor]] = Future(devices=[self._call.device])
        # The future records an event in the stream that is current when it gets its value.
        with torch.cuda.stream(self._call.side):
            future.set_result(self._results)
        return future
