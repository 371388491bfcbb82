"""Generates with transformers' tensor parallelism: OXCCL_REPLACE=gloo oxccl run -n 3 -- python with_tp_plan.py

The ranks must divide the model's heads of keys and values, of which the default has three.
"""

import argparse
import time

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tokens", type=int, default=4)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(
    options.model, dtype=torch.float32, distributed_config=DistributedConfig(tp_plan="auto")
)
prompt = tokenizer("The capital of France is", return_tensors="pt")
model.generate(**prompt, max_new_tokens=1, do_sample=False)
start = time.perf_counter()
output = model.generate(
    **prompt, min_new_tokens=options.tokens, max_new_tokens=options.tokens, do_sample=False
)
if dist.get_rank() == 0:
    print(f"{options.tokens / (time.perf_counter() - start):.1f} tokens a second")
    print(f"result: {dist.get_world_size()} ranks, {tokenizer.decode(output[0])!r}")
dist.destroy_process_group()
