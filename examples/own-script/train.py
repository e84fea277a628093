"""An ordinary torchrun script. It knows nothing of nodestage."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import datasets, transforms

parser = argparse.ArgumentParser()
parser.add_argument("--data", required=True)
parser.add_argument("--save-to", type=Path, required=True)
parser.add_argument("--resume", default="")
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

dist.init_process_group("gloo")
images = datasets.ImageFolder(args.data, transforms.ToTensor())
sampler = DistributedSampler(images)
model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 28 * 28, len(images.classes)))
first_epoch = 0
if args.resume:
    saved = torch.load(args.resume)
    model.load_state_dict(saved["model"])
    first_epoch = saved["epoch"]
ddp = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

for epoch in range(first_epoch, args.epochs):
    sampler.set_epoch(epoch)
    for inputs, labels in DataLoader(images, batch_size=32, sampler=sampler):
        loss = nn.functional.cross_entropy(ddp(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}")
        state = {"model": model.state_dict(), "epoch": epoch + 1}
        torch.save(state, args.save_to / f"epoch-{epoch + 1}.pt")

dist.barrier()
dist.destroy_process_group()
