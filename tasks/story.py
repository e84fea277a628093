"""Telling a run's story: artifacts as it goes, and at its end a report in `output`."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Generator
from contextvars import ContextVar

from prefect.runtime import flow_run

from nodestage.errors import NodestageError, Stopped
from nodestage.plan import Plan
from nodestage.report import Report
from nodestage.spec import Job
from nodestage.story.record import Leg, Story
from nodestage.tasks.artifacts import Publisher

_story: ContextVar[Story | None] = ContextVar("story", default=None)


@contextlib.contextmanager
def told(job: Job) -> Generator[None]:
    """Every allocation that is made within this joins one story."""
    story, error = Story(job), None
    verb = str(flow_run.flow_name).removeprefix("nodestage-")
    alone = isinstance(flow_run.parameters.get("job"), str)
    publisher = Publisher(story, f"{verb} {story.scrub(job.name)}" if alone else None)
    token = _story.set(story)
    try:
        yield
    except Exception as caught:
        error = None if isinstance(caught, Stopped) else str(caught) or repr(caught)
        raise
    finally:
        _story.reset(token)
        publisher.finish(error)


def join_story(plan: Plan, report: Report) -> tuple[Story, Leg]:
    story, request = _story.get() or Story(plan.job), plan.request
    story.secrets += request.secrets.values()
    story.legs.append(leg := Leg(report, request.runs_ranks, request.wants_gpus))
    return story, leg


def _without_our_tracebacks(record: logging.LogRecord) -> bool:
    """Our errors name their cause and remedy, which a traceback in the UI would only bury."""
    if record.exc_info and isinstance(error := record.exc_info[1], NodestageError):
        record.msg, record.args, record.exc_info = "%s", (str(error),), None
    return True


for _logger in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_logger).addFilter(_without_our_tracebacks)
