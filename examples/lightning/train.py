"""Train a small regression model with Lightning, in its default folder layout."""

import argparse

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, targets = batch
        loss = nn.functional.mse_loss(self.layers(inputs), targets)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


parser = argparse.ArgumentParser()
parser.add_argument("--root-dir", required=True)
parser.add_argument("--ckpt-path")
parser.add_argument("--num-nodes", type=int, default=1)
parser.add_argument("--devices", type=int, default=1)
args = parser.parse_args()

L.seed_everything(0)
inputs = torch.randn(160, 16)
samples = TensorDataset(inputs, inputs.sin().sum(dim=1, keepdim=True))

# Lightning saves after each epoch by default. A checkpoint from within an epoch would not resume
# exactly, as it does not hold a plain DataLoader's position.
trainer = L.Trainer(
    default_root_dir=args.root_dir,
    strategy="ddp",
    num_nodes=args.num_nodes,
    devices=args.devices,
    max_epochs=6,
    log_every_n_steps=1,
    enable_progress_bar=False,
)
trainer.fit(Regression(), DataLoader(samples, batch_size=8, shuffle=True), ckpt_path=args.ckpt_path)
