"""Trains with DeepSpeed's ZeRO 3: OXCCL_REPLACE=gloo oxccl run -n 2 -- python with_deepspeed.py"""

import deepspeed
import torch

deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model, samples = torch.nn.Linear(4, 2), torch.randn(4, 2, 2, 4)
config = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 1000},
    "zero_allow_untested_optimizer": True,
}
engine, *_ = deepspeed.initialize(
    model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config
)
for batches in samples:
    loss = engine(batches[engine.global_rank]).square().mean()
    engine.backward(loss)
    engine.step()
if engine.global_rank == 0:
    print(f"result: {engine.world_size} ranks, loss {loss.item():.6f}")
torch.distributed.destroy_process_group()
