"""This rank among the others: its device, its precision and the sums that all must agree on."""

from __future__ import annotations

import contextlib
import random
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from nodestage.trainer.recipe import Position

# The agents end a gang that has lost a rank long before this.
_TIMEOUT = timedelta(minutes=30)


class Group:
    def __init__(self, position: Position, cuda: bool) -> None:
        self.position = position
        self.device = torch.device("cuda", position.local_rank) if cuda else torch.device("cpu")
        self._half: torch.dtype | None = None
        if cuda:
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.benchmark = True
            dist.init_process_group("nccl", timeout=_TIMEOUT, device_id=self.device)
        else:
            dist.init_process_group("gloo", timeout=_TIMEOUT)
        # Small sums go over gloo, where waiting for one does not stall the GPU's queue.
        self.side: Any = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        if cuda:
            (too_old,) = self.sum(torch.cuda.get_device_capability(self.device) < (8, 0))
            self._half = torch.float16 if too_old else torch.bfloat16
        self.scaler = torch.amp.GradScaler("cuda", enabled=self._half == torch.float16)

    def autocast(self) -> Any:
        return torch.autocast("cuda", self._half) if self._half else contextlib.nullcontext()

    def seed(self, seed: int) -> None:
        """`torch.manual_seed` would also queue work for every kind of device that is absent."""
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def sum(self, *values: float) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(totals, group=self.side)
        return totals.tolist()

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value."""
        gathered: list[Any] = [None] * self.position.world
        dist.all_gather_object(gathered, value, group=self.side)
        return gathered

    def vote(self, yes: bool) -> Vote:
        """Begin asking whether any rank says yes. It costs nothing if work is done meanwhile."""
        return Vote(yes, self.side)

    def share_buffers(self, model: torch.nn.Module) -> None:
        """Give all ranks rank 0's batch statistics, which are the ones that get saved."""
        for buffer in model.buffers():
            dense = buffer.contiguous()  # NCCL sends nothing else
            dist.broadcast(dense, src=0)
            if dense is not buffer:
                buffer.copy_(dense)

    def close(self) -> None:
        self.sum(0)  # no rank hangs up on one that is still saving
        dist.destroy_process_group()


class Vote:
    def __init__(self, yes: bool, group: Any) -> None:
        self._count = torch.tensor([float(yes)])
        self._work = dist.all_reduce(self._count, group=group, async_op=True)

    def carried(self) -> bool:
        assert self._work is not None
        self._work.wait()
        return bool(self._count.item())
