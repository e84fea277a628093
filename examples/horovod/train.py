"""An ordinary Horovod script. It knows nothing of nodestage."""

import argparse
from pathlib import Path

import horovod.torch as hvd
import numpy as np
import torch
from PIL import Image
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--save-to", type=Path, required=True)
parser.add_argument("--resume", default="")
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

hvd.init()
classes = sorted(folder.name for folder in args.data.iterdir())
files = sorted(args.data.glob("*/*.png"))
mine = files[: len(files) // hvd.size() * hvd.size()][hvd.rank() :: hvd.size()]
images = torch.tensor(np.stack([np.asarray(Image.open(file)) for file in mine])) / 255
labels = torch.tensor([classes.index(file.parent.name) for file in mine])

model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, len(classes)))
first_epoch = 0
if args.resume:
    saved = torch.load(args.resume)
    model.load_state_dict(saved["model"])
    first_epoch = saved["epoch"]
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
optimizer = hvd.DistributedOptimizer(
    torch.optim.SGD(model.parameters(), lr=0.1), named_parameters=model.named_parameters()
)

for epoch in range(first_epoch, args.epochs):
    for batch in torch.randperm(len(mine)).split(32):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    accuracy = hvd.allreduce((model(images).argmax(1) == labels).float().mean())
    if hvd.rank() == 0:
        print(f"epoch {epoch + 1}: training accuracy {accuracy:.3f} over {hvd.size()} ranks")
        state = {"model": model.state_dict(), "epoch": epoch + 1}
        torch.save(state, args.save_to / f"epoch-{epoch + 1}.pt")
