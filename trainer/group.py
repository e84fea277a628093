"""Sets up a rank's device, precision and process groups, and offers small collectives."""

from __future__ import annotations

import contextlib
import random
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from nodestage.protocol.timing import Timing
from nodestage.trainer.recipe import Position


class RankGroup:
    def __init__(self, position: Position, cuda: bool, timing: Timing) -> None:
        self.position, timeout = position, timedelta(seconds=timing.collective_s)
        self.device = torch.device("cuda", position.local_rank) if cuda else torch.device("cpu")
        self._half: torch.dtype | None = None
        if cuda:
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.benchmark = True
            dist.init_process_group("nccl", timeout=timeout, device_id=self.device)
        else:
            dist.init_process_group("gloo", timeout=timeout)
        # Small sums go over gloo, where waiting for one does not stall the GPU's queue.
        self.gloo: Any = dist.new_group(backend="gloo", timeout=timeout)
        if cuda:
            (too_old,) = self.sum(torch.cuda.get_device_capability(self.device) < (8, 0))
            self._half = torch.float16 if too_old else torch.bfloat16
        self.scaler = torch.amp.GradScaler("cuda", enabled=self._half == torch.float16)

    def autocast(self) -> Any:
        return torch.autocast("cuda", self._half) if self._half else contextlib.nullcontext()

    def seed(self, seed: int) -> None:
        """Seed every generator that a model may draw from.

        `torch.manual_seed` would also queue work for every kind of device that is absent.
        """
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def sum(self, *values: float) -> list[float]:
        """Sum each value over the ranks."""
        totals = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(totals, group=self.gloo)
        return totals.tolist()

    def gather(self, value: Any) -> list[Any]:
        """Return the values of all ranks."""
        gathered: list[Any] = [None] * self.position.world
        dist.all_gather_object(gathered, value, group=self.gloo)
        return gathered

    def broadcast_buffers(self, model: torch.nn.Module) -> None:
        """Give all ranks rank 0's batch statistics, which are the ones that get saved."""
        for buffer in model.buffers():
            dense = buffer.contiguous()  # NCCL sends nothing else
            dist.broadcast(dense, src=0)
            if dense is not buffer:
                buffer.copy_(dense)

    def close(self) -> None:
        self.sum(0)  # no rank disconnects while another is still saving
        dist.destroy_process_group()
