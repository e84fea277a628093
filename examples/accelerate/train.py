"""Train a small regression model with Accelerate, which names and finds its own checkpoints."""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration, set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--project-dir", type=Path, required=True)
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--cpu", action="store_true")
args = parser.parse_args()

project = ProjectConfiguration(args.project_dir, automatic_checkpoint_naming=True, total_limit=2)
# A checkpoint does not hold the default sampler's state. This one's order follows from the epoch.
loading = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0)
accelerator = Accelerator(cpu=args.cpu, project_config=project, dataloader_config=loading)
set_seed(0)
inputs = torch.randn(160, 16)
samples = TensorDataset(inputs, inputs.sin().sum(dim=1, keepdim=True))
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
loader = DataLoader(samples, batch_size=8, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
set_seed(0, device_specific=True)

# There is one checkpoint an epoch, so a checkpoint's number is its epoch.
saved = [int(path.name.split("_")[1]) for path in args.project_dir.glob("checkpoints/checkpoint_*")]
if saved:
    accelerator.load_state()
    project.iteration = max(saved) + 1

for epoch in range(project.iteration, args.epochs):
    loader.set_epoch(epoch)
    for inputs, targets in loader:
        loss = nn.functional.mse_loss(model(inputs), targets)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.print(f"epoch {epoch + 1}: loss {loss.item():.3f}")
    accelerator.save_state()

accelerator.wait_for_everyone()
accelerator.save_model(model, args.project_dir)
accelerator.end_training()
