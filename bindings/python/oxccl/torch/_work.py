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
from torch._C._distributed_c10d import FakeWork
from torch.futures import Future

from _oxccl_autoload import takes_python_backends

from .._errors import Error, TimeoutError
from ._compiler import never_compiled

Wait: TypeAlias = Callable[[float], bool]
"""Waits for at most so many seconds, says whether something has finished, and raises its error."""

# A callback that has run for this many seconds may be waiting for a work that is behind its own.
_STUCK = 1.0


def seconds_of(timeout: timedelta | None) -> float | None:
    """PyTorch says "none" with zero or less."""
    return seconds if timeout is not None and (seconds := timeout.total_seconds()) > 0 else None


@never_compiled
class Finished(dist.Work):
    """A call that had succeeded when its method returned, as most short ones have."""

    source: int | None = None

    def __init__(self, results: list[torch.Tensor]) -> None:
        dist.Work.__init__(self)
        self._results = results

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def is_completed(self) -> bool:
        return True

    is_success = is_completed

    def exception(self) -> None:
        return None

    def result(self) -> list[torch.Tensor]:
        return self._results

    def source_rank(self) -> int:
        if self.source is None:
            raise RuntimeError("only a receive has a source rank")
        return self.source

    _source_rank = source_rank

    def get_future(self) -> Future[list[torch.Tensor]]:
        future: Future[list[torch.Tensor]] = Future()
        future.set_result(self._results)
        return future


FINISHED: dist.Work = FakeWork() if takes_python_backends() else Finished([])
"""For a call that has succeeded, and whose results nobody asks for. Where C++ waits for it, it is of a class in C++."""


@never_compiled
class Work(dist.Work):
    """Done when all of `waits` are, and `finish` has put the results in place."""

    on_error: Callable[[Exception], None] = staticmethod(lambda _: None)
    """Called when the program is given the work's error."""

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
            self.on_error(self._error)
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
        if self._error is not None:
            self.on_error(self._error)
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
            promise, self._promise = self._promise, None
        # Not under the lock: a callback may wait for a thread that is about to take it.
        if promise is not None:
            promise.set_result(None)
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


class Finisher:
    """Waits for works in turn, on a thread that starts on first need.

    So their callbacks run in order, as those that make collectives must. Only if one seems stuck does
    another thread take over.
    """

    def __init__(self) -> None:
        self._works: SimpleQueue[Work | None] = SimpleQueue()
        # The last one serves.
        self._threads: list[threading.Thread] = []
        self._current: Work | None = None
        self._has_ended = threading.Event()
        self._lock = threading.Lock()

    def add(self, work: Work) -> None:
        if threading.current_thread() in self._threads:
            # A callback is about to wait for this, as PowerSGD's do, and would be waiting for itself.
            work.settle(math.inf)
            return
        self._works.put(work)
        with self._lock:
            if not self._threads:
                self._start_server()
                threading.Thread(target=self._watch, name="oxccl-watcher", daemon=True).start()

    def stop(self, patience: float | None) -> bool:
        """Ends the threads after the last work, and says whether each ended within `patience` seconds."""
        self._works.put(None)
        if threading.current_thread() in self._threads:
            return True
        for thread in self._threads:
            thread.join(patience)
        return not any(thread.is_alive() for thread in self._threads)

    def _start_server(self) -> None:
        thread = threading.Thread(target=self._serve, name="oxccl-finisher", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _serve(self) -> None:
        with self._lock:
            own = self._threads[-1]
        while own is self._threads[-1]:
            if (work := self._works.get()) is None:
                self._has_ended.set()
                return
            self._current = work
            work.settle(math.inf)
            with self._lock:
                if self._current is work:
                    self._current = None
            del work

    def _watch(self) -> None:
        calling_back = None
        while not self._has_ended.wait(_STUCK):
            with self._lock:
                if calling_back is not None and calling_back is self._current and not self._works.empty():
                    self._current = None
                    self._start_server()
                calling_back = self._current if self._current is not None and self._current._is_done else None
