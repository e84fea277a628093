"""Choosing the nodes, and getting them."""

from __future__ import annotations

from nodestage.control.cache_affinity import prefer_warm_nodes
from nodestage.control.plan import Plan
from nodestage.errors import NodeLost, TransientError
from nodestage.report.observer import WaitingNews
from nodestage.tasks.gang import Gang, GangNode
from nodestage.tasks.log import say, show
from nodestage.tasks.policy import io_task


@io_task("choose nodes")
def survey_nodes(plan: Plan) -> Plan:
    plan = prefer_warm_nodes(plan)
    if plan.request.warm:
        say(f"preferring the nodes with cached data: {', '.join(plan.request.warm)}")
    return plan


def choose_nodes(plan: Plan) -> Plan:
    """Prefer the hosts that have the data cached, if there is a choice."""
    return survey_nodes(plan) if plan.cluster.layout.has_choice else plan


def note_warm_nodes(gang: Gang) -> None:
    """Let later allocations prefer the nodes that have just staged the job's data."""
    gang.plan.cluster.note_cached(gang.plan.request.job, gang.allocation.nodes)


@io_task("allocate")
def allocate(gang: Gang) -> list[GangNode]:
    """Start an agent on each node, or adopt those of the job's live allocation."""
    allocation = gang.allocation
    for warning in allocation.lender.warnings():
        say(warning, warning=True)
    try:
        allocation.open(WaitingNews(say))
    except (TransientError, NodeLost) as error:
        show(str(error), warning=True)  # now, and not after retries and the clean-up
        raise
    gang.nodes = [GangNode(gang, name) for name in allocation.nodes]
    gang.result.place_on(allocation.nodes)
    gang.record.grant(allocation.adopted)
    if allocation.adopted:
        say("this job is already running; following it")
    if allocation.has_other_code:
        text = "the code has changed since it started. To use the new code, cancel it and run again"
        say(text, warning=True)
    return list(gang.nodes)
