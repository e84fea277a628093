"""release dead allocations → allocate, with no GPUs → probe → deliver → sweep each node"""

from typing import Any

from prefect import flow

from nodestage.control.plan import plan_cache_upkeep
from nodestage.errors import NodestageError
from nodestage.protocol.cache import Swept
from nodestage.protocol.codec import encode
from nodestage.spec import Job
from nodestage.tasks.allocate import allocated
from nodestage.tasks.clean import release_dead_allocations, sweep_node
from nodestage.tasks.deliver import deliver_what_was_left
from nodestage.tasks.hooks import FLOW_HOOKS
from nodestage.tasks.jobs import for_each_job, run_name
from nodestage.tasks.probe import probe_node
from nodestage.tasks.run import say


@flow(name="nodestage-sweep", flow_run_name=run_name, **FLOW_HOOKS)
def sweep(job: str | list[str]) -> dict[str, Any]:
    """Remove what dead runs left on the job's nodes, deliver their checkpoints, and trim caches.

    Args:
        job: The URL of a job file, or its absolute path on the worker; or a list of them.
    """
    return for_each_job(job, _sweep)


def _sweep(job: Job) -> dict[str, Any]:
    plans = plan_cache_upkeep(job, "sweep")
    released = release_dead_allocations(plans[0])
    swept: dict[str, Swept] = {}
    delivered: list[str] = []
    for plan in plans:
        try:
            with allocated(plan) as run:
                run.on_each_node(probe_node)
                delivered += deliver_what_was_left(run, insist=False)
                swept |= run.on_each_node(sweep_node, together=False)
        except NodestageError as error:
            if not swept and plan is plans[-1]:
                raise
            say(f"passed over: {error}", warning=True)
    nodes = [{"name": node, **encode(found)} for node, found in swept.items()]
    return {"status": "completed", "released": released, "delivered": delivered, "nodes": nodes}
