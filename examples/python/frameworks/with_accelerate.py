"""Fine-tunes a model with accelerate: OXCCL_REPLACE=gloo oxccl run -n 2 -- python with_accelerate.py"""

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Every rank of the job gets the very same sum, and so each of them takes the very same step as the others. "

accelerator = Accelerator(cpu=True)
tokens = AutoTokenizer.from_pretrained(MODEL)(2 * TEXT, return_tensors="pt").input_ids[0, :32]
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), 0.01), torch.utils.data.DataLoader(tokens.view(4, -1))
)
losses = []
for batch in loader:
    loss = model(batch, labels=batch).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses += accelerator.gather(loss.detach()).tolist()
accelerator.print(f"result: {accelerator.num_processes} ranks, losses", *(f"{loss:.4f}" for loss in losses))
accelerator.end_training()
