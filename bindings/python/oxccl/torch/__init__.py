"""A backend for `torch.distributed`: `init_process_group("oxccl")`."""

import math

import torch
import torch.distributed as dist

from _oxccl_autoload import register

from .._communicator import Communicator, Shape, lengths_of
from .._errors import InvalidArgumentError
from ._group import ProcessGroup, backend_of

__all__ = ["ProcessGroup", "communicator", "zeros"]

register()


def communicator(group: dist.ProcessGroup | None = None) -> Communicator:
    """What carries the group's collectives. Calls made on it directly join their order."""
    backend = backend_of(group or dist.distributed_c10d._get_default_group())
    if backend is None:
        raise InvalidArgumentError('this needs a process group whose backend is "oxccl"')
    return backend.communicator


def zeros(
    shape: Shape, dtype: torch.dtype | None = None, group: dist.ProcessGroup | None = None
) -> torch.Tensor:
    """A collective that allocates a tensor in a window, where the group's ranks read it with no copy."""
    dtype, lengths = dtype or torch.get_default_dtype(), lengths_of(shape)
    elements = math.prod(lengths)
    # `frombuffer` refuses an empty buffer.
    window = communicator(group).window((elements or 1) * dtype.itemsize)
    return torch.frombuffer(window, dtype=dtype)[:elements].view(lengths)
