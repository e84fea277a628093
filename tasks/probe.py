"""Checking each node before anything is copied."""

from __future__ import annotations

from nodestage.errors import NodestageError
from nodestage.protocol import steps
from nodestage.report.result import describe_disk
from nodestage.tasks.policy import io_task
from nodestage.tasks.run import Run, say


@io_task("probe {node}")
def probe_node(run: Run, node: str) -> None:
    run.result.probes[node] = probe = run.ask(node, steps.Probe())
    say(f"{node}: {describe_disk(probe)}")
    for check in probe.checks:
        if not check.ok:
            say(f"{node}: {check.detail}", warning=True)


def refuse_unwritable_output(run: Run) -> None:
    """Asked only once there proves to be work: a finished job's `output` may be read-only."""
    for node, probe in run.result.probes.items():
        for check in probe.checks:
            if check.check == "output" and not (check.ok or check.may_pass):
                raise NodestageError(f"{node}: {check.detail}")
