"""The backend: the methods of `c10d::Backend`. Rust makes the calls, and this adds PyTorch's streams and futures."""

from __future__ import annotations

import contextlib
import multiprocessing.util
import os
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import BarrierOptions
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler

from _oxccl_autoload import NAME, takes_python_backends

from .._communicator import Communicator
from .._errors import Error, InvalidArgumentError, TimeoutError
from .._native import Plan, Request, collective
from ._compiler import never_compiled
from ._cuda_messages import launch_deferred, messages_on
from ._failures import FailureGuard, is_ending_by_exception
from ._messages import Messages
from ._rendezvous import Settings, connect
from ._sparse import sum_sparse
from ._streams import CollectiveWork, SideCall, StreamWork, current_handle, new_side_stream, poll_until
from ._transfer_streams import CapturedTransfers, Direction, batch_continues
from ._work import FINISHED, Finished, Finisher, Wait, Work, seconds_of

if takes_python_backends():
    from torch._C._distributed_c10d import Backend as Base
else:
    from ._older.base import Base

_PATIENCE_AT_EXIT = 1.0
_SHORTEST_TIMEOUT = timedelta(milliseconds=1)


def _collective(name: str) -> Callable[..., dist.Work]:
    """The method `name`, which takes its operands and then its options."""

    def method(self: Backend, *arguments: Any) -> dist.Work:
        return self._make(name, arguments[-1], arguments[:-1])

    return method


@never_compiled
class Backend(Base):
    supports_splitting = supports_shrinking = True
    # With it, `batch_isend_irecv` would give one work for the batch, where Gloo gives one for each transfer.
    supports_coalescing = False
    options = None

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta, settings: Settings | None
    ) -> None:
        super().__init__(rank, size)
        self._store, self._timeout, self._settings = store, timeout, settings
        self.communicator, for_messages = connect(store, rank, size, timeout, settings)
        self._handle = self.communicator._handle
        self._messages = messages_on(for_messages, self.communicator.timeout)
        self._captured = CapturedTransfers(self._handle)
        self._guard = FailureGuard(self._handle, self._messages)
        self._finisher = Finisher()
        self._side_stream = cache(new_side_stream)
        self._has_had_tensors = False
        self._sequence_number = 0
        self._coalesced: list[Any] | None = None
        self._leave = weakref.finalize(
            self, _leave, os.getpid(), self.communicator, self._messages, self._finisher, self._guard
        )
        if multiprocessing.parent_process() is not None:
            # A process that `multiprocessing` has forked ends without `atexit`.
            multiprocessing.util.Finalize(self, self._leave, exitpriority=0)

    allreduce_coalesced = _collective("allreduce_coalesced")
    reduce = _collective("reduce")
    broadcast = _collective("broadcast")
    allgather = _collective("allgather")
    allgather_coalesced = _collective("allgather_coalesced")
    all_gather_single = _collective("all_gather_single")
    all_gather_single_coalesced = _collective("all_gather_single_coalesced")
    reduce_scatter = _collective("reduce_scatter")
    reduce_scatter_single = _collective("reduce_scatter_single")
    reduce_scatter_single_coalesced = _collective("reduce_scatter_single_coalesced")
    gather = _collective("gather")
    gather_single = _collective("gather_single")
    scatter = _collective("scatter")
    alltoall = _collective("alltoall")
    all_to_all_single = _collective("all_to_all_single")

    def allreduce(self, tensors: Sequence[Tensor], opts: Any) -> dist.Work:
        if len(tensors) != 1 or not tensors[0].is_sparse:
            return self._make("allreduce", opts, (tensors,))
        if opts.reduceOp != dist.ReduceOp.SUM:
            self._handle.refuse()
            raise InvalidArgumentError("sparse tensors can only be summed")
        sum_sparse(self.allgather, self.size(), tensors[0], opts.timeout)
        return Finished(list(tensors))

    allreduce_sparse = allreduce

    def barrier(self, opts: BarrierOptions) -> dist.Work:
        # As with NCCL, no rank passes until each has done the work in its current stream. As with Gloo, a
        # group that has had only CPU tensors waits for no GPU.
        if self._guard.gpu is not None or (not self._has_had_tensors and torch.cuda.is_initialized()):
            try:
                poll_until(torch.cuda.current_stream(self._guard.gpu).record_event().query, self._guard.check)
            except Error as error:
                self._guard.note_error(error)
                raise
        return self._make("barrier", opts, ())

    def monitored_barrier(self, opts: BarrierOptions, wait_all_ranks: bool = False) -> None:
        """Every timeout names the late ranks, so this is a plain barrier."""
        blocking = BarrierOptions()
        blocking.asyncOp, blocking.timeout = False, opts.timeout or _SHORTEST_TIMEOUT
        self._make("barrier", blocking, ())

    def send(self, tensors: Sequence[Tensor], peer: int, tag: int) -> dist.Work:
        return self._post("send", tensors, peer, tag)

    def recv(self, tensors: Sequence[Tensor], peer: int, tag: int) -> dist.Work:
        return self._post("recv", tensors, peer, tag)

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int) -> dist.Work:
        return self._post("recv", tensors, None, tag)

    def start_coalescing(self) -> None:
        self._coalesced = []

    def end_coalescing(self) -> dist.Work:
        works, self._coalesced = self._coalesced or [], None
        self._messages.end_batch()
        self._captured.end_batch()
        return StreamWork(lambda: all(work.wait() for work in works), [], [work.poll for work in works])

    def getBackendName(self) -> str:
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        return self._sequence_number

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from zero."""

    def split(self, store: dist.Store, ranks: Sequence[int], opts: Any) -> Backend | None:
        """As with Gloo, only the new group's ranks take part."""
        if self.rank() not in ranks:
            return None
        timeout = self._timeout if opts is None else opts._timeout
        store = dist.PrefixStore(f"split/{list(ranks)}", store)
        return Backend(store, ranks.index(self.rank()), len(ranks), timeout, self._settings)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """For a rank that is not in a new group."""

    def shrink(self, excluded: Sequence[int], flags: int = 0, opts: Any = None) -> Backend | None:
        """The caller has chosen the survivors, so they need no election. PyTorch then ends this backend."""
        if not takes_python_backends():
            raise NotImplementedError("shrink_group on oxccl needs PyTorch 2.16 or later")
        return self.split(self._store, sorted(set(range(self.size())) - set(excluded)), opts)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        self.communicator.timeout = self._messages.timeout = seconds_of(timeout)

    def abort(self) -> None:
        self._guard.release()
        self.communicator.abort()
        self._messages.abort()
        self._leave()

    def shutdown(self) -> None:
        self._guard.before_destroy()
        self._guard.release()
        with contextlib.suppress(Error):
            self.communicator.flush()
            # Leaving gives callbacks only a moment, and then aborts the peers' last calls too.
            self._finisher.stop(self.communicator.timeout)
        self._captured.close()
        self._leave()

    def _make(self, name: str, opts: Any, operands: tuple[Any, ...], is_recorded: bool = False) -> dist.Work:
        if profiler._is_profiler_enabled and not is_recorded:
            with _record(name, operands):
                return self._make(name, opts, operands, True)
        self._sequence_number += 1
        if operands:
            self._has_had_tensors = True
        try:
            progress = collective(self._handle, name, opts, operands)
            if progress is None:
                return FINISHED
            if isinstance(progress, list):
                return Finished(progress)
            return self._work_on_cpu(progress) if progress.device is None else self._enqueue(progress)
        except Error as error:
            self._guard.note_error(error)
            raise

    def _work_on_cpu(self, plan: Plan) -> dist.Work:
        finish = plan.staging and plan.staging.finish
        work = Work(plan.results, self._waits_for(plan.requests, plan.timeout), finish, self._finisher)
        if plan.staging and plan.staging.copies_back and not work.is_completed():
            self._finisher.add(work)
        return self._note(work)

    def _enqueue(self, plan: Plan) -> dist.Work:
        gpu = torch.device("cuda", plan.device)
        is_captured = self._guard.note_gpu(gpu)
        launch_deferred()
        # In a graph, only the side stream puts calls from different streams in order.
        if not (plan.is_async or is_captured):
            # Like a kernel, it need not keep its tensors: the allocator reuses them only later in the stream.
            self._launch(plan, current_handle(gpu.index))
            if plan.staging:
                plan.staging.finish()
            return FINISHED
        call, tensors = SideCall(self._side_stream(gpu), gpu, is_captured), plan.tensors()
        try:
            waits = self._launch(plan, call.side.cuda_stream)
        except BaseException:
            # Some of the calls may have been launched, and a capture cannot end with a stream left out.
            call.finish(tensors, None)
            call.join()
            raise
        call.finish(tensors, plan.staging)
        if not plan.is_async:
            call.join()
            return FINISHED
        return self._note(CollectiveWork(call, self._handle.check_calls, plan.results, waits))

    def _launch(self, plan: Plan, stream: int) -> list[Wait]:
        if not (requests := plan.launch(stream)):
            return []
        waits = self._waits_for(requests, plan.timeout)
        self._finisher.add(Work([], waits))
        return waits

    def _waits_for(self, requests: list[Request], timeout: float | None) -> list[Wait]:
        if timeout is None:
            return [request.wait for request in requests]
        deadline = time.monotonic() + timeout
        return [partial(self._wait_until, request, deadline, timeout) for request in requests]

    def _wait_until(self, request: Request, deadline: float, timeout: float, seconds: float) -> bool:
        left = max(deadline - time.monotonic(), 0)
        if request.wait(min(left, seconds)):
            return True
        if left > seconds:
            return False
        message = f"rank {self.communicator.rank} timed out after {timeout:g} s in a collective"
        self._handle.fail(message)
        with contextlib.suppress(Error):
            request.wait()
        raise TimeoutError(message)

    def _post(
        self, direction: Direction, tensors: Sequence[Tensor], peer: Any, tag: int, is_recorded: bool = False
    ) -> dist.Work:
        if profiler._is_profiler_enabled and not is_recorded:
            with _record(direction if peer is not None else "recvAnySource", (tensors,)):
                return self._post(direction, tensors, peer, tag, True)
        if len(tensors) != 1:
            raise InvalidArgumentError(f"a rank gives one tensor, not {len(tensors)}")
        tensor, self._has_had_tensors = tensors[0], True
        post = self._messages.send if direction == "send" else self._messages.recv
        has_more = False
        if tensor.is_cuda or self._messages.batch is not None:
            has_more = self._coalesced is not None or batch_continues(["cuda", tensor.device.type])
            if tensor.is_cuda and self._guard.note_gpu(tensor.device):
                post = partial(self._captured.post, direction)
        try:
            work = post(tensor, peer, tag, has_more)
        except Error as error:
            self._guard.note_error(error)
            raise
        return work if work is FINISHED or type(work) is Finished else self._note(work)

    def _note(self, work: Work) -> Work:
        work.on_error = self._guard.note_error
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work


def _leave(
    process: int, comm: Communicator, messages: Messages, finisher: Finisher, guard: FailureGuard
) -> None:
    """Also runs at exit, when a thread still inside PyTorch would crash the interpreter."""
    if os.getpid() != process:
        return
    guard.before_exit()
    guard.release()
    if not (is_ending_by_exception() or comm._handle.is_idle()):
        with contextlib.suppress(Error):
            comm.flush()
    messages.close()
    if not finisher.stop(_PATIENCE_AT_EXIT):
        comm.abort()
        finisher.stop(_PATIENCE_AT_EXIT)
    comm.close()


def _record(name: str, operands: Sequence[Any]) -> contextlib.AbstractContextManager[object]:
    """An event for the profiler, with the name and the shapes that Gloo's has."""
    name = name.removesuffix("_coalesced").removesuffix("_single")
    name = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}.get(name, name)
    inputs = operands[1] if len(operands) > 1 else operands[0] if operands else []
    return _RecordFunctionFast(f"{NAME}:{name}", [inputs] if isinstance(inputs, Tensor) else inputs)
