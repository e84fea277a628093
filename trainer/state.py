"""Writes and reads the trainer's checkpoint, which is a folder of three files.

model.pt       the plain state dict, on the CPU
optimizer.pt   the optimizer's and the loss scaler's state
trainer.json   the step, the classes, the preprocessing and the metrics so far

Version 1 lacked `ranks`, `val_samples_digest`, `best`, `preprocessing` and some of `DataSignature`.
"""

from __future__ import annotations

import json
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nodestage.errors import NodestageError
from nodestage.protocol.codec import Malformed, decode, encode, require_version
from nodestage.trainer.metrics import BestEpoch, Epoch, TimedEpoch
from nodestage.trainer.models import put_weights
from nodestage.trainer.preprocessing import Preprocessing
from nodestage.trainer.signature import DataSignature

FORMAT = 2


@dataclass
class TrainerState:
    """How far training has come. It is `trainer.json`, where the signature's keys are inline."""

    signature: DataSignature
    optimizer: str
    ranks: list[int] | None = None  # the number of ranks, and `train.accumulate`
    val_samples_digest: str | None = None
    preprocessing: Preprocessing | None = None
    step: int = 0
    epoch_loss_sum: float = 0.0  # over all ranks, in the epoch under way
    epoch_samples: int = 0
    history: list[TimedEpoch | Epoch] = field(default_factory=list)
    best: BestEpoch | None = None

    def record_epoch(self, metrics: Epoch) -> bool:
        """Add an epoch to the history, and return whether it is the best so far."""
        self.history.append(metrics)
        top1 = metrics.val_top1
        if top1 is None or (self.best and top1 <= self.best.val_top1):
            return False
        self.best = BestEpoch(metrics.step, metrics.epoch, top1)
        return True


def tensors_of(model: nn.Module, optimizer: Any, scaler: Any) -> dict[str, Any]:
    state = {"optimizer": optimizer.state_dict(), "scaler": scaler.state_dict()}
    return {"model.pt": model.state_dict(), "optimizer.pt": state}


def files_of(state: TrainerState, model: nn.Module, optimizer: Any, scaler: Any) -> dict[str, Any]:
    """The contents of a checkpoint's files, by name."""
    fields = encode(state)
    record = {"version": FORMAT, **fields.pop("signature"), **fields}
    return {**tensors_of(model, optimizer, scaler), "trainer.json": json.dumps(record)}


def read_state(checkpoint: Path) -> TrainerState:
    try:
        record = decode(dict[str, Any], json.loads((checkpoint / "trainer.json").read_text()))
        if (version := record.get("version")) != 1:
            require_version(version, FORMAT, f"The checkpoint {checkpoint.name}")
        saved: TrainerState = decode(TrainerState, {**record, "signature": record})
    except (json.JSONDecodeError, Malformed) as error:
        raise NodestageError(
            f"{checkpoint.name}/trainer.json is damaged ({error}). Remove that checkpoint from "
            "`output`, or start over with --fresh."
        ) from None
    if version == 1:
        epochs, saved.history = saved.history, []
        for metrics in epochs:
            saved.record_epoch(metrics)
    return saved


def resume(
    checkpoint: Path,
    saved: TrainerState,
    now: TrainerState,
    model: nn.Module,
    optimizer: Any,
    scaler: Any,
) -> list[str]:
    """Load a checkpoint into `now`, the model and the optimizer. Return what is not exact."""
    now.step, notes = now.signature.resumed(saved.signature, saved.step)
    now.history = saved.history
    if now.step % now.signature.steps_per_epoch:
        now.epoch_loss_sum, now.epoch_samples = saved.epoch_loss_sum, saved.epoch_samples
    if saved.val_samples_digest in (None, now.val_samples_digest) or now.signature.shares:
        now.best = saved.best
    elif saved.best:
        notes.append("the validation samples are not the same, so the best epoch is sought anew")
    if saved.ranks not in (None, now.ranks) and not notes:
        notes.append("the samples are the same, but shared otherwise, so rounding will differ")
    load_weights(checkpoint, model)
    if saved.optimizer == now.optimizer:
        state = _read(checkpoint / "optimizer.pt")
        # Only the moments: the rate, the decay and the momentum follow the job as it now stands.
        groups = optimizer.state_dict()["param_groups"]
        optimizer.load_state_dict({"state": state["optimizer"]["state"], "param_groups": groups})
        _lay_out_like_parameters(optimizer)
        if state["scaler"]:
            scaler.load_state_dict(state["scaler"])
    else:
        notes.append(f"the optimizer was {saved.optimizer}, so its state starts anew")
    return notes


def _lay_out_like_parameters(optimizer: Any) -> None:
    """Give each of the optimizer's moments the memory layout of its parameter.

    Moments are saved contiguous. Beside channels-last weights, they would make the optimizer
    launch kernels for each tensor, and not for all at once.
    """
    for parameter, moments in optimizer.state.items():
        for name, moment in moments.items():
            if torch.is_tensor(moment) and moment.ndim and moment.stride() != parameter.stride():
                moments[name] = torch.empty_like(parameter).copy_(moment)


def load_weights(checkpoint: Path, model: nn.Module) -> None:
    weights = _read(checkpoint / "model.pt")
    try:
        put_weights(model, weights)
    except RuntimeError as error:
        raise NodestageError(
            f"The checkpoint {checkpoint.name} does not fit the model as it now stands: "
            f"{' '.join(str(error).split())[:400]} Undo the change, or start over with --fresh."
        ) from None


def _read(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise NodestageError(
            f"{path.parent.name}/{path.name} holds more than tensors and plain values, and "
            "loading it could run code. Remove that checkpoint from `output`."
        ) from None
