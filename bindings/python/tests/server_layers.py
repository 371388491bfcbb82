"""A rank of the real distributed layer of vLLM or of SGLang, with their plugins loaded: server_layers.py vllm|sglang

Their wheels on PyPI have no kernels for CPUs. So each is told that it has them, and fails if it goes on to use them.
"""

import os
import sys

import torch
import torch.distributed as dist

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
HOSTS = int(os.environ.get("TEST_HOSTS", "1"))
os.environ.update(OXCCL_HOST_ID=str(RANK % HOSTS), OXCCL_IFACE="lo", VLLM_DIST_IDENT=str(RANK % HOSTS))


def vllm_group():
    # vLLM then accepts a Triton that has no device.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    torch.library.define("_C::init_shm_manager", "(str name, int size, int rank, int threads) -> int")
    load_general_plugins()
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        parallel_state.init_distributed_environment(SIZE, RANK, "env://", RANK, current_platform.dist_backend)
        parallel_state.initialize_model_parallel(SIZE)
    return parallel_state.get_tp_group()


def sglang_group():
    from sglang.srt.distributed import parallel_state
    from sglang.srt.plugins import load_plugins
    from sglang.srt.utils import device

    device.cpu_has_amx_support = lambda: True
    os.environ["LOCAL_SIZE"] = str(SIZE // HOSTS)
    load_plugins()
    # Its own `init_distributed_environment` does this too, and imports every model.
    dist.init_process_group("gloo")
    return parallel_state.init_model_parallel_group([list(range(SIZE))], RANK, "gloo", group_name="tp")


group = {"vllm": vllm_group, "sglang": sglang_group}[sys.argv[1]]()
own = torch.full((2, 4), RANK + 1, dtype=torch.bfloat16)
assert group.all_reduce(own.clone()).eq(SIZE * (SIZE + 1) // 2).all()
assert group.all_gather(own, -1)[0, ::4].tolist() == list(range(1, SIZE + 1))
assert group.broadcast_object({"from": RANK}) == {"from": 0}
assert group.broadcast_tensor_dict({"own": own} if RANK == 0 else None)["own"].eq(1).all()
group.barrier()

import oxccl.torch

assert oxccl.torch.communicator(group.device_group).is_on_one_host == (HOSTS == 1)
if RANK == 0:
    print(f"result: {SIZE} ranks")
dist.destroy_process_group()
