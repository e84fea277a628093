"""Trains a byte-level language model on the job's dataset `text`, through `nodestage.shards`.

Ranks get about equal bytes but not equal batches, so training is counted in steps, and each rank
goes on to its next epoch by itself.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet
import torch
import torch.distributed as dist
from torch import nn

import nodestage

CONTEXT, BATCH, WIDTH = 64, 64, 64


class Batches:
    """This rank's batches, without end. Its state is the epoch, the files and a place in one."""

    def __init__(self, epoch: int = 0, files: dict | None = None, taken: int = 0) -> None:
        self.begin(epoch)
        self.taken = taken
        if files:
            self.shards.load_state_dict(files)

    def begin(self, epoch: int) -> None:
        self.epoch, self.shards = epoch, nodestage.shards("text", epoch, pattern="*.parquet")

    def state_dict(self) -> dict:
        return {"epoch": self.epoch, "files": self.shards.state_dict(), "taken": self.taken}

    def __iter__(self) -> Iterator[torch.Tensor]:
        while True:
            for path in self.shards:
                text = "\n".join(pyarrow.parquet.read_table(path)["text"].to_pylist())
                tokens = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).long()
                for batch in tokens.unfold(0, CONTEXT + 1, CONTEXT).split(BATCH)[self.taken :]:
                    self.taken += 1
                    yield batch
                self.taken = 0
            self.begin(self.epoch + 1)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, 256)
        self.recur = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.recur(self.embed(tokens))[0])


parser = argparse.ArgumentParser()
parser.add_argument("--save-to", type=Path, required=True)
parser.add_argument("--resume", type=Path)
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--save-every", type=int, default=100)
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
model, rank = Model(), dist.get_rank()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
saved = {"step": 0, "batches": [{}] * dist.get_world_size()}
if args.resume:
    saved = torch.load(args.resume)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
batches = Batches(**saved["batches"][rank])
ddp = nn.parallel.DistributedDataParallel(model)

for step, batch in zip(range(saved["step"] + 1, args.steps + 1), batches, strict=False):
    loss = nn.functional.cross_entropy(ddp(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % args.save_every == 0:
        dist.all_gather_object(places := [None] * dist.get_world_size(), batches.state_dict())
        if rank == 0:
            print(f"step {step}: loss {loss.item():.3f}")
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**state, "step": step, "batches": places}, args.save_to / f"step-{step}.pt")

dist.barrier()
dist.destroy_process_group()
