"""Checking each node before anything is copied."""

from __future__ import annotations

import threading

from nodestage.protocol.checks import warnings_of
from nodestage.protocol.steps import Probe
from nodestage.report.result import describe_disk
from nodestage.tasks.gang import GangNode
from nodestage.tasks.log import say
from nodestage.tasks.policy import io_task

_recording = threading.Lock()


@io_task("probe {node}")
def probe_node(node: GangNode) -> GangNode:
    probe, probes, names = node.ask(Probe()), node.gang.result.probes, node.gang.allocation.nodes
    say(f"{node}: {describe_disk(probe)}")
    with _recording:
        probes[node.name] = probe
        is_last = probes.keys() >= set(names)
    if is_last:
        for line in warnings_of({name: probes[name].checks for name in names}):
            say(line, warning=True)
    return node
