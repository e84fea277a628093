"""The events that a run emits, for Prefect's automations to act on."""

from __future__ import annotations

import contextlib

from prefect import get_client
from prefect.events import emit_event
from prefect.exceptions import ObjectNotFound
from prefect.utilities.urls import url_for

from nodestage.protocol.codec import Json, digest
from nodestage.protocol.events import CheckpointCommitted
from nodestage.report.record import RunRecord
from nodestage.spec import Job, public_location
from nodestage.system.redaction import public_url
from nodestage.tasks.log import say

DATA_READY = "nodestage.data.ready"
CHECKPOINT_COMMITTED = "nodestage.checkpoint.committed"
ATTEMPT_FAILED, JOB_FAILED = "nodestage.attempt.failed", "nodestage.job.failed"
_TRAIN = "nodestage-train/train"
_LONGEST_ERROR = 4000


def announce_ready(given: str | Json, job: Job, then_train: bool) -> None:
    """Emit the event. With `then_train`, the train deployment's trigger in prefect.yaml fires."""
    location = public_location(given) if isinstance(given, str) else None
    if then_train and not (location and job.train and job.output):
        lack = "has no `train` and `output`" if location else "is in no file or block"
        say(f"{job.name} {lack}, so no training is started", warning=True)
        then_train = False
    resource = {
        "prefect.resource.id": f"nodestage.job.{digest(location or job.name)}",
        "prefect.resource.name": job.name,
        "nodestage.then-train": str(then_train).lower(),
    }
    emit_event(DATA_READY, resource, payload={"job": location, "datasets": list(job.datasets)})
    if then_train:
        _say_what_follows(job)


def _say_what_follows(job: Job) -> None:
    with contextlib.suppress(Exception), get_client(sync_client=True) as client:
        try:
            deployment = client.read_deployment_by_name(_TRAIN)
        except ObjectNotFound:
            say(f"there is no deployment {_TRAIN} to train {job.name}; deploy it", warning=True)
        else:
            link = url_for("deployment", deployment.id)
            say(f"{job.name} goes on as a new run of {_TRAIN}" + f": {link}" * bool(link))


def announce_checkpoint(record: RunRecord, checkpoint: CheckpointCommitted) -> None:
    _emit(CHECKPOINT_COMMITTED, record, name=checkpoint.name, url=checkpoint.url)


def announce_failure(record: RunRecord, error: str, *, final: bool) -> None:
    """Tell of a failure that ends the run if it is `final`, and else leads to a restart."""
    text = record.scrub(error)[:_LONGEST_ERROR]
    _emit(JOB_FAILED if final else ATTEMPT_FAILED, record, error=text)


def _emit(event: str, record: RunRecord, **fields: str) -> None:
    job = record.job
    output = job.output and record.scrub(public_url(job.output))
    resource = {
        "prefect.resource.id": f"nodestage.output.{digest(output or job.name)}",
        "prefect.resource.name": record.scrub(job.name),
    }
    payload = {key: record.scrub(value) for key, value in fields.items()}
    with contextlib.suppress(Exception):  # it is no reason to end a run
        emit_event(
            event, resource, payload={"output": output, "attempt": record.attempt, **payload}
        )
