"""Kernels for the functional collectives, which DTensor and Inductor call."""

from __future__ import annotations

from datetime import timedelta
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._C._distributed_c10d import _register_work, _resolve_process_group

from .._compiler import never_compiled
from .._work import Finished
from . import operators

_OPTIONS = {
    name: SimpleNamespace(
        asyncOp=True, timeout=timedelta(0), reduceOp=int(getattr(dist.ReduceOp, name.upper()))
    )
    for name in ("sum", "avg", "product", "min", "max")
}


@cache
def register_kernels() -> torch.library.Library:
    library = torch.library.Library("_c10d_functional", "IMPL")
    for name in "all_gather_into_tensor_out", "reduce_scatter_tensor_out":
        if operator := getattr(torch.ops._c10d_functional, name, None):
            library.impl(name, partial(_watch, operator.default), "BackendSelect", with_keyset=True)
    for name in "all_reduce", "all_reduce_":
        library.impl(name, _AllReduce(name).kernel, "BackendSelect", with_keyset=True)
    return library


def _backends_of(group: Any) -> dict[str, Any] | None:
    return operators.backends.get(_resolve_process_group(group) if type(group) is str else group)


def _watch(operator: Any, keys: DispatchKeySet, *arguments: Any, **keywords: Any) -> Any:
    """These operators call methods of the group that Python cannot override, and so need the kernels of `c10d`."""
    if _backends_of(arguments[-1]):
        operators.register_kernels()
    return operator.redispatch(keys.remove(DispatchKey.BackendSelect), *arguments, **keywords)


@never_compiled
class _AllReduce:
    """Tensor parallelism makes two in each layer. PyTorch's kernel would call Python twice, for the call and the wait."""

    def __init__(self, name: str) -> None:
        self._operator = getattr(torch.ops._c10d_functional, name).default
        self._is_in_place = name.endswith("_")

    def kernel(self, keys: DispatchKeySet, tensor: Tensor, op: Any, group: Any) -> Tensor:
        keys = keys.remove(DispatchKey.BackendSelect)
        # A fake tensor has the CPU's key too, behind that of `meta`.
        backends = keys.highestPriorityTypeId() == DispatchKey.CPU and _backends_of(group)
        if not (backends and "cpu" in backends and type(op) is str and op in _OPTIONS):
            # This releases the GIL, for which Gloo's thread may be waiting while it holds a lock.
            return self._operator.redispatch(keys, tensor, op, group)
        result = tensor if self._is_in_place else tensor.clone(memory_format=torch.contiguous_format)
        work = backends["cpu"]._make("allreduce", _OPTIONS[op], ([result],))
        if type(work) is not Finished:
            _register_work(result, work)
        return result
