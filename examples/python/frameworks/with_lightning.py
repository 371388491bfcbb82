"""Trains with Lightning: OXCCL_REPLACE=gloo oxccl run -n 2 -- python with_lightning.py"""

import lightning
import torch


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return (self.layer(batch) - batch.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1)


lightning.seed_everything(0)
model = Regression()
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False, enable_checkpointing=False
)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(16, 4), 2))
if trainer.is_global_zero:
    print(f"\nresult: {trainer.world_size} ranks, weights {model.layer.weight.tolist()}")
