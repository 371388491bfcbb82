"""Hands rank 0's ids to the others through PyTorch's store.

A store outlives restarts and `destroy_process_group`, so a fixed key could hold a dead job's ids. Each
rank instead draws a ticket, a number never used before, and rank 0 answers tickets until all have read.
Each says which host it is on, so that a group on one host gets ids that open no port.
"""

import os
import secrets
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import TypeAlias

import torch.distributed as dist
from torch._C._distributed_c10d import Backend
from torch.distributed.constants import default_pg_timeout

from _oxccl_autoload import replaces_gloo

from .._communicator import Communicator, Setting, _as_variables, unique_id
from .._errors import RankLostError, TimeoutError
from .._native import host_label, local_id, timeout_with
from ._work import seconds_of

Settings: TypeAlias = Mapping[str, Setting]

# In seconds. A longer gap between two polls means that this process was suspended.
_LONGEST_GAP = 0.4


def settings_from(pg_options: object) -> Settings:
    """The options of Gloo, or of the backend of another device, mean nothing here."""
    if not isinstance(pg_options, Mapping | Backend.Options | None):
        raise TypeError(f"pg_options for oxccl are a dict of settings, not {type(pg_options).__name__}")
    settings = dict(pg_options) if isinstance(pg_options, Mapping) else {}
    if (
        replaces_gloo()
        and not os.environ.get("OXCCL_IFACE")
        and (names := os.environ.get("GLOO_SOCKET_IFNAME"))
    ):
        settings.setdefault("iface", ",".join(f"={name}" for name in names.split(",")))
    return settings


def connect(
    store: dist.Store, rank: int, size: int, timeout: timedelta, given: Settings | None
) -> list[Communicator]:
    """One communicator for the collectives, and one for the sends and receives."""
    # PyTorch always passes a timeout, and its default should not hide `OXCCL_TIMEOUT`.
    is_chosen = timeout != default_pg_timeout
    settings = {**({"timeout": seconds_of(timeout) or "off"} if is_chosen else {}), **(given or {})}
    if size == 1:
        return [Communicator.local(1, **settings)[0] for _ in range(2)]
    ids = share_ids(
        store, rank, size, 2, lambda: unique_id(**settings), timeout_with(_as_variables(settings))
    )
    return [Communicator.join(id, rank, size, **settings) for id in ids]


def share_ids(
    store: dist.Store, rank: int, size: int, count: int, make: Callable[[], str], timeout: float | None
) -> list[str]:
    """On every rank, the same `count` ids. Rank 0 has `make` make them, unless all ranks share a host."""
    store = dist.PrefixStore("oxccl", store)
    if rank != 0:
        return _ask(store, rank, size, timeout)
    rendezvous, hosts = _answer(store, size, timeout)
    is_one_host = host_label() and hosts == {host_label()}
    ids = []
    try:
        ids = [local_id() if is_one_host else make() for _ in range(count)]
    finally:
        store.set(f"{rendezvous}/ids", " ".join(ids))
    return ids


def _ask(store: dist.Store, rank: int, size: int, timeout: float | None) -> list[str]:
    answer = f"answer/{store.add('drawn', 1)}"
    if not _eventually(lambda: store.check([answer]), timeout):
        raise _late([0], timeout)
    rendezvous = store.get(answer).decode()
    store.set(f"{rendezvous}/{rank}", host_label())
    if not _eventually(lambda: store.check([f"{rendezvous}/ids"]), timeout):
        absent = [other for other in range(1, size) if not store.check([f"{rendezvous}/{other}"])]
        raise _late(absent or [0], timeout)
    if not (ids := store.get(f"{rendezvous}/ids").decode().split()):
        raise RankLostError("rank 0 could not make the group's ids; its own error says why")
    return ids


def _answer(store: dist.Store, size: int, timeout: float | None) -> tuple[str, set[str]]:
    """The name of this rendezvous, and the other ranks' hosts."""
    rendezvous = secrets.token_hex(8)
    receipts = {rank: f"{rendezvous}/{rank}" for rank in range(1, size)}
    answered = store.add("answered", 0)

    def all_have_read() -> bool:
        nonlocal answered
        for ticket in range(answered + 1, store.add("drawn", 0) + 1):
            store.set(f"answer/{ticket}", rendezvous)
            answered = store.add("answered", 1)
        return bool(store.check(list(receipts.values())))

    if not _eventually(all_have_read, timeout):
        raise _late([rank for rank, receipt in receipts.items() if not store.check([receipt])], timeout)
    return rendezvous, {store.get(receipt).decode() for receipt in receipts.values()}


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
