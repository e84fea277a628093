"""The train flow. Steps in brackets are one task for each node.

allocate → [probe] → connect → inspect output → install packages → [stage] → claim output
→ [train] → [checkpoint] → [clean] → report
"""

from typing import Any, cast

from prefect import flow
from prefect.runtime import flow_run
from prefect.states import Completed

from nodestage.control.plan import Plan, plan_staging_apart, plan_training
from nodestage.control.setup import setup_of
from nodestage.errors import AttemptFailed, JobError, NodestageError
from nodestage.flows.form import (
    MaybeCheckpoint,
    MaybeFloat,
    MaybeInt,
    MaybeText,
    OneJob,
    Params,
    overrides,
)
from nodestage.protocol.attempt import Rendezvous
from nodestage.protocol.job import Continuation
from nodestage.tasks.allocate import allocate, choose_nodes, note_warm_nodes
from nodestage.tasks.checkpoint import checkpoint_nodes
from nodestage.tasks.connect import connect
from nodestage.tasks.deliver import deliver_what_was_left
from nodestage.tasks.gang import Gang, GangNode, results_of
from nodestage.tasks.hooks import FLOW_HOOKS
from nodestage.tasks.jobs import read_job
from nodestage.tasks.leave import cleaned_up
from nodestage.tasks.log import say
from nodestage.tasks.names import run_name
from nodestage.tasks.packages import install_packages
from nodestage.tasks.policy import io_retries
from nodestage.tasks.probe import probe_node
from nodestage.tasks.recording import recording, showing_refusal
from nodestage.tasks.restarts import Attempts
from nodestage.tasks.stage import check_copies_agree, finish_streams, stage_node
from nodestage.tasks.train import claim_output, inspect_output, train_node


@flow(name="nodestage-train", flow_run_name=run_name, **FLOW_HOOKS)
def train(
    job: OneJob,
    fresh: bool = False,
    epochs: MaybeInt = None,
    batch_size: MaybeInt = None,
    lr: MaybeFloat = None,
    nodes: MaybeText = None,
    output: MaybeText = None,
    resume_from: MaybeCheckpoint = None,
    accept_changes: bool = False,
    params: Params = {},  # noqa: B006  # it is only read, and the form shows it
) -> dict[str, Any]:
    """Stage the job's datasets onto every node, train, checkpoint and clean up.

    Run again, it resumes from the job's output.

    Args:
        job: A job file's URL or absolute path on the worker, or prefect.blocks.nodestage-job.NAME.
        fresh: Start over, and keep the earlier results aside.
        epochs: Passes over the data. More than before continue a finished job.
        batch_size: Samples in one step, over all ranks.
        lr: The peak learning rate. For a script, its parameter of that name.
        nodes: Names with their ranks, such as a:2,b:1, or a count.
        output: The durable folder for the results. Another folder makes it another job.
        resume_from: The name or id of the checkpoint to go on from. Newer ones stay stored.
        accept_changes: Go on from the checkpoints although the command or a dataset has changed.
        params: Values for the job's train.params, such as {"lr": 0.1, "model": "small"}.
    """
    with showing_refusal(job):
        if fresh and resume_from:
            raise JobError("`fresh` starts over, and `resume_from` goes on. Leave one out.")
        changes = overrides(
            params, epochs=epochs, batch_size=batch_size, lr=lr, nodes=nodes, output=output
        )
    spec = read_job(job, changes, training=True)
    # A retry keeps its flow run's id, and so resumes where a new run would start over again.
    token, continuation = str(flow_run.id), None
    if resume_from or accept_changes:
        continuation = Continuation(token, resume_from or None, accept_changes)
    with recording(spec) as run, io_retries(spec.io_retries):
        plan = plan_training(spec, token if fresh else None, continuation)
        run.setup = setup_of(plan)
        attempts = Attempts(plan, run)
        result = attempts.until_done(lambda: _allocation(plan, attempts))
    if run.earlier:  # the caller gets the state's data
        return cast(dict[str, Any], Completed(message=run.earlier.message, data=result))
    return result


def _allocation(plan: Plan, attempts: Attempts) -> dict[str, Any]:
    plan, staged_before = attempts.preferring_sound_nodes(choose_nodes(plan)), None
    if staging := plan_staging_apart(plan):  # in an allocation of its own, so that no GPU waits
        with cleaned_up(attempts.new_gang(staging), attempts.restart_follows) as gang:
            staged = _stage(gang, attempts)
        if not staged:
            return gang.result.to_json()
        plan = plan.preferring(gang.allocation.nodes, gang.allocation.nodes)
        staged_before = gang.result
    with cleaned_up(attempts.new_gang(plan), attempts.restart_follows) as gang:
        gang.result.staged_before = staged_before
        if staged := _stage(gang, attempts):
            _train(gang, staged, attempts)
            _finish_streams(gang)
    return gang.result.to_json()


def _stage(gang: Gang, attempts: Attempts) -> list[GangNode]:
    """Return the nodes with their data staged, or none if the job turns out to be finished."""
    nodes = allocate(gang, wait_for=attempts.earlier_nodes)
    probed = gang.all_or_none(probe_node.map(nodes))
    deliver_what_was_left(probed, insist=True)
    connected = connect(probed)
    output = inspect_output(gang, wait_for=[connected])
    packages = None
    if gang.plan.job.train and gang.plan.job.train.requirements and not output.finished:
        packages = install_packages(gang, wait_for=[output])
    staging = stage_node.map(probed, output.finished, packages, wait_for=[output, packages])
    staged = gang.all_or_none(staging)
    if output.finished:
        return []
    check_copies_agree(gang)
    note_warm_nodes(gang)
    return staged


def _train(gang: Gang, staged: list[GangNode], attempts: Attempts) -> None:
    """Follow the first attempt, and each that the nodes begin in place after a failure."""
    rendezvous = claim_output(staged, attempts.restarts)
    while isinstance(rendezvous, Rendezvous):
        try:
            return checkpoint_nodes(gang, train_node.map(staged, rendezvous))
        except AttemptFailed as error:
            if not (following := attempts.follow_in_place(gang, error)):
                raise
            rendezvous = following


def _finish_streams(gang: Gang) -> None:
    """Let streams that fit become cached copies. Training is over, so a failure only warns."""
    if any(copy.stream for copies in gang.result.datasets.values() for copy in copies.values()):
        try:
            results_of(finish_streams.map(gang.reachable))
        except NodestageError as error:
            say(f"the streamed data may be cached only in part: {error}", warning=True)
