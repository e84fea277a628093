"""This rank among the others: its device, its precision and the sums that all must agree on."""

from __future__ import annotations

import contextlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from nodestage.trainer.recipe import Seat

# The agents end a gang that has lost a rank long before this.
_TIMEOUT = timedelta(minutes=30)


class Group:
    def __init__(self, seat: Seat) -> None:
        self.device = torch.device("cuda", seat.local_rank) if seat.cuda else torch.device("cpu")
        self._local_rank = seat.local_rank
        self._half: torch.dtype | None = None
        if seat.cuda:
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.benchmark = True
            dist.init_process_group("nccl", timeout=_TIMEOUT, device_id=self.device)
        else:
            dist.init_process_group("gloo", timeout=_TIMEOUT)
        # Small sums go over gloo, where waiting for one does not stall the GPU's queue.
        self._side: Any = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        if seat.cuda:
            (too_old,) = self.sum(torch.cuda.get_device_capability(self.device) < (8, 0))
            self._half = torch.float16 if too_old else torch.bfloat16
        self.scaler = torch.amp.GradScaler("cuda", enabled=self._half == torch.float16)

    def autocast(self) -> Any:
        return torch.autocast("cuda", self._half) if self._half else contextlib.nullcontext()

    def sum(self, *values: float) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(totals, group=self._side)
        return totals.tolist()

    def gather_nodes(self, value: Any) -> list[Any]:
        """Each node's value, in the nodes' order."""
        gathered: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, (self._local_rank, value), group=self._side)
        return [each for local_rank, each in gathered if local_rank == 0]

    def vote(self, yes: bool) -> Vote:
        """Begin asking whether any rank says yes. It costs nothing if work is done meanwhile."""
        return Vote(yes, self._side)

    def share_buffers(self, model: torch.nn.Module) -> None:
        """Give all ranks rank 0's batch statistics, which are the ones that get saved."""
        for buffer in model.buffers():
            dist.broadcast(buffer, src=0)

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
