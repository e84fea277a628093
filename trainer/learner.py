"""Runs one step of training, or one pass of validation. It needs torch alone, and no DALI."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from nodestage.errors import TransientError
from nodestage.trainer import models
from nodestage.trainer.group import RankGroup
from nodestage.trainer.metrics import Validation
from nodestage.trainer.order import Batch
from nodestage.trainer.stopwatch import StepPhase, Stopwatch


class DeviceBatch(NamedTuple):
    """A batch as the model takes it."""

    images: torch.Tensor
    labels: torch.Tensor
    batch: Batch


@contextlib.contextmanager
def _explain_out_of_memory() -> Generator[None]:
    """Add the remedy to an error about a full GPU."""
    try:
        yield
    except torch.cuda.OutOfMemoryError as error:
        raise TransientError(  # it may be another process that holds the memory
            f"{str(error).partition(' If reserved')[0]}\nRaise `train.accumulate`, which takes the "
            "same batch in smaller parts, or lower `train.batch_size`."
        ) from None


class Learner:
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        group: RankGroup,
        *,
        parts: int = 1,
        label_smoothing: float = 0.0,
        compiled: bool = False,
    ) -> None:
        """Give all ranks rank 0's weights. A step's gradient is summed over `parts` batches."""
        self._model, self._optimizer, self._group = model, optimizer, group
        self._parts, self._label_smoothing = parts, label_smoothing
        cuda = group.device.type == "cuda"
        self.stopwatch = Stopwatch(cuda)
        self._ddp = DistributedDataParallel(
            model, device_ids=[group.device.index] if cuda else None, gradient_as_bucket_view=True
        )
        # Training never reads batch statistics, so ranks need not wait for each other's.
        self._ddp.broadcast_buffers = models.has_other_state(model)
        # If dynamic, an epoch's last, smaller batch would switch to a slower graph for good.
        self._forward: Any = torch.compile(self._ddp, dynamic=False) if compiled else self._ddp
        # The first layer's gradient comes last. After it, a rank only waits for the others.
        first = next(parameter for parameter in model.parameters() if parameter.requires_grad)
        first.register_post_accumulate_grad_hook(lambda _: self.stopwatch.mark(StepPhase.COMPUTE))

    @_explain_out_of_memory()
    def dry_run(self, taken: DeviceBatch) -> None:
        """Run a forward and a backward pass, and undo their effects.

        DDP regroups the gradients after its first step, which changes the order in which more
        than two ranks' are added. A resumed run must not round its first step otherwise.
        """
        buffers = [buffer.clone() for buffer in self._model.buffers()]
        self._backward(taken)
        self._optimizer.zero_grad()
        with torch.no_grad():
            for buffer, before in zip(self._model.buffers(), buffers, strict=True):
                buffer.copy_(before)

    @_explain_out_of_memory()
    def step(self, take: Callable[[], DeviceBatch], lr: float) -> tuple[torch.Tensor, int, int]:
        """Train for a step. Return this rank's sum of losses and its samples, and all ranks'."""
        self.stopwatch.start()
        scaler, loss_sums, counted = self._group.scaler, [], 0
        for part in range(self._parts):
            _, _, batch = taken = take()
            self.stopwatch.mark(StepPhase.WAIT)
            with self._ddp.no_sync() if part < self._parts - 1 else contextlib.nullcontext():
                loss_sums.append(self._backward(taken))
            counted += batch.counted
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        scaler.step(self._optimizer)
        scaler.update()
        self._optimizer.zero_grad()
        self.stopwatch.stop(counted)
        return torch.stack(loss_sums).sum(), counted, batch.global_size

    def _backward(self, taken: DeviceBatch) -> torch.Tensor:
        """Add a batch's gradient, and return its sum of losses."""
        images, labels, batch = taken
        with self._group.autocast():
            losses = functional.cross_entropy(
                self._forward(images),
                labels,
                reduction="none",
                label_smoothing=self._label_smoothing,
            )
        loss_sum = losses[: batch.counted].sum()
        # DDP averages over ranks. This makes it the mean over samples, however they are shared.
        weight = self._group.position.world / max(batch.global_size, 1)
        self._group.scaler.scale(loss_sum * weight).backward()
        return loss_sum.detach()

    @torch.no_grad()
    def validate(
        self, batches: Iterable[DeviceBatch], give_up: Callable[[], bool]
    ) -> Validation | None:
        """Evaluate the model on all ranks' batches.

        It runs without DDP, so ranks may have different numbers of batches. `give_up` is called
        before each batch, and if it returns true on any rank, all get None.
        """
        self._group.broadcast_buffers(self._model)
        self._model.eval()
        sums = torch.zeros(3, dtype=torch.float64, device=self._group.device)
        seen, gave_up = 0, False
        for images, labels, _ in batches:
            if gave_up := give_up():
                break
            with self._group.autocast():
                logits = self._model(images).float()
            hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
            loss = functional.cross_entropy(logits, labels, reduction="sum")
            sums += torch.stack([loss, hits[:, 0].sum().float(), hits.sum().float()])
            seen += len(labels)
        self._model.train()
        loss_sum, top1, top5, count, any_gave_up = self._group.sum(*sums.tolist(), seen, gave_up)
        if any_gave_up:
            return None
        mean_loss = loss_sum / count if math.isfinite(loss_sum) else None
        return Validation(mean_loss, top1 / count, top5 / count, int(count))
