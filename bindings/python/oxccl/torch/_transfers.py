"""A send or a receive, and which of those on CUDA tensors are launched together.

A kernel that waits for its peer blocks whatever waits for the whole device, as `cudaFree` and the first launch of
any kernel do. So a transfer is deferred until it can finish: a receive once its header has come, and a send once
the receiver has cleared it, or at once if it fits the core's empty buffer.

A thread that is blocked so also keeps other threads from launching. So all deferred sends are launched together with
any transfer. And when a stream has to wait for a peer, so are the receives that a peer may wait for. For that, and so
that its `wait` need not block, a receive with tag 0 can claim its peer's next message without the header, as in NCCL.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from .._communicator import Communicator
from .._errors import Error
from .._native import Request
from ._staging import Staging
from ._transfer_streams import DeviceTransfer, Direction

_BUFFERED_RANKS, _BUFFERED_BYTES = 8, 4 << 20


@dataclass(eq=False)
class Transfer:
    """A send, a receive, or a message that came before its receive."""

    direction: Direction
    peer: int | None
    tag: int
    data: Tensor
    staging: Staging | None = None
    on_gpu: DeviceTransfer | None = None
    request: Request | None = None
    """For the bytes. A receive has none until it is matched, and a deferred transfer none until it is launched."""
    match: Request | None = None
    room: Tensor | None = None
    """A receive's tagged receive in the core, and its buffer, until its message or its header has come."""
    has_claimed: bool = False
    clearance: Request | None = None
    """A send's receive of the peer's clearance, until that has come."""
    error: Error | None = None
    batch: object = None
    is_in_order: bool = True
    """It pairs with its peer's transfers in the order of `number`."""
    number: int = field(default_factory=itertools.count().__next__)

    def announcer(self) -> int | None:
        """The rank whose announcement this receive has matched."""
        received = self.match.received() if self.match else None
        return received.source if received and not received.nbytes else None

    def shares_channel(self, other: Transfer) -> bool:
        return self.direction == other.direction and self.peer == other.peer


def buffered_bytes(comm: Communicator) -> int:
    """How much the core sends to a peer without waiting for the receive."""
    return _BUFFERED_BYTES if comm.is_on_one_host and comm.size <= _BUFFERED_RANKS else 0


def claimants(
    unmatched: Iterable[Transfer], deferred: list[Transfer], waited_for: Transfer | None, buffered: float
) -> list[Transfer]:
    """The receives to launch with `deferred`, without their headers: those that a stream or a peer may wait for."""
    batches = {each.batch for each in [*deferred, waited_for] if each is not None} - {None}
    by_peer: dict[int | None, list[Transfer]] = {}
    for recv in unmatched:
        by_peer.setdefault(recv.peer, []).append(recv)
    chosen = []
    for receives in [] if None in by_peer else by_peer.values():
        if all(recv.on_gpu is not None and recv.is_in_order for recv in receives):
            if sum(len(recv.data) for recv in receives) <= buffered:
                while receives and receives[-1] is not waited_for and receives[-1].batch not in batches:
                    receives.pop()
            chosen += receives
    return chosen


def kernels_of(
    deferred: list[Transfer], incomplete_batches: set[object], has_one_queue: bool
) -> list[list[Transfer]]:
    """A batch is one kernel, which needs no second hardware queue. But a part of one could wait for the rest."""
    if has_one_queue:
        # Kernels in different streams would wait for each other anyway.
        return [list(together) for _, together in itertools.groupby(deferred, lambda each: each.data.device)]
    if not all(transfer.is_in_order for transfer in deferred):
        return [[transfer] for transfer in deferred]

    def kernel_of(transfer: Transfer) -> object:
        is_alone = transfer.batch is None or transfer.batch in incomplete_batches
        return transfer if is_alone else (transfer.batch, transfer.data.device)

    in_order = sorted(deferred, key=lambda transfer: transfer.number)
    return [list(together) for _, together in itertools.groupby(in_order, kernel_of)]
