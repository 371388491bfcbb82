"""How `init_process_group` and `new_group` come by a group of ours."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from _oxccl_autoload import NAME

from .._rendezvous import Settings
from .group import ProcessGroup


def create_group(opts: Any, settings: Settings | None, maker: dict[str, Any]) -> ProcessGroup:
    """`maker` has the variables of `_new_process_group_helper`.

    That makes one device's backend after another, but drops them all once it is given a group. So this makes the rest.
    """
    names = maker["backend_config"].get_device_backend_map()
    ours = [device for device, name in names.items() if name == NAME]
    others = maker["pg"] if len(ours) < len(names) else None
    for device in map(torch.device, names.keys() - ours if others else ()):
        if device not in maker["pg"]._device_types:
            _add_backend(maker["pg"], device, names[device.type], maker)
    place = opts.store, opts.group_rank, opts.group_size, opts.timeout
    return ProcessGroup(*place, settings, _devices=ours, _others=others)


def _add_backend(group: dist.ProcessGroup, device: torch.device, name: str, maker: dict[str, Any]) -> None:
    donor, _ = distributed_c10d._new_process_group_helper(
        maker["group_size"],
        maker["group_rank"],
        maker["global_ranks_in_group"],
        f"{device.type}:{name}",
        maker["store"],
        f"{maker['group_name']}/{device.type}",
        backend_options=maker["backend_options"],
        timeout=maker["timeout"],
        device_id=maker["device_id"],
    )
    distributed_c10d._cleanup_process_group_global_state(donor)
    kind = dist.Backend.backend_type_map[name]
    group._register_backend(device, kind, donor._get_backend(device))
    group._set_default_backend(kind)
