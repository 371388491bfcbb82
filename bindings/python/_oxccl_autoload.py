"""Tells PyTorch the backend's name.

Every `import torch` runs this, so it lies outside the package and loads nothing until a group is made.
"""

from typing import Any

NAME = "oxccl"
DEVICES = ("cpu", "cuda")


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create_group, extended_api=True, devices=list(DEVICES))


def _create_group(group: Any, settings: Any) -> Any:
    from oxccl.torch import ProcessGroup

    return ProcessGroup(group.store, group.group_rank, group.group_size, group.timeout, settings)
