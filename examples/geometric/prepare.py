"""Write Zachary's karate club (J. Anthropol. Res. 33, 1977), as PyG has it, to a folder."""

import sys
from pathlib import Path

import torch
from torch_geometric.datasets import KarateClub

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
graph = KarateClub()[0]
for name in ("x", "edge_index", "y"):
    torch.save(graph[name], folder / f"{name}.pt")
