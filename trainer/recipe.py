"""Reads a rank's inputs: the recipe file that the agent wrote, and the environment."""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path

from nodestage.protocol.codec import decode
from nodestage.protocol.launch import data_variable, share_variable
from nodestage.protocol.timing import Timing
from nodestage.trainer.data.dataset import DataRequest
from nodestage.trainer.data.local import DatasetFolder
from nodestage.trainer.data.samples import DataKeys


@dataclass(frozen=True)
class Recipe(DataKeys):
    """What the trainer is asked to do. The job file's keys are explained in spec/recipe.py."""

    _: dataclasses.KW_ONLY
    dataset: str
    val_dataset: str | None
    label_offset: int
    num_classes: int | None
    check_images: str
    bad_images: str
    shrink: int | None
    model: str
    pretrained: bool
    image_size: int | None
    epochs: int
    batch_size: int
    accumulate: int
    optimizer: str
    lr: float
    momentum: float
    weight_decay: float
    warmup_epochs: float
    schedule: str
    label_smoothing: float
    flip: bool
    seed: int
    checkpoint_every: int | None
    compile: bool
    loader_threads: int | None
    prefetch: int
    decode: str
    datasets: list[str]  # all of the job's
    pruned: bool  # whether the agent removes old checkpoints
    reports: str = ""  # the folder in which the agent looks for progress, metrics and the summary
    logs: str = ""  # the folder whose files go to the attempt's logs
    timing: Timing = dataclasses.field(default_factory=Timing)

    @classmethod
    def read(cls, path: str) -> Recipe:
        return decode(cls, json.loads(Path(path).read_text()))

    def data_request(self, threads: int, resuming: bool = False) -> DataRequest:
        """What to open, with each dataset's name resolved to its folder on this node."""

        def source(name: str) -> DatasetFolder:
            return DatasetFolder(
                Path(os.environ[data_variable(name)]), share_variable(name) in os.environ
            )

        separate = self.val_dataset if self.val_dataset != self.dataset else None
        return DataRequest(
            train=source(self.dataset),
            val=source(separate) if separate else None,
            others=[source(n).path for n in self.datasets if n not in (self.dataset, separate)],
            choices=DataKeys(
                **{f.name: getattr(self, f.name) for f in dataclasses.fields(DataKeys)}
            ),
            label_offset=self.label_offset,
            num_classes=self.num_classes,
            check_images=self.check_images,
            bad_images=self.bad_images,
            shrink=self.shrink,
            evaluate_only=not self.epochs,
            threads=threads,
            resuming=resuming,
        )


@dataclass(frozen=True)
class Position:
    """One rank's place among the others."""

    rank: int = 0
    world: int = 1
    node: int = 0
    local_rank: int = 0
    local_world: int = 1

    @classmethod
    def from_environment(cls) -> Position:
        """Read torchrun's variables. Without them, this is the only rank."""
        env = os.environ
        return cls(
            rank=int(env.get("RANK", 0)),
            world=int(env.get("WORLD_SIZE", 1)),
            node=int(env.get("GROUP_RANK", env.get("NODE_RANK", 0))),
            local_rank=int(env.get("LOCAL_RANK", 0)),
            local_world=int(env.get("LOCAL_WORLD_SIZE", 1)),
        )


def threads_for_rank(position: Position) -> int:
    """How many CPUs this rank may use.

    The agent puts that in OMP_NUM_THREADS. Outside a job it is ignored, as torchrun always puts 1.
    """
    in_a_job = "NODESTAGE_NODE" in os.environ
    given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] if in_a_job else ""
    return max(1, int(given or len(os.sched_getaffinity(0)) // position.local_world))


@dataclass(frozen=True)
class RankEnv:
    """What the agent gives a rank to work with."""

    position: Position
    node_name: str
    cuda: bool
    checkpoints: Path
    resume: Path | None
    save_flag: Path

    @classmethod
    def from_environment(cls) -> RankEnv:
        env = os.environ
        return cls(
            position=Position.from_environment(),
            node_name=env["NODESTAGE_NODE"],
            cuda=env["NODESTAGE_DEVICE"] == "cuda",
            checkpoints=Path(env["NODESTAGE_CHECKPOINTS"]),
            resume=Path(env["NODESTAGE_RESUME"]) if env["NODESTAGE_RESUME"] else None,
            save_flag=Path(env["NODESTAGE_SAVE_FLAG"]),
        )
