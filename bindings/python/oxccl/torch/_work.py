"""PyTorch's handle on a call, and the thread that finishes the calls that nobody waits for."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from queue import SimpleQueue
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch.futures import Future

from .._errors import Error, TimeoutError
from ._compiler import never_compiled
from ._options import seconds_of

Wait: TypeAlias = Callable[[float], bool]
"""Waits for at most so many seconds, says whether something has finished, and raises its error."""


@never_compiled
class Work(dist.Work):
    """Done when all of `waits` are, and `finish` has put the results in place."""

    def __init__(
        self,
        results: list[torch.Tensor],
        waits: Sequence[Wait] = (),
        finish: Callable[[], None] | None = None,
        finisher: Finisher | None = None,
        source: Callable[[], int] | None = None,
    ) -> None:
        """Without a `finisher`, a future gets a thread to itself."""
        super().__init__()
        self._results, self._waits, self._finish = results, waits, finish
        self._finisher, self._source = finisher, source
        self._lock = threading.RLock()
        self._is_done = not waits
        self._error: Exception | None = None
        self._promise: Future[None] | None = None
        self._future: Future[list[torch.Tensor]] | None = None

    def poll(self, seconds: float) -> bool:
        """A `Wait` for this work."""
        if not self.settle(seconds):
            return False
        if self._error is not None:
            raise self._error
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._is_done and self._error is None:
            return True
        seconds = seconds_of(timeout) or math.inf
        if not self.poll(seconds):
            raise TimeoutError(f"the wait timed out after {seconds:g} s; the call goes on")
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self.settle(0)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        self.settle(0)
        return self._error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def source_rank(self) -> int:
        if self._source is None:
            raise RuntimeError("only a receive has a source rank")
        self.wait()
        return self._source()

    _source_rank = source_rank

    def get_future(self) -> Future[list[torch.Tensor]]:
        self.settle(0)
        with self._lock:
            if self._future is not None:
                return self._future
            promise: Future[None] = Future()
            # C++ callers, such as DDP, see an error only if a callback has raised it.
            self._future = promise.then(self._value_of_future)
            if self._is_done:
                promise.set_result(None)
                return self._future
            self._promise = promise
        if self._finisher is not None:
            self._finisher.add(self)
        else:
            finisher = Finisher()
            finisher.add(self)
            finisher.stop(0)
        return self._future

    def settle(self, seconds: float) -> bool:
        """Like `poll`, but an error is only kept."""
        if self._is_done:
            return True
        deadline, failure = time.monotonic() + seconds, None
        try:
            if not all(wait(max(deadline - time.monotonic(), 0)) for wait in self._waits):
                return False
        except Error as error:
            failure = error
        with self._lock:
            if not self._is_done:
                self._conclude(failure)
        return True

    def _value_of_future(self, _promise: Future[None]) -> list[torch.Tensor]:
        return self.result()

    def _conclude(self, failure: Exception | None) -> None:
        try:
            if failure is None and self._finish is not None:
                self._finish()
        except Exception as error:  # noqa: BLE001 - It is raised by `wait`, perhaps on another thread.
            failure = error
        self._error, self._is_done, self._waits, self._finish = failure, True, (), None
        if self._promise is not None:
            self._promise.set_result(None)


class Finisher:
    """Waits for works in turn, on a thread that starts on first need."""

    def __init__(self) -> None:
        self._works: SimpleQueue[Work | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="oxccl-finisher", daemon=True)
        self._lock = threading.Lock()

    def add(self, work: Work) -> None:
        if threading.current_thread() is self._thread:
            # A callback is about to wait for this, as PowerSGD's do, and would be waiting for itself.
            work.settle(math.inf)
            return
        self._works.put(work)
        with self._lock:
            if self._thread.ident is None:
                self._thread.start()

    def stop(self, patience: float) -> bool:
        """Ends the thread after its last work, and says whether it ended within `patience` seconds."""
        self._works.put(None)
        if self._thread.ident is None or threading.current_thread() is self._thread:
            return True
        self._thread.join(patience)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        while (work := self._works.get()) is not None:
            work.settle(math.inf)
            del work
