"""Running the programs that look at staged datasets before any rank starts."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from nodestage.errors import NodestageError
from nodestage.node.context import Context
from nodestage.node.ranks.starter import BUNDLE
from nodestage.protocol.codec import decode, encode
from nodestage.protocol.job import PreCheck
from nodestage.protocol.launch import data_variable, share_variable
from nodestage.protocol.replies import StagedDataset
from nodestage.protocol.steps import IndexData, SummarizeData
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import Deadline
from nodestage.system.text import decode_utf8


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


def run_survey(
    context: Context, staged: dict[str, StagedDataset], step: IndexData | SummarizeData
) -> object:
    """Have the trainer's readers answer the step, in a process of their own with no GPU."""
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    env |= {data_variable(name): copy.path for name, copy in staged.items()}
    env |= {share_variable(name): str(c.share) for name, c in staged.items() if c.share is not None}
    command, pipe = [sys.executable, BUNDLE, "data", step.name], subprocess.PIPE
    with (
        subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, stderr=pipe) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        ended = pool.submit(process.communicate, json.dumps(encode(step)).encode())
        limit = Deadline(context.job.timing.listing_s)
        if not any(ended.done() for _ in limit.polls(stop=context.stop)):
            process.kill()
            context.refuse_if_stopping()
            raise NodestageError(f"The datasets were not indexed within {limit.limit_s:.0f} s.")
    answer, errors = ended.result()
    said = context.journal.scrubber.text(decode_utf8(errors))[-8000:].strip()
    if process.returncode == os.EX_CONFIG:
        raise NodestageError(said)
    if process.returncode:
        raise NodestageError(
            f"The trainer's readers ended with code {process.returncode}:\n{said}\nCheck that the "
            "node has memory to spare, and that its Python has nodestage's `trainer` extra."
        )
    return decode(step.reply_type, json.loads(answer.splitlines()[-1]))
