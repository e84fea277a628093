"""Naming a flow run after its job, as in `train tiny-resnet`, unless someone has named it."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from typing import Any

import coolname.data
from prefect.context import FlowRunContext
from prefect.runtime import flow_run

from nodestage.spec import Job
from nodestage.spec.blocks import is_block
from nodestage.system.redaction import public_url

_OFFERED = "[A-Z][a-z]+-[A-Z][a-z]+"  # by the run form; but someone may have typed such a name


def run_name() -> str:
    """Name the run as it begins, when only its job's location is known."""
    given = flow_run.name
    if given and re.fullmatch(_OFFERED, given):
        return f"{_first_name()} ({given})"
    return given if given and not _is_made_up(given) else _first_name()


def name_from_job(job: Job) -> str | None:
    """The run's name once its job is read; None if it has several jobs, or another name."""
    context = FlowRunContext.get()
    ours = context and context.flow and context.flow.flow_run_name is run_name
    has_one_job = not isinstance(flow_run.parameters.get("job"), list)
    found = re.fullmatch(rf"{re.escape(_first_name())}( \({_OFFERED}\)|)", flow_run.name or "")
    return _titled(job.title) + found[1] if ours and has_one_job and found else None


def name_from_location(job: object) -> str:
    if isinstance(job, Mapping):
        return str(job.get("name", "job"))
    if isinstance(job, list):
        return ", ".join(map(name_from_location, filter(None, job)))
    if is_block(location := str(job or "")):
        return location.rpartition(".")[2]
    *folders, file = posixpath.splitext(public_url(location))[0].split("/")
    return folders[-1] if folders and file == "job" else file


def _first_name() -> str:
    return _titled(name_from_location(flow_run.parameters.get("job")))


def _titled(name: str) -> str:
    return f"{str(flow_run.flow_name).removeprefix('nodestage-')} {name}".strip()


def _is_made_up(name: str) -> bool:
    """Whether it is like Prefect's `brave-otter`. Nothing else tells those from a typed name."""
    lists: Any = coolname.data.config
    known = {word for each in lists.values() for word in each.get("words", ())}
    words = name.split("-")
    return len(words) == 2 and known.issuperset(words)
