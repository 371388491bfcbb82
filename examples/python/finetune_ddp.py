"""Fine-tunes distilgpt2 on a text with DistributedDataParallel.

pip install torch transformers
torchrun --nproc-per-node 2 finetune_ddp.py
"""

import argparse
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer

# DDP arranges its buckets in the first two.
WARM_UP_STEPS = 2


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", default="oxccl", help="oxccl or gloo")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--text", type=Path, help="what to learn (default: Python's reference manual)")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2, help="sequences in a step, on each rank")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--compression", help="for oxccl between hosts: off, bf16 or int8")
    parser.add_argument("--save", type=Path, help="a folder for the result")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.length - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    return options


def main() -> None:
    options = parse_options()
    settings = {"compression": options.compression} if options.compression else None
    dist.init_process_group(options.backend, pg_options=settings)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < (needed := ranks * options.batch * options.length):
        raise SystemExit(f"the text has {len(tokens)} tokens, but a step needs {needed}")
    sequences = tokens.unfold(0, options.length, options.length)
    sampler = DistributedSampler(sequences)
    loader = DataLoader(sequences, options.batch, sampler=sampler, drop_last=True, num_workers=1)

    model = AutoModelForCausalLM.from_pretrained(options.model).train()
    parallel = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)

    durations: list[float] = []
    while len(durations) < options.steps:
        sampler.set_epoch(len(durations))
        for batch in loader:
            start = time.perf_counter()
            loss = parallel(batch, labels=batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(total := loss.detach())
            durations.append(time.perf_counter() - start)
            if rank == 0:
                print(f"step {len(durations)}: loss {total / ranks:.3f}", flush=True)
            if len(durations) == options.steps:
                break

    if rank == 0:
        step = statistics.median(durations[WARM_UP_STEPS:] or durations)
        print(
            f"{options.backend}, {ranks} ranks: {step * 1000:.0f} ms a step, {needed / step:.0f} tokens a second"
        )
        if options.save:
            model.save_pretrained(options.save)
            tokenizer.save_pretrained(options.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
