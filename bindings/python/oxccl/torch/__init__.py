"""A backend for `torch.distributed`: `init_process_group("oxccl")`."""

import math

import torch
import torch.distributed as dist

from _oxccl_autoload import register

from .._communicator import Shape, lengths_of
from .._errors import InvalidArgumentError
from ._group import ProcessGroup

__all__ = ["ProcessGroup", "zeros"]

register()


def zeros(
    shape: Shape, dtype: torch.dtype | None = None, group: dist.ProcessGroup | None = None
) -> torch.Tensor:
    """A collective that allocates a tensor in a window, where the group's ranks read it with no copy."""
    group, dtype = group or dist.group.WORLD, dtype or torch.get_default_dtype()
    if not isinstance(group, ProcessGroup):
        raise InvalidArgumentError('zeros needs a process group whose backend is "oxccl"')
    lengths = lengths_of(shape)
    elements = math.prod(lengths)
    # `frombuffer` refuses an empty buffer.
    window = group.communicator.window((elements or 1) * dtype.itemsize)
    return torch.frombuffer(window, dtype=dtype)[:elements].view(lengths)
