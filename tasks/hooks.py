"""How the end of a run, or of one of its tasks, looks in Prefect's UI."""

from __future__ import annotations

import functools
import logging
from typing import Any

from prefect import Flow, get_client
from prefect.client.schemas.objects import FlowRun, State
from prefect.logging.handlers import PrefectConsoleHandler
from prefect.states import Cancelled

from nodestage.errors import NodestageError, Stopped


def show_if_cancelled(flow: Flow[..., Any], flow_run: FlowRun, state: State[Any]) -> None:
    """Mark a cancelled run as such. Prefect takes `nodestage cancel` for a failure."""
    if isinstance(getattr(state.data, "result", state.data), Stopped | KeyboardInterrupt):
        with get_client(sync_client=True) as client:
            cancelled: State[Any] = Cancelled(message="The job was cancelled.")
            client.set_flow_run_state(flow_run.id, cancelled, force=True)


FLOW_HOOKS: dict[str, Any] = {"on_failure": [show_if_cancelled], "on_crashed": [show_if_cancelled]}


def _without_our_tracebacks(record: logging.LogRecord) -> bool:
    """Log our errors without a traceback, which would only bury their cause and remedy."""
    if record.exc_info and isinstance(error := record.exc_info[1], NodestageError):
        record.msg, record.args, record.exc_info = "%s", (str(error),), None
    return True


def _worth_a_line(record: logging.LogRecord) -> bool:
    """Drop the line that each task logs when it completes. It names neither task nor node."""
    ours = str(getattr(record, "flow_name", "")).startswith("nodestage-")
    return not (ours and record.getMessage() == "Finished in state Completed()")


def _outlive_the_worker() -> None:
    """Ignore a broken stdout. A killed worker leaves one, and rich would exit at the next line."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, PrefectConsoleHandler):
            go_quiet = functools.partial(setattr, handler.console, "quiet", True)
            handler.console.on_broken_pipe = go_quiet  # type: ignore[method-assign]


_outlive_the_worker()
logging.getLogger("prefect.flow_runs").addFilter(_without_our_tracebacks)
logging.getLogger("prefect.task_runs").addFilter(_without_our_tracebacks)
logging.getLogger("prefect.task_runs").addFilter(_worth_a_line)
