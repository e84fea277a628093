"""Following one allocation's objects. It polls, so there is no watch to break."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from nodestage.clusters.base import Handle, Status
from nodestage.clusters.kubernetes import diagnosis
from nodestage.clusters.kubernetes.api import Api
from nodestage.clusters.kubernetes.diagnosis import Finding
from nodestage.clusters.kubernetes.pods import HANDLE_NOTE, SLOT_NOTE, TIMEOUT_NOTE
from nodestage.protocol.codec import Json
from nodestage.protocol.endings import Ending

_PAUSE_S = {"starting": 0.3, "running": 1.5, "queued": 3.0, "gone": 1.5}
_EVENTS_EVERY_S = 3.0
# Another run may be between its first object and its last.
_SUBMITTING_S = 30.0


class Watch:
    def __init__(
        self,
        api: Api,
        handle: Handle,
        find: Callable[[], list[Json]],
        may_fit: Callable[[Json], bool],
    ) -> None:
        """`find` lists the run's objects."""
        self.pods: dict[str, Json] = {}  # by slot, as last seen
        self._api = api
        self._handle = handle
        self._find = find
        self._may_fit = may_fit
        self._lock = threading.Lock()
        self._findings: dict[str, Finding] = {}
        self._events: dict[str, tuple[float, list[Json]]] = {}
        self._queued_at: dict[str, float] = {}
        self._faulty_since: dict[str, float] = {}
        self.last = Status({})
        self._due_at = 0.0

    def status(self, fresh: bool) -> Status:
        with self._lock:
            if fresh or time.monotonic() >= self._due_at:
                self.last = self._look()
                states = {finding.state for finding in self._findings.values()}
                self._due_at = time.monotonic() + min(_PAUSE_S[state] for state in states)
            return self.last

    def _look(self) -> Status:
        found = self._find()
        roots = [o for o in found if HANDLE_NOTE in o["metadata"].get("annotations", {})]
        pods = {o["metadata"]["annotations"][SLOT_NOTE]: o for o in found if o["kind"] == "Pod"}
        for index, slot in enumerate(self._handle.nodes):
            if self._findings.get(slot, Finding("running")).state != "gone":
                self._findings[slot] = self._examine(slot, index, pods.get(slot), roots)
        self.pods |= pods
        hosts = {s: host for s, pod in self.pods.items() if (host := pod["spec"].get("nodeName"))}
        by_state = {
            state: {slot: f.text for slot, f in self._findings.items() if f.state == state}
            for state in _PAUSE_S
        }
        ending, why = self._ending(roots, hosts)
        waiting = by_state["queued"] | by_state["starting"]
        exits = {slot: f.exit_record for slot, f in self._findings.items() if f.exit_record}
        return Status(by_state["gone"], waiting, hosts, ending, why, exits=exits)

    def _ending(self, roots: list[Json], hosts: dict[str, str]) -> tuple[Ending | None, str]:
        """Under Kueue the pods are all there is, and it marks them before it deletes them."""
        evicted = any(f.disruption not in ("", diagnosis.DELETED) for f in self._findings.values())
        if not evicted and all(root["metadata"].get("deletionTimestamp") for root in roots):
            return Ending.CANCELLED, "The job's objects were deleted."
        for slot, finding in self._findings.items():
            if finding.disruption:
                return Ending.INTERRUPTED, f"{hosts.get(slot, slot)}: {finding.disruption}."
        return None, ""

    def _examine(self, slot: str, index: int, pod: Json | None, roots: list[Json]) -> Finding:
        earlier = self.pods.get(slot)
        if earlier and (not pod or pod["metadata"]["uid"] != earlier["metadata"]["uid"]):
            said = self._findings[slot].disruption or diagnosis.DELETED
            return Finding("gone", said, disruption=said)
        mine = (
            r
            for r in roots
            if r["kind"] == "AppWrapper" or r["metadata"]["name"].endswith(f"-{index}")
        )
        if (item := pod or next(mine, None)) is None:
            if roots and min(map(self._age_s, roots)) < _SUBMITTING_S:
                return Finding("starting", "another run is submitting this job")
            return Finding("gone", "its allocation was released")
        timeout_s = float(item["metadata"]["annotations"][TIMEOUT_NOTE])
        if pod is None:
            finding = diagnosis.diagnose_owner(item, self._events_of(item), timeout_s)
        elif (finding := diagnosis.diagnose_pod(pod, [], timeout_s)).state == "starting":
            fits = "Insufficient" not in finding.text or self._may_fit(pod)
            finding = diagnosis.diagnose_pod(pod, self._events_of(pod), timeout_s, fits)
        gated = item in roots and item["kind"] != "Job" and not item["spec"].get("nodeName")
        if finding.state == "queued" or (gated and slot not in self._queued_at):
            self._queued_at[slot] = self._api.now()  # nothing records when a queue let it go
        if finding.state == "starting" and self._is_overdue(slot, item, finding, timeout_s):
            return Finding("gone", finding.text)
        return finding

    def _is_overdue(self, slot: str, item: Json, finding: Finding, timeout_s: float) -> bool:
        """A fault's short limit counts from when it was first seen, and all else from the start."""
        limit_s = finding.limit_s or timeout_s
        if limit_s >= timeout_s:
            self._faulty_since.pop(slot, None)
            return self._waited_s(slot, item) > limit_s
        since = self._faulty_since.setdefault(slot, time.monotonic())
        return (
            time.monotonic() - since > limit_s or self._waited_s(slot, item) > timeout_s + limit_s
        )

    def _age_s(self, item: Json) -> float:
        return self._api.now() - diagnosis.timestamp(item["metadata"]["creationTimestamp"])

    def _waited_s(self, slot: str, item: Json) -> float:
        since = [self._queued_at.get(slot, 0.0)]
        scheduled = diagnosis.conditions(item).get("PodScheduled", {})
        if scheduled.get("status") == "True":
            since.append(diagnosis.timestamp(scheduled["lastTransitionTime"]))
        return min(self._age_s(item), self._api.now() - max(since))

    def _events_of(self, item: Json) -> list[Json]:
        uid = item["metadata"]["uid"]
        asked_at, events = self._events.get(uid, (0.0, []))
        if self._age_s(item) > 1 and time.monotonic() - asked_at > _EVENTS_EVERY_S:
            events = self._api.find("Event", fieldSelector=f"involvedObject.uid={uid}")
            self._events[uid] = (time.monotonic(), events)
        return events
