"""What all tasks have in common: no cache, and retries for transient errors alone."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Generator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.exceptions import TerminationSignal
from prefect.futures import PrefectFuture

from nodestage.errors import TransientError

P = ParamSpec("P")
R = TypeVar("R")

_DELAYS_S = [2.0, 4.0, 8.0, 16.0, 32.0, 60.0]  # the last is repeated
_retries: ContextVar[int] = ContextVar("io_retries", default=0)


@contextlib.contextmanager
def io_retries(count: int) -> Generator[None]:
    """Give the tasks that start within the block this many retries."""
    token = _retries.set(count)
    try:
        yield
    finally:
        _retries.reset(token)


class IoTask(Task[P, R]):
    """A task whose number of retries is the `io_retries` of the job that it works on."""

    @property
    def retries(self) -> int:
        return _retries.get()

    @retries.setter
    def retries(self, _: int) -> None:
        pass

    if TYPE_CHECKING:  # Prefect's own annotations let `wait_for` take only this task's results

        def map(self, *args: Any, wait_for: Any = None) -> list[PrefectFuture[R]]: ...  # type: ignore[override]
        def submit(self, *args: Any, wait_for: Any = None) -> PrefectFuture[R]: ...  # type: ignore[override]


def is_transient(_task: Task[..., Any], _run: TaskRun, state: State[Any]) -> bool:
    try:
        state.result()
    except Exception as error:
        return isinstance(error, TransientError)
    return False


def io_task(run_name: str) -> Callable[[Callable[P, R]], IoTask[P, R]]:
    """Declare a task. It is never cached, since a flow that is retried may have new nodes."""

    def decorate(function: Callable[P, R]) -> IoTask[P, R]:
        return IoTask(
            function,
            name=function.__name__.removesuffix("_node").replace("_", "-"),
            task_run_name=run_name,
            cache_policy=NO_CACHE,
            persist_result=False,
            retry_delay_seconds=_DELAYS_S,
            retry_jitter_factor=0.5,
            retry_condition_fn=is_transient,
        )

    return decorate


@contextlib.contextmanager
def interruptible() -> Generator[None]:
    """Raise Ctrl-C or SIGTERM as itself, which Prefect wraps if it is setting a task up."""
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
