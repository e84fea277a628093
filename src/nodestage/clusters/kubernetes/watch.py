"""Following one allocation's objects. It polls, so there is no watch to break."""

from __future__ import annotations

import threading
from collections.abc import Callable

from nodestage.clusters.base import Handle, Status
from nodestage.clusters.kubernetes import diagnosis
from nodestage.clusters.kubernetes.api import Api
from nodestage.clusters.kubernetes.diagnosis import Diagnosis, Patience, PodState
from nodestage.clusters.kubernetes.pods import HANDLE_NOTE, SLOT_NOTE, TIMEOUT_NOTE
from nodestage.protocol.codec import Json
from nodestage.protocol.endings import Ending
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import Deadline

_PAUSE_S = {PodState.STARTING: 0.3, PodState.RUNNING: 1.5, PodState.QUEUED: 3.0, PodState.GONE: 1.5}
_EVENTS_EVERY_S = 3.0


class KubernetesWatch:
    """Keeps one allocation's status up to date, from its objects and their events."""

    def __init__(
        self,
        api: Api,
        handle: Handle,
        timing: Timing,
        find: Callable[[], list[Json]],
        may_fit: Callable[[Json], bool],
    ) -> None:
        """`find` lists the run's objects."""
        self.pods: dict[str, Json] = {}  # by slot, as last seen
        self.last = Status({})
        self._api = api
        self._handle = handle
        self._timing = timing
        self._find = find
        self._may_fit = may_fit
        self._lock = threading.Lock()
        self._findings: dict[str, Diagnosis] = {}
        self._events: dict[str, tuple[Deadline, list[Json]]] = {}  # by the object's uid
        self._queued_at: dict[str, float] = {}  # by the server's clock
        self._faults: dict[str, Deadline] = {}  # by slot, from when the fault was first seen
        self._last_kept: Deadline | None = None

    def status(self, fresh: bool) -> Status:
        with self._lock:
            if fresh or not self._last_kept or self._last_kept.expired:
                self.last = self._refresh()
                self._last_kept = Deadline(min(_PAUSE_S[f.state] for f in self._findings.values()))
            return self.last

    def _refresh(self) -> Status:
        found = self._find()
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
        if finding.state is PodState.QUEUED or (gated and slot not in self._queued_at):
            self._queued_at[slot] = self._api.now()  # nothing records when a queue let it go
        if finding.state is PodState.STARTING and self._is_overdue(slot, item, finding.patience):
            return Diagnosis(PodState.GONE, finding.text)
        return finding

    def _is_overdue(self, slot: str, item: Json, patience: Patience) -> bool:
        """Whether a start has taken too long. A fault's limit counts from its first sighting."""
        timeout_s = float(item["metadata"]["annotations"][TIMEOUT_NOTE])
        fault_s, waited_s = self._timing.pod_fault_s, self._waited_s(slot, item)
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
        uid = item["metadata"]["uid"]
        kept, events = self._events.get(uid, (None, []))
        if self._age_s(item) > 1 and (kept is None or kept.expired):
            events = self._api.find("Event", fieldSelector=f"involvedObject.uid={uid}")
            self._events[uid] = (Deadline(_EVENTS_EVERY_S), events)
        return events
