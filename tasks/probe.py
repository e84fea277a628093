"""Checking each node before anything is copied."""

from __future__ import annotations

from nodestage.protocol.steps import Probe
from nodestage.report.result import describe_disk
from nodestage.tasks.gang import GangNode
from nodestage.tasks.log import say
from nodestage.tasks.policy import io_task


@io_task("probe {node}")
def probe_node(node: GangNode) -> GangNode:
    node.gang.result.probes[node.name] = probe = node.ask(Probe())
    say(f"{node}: {describe_disk(probe)}")
    for check in probe.checks:
        if not check.ok:
            say(f"{node}: {check.detail}", warning=True)
    return node
