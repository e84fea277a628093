"""The run's log, which goes to Prefect and to the command line's display."""

from __future__ import annotations

import contextlib
import logging

from prefect import get_run_logger

from nodestage.report.observer import observer
from nodestage.system.terminal import inert


def say(text: str, warning: bool = False) -> None:
    """Log a line, and show it."""
    log(text, warning)
    show(text, warning)


def log(text: str, warning: bool = False) -> None:
    """Send a record to Prefect. A log that fails is no reason to end a run."""
    with contextlib.suppress(Exception):
        get_run_logger().log(logging.WARNING if warning else logging.INFO, "%s", inert(text))


def show(text: str, warning: bool = False) -> None:
    """Put a line on the display alone, when Prefect logs it by itself."""
    observer().line(text, warning)
