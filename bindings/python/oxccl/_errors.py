"""The exceptions, one for each kind of error that a caller can act on."""

import builtins


class Error(RuntimeError):
    """Any failure of oxccl."""

    __module__ = "oxccl"


class InvalidArgumentError(Error, ValueError):
    """An argument or a setting was refused. Nothing was sent."""

    __module__ = "oxccl"


class InvalidUsageError(Error):
    """The communicator is closed, or belongs to the parent of this process."""

    __module__ = "oxccl"


class MismatchError(Error):
    """Ranks disagree about a call, or about who they are."""

    __module__ = "oxccl"


class RankLostError(Error):
    """A rank that the call needs has died or left."""

    __module__ = "oxccl"


class TimeoutError(Error, builtins.TimeoutError):
    """A wait outlasted its timeout."""

    __module__ = "oxccl"


class AbortedError(Error):
    """A rank aborted the communicator."""

    __module__ = "oxccl"


class NoQuorumError(Error):
    """Too few ranks came to shrink a communicator."""

    __module__ = "oxccl"


class ExcludedError(Error):
    """The other ranks have shrunk the communicator without this one."""

    __module__ = "oxccl"
