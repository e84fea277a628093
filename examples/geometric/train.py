"""Node classification with DDP. Every rank maps the whole graph, and learns from its own nodes."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch_geometric.nn import GraphSAGE

parser = argparse.ArgumentParser()
parser.add_argument("--graph", type=Path, required=True)
parser.add_argument("--save-to", type=Path, required=True)
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()

dist.init_process_group("gloo")
# Mapped and not read, so that a node's ranks share one copy in the page cache.
x, edges, y = (torch.load(args.graph / f"{n}.pt", mmap=True) for n in ("x", "edge_index", "y"))
training, held_out = torch.arange(0, len(y), 2), torch.arange(1, len(y), 2)
mine = training[dist.get_rank() :: dist.get_world_size()]

torch.manual_seed(0)
model = GraphSAGE(x.shape[1], 32, num_layers=2, out_channels=int(y.max()) + 1)
ddp = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(args.steps):
    optimizer.zero_grad()
    nn.functional.cross_entropy(ddp(x, edges)[mine], y[mine]).backward()
    optimizer.step()

if dist.get_rank() == 0:
    right = model(x, edges).argmax(1)[held_out] == y[held_out]
    print(f"{int(right.sum())} of {len(held_out)} held-out nodes are right")
    torch.save(model.state_dict(), args.save_to / "model.pt")
dist.barrier()
dist.destroy_process_group()
