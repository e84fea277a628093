"""Telling Prefect that a job's data is on its nodes, for automations to act on."""

from __future__ import annotations

from prefect.events import emit_event

from nodestage.protocol.codec import digest
from nodestage.spec import Job, public_location
from nodestage.tasks.log import say

DATA_READY = "nodestage.data.ready"


def announce_ready(location: str, job: Job, then_train: bool) -> None:
    """Emit the event. With `then_train`, the train deployment's trigger in prefect.yaml fires."""
    location = public_location(location)
    if then_train and not (job.train and job.output):
        say(f"{job.name} has no `train` and `output`, so no training is started", warning=True)
        then_train = False
    resource = {
        "prefect.resource.id": f"nodestage.job.{digest(location)}",
        "prefect.resource.name": job.name,
        "nodestage.then-train": str(then_train).lower(),
    }
    emit_event(DATA_READY, resource, payload={"job": location, "datasets": list(job.datasets)})
