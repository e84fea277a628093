"""Telling a script's logs from its checkpoints, since many scripts keep both in one folder."""

from __future__ import annotations

import re
from collections.abc import Iterable

from nodestage.protocol.checkpoints import Commit

_LOG = re.compile(r".*\.(log|csv|jsonl)|(.*[/_-])?log\.txt|.*\.tfevents\..*")
# These usually name logs, but may hold a model: LightGBM saves `model.txt`, and YOLO in `runs/`.
_AMBIGUOUS = re.compile(r".*\.(txt|out)|.*tfevents.*|logs?|runs|tb|tensorboard|wandb")


def is_only_logs(commit: Commit) -> bool:
    """Return whether every file of the commit is surely a log, so there is nothing to resume."""
    return all(_LOG.fullmatch(file.path) for file in commit.files)


def may_be_log(name: str) -> bool:
    """Return whether a candidate is too likely a log for a cancel to wait until it is written."""
    return bool(_LOG.fullmatch(name) or _AMBIGUOUS.fullmatch(name))


def newest_checkpoint(commits: Iterable[Commit]) -> Commit | None:
    """Return the commit to resume from. Logs are written last, so they count only if all are."""
    return max(commits, key=lambda each: (not is_only_logs(each), each.age_order), default=None)
