"""Introducing the nodes to each other."""

from __future__ import annotations

from nodestage.control.network import connect_nodes
from nodestage.tasks.policy import io_task
from nodestage.tasks.run import Run, say


@io_task("connect")
def connect(run: Run) -> None:
    """Training needs every node to reach the others. Staging only gains by it."""
    job = run.result.job
    launches = job.training and job.training.launcher in ("mpi", "head")
    if len(job.nodes) > 1 or job.network.interfaces or launches:
        first = connect_nodes(run.allocation, strict=job.training is not None)[0]
        if first.interface != "lo":
            say(f"the nodes meet at {first.address} ({first.interface} of {run.lead})")
