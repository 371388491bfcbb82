"""What `c10d::Backend` would give its subclass."""

from datetime import timedelta

from torch._C._distributed_c10d import ProcessGroupGloo

from _oxccl_autoload import NAME


class Base:
    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def name(self) -> str:
        return NAME

    # `_set_pg_timeout` ignores a backend that is not an instance of Gloo's class or of NCCL's.
    __class__ = property(lambda _: ProcessGroupGloo)  # type: ignore[assignment]

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self.set_timeout(timeout)  # type: ignore[attr-defined]
