"""Running a flow from the command line, under the configured Prefect server or a temporary one."""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import os
import subprocess
import sys
from concurrent.futures import Future
from typing import Any
from unittest import mock

from nodestage.cli.display import Display
from nodestage.cli.exiting import server_lost
from nodestage.cli.proxies import exempt_loopback
from nodestage.errors import JobError, NodestageError, Stopped
from nodestage.protocol.codec import Json
from nodestage.protocol.endings import AttemptStatus
from nodestage.protocol.timing import Timing
from nodestage.report.observer import observed_by
from nodestage.spec import Job, public_location
from nodestage.system.deadline import Deadline
from nodestage.system.processes import die_with_parent
from nodestage.system.redaction import public_url

_SETTINGS = {
    "PREFECT_SERVER_ALLOW_EPHEMERAL_MODE": "true",
    # A first start migrates the database, which a busy machine cannot do in the default 20 s.
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    # The display shows the run. Its log still reaches the server whole.
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": str(logging.getLevelName(logging.CRITICAL)),
}


def _configure() -> None:
    """Set the variables that Prefect reads when it is imported."""
    exempt_loopback()
    if home := os.environ.get("PREFECT_HOME"):
        with contextlib.suppress(OSError):  # Prefect would make only the last of its folders
            os.makedirs(os.path.expanduser(home), 0o700, exist_ok=True)
    for variable, value in _SETTINGS.items():
        os.environ.setdefault(variable, value)


def read_block(kind: str, name: str) -> dict[str, Any]:
    _configure()
    from nodestage.tasks import blocks

    _connect()
    return blocks.read_block(kind, name)


def run_flow(name: str, location: str, job: Job, parameters: dict[str, Any]) -> Json:
    """Run the named flow with a display. A failed or cancelled run returns how far it got."""
    _configure()
    shown = public_location(location)
    with Display() as display, observed_by(display), contextlib.redirect_stdout(sys.stderr):
        try:
            with display.waiting("starting Prefect"):
                from nodestage import flows
                from nodestage.tasks.jobs import already_checked

                _connect()
            with already_checked(job):
                result = _call_flow(
                    getattr(flows, name), shown, parameters, display, job.cluster.timing
                )
        except (KeyboardInterrupt, Stopped):
            return display.result(AttemptStatus.CANCELLED)
        except JobError:
            raise
        except NodestageError as error:
            return {**display.result(AttemptStatus.FAILED), "error": str(error)}
    return result


def _call_flow(
    flow: Any, job: str, parameters: dict[str, Any], display: Display, timing: Timing
) -> Json:
    """Return the flow's own outcome, even if Prefect's server has died and cannot record it."""
    import httpx
    from prefect import State
    from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

    no_retries = contextlib.ExitStack()
    outcome: Future[Any] = Future()
    work, flow = flow.fn, copy.copy(flow)

    @functools.wraps(work)
    def keeping_outcome(*args: Any, **keywords: Any) -> Any:
        try:
            returned = work(*args, **keywords)
            outcome.set_result(returned.data if isinstance(returned, State) else returned)
        except BaseException as error:
            outcome.set_exception(error)
        if not _server_answers(timing):
            server_lost.set()
            no_retries.enter_context(temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}))
        outcome.result()
        return returned

    flow.fn = keeping_outcome
    try:
        with no_retries:
            flow(job, **parameters)
    except httpx.HTTPError as error:
        problem = f"The Prefect server has stopped answering ({str(error) or type(error).__name__})"
        if not outcome.done():
            raise NodestageError(f"{problem}. Start it, and run this again.") from None
        display.line(f"{problem}, so it does not know that this run has ended.", warning=True)
    result: Json = outcome.result(0)
    return result


def _server_answers(timing: Timing) -> bool:
    """Whether the configured server answers within a short time. A refusal is an answer too."""
    import httpx
    from prefect import get_client
    from prefect.settings import (
        PREFECT_CLIENT_MAX_RETRIES,
        get_current_settings,
        temporary_settings,
    )

    if not get_current_settings().api.url:
        return True
    with (
        temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}),  # or one call would take a minute
        get_client({"timeout": timing.prefect_health_s}, sync_client=True) as client,
    ):
        polls = Deadline(timing.prefect_restart_s).polls(longest_pause_s=1)
        failures = (client.api_healthcheck() for _ in polls)
        return any(each is None or isinstance(each, httpx.HTTPStatusError) for each in failures)


class _ServerProcess(subprocess.Popen):  # type: ignore[type-arg]
    """Starts the temporary server so that it survives a Ctrl-C, and ends with this process.

    Prefect has no setting for how it is started.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        options |= {"start_new_session": True, "preexec_fn": die_with_parent}
        super().__init__(*args, **options)


def _connect() -> None:
    """Check the configured server, or start a temporary one."""
    from prefect import get_client
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    url = settings.api.url
    if not url and not (os.path.isdir(settings.home) and os.access(settings.home, os.W_OK)):
        raise NodestageError(  # Prefect would start it again and again until the time-out
            f"Prefect's temporary server cannot write to {settings.home}. Set PREFECT_HOME to a "
            "folder of your own, or PREFECT_API_URL to a running server."
        )
    try:
        with mock.patch("subprocess.Popen", _ServerProcess), get_client(sync_client=True) as client:
            failure = client.api_healthcheck()
    except (RuntimeError, ValueError) as error:
        failure = error
    if failure and url:
        raise NodestageError(
            f"The Prefect server at {public_url(url)} does not answer ({failure}). "
            "Start it, or unset PREFECT_API_URL to use a temporary one."
        )
    if failure:
        raise NodestageError(f"Prefect's temporary server did not start: {failure}")
