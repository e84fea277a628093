"""Keeping a job's record through a flow run, and showing it in Prefect's artifacts."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from contextvars import ContextVar

from prefect.runtime import flow_run

from nodestage.control.allocation import Allocation
from nodestage.errors import NodestageError, Stopped
from nodestage.report.record import RunRecord
from nodestage.spec import Job
from nodestage.tasks.announce import announce_failure
from nodestage.tasks.artifacts import Publisher, publish_refusal
from nodestage.tasks.log import log
from nodestage.tasks.names import name_from_job, name_from_location
from nodestage.tasks.standby import CancelledRun, standing_by

_current: ContextVar[tuple[RunRecord, Publisher, contextlib.ExitStack]] = ContextVar("recording")


@contextlib.contextmanager
def recording(job: Job) -> Generator[RunRecord]:
    """Yield the record for the job's allocations to fill in."""
    record, name, error = RunRecord(job), name_from_job(job), None
    publisher = Publisher(record, flow_run.id, lambda text: log(text, warning=True), name)
    with contextlib.ExitStack() as until_the_end:
        token = _current.set((record, publisher, until_the_end))
        try:
            yield record
        except Exception as caught:
            if not isinstance(caught, Stopped):
                error = str(caught) or repr(caught)
                announce_failure(record, error, final=True)
            raise
        finally:
            _current.reset(token)
            publisher.finish(error)


@contextlib.contextmanager
def showing_refusal(location: object) -> Generator[None]:
    """Give a job that cannot be read or planned its failure artifact too."""
    try:
        yield
    except NodestageError as error:
        publish_refusal(name_from_location(location), str(error))
        raise


def outlast_a_kill(allocation: Allocation) -> None:
    """Have the cancelled allocation reported on and released, even if this process is killed."""
    if (current := _current.get(None)) and allocation.handle and allocation.is_open:
        record, publisher, until_the_end = current
        run = CancelledRun(
            flow_run.id, record, dict(publisher.sent), allocation.handle, allocation.nodes
        )
        try:
            until_the_end.enter_context(standing_by(run))
        except Exception as error:
            log(f"a save of over 30 s will leave this run with no report: {error!r}", warning=True)
