"""The process group: PyTorch's methods, and how a plan is run."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler
from torch.distributed.constants import default_pg_timeout
from torch.distributed.distributed_c10d import AllreduceOptions, _world
from torch.utils.dlpack import to_dlpack

from _oxccl_autoload import DEVICES, NAME

from .._communicator import Communicator, Setting, unique_id
from .._errors import Error, InvalidArgumentError, InvalidUsageError, TimeoutError
from .._native import Request
from ._compiler import never_compiled
from ._failures import FailureGuard
from ._mailbox import Mailbox, deferring, launch_deferred
from ._meeting import share_ids
from ._options import NO_TIME, OPS_BY_HASH, Options, seconds_of
from ._plan import OneList, OneTensor, Plan, Tensors, only
from ._sparse import sum_sparse
from ._staging import Staging, is_plain
from ._streams import CollectiveWork, SideCall, StreamWork, current_handle, new_side_stream, poll_until
from ._transfer_streams import CapturedTransfers, Direction, batch_continues
from ._work import Finisher, Wait, Work

_FINISHED = Work([])
# In seconds.
_PATIENCE_AT_EXIT, _SHORTEST_TIMEOUT = 1.0, 0.001


@never_compiled
class ProcessGroup(dist.ProcessGroup):
    """What `init_process_group("oxccl")` and `new_group` make. Their `pg_options` are the `settings`."""

    communicator: Communicator
    """It carries the collectives. Calls made on it directly take their place in the same order."""

    supports_splitting = supports_coalescing = False

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta = default_pg_timeout,
        settings: Mapping[str, Setting] | None = None,
    ) -> None:
        super().__init__(rank, size)
        self.communicator, for_mail = _connect(store, rank, size, timeout, settings)
        self._handle = self.communicator._handle
        self._mailbox = Mailbox(for_mail, _for_bytes(for_mail), self.communicator.timeout)
        self._captured = CapturedTransfers(self._handle)
        self._guard = FailureGuard(self._handle, self._mailbox)
        self._finisher = Finisher()
        self._side_stream = cache(new_side_stream)
        self._has_met_cpu = False
        self._store, self._name, self._description = store, "", ""
        self._coalesced: list[Work] | None = None
        self._process = os.getpid()
        self._leave = weakref.finalize(
            self, _leave, self._process, self.communicator, self._mailbox, self._finisher, self._guard
        )

    # Collectives. Parameters have PyTorch's names, and the rest are options in any of their forms.

    def allreduce(self, tensors: OneTensor, opts: Any = None, *args: Any, **kwargs: Any) -> Work:
        tensor: Any = tensors[0] if type(tensors) is list and len(tensors) == 1 else tensors
        # The commonest call of all takes half the time this way.
        if (
            type(opts) is AllreduceOptions
            and not getattr(opts, "asyncOp", True)
            and opts.timeout <= NO_TIME
            and is_plain(tensor)
            and not profiler._is_profiler_enabled
            and (op := OPS_BY_HASH.get(hash(opts.reduceOp)))
            and (tensor.is_cpu or not self._meet(tensor))
        ):
            try:
                if tensor.is_cpu:
                    self._has_met_cpu = True
                    self._handle.run("all_reduce", to_dlpack(tensor), None, op)
                else:
                    if deferring:
                        launch_deferred()
                    stream = current_handle(tensor.get_device())
                    self._handle.enqueue(stream, "all_reduce", to_dlpack(tensor), None, op)
            except Error as error:
                self._guard.note_error(error)
                raise
            return _FINISHED
        if getattr(tensor, "is_sparse", False):
            return self._sum_sparse(tensor, Options([opts, *args, *kwargs.values()]))
        return self._make(Plan.all_reduce, [tensors], (opts, *args), kwargs)

    def allreduce_coalesced(self, tensors: Tensors, *args: Any, **kwargs: Any) -> Work:
        return self._make(Plan.all_reduce_coalesced, [tensors], args, kwargs)

    def reduce(self, tensors: OneTensor, *args: Any, **kwargs: Any) -> Work:
        return self._make(Plan.reduce, [tensors], args, kwargs)

    def broadcast(self, tensors: OneTensor, *args: Any, **kwargs: Any) -> Work:
        return self._make(Plan.broadcast, [tensors], args, kwargs)

    def allgather(self, output_tensors: OneList, input_tensors: OneTensor, *args: Any, **kwargs: Any) -> Work:
        return self._make(Plan.all_gather, [output_tensors, input_tensors], args, kwargs)

    def allgather_coalesced(
        self, output_lists: Sequence[Tensors], input_list: Tensors, *args: Any, **kwargs: Any
    ) -> Work:
        return self._make(Plan.all_gather_coalesced, [output_lists, input_list], args, kwargs)

    def all_gather_single(self, output: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Work:
        return self._make(Plan.all_gather_single, [[output], [input]], args, kwargs)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, *args: Any, **kwargs: Any
    ) -> Work:
        return self._make(Plan.all_gather_single, [outputs, inputs], args, kwargs)

    def reduce_scatter(
        self, output_tensors: OneTensor, input_tensors: OneList, *args: Any, **kwargs: Any
    ) -> Work:
        return self._make(Plan.reduce_scatter, [output_tensors, input_tensors], args, kwargs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Work:
        return self._make(Plan.reduce_scatter_single, [[output], [input]], args, kwargs)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, *args: Any, **kwargs: Any
    ) -> Work:
        return self._make(Plan.reduce_scatter_single, [outputs, inputs], args, kwargs)

    def gather(self, output_tensors: OneList, input_tensors: OneTensor, *args: Any, **kwargs: Any) -> Work:
        return self._make(Plan.gather, [output_tensors, input_tensors], args, kwargs)

    def gather_single(self, output: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Work:
        return self._make(Plan.gather_single, [output, input], args, kwargs)

    def scatter(self, output_tensors: OneTensor, input_tensors: OneList, *args: Any, **kwargs: Any) -> Work:
        return self._make(Plan.scatter, [output_tensors, input_tensors], args, kwargs)

    def alltoall(self, output_tensors: Tensors, input_tensors: Tensors, *args: Any, **kwargs: Any) -> Work:
        return self._make(Plan.all_to_all, [output_tensors, input_tensors], args, kwargs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        *args: Any,
        **kwargs: Any,
    ) -> Work:
        operands = [output, input, list(output_split_sizes), list(input_split_sizes)]
        return self._make(Plan.all_to_all_single, operands, args, kwargs)

    def barrier(self, *args: Any, **kwargs: Any) -> Work:
        # As with NCCL, no rank passes until each has done the work in its current stream. As with Gloo, a
        # group that has had only CPU tensors waits for no GPU.
        if self._guard.gpu is not None or (not self._has_met_cpu and torch.cuda.is_initialized()):
            with self._reporting():
                poll_until(torch.cuda.current_stream(self._guard.gpu).record_event().query, self._guard.check)
        return self._make(Plan.barrier, [], args, kwargs)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every timeout names the late ranks, so this is a plain barrier."""
        seconds = None if timeout is None else max(timeout.total_seconds(), _SHORTEST_TIMEOUT)
        with self._reporting(), self._timeout(seconds):
            self.communicator.barrier()

    # Their names before PyTorch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: OneTensor, dstRank: int, tag: int) -> Work:
        return self._post("send", tensors, dstRank, tag)

    def recv(self, tensors: OneTensor, srcRank: int, tag: int) -> Work:
        return self._post("recv", tensors, srcRank, tag)

    def recv_anysource(self, tensors: OneTensor, tag: int) -> Work:
        return self._post("recv", tensors, None, tag)

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        self._mailbox.end_batch()
        self._captured.end_batch()
        return StreamWork(lambda: [work.wait() for work in works], [], [work.poll for work in works])

    # The life of the group.

    def set_timeout(self, timeout: timedelta) -> None:
        self.communicator.timeout = self._mailbox.timeout = seconds_of(timeout)

    def abort(self) -> None:
        self._guard.release()
        self.communicator.abort()
        self._mailbox.abort()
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

    # PyTorch would ask a backend in C++ for these.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        """Checkpoints want these. A group that has any while it is made gets hooks that need C++."""
        return [torch.device(device) for device in DEVICES] if self in _world.pg_map else []

    def _get_backend(self, device: torch.device) -> ProcessGroup:
        if device.type not in DEVICES:
            raise InvalidArgumentError(f"oxccl takes tensors on {' or '.join(DEVICES)}, not on {device}")
        return self

    def _make(
        self, write: Callable[..., None], operands: list[Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Work:
        with _profiled(write.__name__):
            try:
                options = Options([*args, *kwargs.values()])
                plan = Plan(self.communicator.rank, self.communicator.size, options)
                write(plan, *operands)
            except Exception:
                self._handle.refuse()
                raise
            try:
                if plan.first is not None:
                    is_captured = self._meet(plan.first)
                    if plan.first.is_cuda:
                        return self._enqueue(plan, plan.first.device, is_captured)
                return self._start(plan) if options.is_async else self._run(plan)
            except Error as error:
                self._guard.note_error(error)
                raise

    def _run(self, plan: Plan) -> Work:
        with self._timeout(plan.options.timeout):
            for call in plan.calls:
                self._handle.run(*call)
        plan.finish()
        return Work(plan.results)

    def _start(self, plan: Plan) -> Work:
        requests = [self._handle.start(*call) for call in plan.calls]
        work = Work(
            plan.results, self._waits_for(requests, plan.options.timeout), plan.finish, self._finisher
        )
        if plan.copies_back and not work.is_completed():
            self._finisher.add(work)
        return self._note(work)

    def _enqueue(self, plan: Plan, gpu: torch.device, is_captured: bool) -> Work:
        launch_deferred()
        # In a graph, only the side stream puts calls from different streams in order.
        if not (plan.options.is_async or is_captured):
            # Like a kernel, it need not keep its tensors: the allocator reuses them only later in the stream.
            self._launch(plan, current_handle(gpu.index))
            plan.finish()
            return Work(plan.results)
        call = SideCall(self._side_stream(gpu), gpu, is_captured)
        try:
            waits = self._launch(plan, call.side.cuda_stream)
        except BaseException:
            # Some of the calls may have been launched, and a capture cannot end with a stream left out.
            call.finish(plan.tensors, Staging())
            call.join()
            raise
        call.finish(plan.tensors, plan)
        if not plan.options.is_async:
            call.join()
            return Work(plan.results)
        return self._note(CollectiveWork(call, self._handle.check_calls, plan.results, waits))

    def _launch(self, plan: Plan, stream: int) -> list[Wait]:
        """Only calls with a timeout of their own have requests to wait for."""
        timeout = plan.options.timeout
        if timeout is None:
            for call in plan.calls:
                self._handle.enqueue(stream, *call)
            return []
        waits = self._waits_for([self._handle.start(*call, in_stream=stream) for call in plan.calls], timeout)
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

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """The common calls spell this out, which costs them nothing."""
        try:
            yield
        except Error as error:
            self._guard.note_error(error)
            raise

    def _timeout(self, seconds: float | None) -> contextlib.AbstractContextManager[object]:
        if seconds is None:
            return contextlib.nullcontext()
        restore = contextlib.ExitStack()
        restore.callback(self._handle.set_timeout, self._handle.timeout())
        self._handle.set_timeout(seconds)
        return restore

    def _sum_sparse(self, tensor: Tensor, options: Options) -> Work:
        if options.op != "sum":
            self._handle.refuse()
            raise InvalidArgumentError("sparse tensors can only be summed")
        self._meet(tensor)
        with _profiled("sparse_all_reduce"), self._reporting(), self._timeout(options.timeout):
            sum_sparse(self.communicator, tensor)
        return Work([tensor])

    def _post(self, direction: Direction, tensors: OneTensor, peer: Any, tag: int) -> Work:
        # The mailbox's lock may have been held at the fork.
        if os.getpid() != self._process:
            raise InvalidUsageError("a forked child cannot use its parent's process group")
        is_captured = self._meet(tensor := only(tensors))
        may_batch = tensor.is_cuda or self._mailbox.is_in_batch()
        has_more = may_batch and (self._coalesced is not None or batch_continues())
        post = self._mailbox.send if direction == "send" else self._mailbox.recv
        if is_captured:
            post = partial(self._captured.post, direction)
        try:
            with _profiled(direction):
                return self._note(post(tensor, peer, tag, has_more))
        except Error as error:
            self._guard.note_error(error)
            raise

    def _meet(self, tensor: Tensor) -> bool:
        """Tells `barrier` and the guard what the group is used for. Says whether a graph captures the call."""
        if tensor.is_cuda:
            return self._guard.note_gpu(tensor.device)
        self._has_met_cpu = True
        return False

    def _note(self, work: Work) -> Work:
        work.on_error = self._guard.note_error
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work


def _connect(
    store: dist.Store, rank: int, size: int, timeout: timedelta, options: Mapping[str, Setting] | None
) -> list[Communicator]:
    """One communicator for the collectives, and one for the mailbox."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"pg_options for oxccl are a dict of settings, not {type(options).__name__}")
    # PyTorch always passes a timeout, and its default should not hide `OXCCL_TIMEOUT`.
    is_chosen = timeout != default_pg_timeout
    settings = {**({"timeout": seconds_of(timeout) or "off"} if is_chosen else {}), **(options or {})}
    if size == 1:
        return [Communicator.local(1, **settings)[0] for _ in range(2)]
    with Communicator.local(1, **settings)[0] as trial:
        ids = share_ids(store, rank, size, 2, lambda: unique_id(**settings), trial.timeout)
    return [Communicator.join(id, rank, size, **settings) for id in ids]


def _for_bytes(for_mail: Communicator) -> Communicator:
    """The communicator for the bytes of the mailbox's messages: another one if any rank has a GPU."""
    gpus = array("q", [torch.cuda.device_count()])
    for_mail.all_reduce(gpus, "max")
    return (for_mail.split(0) if gpus[0] else None) or for_mail


def _leave(
    process: int, comm: Communicator, mailbox: Mailbox, finisher: Finisher, guard: FailureGuard
) -> None:
    """Also runs at exit, when a thread still inside PyTorch would crash the interpreter."""
    if os.getpid() != process:
        return
    guard.before_exit()
    guard.release()
    mailbox.close()
    if not finisher.stop(_PATIENCE_AT_EXIT):
        comm.abort()
        finisher.stop(_PATIENCE_AT_EXIT)
    comm.close()


def _profiled(name: str) -> contextlib.AbstractContextManager[object]:
    return (
        profiler.record_function(f"{NAME}:{name}")
        if profiler._is_profiler_enabled
        else contextlib.nullcontext()
    )
