"""The prestage flow: allocate with no GPUs → [probe] → connect → [stage] → [clean] → announce."""

from typing import Any

from prefect import flow

from nodestage.control.plan import plan_upkeep
from nodestage.flows.form import Jobs
from nodestage.spec import Job
from nodestage.tasks.allocate import allocate, choose_nodes, note_warm_nodes
from nodestage.tasks.announce import announce_ready
from nodestage.tasks.connect import connect
from nodestage.tasks.gang import Gang, results_of
from nodestage.tasks.hooks import FLOW_HOOKS
from nodestage.tasks.jobs import for_each_job
from nodestage.tasks.leave import cleaned_up
from nodestage.tasks.names import run_name
from nodestage.tasks.probe import probe_node
from nodestage.tasks.recording import recording
from nodestage.tasks.stage import check_copies_agree, stage_node, warn_if_wiped


@flow(name="nodestage-prestage", flow_run_name=run_name, **FLOW_HOOKS)
def prestage(job: Jobs, then_train: bool = False) -> dict[str, Any]:
    """Fill every node's cache with the job's datasets, without training.

    Args:
        job: A job file's URL or absolute path on the worker, or a job's block; or a list of them.
        then_train: Have the train deployment run each job as soon as its data is ready.
    """
    return for_each_job(job, _prestage, lambda at, each: announce_ready(at, each, then_train))


def _prestage(job: Job) -> dict[str, Any]:
    plan = plan_upkeep(job, "stage")
    with recording(job) as run, cleaned_up(Gang(choose_nodes(plan), run)) as gang:
        nodes = allocate(gang)
        probed = gang.all_or_none(probe_node.map(nodes))
        warn_if_wiped(gang)
        connected = connect(probed)
        # One node's failure stops no other here: each warm node is a gain by itself.
        results_of(stage_node.map(probed, wait_for=[connected]))
        check_copies_agree(gang)
        note_warm_nodes(gang)
    return gang.result.to_json()
