"""Finding a pod's state, with its cause and remedy, from its status and events. Pure.

It goes by Kubernetes's reason codes. `Unschedulable`, `ErrImagePull`, `FailedMount` and
`FailedCreate` each cover both faults that pass and faults that do not, so there the message is read
too.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from nodestage.clusters.base import parse_exit_record
from nodestage.clusters.kubernetes.pods import CONTAINER, pinned_to
from nodestage.protocol.codec import Json
from nodestage.protocol.mailbox import ExitRecord

_HOPELESS = ("InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError")
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "RegistryUnavailable")
_IMAGE_REMEDY = "Check `cluster.image` and `cluster.pull_secrets`."
_NO_SUCH_IMAGE = re.compile(
    "not found|manifest unknown|unauthorized|denied|forbidden|no match for platform", re.IGNORECASE
)
_RELABELLING = (
    "If the node uses SELinux, it may be relabelling the cache; docs/kubernetes.md has the remedy."
)
_OOM = "it was killed for lack of memory (OOMKilled). Raise `cluster.memory_per_rank`."


class PodState(enum.Enum):
    QUEUED = enum.auto()  # may last for ever
    STARTING = enum.auto()  # may last as long as its `Patience` allows
    RUNNING = enum.auto()
    GONE = enum.auto()


class Patience(enum.Enum):
    """How long a pod may take to start, given what it is waiting for."""

    SHORT = enum.auto()  # a fault that waiting for other jobs will not fix: `pod_fault_s`
    USUAL = enum.auto()  # `cluster.start_timeout`
    LONG = enum.auto()  # an image or a new node is on its way: `image_pull_s`


@dataclass(frozen=True)
class Disruption:
    """The cluster is taking a pod away."""

    text: str
    evicted: bool  # or else it was only deleted, as a user would do


DELETED = Disruption("the pod was deleted", evicted=False)


@dataclass(frozen=True)
class Diagnosis:
    """The state of one node's pod, and the words that explain it."""

    state: PodState
    text: str = ""
    patience: Patience = Patience.USUAL
    disruption: Disruption | None = None
    node_dead: bool = False
    exit_record: ExitRecord | None = None
    since: float = 0.0  # if a pull has taken its time, when the usual limit began anew


def timestamp(text: str) -> float:
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


def conditions(item: Json) -> dict[str, Json]:
    return {each["type"]: each for each in item.get("status", {}).get("conditions") or []}


def diagnose_pod(
    pod: Json, events: list[Json], may_fit: Callable[[], bool] = lambda: True
) -> Diagnosis:
    """Find a pod's state. `may_fit` tells whether any allowed node, if idle, has its devices."""
    status, known = pod["status"], conditions(pod)
    disruption = _disruption(pod)
    states = {each["name"]: each["state"] for each in status.get("containerStatuses", [])}
    state = states.get(CONTAINER, {})
    for init in status.get("initContainerStatuses", []) if "waiting" in state else ():
        ended = init["state"].get("terminated", {})
        if ended.get("exitCode") and not disruption:
            said = f"code {ended['exitCode']} ({ended.get('reason')}) {ended.get('message', '')}"
            return Diagnosis(
                PodState.GONE, f"its init container {init['name']} ended with {said}".strip()
            )
        if init["state"].get("waiting", {}).get("reason") not in (None, "PodInitializing"):
            state = init["state"]
    if status["phase"] in ("Failed", "Succeeded") or "terminated" in state:
        record = parse_exit_record(state.get("terminated", {}).get("message"))
        text = disruption.text if disruption else _describe_end(status, state, record)
        return Diagnosis(PodState.GONE, text, disruption=disruption, exit_record=record)
    if "running" in state:
        ready = [known.get(name, {}).get("status") for name in ("ContainersReady", "Ready")]
        if ready == ["True", "False"] and not pod["spec"].get("readinessGates"):
            text = f"the node {pod['spec']['nodeName']} has stopped reporting. Check that it is up."
            return Diagnosis(PodState.GONE, text, node_dead=True)
        return Diagnosis(PodState.RUNNING, disruption=disruption)
    if disruption:
        return Diagnosis(PodState.GONE, disruption.text, disruption=disruption)
    if gates := pod["spec"].get("schedulingGates"):
        names = ", ".join(gate["name"] for gate in gates)
        return Diagnosis(
            PodState.QUEUED, f"in the queue, held by {names}; `kubectl describe workloads` says why"
        )
    if not pod["spec"].get("nodeName"):
        return _unscheduled(pod, events, may_fit)
    if not status.get("startTime"):  # the first thing that a kubelet writes
        text = f"the node {pod['spec']['nodeName']} has not taken up its pod. Check that it is up."
        return Diagnosis(PodState.STARTING, text, Patience.SHORT)
    return _starting(state.get("waiting", {}), events)


def _disruption(pod: Json) -> Disruption | None:
    known = conditions(pod)
    for name in ("TerminationTarget", "DisruptionTarget"):  # Kueue's, and Kubernetes's own
        if (found := known.get(name)) and found["status"] == "True":
            text = f"the pod was evicted ({found.get('reason')}): {found.get('message', '')}"
            by_kubelet = found.get("reason") == "TerminationByKubelet"
            remedy = _best_effort_remedy(pod["status"]) if by_kubelet else ""
            return Disruption(text.strip(": ") + remedy, evicted=True)
    deleted = pod["metadata"].get("deletionTimestamp") and pod["spec"].get("nodeName")
    return DELETED if deleted else None


def _best_effort_remedy(status: Json) -> str:
    if status.get("qosClass") != "BestEffort":
        return ""
    return " (a pod that asks for no memory is evicted first: set `cluster.memory_per_rank`)"


def _describe_end(status: Json, state: Json, record: ExitRecord | None) -> str:
    ended = state.get("terminated", {})
    if status.get("reason"):
        text = f"the pod failed ({status['reason']}): {status.get('message', '')}"
        return text + _best_effort_remedy(status)
    if ended.get("reason") == "OOMKilled":
        return _OOM
    said = record.text if record else ended.get("message", "").strip()
    if ended.get("reason") == "StartError":
        return f"its container cannot start: {said}. Check `cluster.python` against the image."
    return f"its agent ended with code {ended.get('exitCode')}{': ' if said else ''}{said}"


def _time_of(event: Json, field: str = "lastTimestamp") -> float:
    text = event.get(field) or event.get("eventTime")
    return timestamp(text) if text else 0.0


def _first_time(event: Json) -> float:
    return _time_of(event, "firstTimestamp")


def _latest_event(events: list[Json], *reasons: str) -> Json:
    """Return the newest event that has one of these reasons, or an empty one."""

    def order(event: Json) -> tuple[float, int, str]:
        version = event.get("metadata", {}).get("resourceVersion", "")  # times are whole seconds
        return _time_of(event), len(version), version

    return max((e for e in events if e.get("reason") in reasons), key=order, default={})


def _latest_message(events: list[Json], *reasons: str) -> str:
    return str(_latest_event(events, *reasons).get("message", ""))


def _unscheduled(pod: Json, events: list[Json], may_fit: Callable[[], bool]) -> Diagnosis:
    condition = conditions(pod).get("PodScheduled", {})
    said = re.sub(
        r" ?(no new claims to deallocate, )?preemption: .*", "", condition.get("message", "")
    )
    if not said:
        return Diagnosis(PodState.STARTING, "the pod is not scheduled yet")
    text = f"the pod cannot be scheduled: {said}"
    if _latest_event(events, "TriggeredScaleUp", "Nominated"):
        return Diagnosis(PodState.STARTING, f"{text} A node is being added.", Patience.LONG)
    if re.search("unbound immediate|ephemeral volume", said):
        return Diagnosis(
            PodState.STARTING, f"{text} Check `cluster.volume_class`, or that the claim is bound."
        )
    nodes_are_busy = may_fit() if "Insufficient" in said else "Too many pods" in said
    if nodes_are_busy:
        return Diagnosis(
            PodState.STARTING, f"{text} To wait longer, raise `cluster.start_timeout`."
        )
    remedy = "Check the job's nodes, ranks, claims, selector and tolerations."
    if pinned_to(pod):
        return Diagnosis(PodState.STARTING, f"{text} {remedy}", Patience.SHORT)
    # A pool that is scaled to zero looks just like this, and its autoscaler may say nothing.
    if refusal := _latest_message(events, "NotTriggerScaleUp"):
        text = f"{text} The autoscaler says: {refusal}."
    remedy += " If nodes are being added, raise `cluster.start_timeout`."
    return Diagnosis(PodState.STARTING, f"{text} {remedy}")


def _starting(waiting: Json, events: list[Json]) -> Diagnosis:
    reason, said = waiting.get("reason", ""), waiting.get("message", "")
    if reason in _HOPELESS:
        remedy = _IMAGE_REMEDY if "Image" in reason else "Check `cluster.pod` and `.run_as_user`."
        return Diagnosis(
            PodState.GONE, f"its container cannot be made ({reason}): {said}. {remedy}"
        )
    # The status lags behind the events, and names the last failure while the kubelet pulls again.
    pull = _latest_event(events, "Pulling", "Pulled", "Failed")
    if pull.get("reason") == "Pulling":
        return Diagnosis(PodState.STARTING, pull.get("message", ""), Patience.LONG)
    if _is_failed_pull(pull) or (reason in _PULL_FAILURES and pull.get("reason") != "Pulled"):
        return _failed_pull(said, events)
    # Each container's first pull counts. A start that is tried again pulls again.
    pulls = [e for e in events if e.get("reason") == "Pulled"]
    first_pulls = {
        e["involvedObject"].get("fieldPath"): e for e in sorted(pulls, key=_first_time)[::-1]
    }
    since = max(map(_first_time, first_pulls.values()), default=0.0)
    if (mount := _latest_message(events, "FailedMount")) and not pull:
        text = f"a volume cannot be mounted: {mount}."
        # On a new node, the storage driver is "not found in the list" until it has started.
        if re.search("does not exist|not a directory|not found(?! in the list)", mount):
            text += " Check that its folder exists on the node."
            return Diagnosis(PodState.STARTING, text, Patience.SHORT)
        text += " The node tries again. To wait longer, raise `cluster.start_timeout`."
        return Diagnosis(PodState.STARTING, text)
    failure = _latest_message(events, "FailedCreatePodSandBox", "FailedAttachVolume", "Failed")
    text = f"the pod is starting{': ' if failure or said else ''}{failure or said}"
    if reason == "CreateContainerError" and re.search("deadline exceeded|is reserved", text):
        text = f"{text}. {_RELABELLING}"
    return Diagnosis(PodState.STARTING, text, since=since)


def _is_failed_pull(event: Json) -> bool:
    return bool(event.get("message", "").startswith("Failed to pull"))


def _failed_pull(said: str, events: list[Json]) -> Diagnosis:
    """A registry that is busy or out of reach gets the usual limit, from its first failure."""
    failures = list(filter(_is_failed_pull, events))
    cause = _latest_message(failures, "Failed") or said  # a back-off's message may lack it
    text = f"the image cannot be pulled: {cause}. {_IMAGE_REMEDY}"
    patience = Patience.SHORT if _NO_SUCH_IMAGE.search(cause) else Patience.USUAL
    since = min(map(_first_time, failures), default=0.0)
    return Diagnosis(PodState.STARTING, text, patience, since=since)


def diagnose_owner(owner: Json, events: list[Json]) -> Diagnosis:
    """Find the state of a node whose Job or AppWrapper has made no pod for it yet."""
    status = owner.get("status", {})
    last = (status.get("conditions") or [{}])[-1]
    said = last.get("message") or last.get("reason") or ""
    if owner["kind"] == "AppWrapper":
        phase = status.get("phase") or status.get("state") or "not yet seen by its controller"
        text = f"the AppWrapper is {phase}{': ' if said else ''}{said}"
        if phase in ("Failed", "Succeeded", "Completed", "Terminating"):
            return Diagnosis(PodState.GONE, text)
        waits = phase in ("Suspended", "Suspending", "Pending") or owner["spec"].get("suspend")
        return Diagnosis(PodState.QUEUED if waits else PodState.STARTING, text)
    if owner["spec"].get("suspend"):
        return Diagnosis(PodState.QUEUED, "the Job is suspended")
    if status.get("failed") or status.get("succeeded"):
        return Diagnosis(PodState.GONE, f"its Job has ended. {said}".strip())
    if not (refusal := _latest_message(events, "FailedCreate")):
        return Diagnosis(PodState.STARTING, "the pod is being created")
    text = f"the pod is refused: {refusal}"
    may_pass = re.search("exceeded quota|calling webhook", refusal)
    return Diagnosis(PodState.STARTING if may_pass else PodState.GONE, text)
