"""Hands rank 0's ids to the others through PyTorch's store.

A store outlives restarts and `destroy_process_group`, so a fixed key could hold a dead job's ids. Each
rank instead draws a ticket, a number never used before, and rank 0 answers tickets until all have read.
"""

import secrets
import time
from collections.abc import Callable

import torch.distributed as dist

from .._errors import TimeoutError


def share_ids(
    store: dist.Store, rank: int, size: int, make: Callable[[], list[str]], timeout: float | None
) -> list[str]:
    """On every rank, the ids that rank 0 has `make` make."""
    store = dist.PrefixStore("oxccl", store)
    return _answer(store, size, make(), timeout) if rank == 0 else _ask(store, rank, timeout)


def _ask(store: dist.Store, rank: int, timeout: float | None) -> list[str]:
    answer = f"answer/{store.add('drawn', 1)}"
    if not _eventually(lambda: store.check([answer]), timeout):
        raise _late([0], timeout)
    meeting, *ids = store.get(answer).decode().split()
    store.set(f"{meeting}/{rank}", "")
    return ids


def _answer(store: dist.Store, size: int, ids: list[str], timeout: float | None) -> list[str]:
    meeting = secrets.token_hex(8)
    receipts = {rank: f"{meeting}/{rank}" for rank in range(1, size)}
    answered = store.add("answered", 0)

    def all_have_read() -> bool:
        nonlocal answered
        for ticket in range(answered + 1, store.add("drawn", 0) + 1):
            store.set(f"answer/{ticket}", " ".join([meeting, *ids]))
            answered = store.add("answered", 1)
        return bool(store.check(list(receipts.values())))

    if not _eventually(all_have_read, timeout):
        raise _late([rank for rank, receipt in receipts.items() if not store.check([receipt])], timeout)
    return ids


def _eventually(condition: Callable[[], bool], timeout: float | None) -> bool:
    """It polls, because Ctrl-C does not end a store's own wait."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if timeout is not None and waited > timeout:
            return False
        time.sleep(min(0.0005 + waited / 10, 0.2))
    return True


def _late(ranks: list[int], timeout: float | None) -> TimeoutError:
    names = ", ".join(f"rank {rank}" for rank in ranks[:16]) + (", ..." if len(ranks) > 16 else "")
    return TimeoutError(f"set-up timed out after {timeout:g} s, waiting for {names}")
