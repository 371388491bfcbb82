"""Plugins for inference servers. They act only under `OXCCL_REPLACE=gloo`.

That variable gives the servers' groups to oxccl. But on one host each would pass them over for a kernel of its own.
"""

from _oxccl_autoload import replaces_gloo


def for_vllm() -> None:
    if not replaces_gloo():
        return
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

        # It then uses the process group, as it does across hosts.
        if not hasattr(CpuCommunicator, "_all_group_ranks_share_shm_group_name"):
            raise RuntimeError("oxccl's plugin does not know this version of vLLM; unset OXCCL_REPLACE")
        CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False


def for_sglang() -> None:
    if not replaces_gloo():
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    target = "sglang.srt.distributed.parallel_state.is_shm_available"
    HookRegistry.register(target, lambda *_args, **_kwargs: False, HookType.REPLACE)
