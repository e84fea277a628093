"""allocate → probe each node → connect → stage each node → train → checkpoint → clean each node"""

from typing import Any

from prefect import flow
from prefect.runtime import flow_run

from nodestage.control.plan import Plan, plan_staging_apart, plan_training
from nodestage.flows.form import MaybeFloat, MaybeInt, MaybeText, overrides
from nodestage.tasks.allocate import allocated, choose_nodes
from nodestage.tasks.checkpoint import drain_checkpoints
from nodestage.tasks.connect import connect
from nodestage.tasks.deliver import deliver_what_was_left
from nodestage.tasks.hooks import FLOW_HOOKS
from nodestage.tasks.jobs import name_from_job, read_job, run_name
from nodestage.tasks.probe import probe_node, refuse_unwritable_output
from nodestage.tasks.recording import recording
from nodestage.tasks.restarts import Restarts, with_restarts
from nodestage.tasks.run import Run
from nodestage.tasks.stage import check_copies_agree, stage_node
from nodestage.tasks.train import claim_output, inspect_output, train_nodes


@flow(name="nodestage-train", flow_run_name=run_name, **FLOW_HOOKS)
def train(
    job: str,
    fresh: bool = False,
    epochs: MaybeInt = None,
    batch_size: MaybeInt = None,
    lr: MaybeFloat = None,
    nodes: MaybeText = None,
    output: MaybeText = None,
) -> dict[str, Any]:
    """Stage the job's datasets onto every node, train, checkpoint and clean up.

    Run again, it resumes from the job's output.

    Args:
        job: The URL of a job file, or its absolute path on the worker.
        fresh: Start over, and keep the earlier results aside.
        epochs: Passes over the data. More than before continue a finished job.
        batch_size: Samples in one step, over all ranks.
        lr: The peak learning rate.
        nodes: Names with their ranks, such as a:2,b:1, or a count.
        output: The durable folder for the results. Another folder makes it another job.
    """
    changes = overrides(epochs=epochs, batch_size=batch_size, lr=lr, nodes=nodes, output=output)
    spec = read_job(job, changes, training=True)
    # A retry keeps its flow run's id, and so resumes where a new run would start over again.
    plan = plan_training(spec, fresh_token=str(flow_run.id) if fresh else None)
    with recording(spec, name_from_job(spec)):
        return with_restarts(plan, _attempt)


def _attempt(plan: Plan, restarts: Restarts) -> dict[str, Any]:
    plan = choose_nodes(plan)
    staged = None
    if staging := plan_staging_apart(plan):  # so that no GPU waits for data
        with allocated(staging, restarts) as run:
            if _prepare(run):
                return run.result.to_json()
        staged, plan = run.result, plan.preferring(run.allocation.nodes, run.allocation.nodes)
    with allocated(plan, restarts, staged) as run:
        if not _prepare(run) and (rendezvous := run.once(claim_output)):
            failure = train_nodes(run, rendezvous)
            drain_checkpoints(run, failure)
    return run.result.to_json()


def _prepare(run: Run) -> bool:
    """True if the job turns out to be finished."""
    run.on_each_node(probe_node)
    run.once(connect)
    deliver_what_was_left(run, insist=True)
    finished: bool = run.once(inspect_output)
    if not finished:
        refuse_unwritable_output(run)
    run.on_each_node(stage_node, finished)
    if not finished:
        check_copies_agree(run)
    return finished
