"""One record for each job of a flow run, which its artifacts and its report are drawn from."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from contextvars import ContextVar

from nodestage.control.plan import Plan
from nodestage.errors import Stopped
from nodestage.report.record import AllocationRecord, RunRecord
from nodestage.report.result import RunResult
from nodestage.spec import Job
from nodestage.tasks.artifacts import Publisher

_record: ContextVar[RunRecord | None] = ContextVar("record", default=None)


@contextlib.contextmanager
def recording(job: Job, run_name: str | None) -> Generator[None]:
    """Every allocation that is made within this joins one record."""
    record, error = RunRecord(job), None
    publisher = Publisher(record, run_name and record.scrub(run_name))
    token = _record.set(record)
    try:
        yield
    except Exception as caught:
        error = None if isinstance(caught, Stopped) else str(caught) or repr(caught)
        raise
    finally:
        _record.reset(token)
        publisher.finish(error)


def join_record(plan: Plan, result: RunResult) -> tuple[RunRecord, AllocationRecord]:
    record, request = _record.get() or RunRecord(plan.job), plan.request
    record.secrets += request.secrets.values()
    allocation = AllocationRecord(result, request.runs_ranks, request.wants_gpus)
    record.allocations.append(allocation)
    return record, allocation
