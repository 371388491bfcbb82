"""Tells PyTorch the backend's name, and acts on `OXCCL_REPLACE`.

Every `import torch` runs this, so it lies outside the package and loads nothing until a group is made.
"""

import functools
import logging
import os
import sys
from typing import Any

NAME = "oxccl"
DEVICES = ("cpu", "cuda")


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=list(DEVICES))
        if takes_python_backends():
            # A group keeps one backend of each type, so a second custom one would lose its devices to the first.
            dist.Backend.backend_type_map[NAME] = dist.ProcessGroup.BackendType.UNDEFINED
        if replaces_gloo():
            replace_gloo()


@functools.cache
def takes_python_backends() -> bool:
    """Whether PyTorch lets Python subclass `Backend`."""
    import torch

    return tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 16)


def replaces_gloo() -> bool:
    value = os.environ.get("OXCCL_REPLACE", "")
    if value.strip().lower() not in ("", "off", "gloo"):
        raise ValueError(f"OXCCL_REPLACE is {value!r}, but must be gloo or off")
    return value.strip().lower() == "gloo"


def _create(opts: Any, pg_options: Any) -> Any:
    from oxccl.torch._backend import Backend
    from oxccl.torch._rendezvous import settings_from

    settings = settings_from(pg_options)
    if takes_python_backends():
        return Backend(opts.store, opts.group_rank, opts.group_size, opts.timeout, settings)
    from oxccl.torch._older.creation import create_group

    return create_group(opts, settings, sys._getframe(1).f_locals)


def replace_gloo() -> None:
    """The groups keep Gloo's name, since programs and `monitored_barrier` test it."""
    from torch.distributed import distributed_c10d as c10d

    def create(opts: Any, pg_options: Any) -> Any:
        _log_replacement()
        return _create(opts, pg_options)

    if takes_python_backends():
        kind = c10d.ProcessGroup.BackendType.GLOO
        c10d.Backend.register_backend(
            "gloo", create, extended_api=True, devices=list(DEVICES), _backend_type=kind
        )
        return
    new_group = c10d._new_process_group_helper

    @functools.wraps(new_group)
    def new_group_on_oxccl(
        size: int, rank: int, ranks: list[int], backend: str, *args: Any, **kwargs: Any
    ) -> Any:
        config = c10d.BackendConfig(backend)
        names = config.get_device_backend_map()
        if "gloo" not in names.values():
            return new_group(size, rank, ranks, backend, *args, **kwargs)
        _log_replacement()
        ours = ",".join(f"{device}:{NAME if name == 'gloo' else name}" for device, name in names.items())
        group, store = new_group(size, rank, ranks, ours, *args, **kwargs)
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = backend, store
            c10d._world.pg_backend_config[group] = str(config)
        return group, store

    c10d._new_process_group_helper = new_group_on_oxccl


@functools.cache
def _log_replacement() -> None:
    logging.getLogger(NAME).warning("oxccl takes the place of Gloo, because OXCCL_REPLACE=gloo")
