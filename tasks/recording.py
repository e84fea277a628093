"""Keeping a job's record through a flow run, and showing it in Prefect's artifacts."""

from __future__ import annotations

import contextlib
from collections.abc import Generator

from nodestage.errors import Stopped
from nodestage.report.record import RunRecord
from nodestage.spec import Job
from nodestage.tasks.artifacts import Publisher
from nodestage.tasks.jobs import name_from_job


@contextlib.contextmanager
def recording(job: Job) -> Generator[RunRecord]:
    """Yield the record for the job's allocations to fill in."""
    record, name, error = RunRecord(job), name_from_job(job), None
    publisher = Publisher(record, name and record.scrub(name))
    try:
        yield record
    except Exception as caught:
        error = None if isinstance(caught, Stopped) else str(caught) or repr(caught)
        raise
    finally:
        publisher.finish(error)
