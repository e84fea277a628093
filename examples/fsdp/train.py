"""Train a small regression model with FSDP2, and save it with torch.distributed.checkpoint."""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class TrainingState:
    """What a checkpoint holds. `dcp` calls these two methods when it saves and loads."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.model, self.optimizer, self.step = model, optimizer, 0

    def state_dict(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        self.step = state["step"]


parser = argparse.ArgumentParser()
parser.add_argument("--save-dir", type=Path, required=True)
parser.add_argument("--resume")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--save-interval", type=int, default=10)
parser.add_argument("--async-save", action="store_true", help="train on while a save is written")
args = parser.parse_args()

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
# A save in the background needs a group of its own, or its collectives mix with the training's.
save_group = dist.new_group(backend="gloo")

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 2))
fully_shard(model, mesh=init_device_mesh("cpu", (world_size,)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
state = TrainingState(model, optimizer)
if args.resume:
    dcp.load({"training": state}, checkpoint_id=args.resume)

saving = None
while state.step < args.steps:
    # Each batch follows from the step and the rank, so there is no loader's state to save.
    torch.manual_seed(state.step * world_size + rank)
    inputs = torch.randn(8, 16)
    loss = nn.functional.mse_loss(model(inputs), inputs[:, :2].sin())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    state.step += 1
    if state.step % args.save_interval == 0:
        if saving:
            saving.result()
        save = dcp.async_save if args.async_save else dcp.save
        folder = args.save_dir / f"step-{state.step}"
        result = save({"training": state}, checkpoint_id=folder, process_group=save_group)
        saving = result if args.async_save else None
        if rank == 0:
            print(f"step {state.step}: loss {loss.item():.3f}")

if saving:
    saving.result()
dist.barrier(save_group)  # gloo can abort an exit that comes straight after a save
dist.destroy_process_group()
