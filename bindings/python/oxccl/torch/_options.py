"""What a caller has asked for, in any of the forms that a `ProcessGroup`'s methods take."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import ReduceOp

from .._collectives import Op, PreMulSum
from .._errors import InvalidArgumentError

_NAMES: dict[Any, Op] = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "avg",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "and",
    ReduceOp.BOR: "or",
    ReduceOp.BXOR: "xor",
}

# A `ReduceOp` hashes to its kind, in a third of the time that it takes to ask for that.
OPS_BY_HASH = {hash(ReduceOp(kind)): name for kind, name in _NAMES.items()}

NO_TIME = timedelta(0)


class Options:
    """From one of PyTorch's option classes, or from a loose op, root and timeout."""

    op: Op = "sum"
    root = 0
    timeout: float | None = None
    is_async = True

    def __init__(self, arguments: Iterable[Any]) -> None:
        for argument in arguments:
            if hasattr(argument, "timeout"):
                self.is_async = getattr(argument, "asyncOp", True)
                self.root = getattr(argument, "rootRank", 0)
                self.timeout = seconds_of(argument.timeout)
                if (op := getattr(argument, "reduceOp", None)) is not None:
                    self.op = _op_of(op)
            elif isinstance(argument, int):
                self.root = argument
            elif argument is None or isinstance(argument, timedelta):
                self.timeout = seconds_of(argument)
            else:
                self.op = _op_of(ReduceOp(argument) if isinstance(argument, ReduceOp.RedOpType) else argument)


def seconds_of(timeout: timedelta | None) -> float | None:
    """PyTorch says "none" with zero or less."""
    return timeout.total_seconds() if timeout is not None and timeout > NO_TIME else None


def _op_of(op: Any) -> Op:
    if type(op) is not ReduceOp:
        raise TypeError(f"{op!r} is not an option of a collective")
    if name := OPS_BY_HASH.get(hash(op)):
        return name
    kind, factor = op.__getstate__()
    if kind != ReduceOp.PREMUL_SUM:
        raise InvalidArgumentError(f"there is no reduction {kind}")
    scalar = factor.item() if isinstance(factor, torch.Tensor) else factor
    # PyTorch makes a float of any factor, and tensors of integers need an integer.
    return PreMulSum(int(scalar) if scalar and float(scalar).is_integer() else scalar)
