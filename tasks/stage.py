"""Filling each node's cache."""

from __future__ import annotations

from nodestage.errors import NodestageError
from nodestage.protocol import steps
from nodestage.report.observer import observer
from nodestage.report.result import describe_copy, describe_stream_end
from nodestage.tasks.gang import Gang, GangNode
from nodestage.tasks.log import say
from nodestage.tasks.policy import io_task


@io_task("stage {node.gang.dataset_names} on {node}")
def stage_node(node: GangNode, cached_only: bool = False, packages: str | None = None) -> GangNode:
    """Stage each dataset. A retry skips those that are done, and keeps the parts of the rest."""
    gang = node.gang
    if packages and (installed := node.ask(steps.Stage(packages))):
        observer().staged(node.name, packages)
        say(f"{node}: {describe_copy('train.requirements', installed)}")
    copies = gang.result.datasets[node.name]
    lacking = [name for name in gang.result.job.datasets if name not in copies]
    together = None
    if len(lacking) > 1 and gang.allocation.knows(steps.StageAll):
        together = node.ask(steps.StageAll(cached_only))
    for name in lacking:
        staged = (
            node.ask(steps.Stage(name, cached_only)) if together is None else together.get(name)
        )
        if staged:
            pin = gang.plan.job.datasets[name].pin
            if pin is not None and gang.allocation.knows(steps.Pin):
                node.ask(steps.Pin(name, pin))
            copies[name] = staged
            observer().staged(node.name, name)
            say(f"{node}: {describe_copy(name, staged)}")
    return node


@io_task("finish streams on {node}")
def finish_streams(node: GangNode) -> GangNode:
    """Let the streams that fit become cached copies, and take note of what they have read."""
    for name, staged in node.ask(steps.FinishStreams()).items():
        node.gang.result.datasets[node.name][name] = staged
        say(f"{node}: {describe_stream_end(name, staged)}")
    return node


def warn_if_wiped(gang: Gang) -> None:
    per_job = any(probe.per_job for probe in gang.result.probes.values())
    layout = gang.plan.cluster.layout
    if not layout.scratch_lasts or (per_job and layout.renewable):
        say(
            "pre-staging cannot help here: scratch belongs to this one allocation, so the next "
            "starts with an empty cache. Choose a scratch that lasts, or just run the job.",
            warning=True,
        )


def check_copies_agree(gang: Gang) -> None:
    """Refuse copies that differ: nodes must never train on different bytes."""
    for name, dataset in gang.result.job.datasets.items():
        holders: dict[str, list[str]] = {}
        for node, copies in gang.result.datasets.items():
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
