"""Hands rank 0's ids to the others through PyTorch's store.

A store outlives restarts and `destroy_process_group`, so a fixed key could hold a dead job's ids. Each
rank instead draws a ticket, a number never used before, and rank 0 answers tickets until all have read.
Each says which host it is on, so that a group on one host gets ids that open no port.
"""

import secrets
import time
from collections.abc import Callable

import torch.distributed as dist

from .._errors import RankLostError, TimeoutError
from .._native import host_label, local_id

# In seconds. A longer gap between two polls means that this process was suspended.
_LONGEST_GAP = 0.4


def share_ids(
    store: dist.Store, rank: int, size: int, count: int, make: Callable[[], str], timeout: float | None
) -> list[str]:
    """On every rank, the same `count` ids. Rank 0 has `make` make them, unless all ranks share a host."""
    store = dist.PrefixStore("oxccl", store)
    if rank != 0:
        return _ask(store, rank, size, timeout)
    meeting, hosts = _answer(store, size, timeout)
    is_one_host = host_label() and hosts == {host_label()}
    ids = []
    try:
        ids = [local_id() if is_one_host else make() for _ in range(count)]
    finally:
        store.set(f"{meeting}/ids", " ".join(ids))
    return ids


def _ask(store: dist.Store, rank: int, size: int, timeout: float | None) -> list[str]:
    answer = f"answer/{store.add('drawn', 1)}"
    if not _eventually(lambda: store.check([answer]), timeout):
        raise _late([0], timeout)
    meeting = store.get(answer).decode()
    store.set(f"{meeting}/{rank}", host_label())
    if not _eventually(lambda: store.check([f"{meeting}/ids"]), timeout):
        absent = [other for other in range(1, size) if not store.check([f"{meeting}/{other}"])]
        raise _late(absent or [0], timeout)
    if not (ids := store.get(f"{meeting}/ids").decode().split()):
        raise RankLostError("rank 0 could not make the group's ids; its own error says why")
    return ids


def _answer(store: dist.Store, size: int, timeout: float | None) -> tuple[str, set[str]]:
    """The name of this meeting, and the other ranks' hosts."""
    meeting = secrets.token_hex(8)
    receipts = {rank: f"{meeting}/{rank}" for rank in range(1, size)}
    answered = store.add("answered", 0)

    def all_have_read() -> bool:
        nonlocal answered
        for ticket in range(answered + 1, store.add("drawn", 0) + 1):
            store.set(f"answer/{ticket}", meeting)
            answered = store.add("answered", 1)
        return bool(store.check(list(receipts.values())))

    if not _eventually(all_have_read, timeout):
        raise _late([rank for rank, receipt in receipts.items() if not store.check([receipt])], timeout)
    return meeting, {store.get(receipt).decode() for receipt in receipts.values()}


def _eventually(condition: Callable[[], bool], timeout: float | None) -> bool:
    """It polls, because Ctrl-C does not end a store's own wait."""
    waited, last = 0.0, time.monotonic()
    while not condition():
        now = time.monotonic()
        waited, last = waited + min(now - last, _LONGEST_GAP), now
        if timeout is not None and waited > timeout:
            return False
        time.sleep(min(0.0005 + waited / 10, 0.2))
    return True


def _late(ranks: list[int], timeout: float | None) -> TimeoutError:
    names = ", ".join(f"rank {rank}" for rank in ranks[:16]) + (", ..." if len(ranks) > 16 else "")
    return TimeoutError(f"set-up timed out after {timeout:g} s, waiting for {names}")
