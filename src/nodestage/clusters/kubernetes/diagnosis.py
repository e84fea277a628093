"""Finding a pod's state, with its cause and remedy, from its status and events. Pure.

It goes by Kubernetes's reason codes. `Unschedulable`, `FailedMount` and `FailedCreate` each cover
both faults that pass and faults that do not, so only there is the message read too.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from nodestage.clusters.base import parse_exit_record
from nodestage.clusters.kubernetes.pods import CONTAINER
from nodestage.protocol.codec import Json
from nodestage.protocol.mailbox import ExitRecord

_HOPELESS = ("InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError")
_IMAGE_REMEDY = "Check `cluster.image` and `cluster.pull_secrets`."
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


def timestamp(text: str) -> float:
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


def conditions(item: Json) -> dict[str, Json]:
    return {each["type"]: each for each in item.get("status", {}).get("conditions") or []}


def diagnose_pod(
    pod: Json, events: list[Json], may_fit: Callable[[], bool] = lambda: True
) -> Diagnosis:
    """Find a pod's state. `may_fit` tells whether any allowed node, if idle, has its GPUs."""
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
        return _unscheduled(known.get("PodScheduled", {}), events, may_fit)
    if not status.get("startTime"):  # the first thing that a kubelet writes
        text = f"the node {pod['spec']['nodeName']} has not taken up its pod. Check that it is up."
        return Diagnosis(PodState.STARTING, text, Patience.SHORT)
    return _starting(state.get("waiting", {}), events)


def _disruption(pod: Json) -> Disruption | None:
    known = conditions(pod)
    for name in ("TerminationTarget", "DisruptionTarget"):  # Kueue's, and Kubernetes's own
        if (found := known.get(name)) and found["status"] == "True":
            text = f"the pod was evicted ({found.get('reason')}): {found.get('message', '')}"
            return Disruption(text.strip(": "), evicted=True)
    deleted = pod["metadata"].get("deletionTimestamp") and pod["spec"].get("nodeName")
    return DELETED if deleted else None


def _describe_end(status: Json, state: Json, record: ExitRecord | None) -> str:
    ended = state.get("terminated", {})
    if status.get("reason"):
        return f"the pod failed ({status['reason']}): {status.get('message', '')}"
    if ended.get("reason") == "OOMKilled":
        return _OOM
    said = record.text if record else ended.get("message", "").strip()
    if ended.get("reason") == "StartError":
        return f"its container cannot start: {said}. Check `cluster.python` against the image."
    return f"its agent ended with code {ended.get('exitCode')}{': ' if said else ''}{said}"


def _latest_event(events: list[Json], *reasons: str) -> Json:
    """Return the newest event that has one of these reasons, or an empty one."""
    found = [event for event in events if event.get("reason") in reasons]
    found.sort(key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or "")
    return found[-1] if found else {}


def _latest_message(events: list[Json], *reasons: str) -> str:
    return str(_latest_event(events, *reasons).get("message", ""))


def _unscheduled(condition: Json, events: list[Json], may_fit: Callable[[], bool]) -> Diagnosis:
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
    return Diagnosis(PodState.STARTING, f"{text} {remedy}", Patience.SHORT)


def _starting(waiting: Json, events: list[Json]) -> Diagnosis:
    reason, said = waiting.get("reason", ""), waiting.get("message", "")
    if reason in _HOPELESS:
        remedy = _IMAGE_REMEDY if "Image" in reason else "Check `cluster.pod` and `.run_as_user`."
        return Diagnosis(
            PodState.GONE, f"its container cannot be made ({reason}): {said}. {remedy}"
        )
    if reason in ("ErrImagePull", "ImagePullBackOff"):
        text = f"the image cannot be pulled ({reason}): {said}. {_IMAGE_REMEDY}"
        return Diagnosis(PodState.STARTING, text, Patience.SHORT)
    if (pull := _latest_event(events, "Pulling", "Pulled", "Failed")).get("reason") == "Pulling":
        return Diagnosis(PodState.STARTING, pull.get("message", ""), Patience.LONG)
    if mount := _latest_message(events, "FailedMount"):
        text = f"a volume cannot be mounted: {mount}. Check that its folder exists on the node."
        missing = re.search("does not exist|not a directory|not found", mount)
        return Diagnosis(PodState.STARTING, text, Patience.SHORT if missing else Patience.USUAL)
    failure = _latest_message(events, "FailedCreatePodSandBox", "FailedAttachVolume", "Failed")
    return Diagnosis(
        PodState.STARTING, f"the pod is starting{': ' if failure else ''}{failure or said}"
    )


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
