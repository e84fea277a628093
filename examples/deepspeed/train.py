"""Train a small regression model with DeepSpeed's ZeRO stage 2."""

import argparse

import deepspeed
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--save-dir", required=True)
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--save-interval", type=int, default=10)
args = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=1e-2),
    config={"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 2}},
)
engine.load_checkpoint(args.save_dir)  # the one that the file `latest` names, if there is one

while engine.global_steps < args.steps:
    # Each batch follows from the step and the rank, so there is no loader's state to save.
    torch.manual_seed(engine.global_steps * engine.world_size + engine.global_rank)
    inputs = torch.randn(8, 16).to(engine.device)
    loss = nn.functional.mse_loss(engine(inputs), inputs.sin().sum(dim=1, keepdim=True))
    engine.backward(loss)
    engine.step()
    if engine.global_steps % args.save_interval == 0:
        engine.save_checkpoint(args.save_dir)
        if engine.global_rank == 0:
            print(f"step {engine.global_steps}: loss {loss.item():.3f}")

deepspeed.comm.destroy_process_group()
