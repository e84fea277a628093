"""From a flow's parameters to checked jobs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterable
from contextvars import ContextVar

from nodestage.errors import NodestageError
from nodestage.protocol.codec import Json
from nodestage.spec import Job, load_job
from nodestage.spec.blocks import reading_blocks
from nodestage.system.redaction import public_url
from nodestage.tasks.blocks import read_block
from nodestage.tasks.log import say
from nodestage.tasks.policy import io_retries
from nodestage.tasks.recording import showing_refusal

_checked: ContextVar[Job | None] = ContextVar("checked_job", default=None)


@contextlib.contextmanager
def already_checked(job: Job) -> Generator[None]:
    """Give the flow its job directly. Prefect would store a secret in `--set` as a parameter."""
    token = _checked.set(job)
    try:
        yield
    finally:
        _checked.reset(token)


def read_job(given: str | Json, overrides: Iterable[str] = (), *, training: bool) -> Job:
    with showing_refusal(given), reading_blocks(read_block):
        return _checked.get() or load_job(given, overrides, training=training)


def for_each_job(
    job: str | Json | list[str],
    work: Callable[[Job], Json],
    then: Callable[[str | Json, Job], None] = lambda given, job: None,
) -> Json:
    """Do the work for each job. A list's results go under `jobs`; a bad job stops no other."""

    def one(given: str | Json) -> Json:
        checked = read_job(given, training=False)
        with io_retries(checked.io_retries):
            result = work(checked)
        then(given, checked)
        return result

    if job and not isinstance(job, list):
        return one(job)
    results, failures = [], []
    for location in filter(None, job):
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
