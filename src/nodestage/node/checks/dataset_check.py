"""Letting the job's program refuse a staged dataset, before any rank starts."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys

from nodestage.errors import NodestageError
from nodestage.node.ranks.starter import BUNDLE
from nodestage.protocol.job import PreCheck
from nodestage.protocol.timing import Timing


def run_pre_check(check: PreCheck, folder: str, timing: Timing) -> None:
    """Raise if the check refuses the dataset. If it fails or is slow, the ranks will find out."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        answer = subprocess.run(
            [sys.executable, "-m", check.module, folder],
            cwd=BUNDLE,
            env={**os.environ, "PYTHONPATH": BUNDLE},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timing.short_program_s,
        )
        if answer.returncode == check.refusal_code:
            raise NodestageError(f"{check.problem} {answer.stdout.strip()} {check.remedy}")
