"""One story for each job of a flow run, which its artifacts and its report are drawn from."""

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

_story: ContextVar[RunRecord | None] = ContextVar("story", default=None)


@contextlib.contextmanager
def recording(job: Job, run_name: str | None) -> Generator[None]:
    """Every allocation that is made within this joins one story."""
    story, error = RunRecord(job), None
    publisher = Publisher(story, run_name and story.scrub(run_name))
    token = _story.set(story)
    try:
        yield
    except Exception as caught:
        error = None if isinstance(caught, Stopped) else str(caught) or repr(caught)
        raise
    finally:
        _story.reset(token)
        publisher.finish(error)


def join_story(plan: Plan, report: RunResult) -> tuple[RunRecord, AllocationRecord]:
    story, request = _story.get() or RunRecord(plan.job), plan.request
    story.secrets += request.secrets.values()
    story.legs.append(leg := AllocationRecord(report, request.runs_ranks, request.wants_gpus))
    return story, leg
