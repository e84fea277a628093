"""Checking each node before anything is copied."""

from __future__ import annotations

from nodestage.report import describe_disk
from nodestage.tasks.policy import io_task
from nodestage.tasks.run import Run, say


@io_task("probe {node}")
def probe_node(run: Run, node: str) -> None:
    run.report.probes[node] = probe = run.call(node, "probe")
    say(f"{node}: {describe_disk(probe)}")
