"""What all tasks have in common: no cache, and retries for transient errors alone."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Generator
from typing import Any, ParamSpec, TypeVar

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.exceptions import TerminationSignal

from nodestage.errors import TransientError

P = ParamSpec("P")
R = TypeVar("R")

DEFAULT_RETRIES = 4
_LONGEST_DELAY_S = 60.0


def back_off(retries: int) -> list[float]:
    return [min(2.0 * 2**retry, _LONGEST_DELAY_S) for retry in range(retries)]


def is_transient(_task: Task[..., Any], _run: TaskRun, state: State[Any]) -> bool:
    try:
        state.result()
    except Exception as error:
        return isinstance(error, TransientError)
    return False


def io_task(run_name: str) -> Callable[[Callable[P, R]], Task[P, R]]:
    """A cached result would skip a step on a retry with new nodes, so the disk is asked instead."""

    def decorate(function: Callable[P, R]) -> Task[P, R]:
        made: Task[P, R] = task(
            function,
            name=function.__name__.removesuffix("_node").replace("_", "-"),
            task_run_name=run_name,
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=DEFAULT_RETRIES,
            retry_delay_seconds=back_off(DEFAULT_RETRIES),
            retry_jitter_factor=0.5,
            retry_condition_fn=is_transient,
        )  # type: ignore[call-overload]
        return made

    return decorate


@contextlib.contextmanager
def interruptible() -> Generator[None]:
    """A signal that lands while Prefect sets a task up comes out as another error. Undo that."""
    handled_before = sys.exc_info()[1]
    try:
        yield
    except Exception as error:
        cause = error.__context__
        while cause and cause is not handled_before:
            if isinstance(cause, KeyboardInterrupt | TerminationSignal):
                raise cause from None
            cause = cause.__context__
        raise


def with_retries(io: Task[P, R], retries: int) -> Task[P, R]:
    if retries == DEFAULT_RETRIES:
        return io
    return io.with_options(retries=retries, retry_delay_seconds=back_off(max(retries, 1)))
