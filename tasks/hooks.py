"""How the end of a run, or of one of its tasks, looks in Prefect's UI."""

from __future__ import annotations

import collections
import functools
import logging
import re
from typing import Any

import prefect.flow_engine
import prefect.runtime.flow_run
from prefect import Flow, get_client
from prefect.client.schemas.objects import FlowRun, State
from prefect.logging.handlers import PrefectConsoleHandler
from prefect.states import Cancelled

from nodestage.errors import NodestageError, Stopped

_FINISHED = re.compile(r"Finished in state (Completed|Failed)")
_RANK = re.compile(r"^\[\S+ rank \d+\] ")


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


def _is_ours(record: logging.LogRecord) -> bool:
    return str(getattr(record, "flow_name", "")).startswith("nodestage-")


def _worth_a_line(record: logging.LogRecord) -> bool:
    """Drop the line that each task logs when it ends. It names neither task nor node."""
    return not (_is_ours(record) and _FINISHED.match(record.getMessage()))


@functools.lru_cache(16)
def _recent_lines(flow_run_id: object) -> collections.deque[str]:
    return collections.deque(maxlen=2000)


def _said_once(record: logging.LogRecord) -> bool:
    """Cut from an error what the run has logged before, such as a rank's traceback.

    On its way from the rank through a task to the flow, each would repeat it in full.
    """
    if not _is_ours(record) or record.exc_info:
        return True
    recent = _recent_lines(getattr(record, "flow_run_id", None))
    lines = record.getMessage().split("\n")
    if record.levelno > logging.INFO:
        known = set(recent.copy())
        kept = [line for n, line in enumerate(lines) if not n or line not in known]
        if len(kept) < len(lines):
            kept += lines[-1:] if lines[-1] in known else []
            record.msg, record.args = "%s", ("\n".join(kept),)
    if (finished := _FINISHED.match(lines[0])) and finished[1] == "Failed":
        record.msg, record.args = finished[0], None
    recent.extend(_RANK.sub("", line) for line in lines)
    return True


def _not_of_our_hook(record: logging.LogRecord) -> bool:
    """Drop the two lines about the hook, which would come between a failure and the log's end."""
    return record.levelno > logging.INFO or repr(show_if_cancelled.__name__) not in str(record.msg)


def _outlast_the_lease() -> None:
    """Let our flows go on when a restarted server has forgotten their concurrency lease.

    Prefect would end them, and has no setting for that. Two runs at once do no harm here.
    """
    maintain = vars(prefect.flow_engine)["maintain_concurrency_lease"]

    def leniently(*args: Any, **options: Any) -> Any:
        if str(prefect.runtime.flow_run.flow_name).startswith("nodestage-"):
            options["raise_on_lease_renewal_failure"] = False
        return maintain(*args, **options)

    vars(prefect.flow_engine)["maintain_concurrency_lease"] = leniently


def _outlive_the_worker() -> None:
    """Ignore a broken stdout. A killed worker leaves one, and rich would exit at the next line."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, PrefectConsoleHandler):
            go_quiet = functools.partial(setattr, handler.console, "quiet", True)
            handler.console.on_broken_pipe = go_quiet  # type: ignore[method-assign]


_outlive_the_worker()
_outlast_the_lease()
for _filter in (_without_our_tracebacks, _not_of_our_hook, _said_once):
    logging.getLogger("prefect.flow_runs").addFilter(_filter)
for _filter in (_without_our_tracebacks, _worth_a_line, _said_once):
    logging.getLogger("prefect.task_runs").addFilter(_filter)
