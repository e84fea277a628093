"""Refusing a dataset that the built-in trainer can find nothing in, before any rank starts."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys

from nodestage.errors import NodestageError
from nodestage.node.ranks.starter import BUNDLE
from nodestage.protocol.codec import Json

_NOTHING = 78
_TIMEOUT_S = 60


def require_samples(recipe: Json | None, staged: dict[str, Json]) -> None:
    """What counts as a sample is the trainer's to say. If in doubt, the ranks will find out."""
    if not recipe or recipe["train_path"] or not recipe["epochs"]:
        return
    name = recipe["dataset"]
    with contextlib.suppress(subprocess.TimeoutExpired):
        answer = subprocess.run(
            [sys.executable, "-m", "nodestage.trainer.data.look", staged[name]["path"]],
            cwd=BUNDLE,
            env={**os.environ, "PYTHONPATH": BUNDLE},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
        if answer.returncode == _NOTHING:
            raise NodestageError(
                f"The dataset {name} has no images, TFRecords or tars. {answer.stdout.strip()} "
                "Check its `source`, or name its shards in `train.train_path`."
            )
