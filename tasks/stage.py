"""Filling each node's cache."""

from __future__ import annotations

from nodestage.errors import NodestageError
from nodestage.protocol import steps
from nodestage.report.observer import observer
from nodestage.report.result import describe_copy
from nodestage.tasks.policy import io_task
from nodestage.tasks.run import Run, say


@io_task("stage {run.datasets} on {node}")
def stage_node(run: Run, node: str, cached_only: bool = False) -> None:
    """A retry passes over the datasets that are done, and keeps the finished parts of the rest."""
    copies = run.result.datasets[node]
    for name in run.result.job.datasets:
        if name in copies:
            continue
        if staged := run.ask(node, steps.Stage(name, cached_only)):
            pinned = run.allocation.plan.job.datasets[name].pin
            if pinned is not None and run.allocation.knows(steps.Pin):
                run.ask(node, steps.Pin(name, pinned))
            copies[name] = staged
            observer().staged(node, name)
            say(f"{node}: {describe_copy(name, staged)}")


def warn_if_wiped(run: Run) -> None:
    per_job = any(probe.per_job for probe in run.result.probes.values())
    layout = run.allocation.plan.cluster.layout
    if not layout.scratch_lasts or (per_job and layout.renewable):
        say(
            "pre-staging cannot help here: scratch belongs to this one allocation, so the next "
            "starts with an empty cache. Choose a scratch that lasts, or just run the job.",
            warning=True,
        )


def check_copies_agree(run: Run) -> None:
    """Nodes must never train on different bytes."""
    for name, dataset in run.result.job.datasets.items():
        holders: dict[str, list[str]] = {}
        for node, copies in run.result.datasets.items():
            if name in copies:
                holders.setdefault(copies[name].digest, []).append(node)
        if len(holders) > 1:
            groups = " against ".join(", ".join(nodes) for nodes in holders.values())
            remedy = (
                "It is marked immutable, so evict it with `nodestage cache evict`, and run again."
                if dataset.immutable
                else "Run again when nothing is writing to it."
            )
            raise NodestageError(
                f"The nodes hold different copies of {name} ({groups}), because "
                f"{dataset.source} changed between their reads. {remedy}"
            )
