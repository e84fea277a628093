"""What the nodes agree on before staging: the version, and who already has or can read it.

The first node lists the source once, asks every node what it holds, and tells whoever asks.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from nodestage.errors import Stopped, explain
from nodestage.node.net import rpc
from nodestage.protocol.codec import Json, decode, encode
from nodestage.protocol.endings import ErrorRecord

_UNREACHABLE_S = 5.0


@dataclass(frozen=True)
class StagingPlan:
    fingerprint: str  # of the whole listing
    listed_at: float
    seeds: list[int] = field(default_factory=list)
    readers: list[int] = field(default_factory=list)
    out: list[int] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)  # each node's share, if it is partitioned
    owners: str = ""  # from `redeal`, unless the nodes hold their shares already
    deal: str = ""  # names those owners; empty for a fresh deal

    def share(self, ranks: list[int], node: int) -> Json | None:
        """As a cache entry records it."""
        share = {"weights": self.weights, "ranks": ranks, "index": node}
        return share | ({"deal": self.deal} if self.deal else {}) if self.weights else None


class Slow:
    """A job that may outlast a request. It runs once for each key, and again after a failure."""

    def __init__(self) -> None:
        self._jobs: dict[object, Future[Json]] = {}
        self._lock = threading.Lock()

    def answer(self, key: object, work: Callable[[], Json]) -> Json:
        with self._lock:
            if (job := self._jobs.get(key)) is None:
                job = self._jobs[key] = Future()
                threading.Thread(target=self._run, args=(key, job, work), daemon=True).start()
        return job.result() if wait([job], 2).done else {"pending": True}

    def _run(self, key: object, job: Future[Json], work: Callable[[], Json]) -> None:
        try:
            job.set_result({"value": work()})
        except Exception as error:
            job.set_result(
                {"error": encode(ErrorRecord.of(explain(error, "Cannot list the source")))}
            )
            time.sleep(0.5)  # for all who are waiting to hear of it
            del self._jobs[key]


def outcome(ask: Callable[[], Json | None], stop: threading.Event, limit_s: float) -> Json | None:
    """Ask until a slow job is done. None if its node cannot be reached, or takes too long."""
    began = heard_at = time.monotonic()
    while not stop.is_set():
        if time.monotonic() - began > limit_s:
            return None
        answer = ask() or {}
        if "error" in answer:
            raise decode(ErrorRecord, answer["error"]).to_error()
        if "value" in answer:
            value: Json = answer["value"]
            return value
        if "pending" in answer:
            heard_at = time.monotonic()
        elif time.monotonic() - heard_at > _UNREACHABLE_S:
            return None
        else:
            stop.wait(0.1)
    raise Stopped("Stopped on request.")


def ask_peer(
    client: rpc.Client, request: Json, stop: threading.Event, limit_s: float
) -> Json | None:
    with contextlib.closing(client):
        return outcome(lambda: client.exchange(request), stop, limit_s)
