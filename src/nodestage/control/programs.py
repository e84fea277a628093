"""What the nodes are told of the program that a job runs: a script, or the built-in trainer."""

from __future__ import annotations

import os

from nodestage.protocol.codec import Json
from nodestage.protocol.command import Command
from nodestage.protocol.job import PreCheck, Program, Requirements
from nodestage.protocol.timing import Timing

_KEYS_THAT_CHOOSE_SAMPLES = (
    *("train_path", "train_labels", "image_key", "label_key", "label_offset"),
    *("train_rows", "val_rows", "class_from", "ignore"),
)
_TRAINER_REQUIREMENTS = Requirements(
    needed_by="the built-in trainer",
    modules={"torch": "torch", "torchvision": "torchvision", "nvidia.dali": "DALI"},
    remedy="Install nodestage's `trainer` extra (pip install '.[trainer]' in its checkout), "
    "or point `cluster.python` at a Python that has them.",
)


def script_program(command: Command) -> Program:
    return Program(identity={"model": None, "command": command})


def trainer_program(recipe: Json, timing: Timing) -> Program:
    # None where the job gives none of these keys, as in records from before they existed.
    split = {key: recipe[key] for key in _KEYS_THAT_CHOOSE_SAMPLES if recipe.get(key)} or None
    finds_samples_itself = recipe["epochs"] and not recipe["train_path"]
    return Program(
        bundle_entry="trainer",
        checkpoints_appear_whole=True,
        checkpoints_may_move=True,
        takes_sigterm=False,
        hang_timeout_s=timing.stall_s,
        fatal_exit_code=os.EX_CONFIG,
        identity={"model": recipe["model"], "command": None, "training split": split},
        identity_dataset=recipe["dataset"],
        epochs=recipe["epochs"],
        requirements=_TRAINER_REQUIREMENTS,
        pre_check=_samples_check(recipe["dataset"]) if finds_samples_itself else None,
    )


def _samples_check(dataset: str) -> PreCheck:
    return PreCheck(
        module="nodestage.trainer.data.look",
        dataset=dataset,
        refusal_code=os.EX_CONFIG,
        problem=f"The dataset {dataset} has no images, TFRecords or tars.",
        remedy="Check its `source`, or name its shards in `train.train_path`.",
    )
