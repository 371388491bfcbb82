"""Process groups around the backend, on each version of PyTorch."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from _oxccl_autoload import DEVICES, NAME, takes_python_backends

from ._backend import Backend
from ._ddp import adapt_builtin_hooks
from ._rendezvous import Settings

if not takes_python_backends():
    from ._older.group import ProcessGroup
else:

    class ProcessGroup(dist.ProcessGroup):  # type: ignore[no-redef]
        """A group on `store` that is apart from those of `torch.distributed`."""

        def __init__(
            self,
            store: dist.Store,
            rank: int,
            size: int,
            timeout: timedelta = default_pg_timeout,
            settings: Settings | None = None,
        ) -> None:
            super().__init__(rank, size)
            backend = Backend(store, rank, size, timeout, settings)
            self.communicator = backend.communicator
            self._set_default_backend(self.BackendType.CUSTOM)
            for device in DEVICES:
                self._register_backend(torch.device(device), self.BackendType.CUSTOM, backend)

        def getBackendName(self) -> str:
            return NAME


def backend_of(group: Any) -> Backend | None:
    """None if no device's tensors go to oxccl."""
    for device in group._device_types or map(
        torch.device, DEVICES if isinstance(group, ProcessGroup) else []
    ):
        backend = group._get_backend(device)
        # `TORCH_DISTRIBUTED_DEBUG=DETAIL` wraps it.
        if isinstance(backend := getattr(backend, "wrapped_pg", backend), Backend):
            return backend
    return None


adapt_builtin_hooks(lambda group: backend_of(group) is not None)
