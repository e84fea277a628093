"""The first node's dealings with `output` before an attempt: checking the job, and claiming."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from nodestage.errors import NodestageError
from nodestage.node.checkpoints import claim
from nodestage.node.checkpoints.claim import Claimed, JobBasis
from nodestage.node.checks.dataset_check import run_pre_check
from nodestage.node.context import Context
from nodestage.node.staging.datasets import Datasets
from nodestage.output.folder import Output
from nodestage.protocol.attempt import AlreadyFinished, AttemptResult
from nodestage.protocol.replies import StagedDataset
from nodestage.protocol.setup import differences
from nodestage.protocol.steps import ClaimOutput


def inspect_output(context: Context, datasets: Datasets) -> AttemptResult | None:
    """Refuse a changed job, or return the result of a finished one, before a long staging.

    An unfinished job's staging is held to the data that its checkpoints were made with.
    """
    job, output = context.job, context.open_output()
    history = claim.read_history(output, job.fresh_token, job.continuation)
    result = claim.check_history(output, history, claim.basis_of(context.training))
    for name, digest in claim.dataset_digests(history, context.training).items():
        if name in job.datasets:
            datasets.stager(name).stay_with(output, digest)
    if result is None or set(result.sources) != set(job.datasets):
        return None
    unchanged = all(
        (stager := datasets.stager(name)).source_id == source_id and stager.still_is(fingerprint)
        for name, (source_id, fingerprint) in result.sources.items()
    )
    return result if unchanged else None


def claim_first(
    context: Context, datasets: Datasets, output: Output, step: ClaimOutput
) -> AlreadyFinished | tuple[Claimed, JobBasis]:
    """Claim `output` for an allocation's first attempt, unless the job turns out to be finished."""
    job, journal, training, setup = context.job, context.journal, context.training, step.setup
    history = claim.history_once_free(
        output, job.fresh_token, step.place, journal, context.stop, job.continuation
    )
    basis = replace(
        claim.basis_of(training, {name: each.digest for name, each in step.datasets.items()}),
        sources={
            name: (datasets.stager(name).source_id, each.fingerprint)
            for name, each in step.datasets.items()
        },
        setup=setup,
    )
    if result := claim.check_history(output, history, basis):
        return AlreadyFinished(result)
    if (check := training.program.pre_check) and not datasets.staged[check.dataset].stream:
        run_pre_check(check, datasets.staged[check.dataset].path, job.timing)
    _record_versions(context, datasets, output, step.datasets)
    claimed = claim.claim_attempt(
        output, history, basis.identity, step.place, context.run, journal, setup
    )
    before = history.last_claim and history.last_claim.setup
    if claimed.commits and before and setup and (changes := differences(before, setup)):
        text = f"changed since the last attempt: {'; '.join(changes)}"
        journal.notice(text, warning=before.params != setup.params)
    return claimed, basis


def claim_next(
    context: Context,
    output: Output,
    after: int,
    place: str,
    basis: JobBasis,
    uploading: Collection[str],
) -> Claimed:
    """Claim `output` for a restart in place, during which these commits are still uploaded."""
    job = context.job
    history = claim.read_history(output, job.fresh_token, job.continuation)
    if history.last_attempt != after:
        raise NodestageError(f"Another run has taken over {output.store.url}.")
    return claim.claim_attempt(
        output, history, basis.identity, place, context.run, context.journal, basis.setup, uploading
    )


def _record_versions(
    context: Context, datasets: Datasets, output: Output, staged: dict[str, StagedDataset]
) -> None:
    for name in claim.bound_datasets(context.training, staged):
        try:
            datasets.stager(name).record_version(output, staged[name])
        except NodestageError as error:
            text = f"the job may not be able to keep its version of {name}: {error}"
            context.journal.notice(text, warning=True)
