"""Kernels that take the operators of `torch.ops.c10d` to a backend in Python.

While they are registered, every backend's calls pass through Python. So that waits until a call needs them.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import cache
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

# Each operator's method of the backend.
_METHODS = {
    "allreduce_": "allreduce",
    "allreduce_coalesced_": "allreduce_coalesced",
    "reduce_": "reduce",
    "broadcast_": "broadcast",
    "allgather_": "allgather",
    "allgather_coalesced_": "allgather_coalesced",
    "_allgather_base_": "all_gather_single",
    "allgather_into_tensor_coalesced_": "all_gather_single_coalesced",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_single_coalesced",
    "gather_": "gather",
    "gather_into_tensor_": "gather_single",
    "scatter_": "scatter",
    "alltoall_": "alltoall",
    "alltoall_base_": "all_to_all_single",
    "barrier": "barrier",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv_anysource",
}
# The arguments after the group that are no options.
_OPERANDS = ("output_split_sizes", "input_split_sizes", "dst", "src", "tag")

backends: WeakKeyDictionary[dist.ProcessGroup, dict[str, Any]] = WeakKeyDictionary()
"""For each group of ours, the backend of each of its devices."""

latest = threading.local()
"""If it has a `work`, a kernel puts its own there. C++ hands that on inside a work that can only wait."""


@cache
def register_kernels() -> torch.library.Library:
    # This key comes after all modes and transforms, and before PyTorch's own kernels, which stay in place.
    library = torch.library.Library("c10d", "IMPL", "BackendSelect")
    for name, method in _METHODS.items():
        if hasattr(torch.ops.c10d, name):
            operator = getattr(torch.ops.c10d, name).default
            library.impl(name, _kernel(operator, method), with_keyset=True)
    return library


def device_of(operands: Iterable[Any]) -> str | None:
    """The type of device of the first tensor in these nested lists."""
    for operand in operands:
        if isinstance(operand, Tensor):
            return str(operand.device.type)
        if isinstance(operand, list | tuple) and (device := device_of(operand)):
            return device
    return None


def _kernel(operator: Any, method: str) -> Callable[..., Any]:
    schema = operator._schema
    names = [argument.name for argument in schema.arguments]
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    at_group = names.index("process_group")

    def kernel(keys: DispatchKeySet, *arguments: Any) -> Any:
        group = dist.ProcessGroup.unbox(arguments[at_group])
        backend = backends.get(group, {}).get(device_of(arguments) or "")
        if backend is None:
            return operator.redispatch(keys.remove(DispatchKey.BackendSelect), *arguments)
        named = defaults | dict(zip(names, arguments, strict=False))
        # A barrier's tensor only names a device.
        operands = [] if method == "barrier" else list(arguments[:at_group])
        operands += [named[name] for name in _OPERANDS if name in named]
        if "tag" not in named:
            operands.append(_options(named))
        work = getattr(backend, method)(*operands)
        if hasattr(latest, "work"):
            latest.work = work
        work = dist.ProcessGroup.send(_Holder(work), [], 0, 0).boxed()
        return work if len(schema.returns) == 1 else (arguments[0], work)

    return kernel


def _options(named: dict[str, Any]) -> SimpleNamespace:
    # The op's kind is all that Python can ask it for.
    kind = named["reduce_op"].op() if "reduce_op" in named else 0
    if kind == int(dist.ReduceOp.RedOpType.PREMUL_SUM):
        raise NotImplementedError("PREMUL_SUM through torch.ops.c10d on oxccl needs PyTorch 2.16 or later")
    return SimpleNamespace(
        asyncOp=named["async_op"],
        timeout=timedelta(milliseconds=named.get("timeout", -1)),
        rootRank=named.get("root_rank"),
        reduceOp=kind,
    )


class _Holder(dist.ProcessGroup):
    """A work in Python lives for as long as C++ has it only if a group's method has returned it."""

    def __init__(self, work: dist.Work) -> None:
        super().__init__(0, 1)
        self._work = work

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> dist.Work:
        return self._work
