"""DDP's built-in hook that compresses gradients."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def adapt_builtin_hooks(is_ours: Callable[[dist.ProcessGroup], bool]) -> None:
    """The hook in C++ needs a future of a type that Python cannot make. So our groups get PyTorch's same hook in Python."""
    register = DistributedDataParallel._register_builtin_comm_hook

    @wraps(register)
    def adapted(model: DistributedDataParallel, comm_hook_type: Any) -> None:
        if comm_hook_type != dist.BuiltinCommHookType.FP16_COMPRESS or not is_ours(model.process_group):
            return register(model, comm_hook_type)
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model.logger._set_comm_hook_name(str(comm_hook_type))
        dist._register_comm_hook(model.reducer, model.process_group, fp16_compress_hook)

    DistributedDataParallel._register_builtin_comm_hook = adapted
