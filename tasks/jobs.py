"""From a flow's parameters to checked jobs."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Callable, Generator, Iterable
from contextvars import ContextVar

from prefect.context import FlowRunContext
from prefect.runtime import flow_run

from nodestage.errors import NodestageError
from nodestage.protocol.codec import Json
from nodestage.spec import Job, load_job
from nodestage.spec.blocks import reading_blocks
from nodestage.system.redaction import public_url
from nodestage.tasks.blocks import read_block
from nodestage.tasks.log import say
from nodestage.tasks.policy import io_retries

_checked: ContextVar[Job | None] = ContextVar("checked_job", default=None)


@contextlib.contextmanager
def already_checked(job: Job) -> Generator[None]:
    """Give the flow its job directly. Prefect would store a secret in `--set` as a parameter."""
    token = _checked.set(job)
    try:
        yield
    finally:
        _checked.reset(token)


def read_job(location: str, overrides: Iterable[str] = (), *, training: bool) -> Job:
    with reading_blocks(read_block):
        return _checked.get() or load_job(location, overrides, training=training)


def run_name() -> str:
    """Name the flow run, as in `train tiny-resnet`. Until a job is read, its path names it."""
    if job := _checked.get():
        return _titled(job.name)
    files = _listed(flow_run.parameters.get("job"))
    names = [posixpath.splitext(public_url(file))[0].split("/")[-2:] for file in files]
    return _titled(", ".join(n[0] if n[-1] == "job" else n[-1] for n in names))


def name_from_job(job: Job) -> str | None:
    """The run's name once its job is read; None if it has several jobs, or the caller named it."""
    context = FlowRunContext.get()
    ours = context and context.flow and context.flow.flow_run_name is run_name
    return _titled(job.name) if ours and isinstance(flow_run.parameters.get("job"), str) else None


def _titled(name: str) -> str:
    return f"{str(flow_run.flow_name).removeprefix('nodestage-')} {name}".strip()


def _listed(job: str | list[str] | None) -> list[str]:
    return [each for each in ([job] if isinstance(job, str) else job or []) if each]


def for_each_job(
    job: str | list[str],
    work: Callable[[Job], Json],
    then: Callable[[str, Job], None] = lambda location, job: None,
) -> Json:
    """Do the work for each job. A list's results go under `jobs`; a bad job stops no other."""

    def one(location: str) -> Json:
        checked = read_job(location, training=False)
        with io_retries(checked.io_retries):
            result = work(checked)
        then(location, checked)
        return result

    if isinstance(job, str) and job:
        return one(job)
    results, failures = [], []
    for location in _listed(job):
        try:
            results.append(one(location))
        except NodestageError as error:
            failures.append(f"{public_url(location)}: {error}")
            say(failures[-1], warning=True)
    if failures:
        raise NodestageError("\n".join(failures))
    if not results:
        say("no job is set, so there is nothing to do; set this deployment's `job` parameter")
    return {"status": "completed", "jobs": results}
