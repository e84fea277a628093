"""What several commands begin with: reading the job file, and starting agents on its nodes."""

from __future__ import annotations

import contextlib
import os
from argparse import Namespace
from collections.abc import Generator

from nodestage.cli.text import tell
from nodestage.control.allocation import Allocation
from nodestage.control.plan import Plan
from nodestage.errors import NodestageError
from nodestage.report.observer import WaitingNews
from nodestage.spec import Job, load_job


def read_job(args: Namespace, *, training: bool) -> Job:
    return load_job(args.job, args.set, training=training, overrides_folder=os.getcwd())


@contextlib.contextmanager
def allocated(plan: Plan) -> Generator[Allocation]:
    """Hold the plan's nodes for the block. This needs no flow run, and so no Prefect."""
    allocation = Allocation(plan)
    try:
        allocation.open(WaitingNews(tell))
        yield allocation
    finally:
        allocation.detach()
        with contextlib.suppress(NodestageError):
            allocation.release()
