"""A rank: how it joins, what it knows, and how it leaves."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, TypeAlias

from . import _native
from ._collectives import Array, Collectives
from ._errors import InvalidArgumentError, RankLostError
from ._native import Rank, Received, Request, StartUp, Window

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

Setting: TypeAlias = str | float | timedelta
Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


def unique_id(**settings: Setting) -> str:
    """A fresh id for `Communicator.join`. Only its holders can join, and this process must outlive that.

    Of the `settings`, `iface` and `ports` say where this process listens for them.
    """
    return _native.unique_id(_as_variables(settings))


class Communicator(Collectives[Received | None]):
    """One rank of a group. Every rank makes the same collectives in the same order.

    Its calls block, without the GIL. Ctrl-C in one aborts the communicator. Settings are the `OXCCL_`
    variables in lower case and without the prefix, such as `timeout=30` or `iface="eth0"`.
    """

    rank: int
    size: int
    is_on_one_host: bool
    start: Collectives[Request]
    """The same calls, which return at once. Leave their arrays alone until the request is done."""

    def __init__(self, handle: Rank) -> None:
        """Use `from_env`, `from_mpi`, `join` or `local`."""
        super().__init__(handle.run)
        self._handle = handle
        self.rank, self.size, self.is_on_one_host = handle.place()
        self.start = Collectives(handle.start)

    @staticmethod
    def from_env(**settings: Setting) -> Communicator:
        """Joins the job of `oxccl run`, `mpirun`, `srun` or `torchrun`. Alone, it is rank 0 of 1."""
        return Communicator.start_from_env(**settings).wait()

    @staticmethod
    def join(id: str, rank: int, size: int, **settings: Setting) -> Communicator:
        """Becomes `rank` of the `size` ranks that hold `id`, and waits for the others."""
        return Communicator.start_join(id, rank, size, **settings).wait()

    @staticmethod
    def from_mpi(comm: Any, **settings: Setting) -> Communicator:
        """A collective on an intracommunicator of mpi4py, which gives its ranks the same numbers."""
        if comm.Is_inter():
            raise InvalidArgumentError("from_mpi needs an intracommunicator")
        hosts, id = comm.gather(_native.host_label()), None
        try:
            if comm.Get_rank() == 0:
                # On one host, no port is opened.
                id = _native.local_id() if hosts[0] and len(set(hosts)) == 1 else unique_id(**settings)
        finally:
            id = comm.bcast(id)
        if id is None:
            raise RankLostError("rank 0 could not make the communicator's id; its own error says why")
        return Communicator.join(id, comm.Get_rank(), comm.Get_size(), **settings)

    @staticmethod
    def start_from_env(**settings: Setting) -> Joining:
        """Like `from_env`, but it returns at once."""
        return Joining(StartUp.from_env(_as_variables(settings)))

    @staticmethod
    def start_join(id: str, rank: int, size: int, **settings: Setting) -> Joining:
        """Like `join`, but it returns at once."""
        return Joining(StartUp.join(id, rank, size, _as_variables(settings)))

    @staticmethod
    def local(size: int, **settings: Setting) -> list[Communicator]:
        """All the ranks of a new communicator, to hand to threads."""
        return [Communicator(handle) for handle in Rank.local(size, _as_variables(settings))]

    def in_stream(self, stream: object) -> Collectives[Request]:
        """The same calls, in order with the work in a CUDA stream. They return at once.

        `stream` is PyTorch's, CuPy's, anything with `__cuda_stream__`, or a `CUstream` as an integer. It may be
        capturing a graph. A call that fails stops it until `abort`, `shrink` or `close`.
        """
        handle = _handle_of(stream)
        # The default argument keeps the stream alive.
        return Collectives(lambda *call, _owner=stream: self._handle.start(*call, in_stream=handle))

    def split(self, color: int | None, key: int = 0, **settings: Setting) -> Communicator | None:
        """A collective that joins the ranks of each `color`, ordered by `key`. None gets no communicator."""
        if color is not None and not 0 <= color < 2**32:
            raise InvalidArgumentError(f"the color is {color}, but must be None or from 0 to 2**32 - 1")
        handle = self._handle.split(color, key, _as_variables(settings))
        return None if handle is None else Communicator(handle)

    def shrink(self, patience: float) -> tuple[Communicator, list[int]]:
        """Ends this communicator, and makes one of the ranks that call this within `patience` seconds.

        The list has, for each new rank, the one that it was.
        """
        handle, former_ranks = self._handle.shrink(patience)
        return Communicator(handle), former_ranks

    def window(self, nbytes: int, *, one_sided: bool = False) -> Window:
        """A collective that allocates zeroed bytes, which peers read with no copy. Sizes may differ.

        If every rank says `one_sided`, it takes `put` and `get`.
        """
        if not 0 <= nbytes < 2**63:
            raise InvalidArgumentError(f"a window cannot have {nbytes} bytes")
        return self._handle.window(nbytes, one_sided)

    def put(self, array: Array, peer: int, window: Window, offset: int = 0) -> None:
        """Writes `array` at byte `offset` of the peer's part. It is there after a signal, or `flush_puts`."""
        self._handle.transfer(True, array, peer, window, offset)

    def get(self, array: Array, peer: int, window: Window, offset: int = 0) -> None:
        """Fills `array` from byte `offset` of the peer's part."""
        self._handle.transfer(False, array, peer, window, offset)

    def signal(self, peer: int, index: int = 0) -> None:
        """Gives `peer` one of 32 signals, after this rank's puts to it. It needs a one-sided `window`."""
        self._handle.signal(peer, index)

    def wait_signal(self, peer: int, index: int = 0, count: int = 1) -> None:
        """Waits for `count` more of those signals from `peer`. Ctrl-C fails the communicator."""
        self._handle.wait_signal(peer, index, count)

    def flush_puts(self) -> None:
        """Waits until all of this rank's puts have been written."""
        self._handle.flush_puts()

    def zeros(self, shape: Shape, dtype: DTypeLike = "float64") -> NDArray[Any]:
        """A collective that allocates a NumPy array in a `window`."""
        import numpy

        lengths, dtype = lengths_of(shape), numpy.dtype(dtype)
        window = self.window(math.prod(lengths) * dtype.itemsize)
        return numpy.frombuffer(window, dtype).reshape(lengths)

    @property
    def timeout(self) -> float | None:
        """The seconds for which a call may wait for a peer, or None. It can be changed at any time."""
        return self._handle.timeout()

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._handle.set_timeout(seconds)

    def flush(self) -> None:
        """Waits until no call is pending."""
        self._handle.flush()

    def check(self) -> None:
        """Raises the error that has ended the communicator, or the death of a peer. It never waits."""
        self._handle.check()

    def abort(self) -> None:
        """Fails the pending and later calls of every rank. Any thread may call it."""
        self._handle.abort()

    def close(self) -> None:
        """Leaves, once pending calls have finished. It waits neither for them nor for peers.

        It withdraws tagged receives that no message has matched.
        """
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<oxccl.Communicator: rank {self.rank} of {self.size}>"


class Joining:
    """A start-up that runs in the background. Dropping it aborts it."""

    def __init__(self, handle: StartUp) -> None:
        self._handle = handle

    def done(self) -> bool:
        """Whether `wait` would return at once."""
        return self._handle.done()

    def wait(self) -> Communicator:
        """Waits for the other ranks. It gives its outcome only once, and Ctrl-C aborts the start-up."""
        return Communicator(self._handle.wait())

    def abort(self) -> None:
        """Fails the start-up, here and on the ranks that this one has met. Any thread may call it."""
        self._handle.abort()


def lengths_of(shape: Shape) -> list[int]:
    try:
        return [operator.index(length) for length in shape]  # type: ignore[union-attr]
    except TypeError:
        return [operator.index(shape)]  # type: ignore[arg-type]


def _handle_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise TypeError(f"{stream!r} is not a CUDA stream")
    return handle


def _variable_of(setting: str) -> str:
    return "OXCCL_" + setting.upper().removeprefix("OXCCL_")


def _as_variables(settings: Mapping[str, Setting]) -> list[tuple[str, str]]:
    return [(_variable_of(name), _as_text(value)) for name, value in settings.items()]


def _as_text(value: Setting) -> str:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:.9f}".rstrip("0").rstrip(".") if isinstance(value, float) else str(value)
