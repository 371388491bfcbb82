"""Keeps `torch.compile` out of the backend."""

from types import FunctionType
from typing import TypeVar

import torch

Class = TypeVar("Class", bound=type)


def never_compiled(cls: Class) -> Class:
    """Dynamo takes up any Python that runs under a compiled function, even when DDP's C++ has called it."""
    for name, method in list(vars(cls).items()):
        if isinstance(method, FunctionType):
            try:
                _mark(method)
            except (ImportError, TypeError):
                setattr(cls, name, torch.compiler.disable(method))
    return cls


def _mark(function: FunctionType) -> None:
    """The public way would cost seconds of importing, and a microsecond a call."""
    from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    vars(function)["_torchdynamo_disable"] = True
