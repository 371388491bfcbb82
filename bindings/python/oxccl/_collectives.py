"""The calls, written once for the blocking form and the one that returns a request."""

from collections.abc import Callable, Iterable
from typing import Generic, Literal, NamedTuple, Protocol, SupportsIndex, TypeAlias, TypeVar


class _Buffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class _DLPack(Protocol):
    def __dlpack__(self) -> object: ...


class PreMulSum(NamedTuple):
    """The op that sums each rank's input times that rank's `scalar`."""

    scalar: float


class _Compressed(NamedTuple):
    op: object
    compression: object


Array: TypeAlias = _Buffer | _DLPack
Op: TypeAlias = Literal["sum", "prod", "min", "max", "avg", "and", "or", "xor"] | PreMulSum
Compression: TypeAlias = Literal["off", "bf16", "int8"] | None
Counts: TypeAlias = Iterable[SupportsIndex] | None

Result = TypeVar("Result")


class Collectives(Generic[Result]):
    """The calls of a communicator, on contiguous arrays of any shape.

    A block is what one rank sends to one other, and blocks lie in rank order. They are equal, unless
    every rank passes counts: the elements in each. Without `out`, a call works in place.

    `compression` says what a long sum or average of floats sends between hosts, in place of the setting.
    """

    def __init__(self, call: Callable[..., Result]) -> None:
        self._call = call

    def all_reduce(
        self, array: Array, op: Op = "sum", *, out: Array | None = None, compression: Compression = None
    ) -> Result:
        """Gives every rank the reduction of all arrays."""
        return self._call(
            "all_reduce", array, out, op if compression is None else _Compressed(op, compression)
        )

    def reduce(
        self,
        array: Array,
        op: Op = "sum",
        *,
        root: int,
        out: Array | None = None,
        compression: Compression = None,
    ) -> Result:
        """Gives `root` the reduction of all arrays."""
        return self._call(
            "reduce", array, out, op if compression is None else _Compressed(op, compression), root
        )

    def reduce_scatter(
        self,
        array: Array,
        op: Op = "sum",
        *,
        out: Array | None = None,
        counts: Counts = None,
        compression: Compression = None,
    ) -> Result:
        """Gives rank i the reduction of every block i. In place, that replaces its own block."""
        return self._call(
            "reduce_scatter",
            array,
            out,
            op if compression is None else _Compressed(op, compression),
            None,
            counts,
        )

    def all_gather(self, array: Array, *, out: Array | None = None, counts: Counts = None) -> Result:
        """Gives every rank all blocks. In place, `array` has room for them all, and holds this rank's."""
        return self._call("all_gather", array, out, None, None, counts)

    def broadcast(self, array: Array, *, root: int, out: Array | None = None) -> Result:
        """Gives every rank the array of `root`."""
        return self._call("broadcast", array, out, None, root)

    def gather(self, array: Array, *, root: int, out: Array | None = None, counts: Counts = None) -> Result:
        """Gives `root` all blocks, as `all_gather` does. Other ranks' counts may be empty."""
        return self._call("gather", array, out, None, root, counts)

    def scatter(
        self, array: Array | None, *, root: int, out: Array | None = None, counts: Counts = None
    ) -> Result:
        """Gives rank i block i of `root`. Other ranks pass one array, and their counts may be empty."""
        return self._call("scatter", array, out, None, root, counts)

    def all_to_all(
        self,
        array: Array,
        *,
        out: Array | None = None,
        send_counts: Counts = None,
        recv_counts: Counts = None,
    ) -> Result:
        """Gives rank i block i of every rank."""
        return self._call("all_to_all", array, out, None, None, send_counts, recv_counts)

    def barrier(self) -> Result:
        """Finishes once every rank has called it."""
        return self._call("barrier", None)

    def send(self, array: Array, to: int, *, tag: int | None = None) -> Result:
        """Sends `array`. It may wait for the receive, so ranks that swap should use `start`."""
        return self._call("send", array, None, None, to, None, None, tag)

    def recv(self, array: Array, source: int | None, *, tag: int | None = None) -> Result:
        """Fills `array` with the next send from `source` that has no tag, and has the same length and type.

        With a `tag`, it takes the next with that tag, which may be shorter, and `source` may be None for any rank.
        It then gives a `Received`.
        """
        return self._call("recv", array, None, None, source, None, None, tag)
