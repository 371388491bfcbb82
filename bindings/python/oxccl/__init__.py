"""Collective communication: all-reduce and its relatives, between threads, processes and hosts.

`Communicator` works on arrays. `oxccl.torch` is a backend for `torch.distributed`.
"""

from ._collectives import Array, Collectives, Op, PreMulSum
from ._communicator import Communicator, Joining, unique_id
from ._errors import (
    AbortedError,
    Error,
    ExcludedError,
    InvalidArgumentError,
    InvalidUsageError,
    MismatchError,
    NoQuorumError,
    RankLostError,
    TimeoutError,
)
from ._files import include_dir, library_dir, library_path
from ._native import VERSION, Received, Request, Window

__version__ = VERSION

__all__ = [
    "AbortedError",
    "Array",
    "Collectives",
    "Communicator",
    "Error",
    "ExcludedError",
    "InvalidArgumentError",
    "InvalidUsageError",
    "Joining",
    "MismatchError",
    "NoQuorumError",
    "Op",
    "PreMulSum",
    "RankLostError",
    "Received",
    "Request",
    "TimeoutError",
    "Window",
    "include_dir",
    "library_dir",
    "library_path",
    "unique_id",
]
