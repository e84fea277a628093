"""Opening a job's `output` from the machine that runs the flow or a command."""

from __future__ import annotations

import os

from nodestage.errors import NodestageError
from nodestage.output.folder import Output
from nodestage.protocol.endings import AttemptStatus
from nodestage.protocol.job import Location
from nodestage.spec import Job
from nodestage.system.parallel import within


def open_output(job: Job) -> Output:
    """Open `output` to read its records. Raises if it is a folder that only the nodes may see."""
    assert job.output
    output = Output(Location(job.output, job.output_options), job.cluster.timing)
    store = output.store
    if store.is_local and not job.cluster.traits.on_this_machine and not os.path.isdir(store.url):
        raise NodestageError(
            f"This machine does not see {store.url}. If the job has run, ask one that does."
        )
    return output


def is_recorded_as_completed(job: Job, attempt: int) -> bool:
    """Whether `output` says that this attempt completed. False if it cannot be read from here."""
    try:
        limit_s = job.cluster.timing.quick_call_s
        result = within(limit_s, lambda: open_output(job).result(attempt), "`output`")
    except NodestageError:
        return False
    return result is not None and result.status is AttemptStatus.COMPLETED
