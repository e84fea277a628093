"""Listing our objects with few requests, however many nodes and allocations a process follows."""

from __future__ import annotations

import contextlib
import math
import threading
import time
import weakref
from concurrent.futures import Future
from functools import partial

from nodestage.clusters.kubernetes.api import Api, Forbidden, items_of
from nodestage.clusters.kubernetes.objects import APPWRAPPER_GROUPS
from nodestage.clusters.kubernetes.pods import RUN_LABEL
from nodestage.errors import NodestageError, NotFound
from nodestage.protocol.codec import Json
from nodestage.system.deadline import Deadline
from nodestage.system.parallel import in_background

OBJECTS_PER_S = 200  # the most that polling reads, on average
_WANTED_S = 15.0  # a run that was asked about this lately is listed with the others
_MOST_RUNS = 256  # in one selector, which is part of a URL
_WATCH_S = 120.0  # also how long a connection that died in silence may hide a change

_listings: weakref.WeakValueDictionary[object, Listing] = weakref.WeakValueDictionary()
_listings_lock = threading.Lock()


def shared_listing(api: Api, admission: str) -> Listing:
    """Return this process's listing. The survey for warm nodes has an allocation for each."""
    with _listings_lock:
        key = (id(api.login), api.namespace, admission)
        return _listings.setdefault(key, Listing(api, admission))


class Listing:
    """Lists Jobs, AppWrappers and pods, and tells when they change."""

    def __init__(self, api: Api, admission: str) -> None:
        self.api = api
        # Owners come first, so that an owner that has ended is never seen without its pod.
        self._groups: dict[str, str | None] = {"Job": None}
        if group := APPWRAPPER_GROUPS.get(admission):
            self._groups["AppWrapper"] = group
        self._groups["Pod"] = None
        self._lock = threading.Lock()
        self._wanted_at: dict[str, float] = {}  # by run
        self._found: dict[str, list[Json]] = {}  # by run
        self._found_at = -math.inf  # when the listing began
        self._versions: dict[str, str] = {}  # by kind
        self._may_watch = True

    def find(self, selector: str) -> list[Json]:
        return self._list(selector, patient=True)[0]

    def of(self, run: str, *, fresh: bool = False, patient: bool = False) -> list[Json]:
        """Return a run's objects. Unless `fresh`, a listing made for another run may serve."""
        self._wanted_at[run] = asked_at = time.monotonic()
        with self._lock:
            count = sum(map(len, self._found.values()))
            age_s = 0 if fresh else max(0.2, count / OBJECTS_PER_S)
            if run not in self._found or self._found_at < asked_at - age_s:
                self._list_wanted(run, patient)
            return self._found[run]

    def _list_wanted(self, run: str, patient: bool) -> None:
        began = time.monotonic()
        lately = [each for each, at in self._wanted_at.copy().items() if at > began - _WANTED_S]
        runs = {run, *lately[-_MOST_RUNS:]}
        found, self._versions = self._list(f"{RUN_LABEL} in ({','.join(sorted(runs))})", patient)
        self._found, self._found_at = {each: [] for each in runs}, began
        for item in found:
            self._found[item["metadata"]["labels"][RUN_LABEL]].append(item)

    def _list(self, selector: str, patient: bool) -> tuple[list[Json], dict[str, str]]:
        found, versions = [], {}
        for kind, group in self._groups.items():
            try:
                path = self.api.path(kind, group)
                listed = self.api.get(path, patient=patient, labelSelector=selector)
            except NotFound:
                if group is None:
                    raise
                raise NodestageError(
                    f"This cluster has no AppWrapper of {group}. Correct `cluster.admission`."
                ) from None
            found += items_of(kind, listed)
            versions[kind] = listed["metadata"]["resourceVersion"]
        return found, versions

    def changes(self, run: str, seen: list[Json]) -> list[Future[None]]:
        """Start a watch on each kind, which ends once the run's objects may differ from `seen`.

        A watch carries no state, so one that breaks only causes a listing. There are none if the
        account may not watch, or if `seen` is not the latest listing.
        """
        with self._lock:
            if not self._may_watch or self._found.get(run) is not seen:
                return []
            return [
                in_background(partial(self._watch, run, kind, version), "watch")
                for kind, version in self._versions.items()
            ]

    def _watch(self, run: str, kind: str, version: str) -> None:
        path = self.api.path(kind, self._groups[kind])
        with contextlib.suppress(NodestageError):
            try:
                self.api.wait_for_change(path, f"{RUN_LABEL}={run}", version, _WATCH_S)
            except Forbidden:
                self._may_watch = False


class Events:
    """The events of the objects that are starting, from one request for each kind."""

    def __init__(self, api: Api, alone: bool) -> None:
        """If there is one object `alone`, only its events are read, and not the namespace's."""
        self._api = api
        self._alone = alone
        self._kept: dict[str, tuple[Deadline, dict[str, list[Json]]]] = {}  # by selector, and uid

    def of(self, item: Json) -> list[Json]:
        uid = item["metadata"]["uid"]
        selector = "involvedObject." + (f"uid={uid}" if self._alone else f"kind={item['kind']}")
        if selector not in self._kept or self._kept[selector][0].expired:
            events = self._api.find("Event", patient=False, fieldSelector=selector)
            by_uid: dict[str, list[Json]] = {}
            for event in events:
                by_uid.setdefault(event["involvedObject"].get("uid", ""), []).append(event)
            # Never so rarely that a fault's limit could pass with no look at them.
            pause_s = min(max(3, len(events) / OBJECTS_PER_S), 15)
            self._kept[selector] = (Deadline(pause_s), by_uid)
        return self._kept[selector][1].get(uid, [])
