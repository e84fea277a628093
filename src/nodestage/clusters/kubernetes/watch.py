"""Following one allocation's objects.

It polls while they start or change. Once they are still, it lists them only when a watch ends.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future

from nodestage.clusters.base import Handle, Status
from nodestage.clusters.kubernetes import diagnosis
from nodestage.clusters.kubernetes.diagnosis import Diagnosis, Patience, PodState
from nodestage.clusters.kubernetes.listing import OBJECTS_PER_S, Events, Listing
from nodestage.clusters.kubernetes.pods import HANDLE_NOTE, SLOT_NOTE, TIMEOUT_NOTE
from nodestage.errors import NodestageError, Throttled
from nodestage.protocol.codec import Json
from nodestage.protocol.endings import Ending
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import Deadline

_SHORTEST_PAUSE_S = 0.3
_LONGEST_PAUSE_S = 3.0  # unless there are many objects
_STILL_S = 3.0  # without a change, after which a watch takes over


class KubernetesWatch:
    """Keeps one allocation's status up to date, from its objects and their events."""

    def __init__(
        self, listing: Listing, handle: Handle, timing: Timing, may_fit: Callable[[Json], bool]
    ) -> None:
        self.pods: dict[str, Json] = {}  # by slot, as last seen
        self.last = Status({})
        self._listing = listing
        self._api = listing.api
        self._handle = handle
        self._timing = timing
        self._may_fit = may_fit
        self._lock = threading.Lock()
        self._findings: dict[str, Diagnosis] = {}
        self._events = Events(listing.api, alone=len(handle.nodes) == 1)
        self._queued_at: dict[str, float] = {}  # by the server's clock
        self._faults: dict[str, Deadline] = {}  # by slot, from when the fault was first seen
        self._unchanged = Deadline()
        self._pause: Deadline | None = None
        self._watches: list[Future[None]] = []
        self._failure: NodestageError | None = None  # every caller gets it, until the next try

    def status(self, fresh: bool) -> Status:
        with self._lock:
            is_watched = self._watches and not any(watch.done() for watch in self._watches)
            if fresh or not self._pause or (self._pause.expired and not is_watched):
                self._poll(fresh)
            if self._failure:
                raise type(self._failure)(str(self._failure))
            return self.last

    def _poll(self, fresh: bool) -> None:
        self._watches = []
        try:
            found = self._listing.of(self._handle.run, fresh=fresh or not self._pause)
            self.last, self._failure = self._status_from(found), None
        except NodestageError as error:
            asked_s = error.wait_s if isinstance(error, Throttled) else 0
            self._failure, self._pause = error, Deadline(max(asked_s, self._timing.heartbeat_s))
            return
        self._unchanged.restart_on_progress([o["metadata"].get("resourceVersion") for o in found])
        still_s = self._unchanged.elapsed_s
        starting = any(finding.state is PodState.STARTING for finding in self._findings.values())
        pause_s = _SHORTEST_PAUSE_S + still_s / 10 if starting else _LONGEST_PAUSE_S / 2
        if found and not starting and still_s > _STILL_S:
            self._watches = self._listing.changes(self._handle.run, found)
            pause_s = _LONGEST_PAUSE_S
        self._pause = Deadline(max(min(pause_s, _LONGEST_PAUSE_S), len(found) / OBJECTS_PER_S))

    def _status_from(self, found: list[Json]) -> Status:
        roots = [o for o in found if HANDLE_NOTE in o["metadata"].get("annotations", {})]
        pods = {o["metadata"]["annotations"][SLOT_NOTE]: o for o in found if o["kind"] == "Pod"}
        for index, slot in enumerate(self._handle.nodes):
            if slot not in self._findings or self._findings[slot].state is not PodState.GONE:
                self._findings[slot] = self._examine(slot, index, pods.get(slot), roots)
        self.pods |= pods
        hosts = {s: host for s, pod in self.pods.items() if (host := pod["spec"].get("nodeName"))}
        ending, why = self._ending(roots, hosts)
        waiting = self._texts(PodState.QUEUED) | self._texts(PodState.STARTING)
        exits = {slot: f.exit_record for slot, f in self._findings.items() if f.exit_record}
        graces = [pod["spec"].get("terminationGracePeriodSeconds") for pod in self.pods.values()]
        grace_s = min((seconds for seconds in graces if seconds is not None), default=None)
        gone = self._texts(PodState.GONE)
        return Status(gone, waiting, hosts, ending, why, grace_s=grace_s, exits=exits)

    def _texts(self, state: PodState) -> dict[str, str]:
        return {slot: f.text for slot, f in self._findings.items() if f.state is state}

    def _ending(self, roots: list[Json], hosts: dict[str, str]) -> tuple[Ending | None, str]:
        """Tell a cancel from an interruption, if the allocation is being taken away."""
        disruptions = {slot: f.disruption for slot, f in self._findings.items() if f.disruption}
        # Under Kueue the pods are the roots, and it marks them as evicted before it deletes them.
        evicted = any(disruption.evicted for disruption in disruptions.values())
        if not evicted and all(root["metadata"].get("deletionTimestamp") for root in roots):
            return Ending.CANCELLED, "The job's objects were deleted."
        for slot, disruption in disruptions.items():
            return Ending.INTERRUPTED, f"{hosts.get(slot, slot)}: {disruption.text}."
        return None, ""

    def _examine(self, slot: str, index: int, pod: Json | None, roots: list[Json]) -> Diagnosis:
        """Find one node's state from its pod or, until it has one, from the pod's owner."""
        earlier = self.pods.get(slot)
        if earlier and (not pod or pod["metadata"]["uid"] != earlier["metadata"]["uid"]):
            disruption = self._findings[slot].disruption or diagnosis.DELETED
            return Diagnosis(PodState.GONE, disruption.text, disruption=disruption)
        mine = (
            r
            for r in roots
            if r["kind"] == "AppWrapper" or r["metadata"]["name"].endswith(f"-{index}")
        )
        if (item := pod or next(mine, None)) is None:
            # Half the limit will do, since a submit here copies nothing.
            if roots and min(map(self._age_s, roots)) < self._timing.submit_s / 2:
                return Diagnosis(PodState.STARTING, "another run is submitting this job")
            return Diagnosis(PodState.GONE, "its allocation was released")
        if pod is None:
            finding = diagnosis.diagnose_owner(item, self._events_of(item))
        elif (finding := diagnosis.diagnose_pod(pod, [])).state is PodState.STARTING:
            finding = diagnosis.diagnose_pod(pod, self._events_of(pod), lambda: self._may_fit(pod))
        gated = item in roots and item["kind"] != "Job" and not item["spec"].get("nodeName")
        states = {each.state for each in (finding, self._findings.get(slot)) if each}
        if PodState.QUEUED in states or (gated and slot not in self._queued_at):
            self._queued_at[slot] = self._api.now()  # nothing records when a queue let it go
        if finding.state is PodState.STARTING and self._is_overdue(slot, item, finding):
            return Diagnosis(PodState.GONE, finding.text)
        return finding

    def _is_overdue(self, slot: str, item: Json, finding: Diagnosis) -> bool:
        """Whether a start has taken too long. A fault's limit counts from its first sighting."""
        timeout_s = float(item["metadata"]["annotations"][TIMEOUT_NOTE])
        fault_s, patience = self._timing.pod_fault_s, finding.patience
        waited_s = min(self._waited_s(slot, item), self._api.now() - finding.since)
        if patience is Patience.SHORT and fault_s < timeout_s:
            fault = self._faults.setdefault(slot, Deadline(fault_s))
            return fault.expired or waited_s > timeout_s + fault_s
        self._faults.pop(slot, None)
        if patience is Patience.LONG:
            timeout_s = max(timeout_s, self._timing.image_pull_s)
        return waited_s > timeout_s

    def _age_s(self, item: Json) -> float:
        return self._api.now() - diagnosis.timestamp(item["metadata"]["creationTimestamp"])

    def _waited_s(self, slot: str, item: Json) -> float:
        """How long ago it was created, left its queue or was scheduled, whichever came last."""
        since = [self._queued_at.get(slot, 0.0)]
        scheduled = diagnosis.conditions(item).get("PodScheduled", {})
        if scheduled.get("status") == "True":
            since.append(diagnosis.timestamp(scheduled["lastTransitionTime"]))
        return min(self._age_s(item), self._api.now() - max(since))

    def _events_of(self, item: Json) -> list[Json]:
        return self._events.of(item) if self._age_s(item) > 1 else []
