"""Both sides of a request whose work, such as listing a source, may outlast one call."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

from nodestage.errors import Stopped, explain
from nodestage.protocol.endings import ErrorRecord
from nodestage.protocol.peers import NotYet, PeerError
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import Deadline

T = TypeVar("T")

_ERROR_KEPT_S = 0.5  # for all who are waiting to hear of it


class SlowCalls(Generic[T]):
    """Does work in the background, once for each key, and again after a failure."""

    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._outcomes: dict[object, Future[T | PeerError]] = {}
        self._lock = threading.Lock()

    def answer(self, key: object, work: Callable[[], T]) -> T | NotYet | PeerError:
        with self._lock:
            if (outcome := self._outcomes.get(key)) is None:
                outcome = self._outcomes[key] = Future()
                threading.Thread(target=self._run, args=(key, outcome, work), daemon=True).start()
        return outcome.result() if wait([outcome], self._timing.long_poll_s).done else NotYet()

    def _run(self, key: object, outcome: Future[T | PeerError], work: Callable[[], T]) -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_result(PeerError(ErrorRecord.of(explain(error, "Cannot list the source"))))
            time.sleep(_ERROR_KEPT_S)
            del self._outcomes[key]


def ask_until_done(
    ask: Callable[[], T | NotYet | PeerError | None],
    deadline: Deadline,
    timing: Timing,
    stop: threading.Event,
) -> T | None:
    """Return the work's result, or None if its node is out of reach or misses the deadline."""
    out_of_reach = Deadline(timing.peer_retry_s)
    for _ in Deadline().polls(longest_pause_s=0.1, stop=stop):
        if stop.is_set():
            break
        if deadline.expired:
            return None
        reply = ask()
        if isinstance(reply, PeerError):
            raise reply.error.to_error()
        if isinstance(reply, NotYet):
            out_of_reach.restart()
        elif reply is not None or out_of_reach.expired:
            return reply
    raise Stopped("Stopped on request.")
