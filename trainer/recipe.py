"""What the trainer is asked to do, as the agent resolved it, and where this rank stands."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path

from nodestage.launch import data_variable, share_variable


@dataclass(frozen=True)
class Recipe:
    dataset: str
    model: str
    pretrained: bool
    image_size: int
    epochs: int
    batch_size: int
    optimizer: str
    lr: float
    momentum: float
    weight_decay: float
    warmup_epochs: float
    schedule: str
    flip: bool
    seed: int
    checkpoint_every: int | None
    reports: str  # the folder in which the agent looks for progress, metrics and the summary

    @classmethod
    def read(cls, path: str) -> Recipe:
        return cls(**json.loads(Path(path).read_text()))


@dataclass(frozen=True)
class Seat:
    """One rank's place in the run."""

    rank: int
    world: int
    node: int
    local_rank: int
    local_world: int
    partitioned: bool
    cuda: bool
    threads: int
    data: Path
    checkpoints: Path
    resume: Path | None
    save_flag: Path

    @property
    def among_readers(self) -> tuple[int, int]:
        """Its place among the ranks that read the same samples, and their number."""
        return (self.local_rank, self.local_world) if self.partitioned else (self.rank, self.world)

    @classmethod
    def from_environment(cls, dataset: str) -> Seat:
        env = os.environ
        return cls(
            rank=int(env["RANK"]),
            world=int(env["WORLD_SIZE"]),
            local_rank=int(env["LOCAL_RANK"]),
            node=int(env["GROUP_RANK"]),
            local_world=int(env["LOCAL_WORLD_SIZE"]),
            partitioned=share_variable(dataset) in env,
            cuda=env["NODESTAGE_DEVICE"] == "cuda",
            threads=max(1, int(env.get("OMP_NUM_THREADS", "1").partition(",")[0] or 1)),
            data=Path(env[data_variable(dataset)]),
            checkpoints=Path(env["NODESTAGE_CHECKPOINTS"]),
            resume=Path(env["NODESTAGE_RESUME"]) if env["NODESTAGE_RESUME"] else None,
            save_flag=Path(env["NODESTAGE_SAVE_FLAG"]),
        )
