"""Calls on CUDA tensors, which streams wait for and the host does not."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from .._errors import InvalidUsageError
from .._native import Rank, Request
from ._compiler import never_compiled
from ._options import seconds_of
from ._staging import Staging
from ._work import Wait, Work


def new_side_stream(device: torch.device) -> torch.cuda.Stream:
    # PyTorch hands out each priority's streams in turn, and applications mostly take the usual one.
    return torch.cuda.Stream(device, priority=-1)


def run_in_current_stream(
    handle: Rank, calls: Iterable[Sequence[Any]], staging: Staging, device: torch.device
) -> list[Request]:
    """Like a kernel, it needs no hold on its tensors: the allocator reuses them only later in the stream."""
    stream = torch.cuda.current_stream(device).cuda_stream
    requests = [handle.start(*call, in_stream=stream) for call in calls]
    staging.finish()
    for request in requests:
        request._release_device_arrays()
    return requests


class Departure:
    """The stream that is current when asynchronous calls are made, and their requests."""

    def __init__(self, device: torch.device) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise InvalidUsageError("oxccl's calls cannot be captured into a CUDA graph")
        self.device, self.origin = device, torch.cuda.current_stream(device)
        self.requests: list[Request] = []

    def _note_join(self, stream: torch.cuda.Stream) -> None:
        """From here on, the origin's own order keeps the allocator from reusing the tensors too early."""
        for request in self.requests if stream == self.origin else []:
            request._release_device_arrays()


class Detour(Departure):
    """A collective in a side stream."""

    def run(
        self, side: torch.cuda.Stream, handle: Rank, calls: Iterable[Sequence[Any]], staging: Staging
    ) -> None:
        side.wait_stream(self.origin)
        self.requests = [handle.start(*call, in_stream=side.cuda_stream) for call in calls]
        if staging.copies_back:
            # The requests keep tensors only until the calls have finished, and these copies come later.
            for tensor, staged in staging.copies_back:
                tensor.record_stream(side)
                staged.record_stream(side)
            with torch.cuda.stream(side):
                staging.finish()
        self.side, self._end = side, side.record_event()

    def join(self) -> None:
        current = torch.cuda.current_stream(self.device)
        current.wait_event(self._end)
        self._note_join(current)

    def wait(self, seconds: float) -> bool:
        """A `Wait` for the little that follows the requests in the side stream."""
        if seconds > 0:
            self._end.synchronize()
        return bool(self._end.query())


class Errand(Departure):
    """A send or a receive, which stops no stream until it is waited for.

    Streams share the GPU's queues. So in a side stream, a send could keep a receive from starting, and two
    ranks that swap would wait for each other.
    """

    def run(self, handle: Rank, call: Sequence[Any]) -> Request:
        self.requests = [handle.start(*call, after_stream=self.origin.cuda_stream)]
        return self.requests[0]

    def join(self) -> None:
        current = torch.cuda.current_stream(self.device)
        self.requests[0]._hold(current.cuda_stream)
        self._note_join(current)

    def finish(self, staging: Staging) -> None:
        """Puts the results in place after the host has waited, and waits for that too."""
        with torch.cuda.stream(self.origin):
            staging.finish()
        self.origin.synchronize()


@never_compiled
class StreamWork(Work):
    """Its `wait` orders the current stream, and blocks the host only if it is given a timeout."""

    def __init__(self, join: Callable[[], object], *args: Any, **kwargs: Any) -> None:
        """`join` makes the current stream wait."""
        super().__init__(*args, **kwargs)
        self._join = join

    def wait(self, timeout: timedelta | None = None) -> bool:
        if seconds_of(timeout) is not None:
            return super().wait(timeout)
        self._join()
        # It raises a failure that is known already.
        self.poll(0)
        return True


@never_compiled
class CollectiveWork(StreamWork):
    """Its future is complete at once, and orders the stream of whoever uses the results."""

    def __init__(self, detour: Detour, results: list[Tensor], waits: Sequence[Wait]) -> None:
        super().__init__(detour.join, results, [*waits, detour.wait])
        self._detour = detour

    def get_future(self) -> Future[list[Tensor]]:
        if self.exception() is not None:
            return super().get_future()
        future: Future[list[Tensor]] = Future(devices=[self._detour.device])
        # The future records an event in the stream that is current when it gets its value.
        with torch.cuda.stream(self._detour.side):
            future.set_result(self._results)
        return future
