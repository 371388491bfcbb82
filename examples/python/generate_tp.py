"""Generates text with distilgpt2, with each layer split among the ranks by DTensor.

pip install torch transformers
torchrun --nproc-per-node 2 generate_tp.py --prompt "Once upon a time"
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM, AutoTokenizer


def linear(weight: torch.Tensor, bias: torch.Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.contiguous())
    layer.bias = None if bias is None else nn.Parameter(bias)
    return layer


def split(model: nn.Module, mesh: DeviceMesh) -> None:
    """Gives each rank a part of each MLP and of the vocabulary, and some heads if they divide evenly."""
    ranks, heads, vocabulary = mesh.size(), model.config.n_head, model.config.vocab_size
    for block in model.transformer.h:
        # GPT-2 keeps its weights transposed, in a class that DTensor's styles do not know.
        for parent, name in (block.attn, "c_proj"), (block.mlp, "c_fc"), (block.mlp, "c_proj"):
            layer = getattr(parent, name)
            setattr(parent, name, linear(layer.weight.t(), layer.bias))
        if heads % ranks == 0:
            # Put each rank's queries, keys and values side by side.
            order = torch.arange(3 * model.config.n_embd).view(3, ranks, -1).transpose(0, 1).flatten()
            block.attn.c_attn = linear(block.attn.c_attn.weight.t()[order], block.attn.c_attn.bias[order])
            block.attn.split_size //= ranks
            parallelize_module(block.attn, mesh, {"c_attn": ColwiseParallel(), "c_proj": RowwiseParallel()})
        parallelize_module(block.mlp, mesh, {"c_fc": ColwiseParallel(), "c_proj": RowwiseParallel()})
    model.lm_head = linear(nn.functional.pad(model.lm_head.weight, (0, 0, 0, -vocabulary % ranks)))
    parallelize_module(model.lm_head, mesh, ColwiseParallel(output_layouts=Replicate()))
    model.lm_head.register_forward_hook(lambda _layer, _inputs, logits: logits[..., :vocabulary])


def generate(model: nn.Module, prompt: list[int], count: int) -> tuple[list[int], list[float]]:
    """The likeliest `count` next tokens, and the seconds that each took."""
    tokens, durations, cache, unseen = [], [], None, prompt
    for _ in range(count):
        start = time.perf_counter()
        output = model(torch.tensor([unseen]), cache, use_cache=True)
        cache, unseen = output.past_key_values, [int(output.logits[0, -1].argmax())]
        tokens += unseen
        durations.append(time.perf_counter() - start)
    return tokens, durations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", default="oxccl", help="oxccl or gloo")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the Hub, or a folder")
    parser.add_argument("--prompt", default="The fastest way to share a number is")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--check", action="store_true", help="compare with the model in one piece")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model).eval()
    prompt = tokenizer(options.prompt).input_ids or [tokenizer.bos_token_id]
    if not 1 <= options.tokens <= (room := model.config.n_positions - len(prompt)):
        parser.error(f"after this prompt, --tokens must be from 1 to {room}")

    dist.init_process_group(options.backend)
    ranks = dist.get_world_size()
    torch.set_grad_enabled(False)
    expected = generate(model, prompt, options.tokens)[0] if options.check else None
    split(model, init_device_mesh("cpu", (ranks,)))
    tokens, durations = generate(model, prompt, options.tokens)
    if expected is not None and tokens != expected:
        raise SystemExit(
            f"the whole model says {tokenizer.decode(expected)!r}, not {tokenizer.decode(tokens)!r}"
        )

    if dist.get_rank() == 0:
        step = statistics.median(durations)
        print(tokenizer.decode(prompt + tokens))
        print(
            f"{options.backend}, {ranks} ranks: {step * 1000:.1f} ms a step, {1 / step:.1f} tokens a second"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
