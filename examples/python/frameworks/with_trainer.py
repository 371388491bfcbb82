"""Fine-tunes a model with the `Trainer` of transformers: OXCCL_REPLACE=gloo oxccl run -n 2 -- python with_trainer.py"""

import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Every rank of the job gets the very same sum, and so each of them takes the very same step as the others. "

tokens = AutoTokenizer.from_pretrained(MODEL)(2 * TEXT, return_tensors="pt").input_ids[0, :32]
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=2,
        per_device_train_batch_size=1,
        optim="sgd",
        learning_rate=0.01,
        save_strategy="no",
        disable_tqdm=True,
    )
    samples = [{"input_ids": part, "labels": part} for part in tokens.view(4, -1)]
    loss = Trainer(model, arguments, train_dataset=samples).train().training_loss
    if arguments.process_index == 0:
        print(f"result: {arguments.world_size} ranks, loss {loss:.4f}")
