"""The shapes of MLPerf Storage v2.0's training workloads, and what a user may set."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class StorageWorkload:
    sample_bytes: int
    samples_per_file: int
    batch: int  # for each accelerator
    read_threads: int  # likewise
    step_s: dict[str, float]  # by accelerator
    threshold: float  # the least utilisation that counts as fed


ACCELERATORS = ("h100", "a100")
WORKLOADS = {
    "unet3d": StorageWorkload(146_600_628, 1, 7, 4, {"h100": 0.323, "a100": 0.636}, 0.9),
    "resnet50": StorageWorkload(114_660, 1251, 400, 8, {"h100": 0.224, "a100": 0.435}, 0.9),
    "cosmoflow": StorageWorkload(2_828_486, 1, 1, 4, {"h100": 0.0035, "a100": 0.00551}, 0.7),
}
UNET3D_CHECKPOINT_BYTES = 499_153_191


@dataclass(frozen=True)
class Settings:
    workloads: list[str]
    accelerator: str
    step_s: float | None  # in place of the accelerator's
    read_threads: int | None
    direct: bool
    size_bytes: int | None  # of each node's files
    seconds: float
    checkpoint_bytes: int  # over all ranks
