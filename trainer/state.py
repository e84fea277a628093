"""The trainer's checkpoint: a folder `step-N` that appears whole, by a rename.

model.pt       the plain state dict, on the CPU
optimizer.pt   the optimizer's and the loss scaler's state
trainer.json   the step, the classes and the metrics so far
"""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nodestage.wire import Json, require_version

FORMAT = 1


@dataclass
class Progress:
    classes: list[str]
    steps_per_epoch: int
    batch_size: int
    optimizer: str
    shares: list[int]  # each node's training samples, if the data is partitioned
    step: int = 0
    epoch_loss_sum: float = 0.0  # over all ranks, in the epoch under way
    epoch_samples: int = 0
    history: list[Json] = field(default_factory=list)


def save(folder: Path, progress: Progress, model: nn.Module, optimizer: Any, scaler: Any) -> None:
    name = f"step-{progress.step:08d}"
    aside = folder / f".{name}.tmp"
    aside.mkdir(exist_ok=True)
    weights = {key: value.cpu() for key, value in model.state_dict().items()}
    torch.save(weights, aside / "model.pt")
    state = {"optimizer": optimizer.state_dict(), "scaler": scaler.state_dict()}
    torch.save(state, aside / "optimizer.pt")
    record = {"version": FORMAT, **dataclasses.asdict(progress)}
    (aside / "trainer.json").write_text(json.dumps(record, indent=1))
    aside.rename(folder / name)


def load(
    checkpoint: Path, now: Progress, model: nn.Module, optimizer: Any, scaler: Any
) -> tuple[Progress, int, list[str]]:
    """Returns where to go on from, the step that was saved, and what could not be carried over."""
    record = json.loads((checkpoint / "trainer.json").read_text())
    require_version(record.pop("version"), FORMAT, f"The checkpoint {checkpoint.name}")
    saved, notes = Progress(**record), []
    model.load_state_dict(_read(checkpoint / "model.pt"))
    if saved.optimizer == now.optimizer:
        state = _read(checkpoint / "optimizer.pt")
        # Only the moments: the rate, the decay and the momentum follow the job as it now stands.
        groups = optimizer.state_dict()["param_groups"]
        optimizer.load_state_dict({"state": state["optimizer"]["state"], "param_groups": groups})
        if state["scaler"]:
            scaler.load_state_dict(state["scaler"])
    else:
        notes.append(f"the optimizer was {saved.optimizer}, so its state starts anew")
    if saved.shares != now.shares and saved.step % saved.steps_per_epoch:
        notes.append(
            "the data is shared out anew, so this epoch repeats some samples and skips some"
        )
    if saved.batch_size == now.batch_size:
        kept = dataclasses.replace(saved, optimizer=now.optimizer, shares=now.shares)
        return kept, saved.step, notes
    epoch = saved.step // saved.steps_per_epoch
    notes.append(f"batch_size was {saved.batch_size}, so epoch {epoch + 1} starts from its top")
    moved = dataclasses.replace(now, step=epoch * now.steps_per_epoch, history=saved.history)
    return moved, saved.step, notes


def _read(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True)
