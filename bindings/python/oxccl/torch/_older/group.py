"""A process group in Python, which stands for both PyTorch's group and the dispatcher.

A call goes straight to the backend only if the dispatcher would do nothing else with it. Under a mode, a tracer or a
transform, or with a tensor of a subclass, it goes through `torch.ops.c10d`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _dispatch_tls_local_include_set
from torch._C import _distributed_c10d as c10d
from torch.distributed.constants import default_pg_timeout
from torch.distributed.distributed_c10d import _world

from _oxccl_autoload import DEVICES, NAME

from ..._native import are_ordinary
from .._backend import Backend
from .._compiler import never_compiled
from .._rendezvous import Settings
from .._transfer_streams import batch_continues
from . import functional, operators

# The dispatch keys that a thread has on in inference mode, and outside it, when nothing watches its calls.
_IN_INFERENCE = DispatchKeySet(DispatchKey.BackendSelect)
_UNWATCHED = {_IN_INFERENCE.raw_repr(), _IN_INFERENCE.add(DispatchKey.ADInplaceOrView).raw_repr()}
_BackendType = dist.ProcessGroup.BackendType


def _method(name: str, options: type, former_name: str | None = None) -> Callable[..., Any]:
    """The collective `name`, whose full form ends with its `options`."""
    of_backend = getattr(Backend, name)
    of_pytorch = name if former_name is None or hasattr(dist.ProcessGroup, name) else former_name
    takes_lists = not name.endswith("single")

    def method(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        if (
            args
            and type(args[-1]) is options
            and not kwargs
            and (type(args[0]) is list or not takes_lists)
            and self._goes_direct(args[:-1])
        ):
            return of_backend(self._backend, *args)
        return self._dispatch(of_pytorch, operators.device_of([args, [*kwargs.values()]]), args, kwargs)

    return method


@never_compiled
class ProcessGroup(dist.ProcessGroup):
    """A group on `store` that is apart from those of `torch.distributed`."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta = default_pg_timeout,
        settings: Settings | None = None,
        *,
        _devices: Sequence[str] = DEVICES,
        _others: dist.ProcessGroup | None = None,
    ) -> None:
        """`_others` has the backends of the other devices."""
        super().__init__(rank, size)
        self._place = rank, size
        self._backend = Backend(store, rank, size, timeout, settings)
        self.communicator = self._backend.communicator
        self._devices, self._device_flags = _devices, [f"is_{device}" for device in _devices]
        self._name = self._description = ""
        self._others, self._is_in_others_batch = _others, False
        self._other_devices = {device.type for device in _others._device_types} if _others else set()

        # The methods of a plain group call the operators. Should one get past our kernels, this backend raises.
        self._plain = dist.ProcessGroup(store, rank, size)
        options = c10d.FakeProcessGroup.Options()
        options.error_on_collective = True
        refuser = c10d.FakeProcessGroup._create_internal(rank, size, options)
        for device in _devices:
            self._plain._register_backend(torch.device(device), _BackendType.UNDEFINED, refuser)
        for group in self, self._plain:
            operators.backends[group] = dict.fromkeys(_devices, self._backend)
        functional.register_kernels()
        if _others:
            self.bound_device_id = _others.bound_device_id
            for device, kind in zip(
                _others._device_types, [_BackendType.NCCL, _BackendType.CUSTOM], strict=False
            ):
                super()._register_backend(device, kind, _others._get_backend(device))

    allreduce = _method("allreduce", c10d.AllreduceOptions)
    allreduce_coalesced = _method("allreduce_coalesced", c10d.AllreduceCoalescedOptions)
    reduce = _method("reduce", c10d.ReduceOptions)
    broadcast = _method("broadcast", c10d.BroadcastOptions)
    allgather = _method("allgather", c10d.AllgatherOptions)
    allgather_coalesced = _method("allgather_coalesced", c10d.AllgatherOptions)
    reduce_scatter = _method("reduce_scatter", c10d.ReduceScatterOptions)
    gather = _method("gather", c10d.GatherOptions)
    gather_single = _method("gather_single", c10d.GatherOptions)
    scatter = _method("scatter", c10d.ScatterOptions)
    alltoall = _method("alltoall", c10d.AllToAllOptions)
    # PyTorch 2.13 renamed these.
    all_gather_single = _allgather_base = _method(
        "all_gather_single", c10d.AllgatherOptions, "_allgather_base"
    )
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _method(
        "all_gather_single_coalesced", c10d.AllgatherOptions, "allgather_into_tensor_coalesced"
    )
    reduce_scatter_single = _reduce_scatter_base = _method(
        "reduce_scatter_single", c10d.ReduceScatterOptions, "_reduce_scatter_base"
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _method(
        "reduce_scatter_single_coalesced", c10d.ReduceScatterOptions, "reduce_scatter_tensor_coalesced"
    )
    all_to_all_single = alltoall_base = _method("all_to_all_single", c10d.AllToAllOptions, "alltoall_base")

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Any:
        if self._goes_direct(tensors):
            return self._backend._post("send", tensors, dstRank, tag)
        return self._dispatch("send", operators.device_of(tensors), (tensors, dstRank, tag), {})

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Any:
        if self._goes_direct(tensors):
            return self._backend._post("recv", tensors, srcRank, tag)
        return self._dispatch("recv", operators.device_of(tensors), (tensors, srcRank, tag), {})

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Any:
        if self._goes_direct(tensors):
            return self._backend._post("recv", tensors, None, tag)
        return self._dispatch("recv_anysource", operators.device_of(tensors), (tensors, tag), {})

    def _goes_direct(self, operands: Sequence[Any]) -> bool:
        return (
            are_ordinary(operands, self._device_flags)
            and _dispatch_tls_local_include_set().raw_repr() in _UNWATCHED
        )

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Any:
        if not isinstance(opts, c10d.BarrierOptions):
            timeout, opts = opts or timeout, c10d.BarrierOptions()
            opts.timeout = timeout or opts.timeout
        device = opts.device.type if self._others and opts.device else self._devices[0]
        if device in self._devices and _dispatch_tls_local_include_set().raw_repr() in _UNWATCHED:
            return self._backend.barrier(opts)
        return self._dispatch("barrier", device, (opts,), {})

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        if self._others and "cpu" in self._other_devices:
            return self._others.monitored_barrier(timeout, wait_all_ranks)
        opts = c10d.BarrierOptions()
        opts.timeout = opts.timeout if timeout is None else timeout
        self._backend.monitored_barrier(opts, wait_all_ranks)

    def boxed(self) -> Any:
        """Whoever has this can call the operators."""
        operators.register_kernels()
        return super().boxed()

    def _dispatch(self, name: str, device: str | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._others and device in self._other_devices:
            return self._pass_on(self._others, name, torch.device(device), args, kwargs)
        operators.register_kernels()
        operators.latest.work = None
        try:
            work = getattr(self._plain, name)(*args, **kwargs)
            return operators.latest.work or work
        finally:
            vars(operators.latest).clear()

    def _pass_on(
        self,
        others: dist.ProcessGroup,
        name: str,
        device: torch.device,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """`batch_isend_irecv` coalesces only for a group in C++, and NCCL may deadlock without that."""
        has_more = (
            name in ("send", "recv")
            and others._get_backend(device).supports_coalescing
            and batch_continues([device.type])
        )
        if has_more and not self._is_in_others_batch:
            others._start_coalescing(device)
        is_batched, self._is_in_others_batch = has_more or self._is_in_others_batch, has_more
        work = getattr(others, name)(*args, **kwargs)
        if not is_batched:
            return work
        return None if has_more else others._end_coalescing(device)

    def _start_coalescing(self, device: torch.device) -> None:
        if self._others and device.type in self._other_devices:
            return self._others._start_coalescing(device)
        self._backend.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Any:
        if self._others and device.type in self._other_devices:
            return self._others._end_coalescing(device)
        return self._backend.end_coalescing()

    def split_group(self, ranks: list[int], timeout: timedelta | None = None, **options: Any) -> Any:
        """PyTorch calls it only on a group that is bound to a GPU, whose backend is another."""
        if self._others is None:
            raise NotImplementedError("split_group on oxccl needs PyTorch 2.16 or later")
        wanted = options.get("device_types")
        if wanted:
            options["device_types"] = [device for device in wanted if device.type in self._other_devices]
        others = self._others.split_group(ranks, timeout, **options)
        if others is None or (wanted and options["device_types"] == wanted):
            return others
        place = others.get_group_store(), others.rank(), others.size(), timeout or self._backend._timeout
        others.bound_device_id = self.bound_device_id
        group = ProcessGroup(*place, self._backend._settings, _devices=self._devices, _others=others)
        group.setGroupName(others.group_name)
        group.setGroupDesc(others.group_desc)
        return group

    def set_timeout(self, timeout: timedelta) -> None:
        for part in self._parts():
            part.set_timeout(timeout)

    def abort(self) -> None:
        for part in self._parts():
            part.abort()

    def shutdown(self) -> None:
        for part in self._parts():
            part.shutdown()

    def _parts(self) -> list[Any]:
        return [self._backend, self._others] if self._others else [self._backend]

    # PyTorch's own would first look for an override, which takes a microsecond.

    def rank(self) -> int:
        return self._place[0]

    def size(self) -> int:
        return self._place[1]

    # PyTorch would ask a backend in C++ for these.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name
        for group in filter(None, [self._plain, self._others]):
            group._set_group_name(name)

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        for group in filter(None, [self._plain, self._others]):
            group._set_group_desc(description)

    def get_group_store(self) -> dist.Store:
        return self._backend._store

    def _get_sequence_number_for_group(self) -> int:
        return self._backend._get_sequence_number_for_group()

    def _set_sequence_number_for_group(self) -> None:
        self._backend._set_sequence_number_for_group()

    @property
    def _device_types(self) -> list[torch.device]:
        """A group that has any while it is made gets hooks that need C++."""
        return [*map(torch.device, [*self._devices, *self._other_devices])] if self in _world.pg_map else []

    def _get_backend(self, device: torch.device) -> Any:
        return self._backend if device.type in self._devices else super()._get_backend(device)
