"""The sweep flow: release dead allocations → allocate → [probe] → [deliver] → [sweep] → [clean]."""

from typing import Any

from prefect import flow

from nodestage.control.plan import plan_cache_upkeep
from nodestage.errors import NodestageError
from nodestage.flows.form import Jobs
from nodestage.protocol.cache import Swept
from nodestage.protocol.codec import encode
from nodestage.report.record import RunRecord
from nodestage.spec import Job
from nodestage.tasks.allocate import allocate
from nodestage.tasks.clean import release_dead_allocations, sweep_node
from nodestage.tasks.deliver import deliver_what_was_left
from nodestage.tasks.gang import Gang, results_of
from nodestage.tasks.hooks import FLOW_HOOKS
from nodestage.tasks.jobs import for_each_job
from nodestage.tasks.leave import cleaned_up
from nodestage.tasks.log import say
from nodestage.tasks.names import run_name
from nodestage.tasks.probe import probe_node


@flow(name="nodestage-sweep", flow_run_name=run_name, **FLOW_HOOKS)
def sweep(job: Jobs) -> dict[str, Any]:
    """Remove what dead runs left on the job's nodes, deliver their checkpoints, and trim caches.

    Args:
        job: A job file's URL or absolute path on the worker, or a job's block; or a list of them.
    """
    return for_each_job(job, _sweep)


def _sweep(job: Job) -> dict[str, Any]:
    plans = plan_cache_upkeep(job, "sweep")
    released = release_dead_allocations(plans[0])
    swept: dict[str, Swept] = {}
    delivered: list[str] = []
    for plan in plans:
        try:
            with cleaned_up(Gang(plan, RunRecord(job))) as gang:
                nodes = allocate(gang, wait_for=[released])
                probed = gang.all_or_none(probe_node.map(nodes))
                delivered += deliver_what_was_left(probed, insist=False)
                swept |= {node.name: found for node, found in results_of(sweep_node.map(probed))}
        except NodestageError as error:
            if not swept and plan is plans[-1]:
                raise
            say(f"passed over: {error}", warning=True)
    listed = [{"name": node, **encode(found)} for node, found in swept.items()]
    return {"status": "completed", "released": released, "delivered": delivered, "nodes": listed}
