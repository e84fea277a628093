"""From a pod's status and events to what the operator should know. Pure."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from nodestage.clusters.base import parse_exit_record
from nodestage.clusters.kubernetes.pods import CONTAINER
from nodestage.protocol.codec import Json
from nodestage.protocol.mailbox import ExitRecord

# A fault that no other job's end will mend is given this long, for a slow controller or a blip.
_FAULT_S = 40.0
DELETED = "the pod was deleted"
_PULL_S = 3600.0
_HOPELESS = ("InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError")
_IMAGE_REMEDY = "Check `cluster.image` and `cluster.pull_secrets`."
_OOM = "it was killed for lack of memory (OOMKilled). Raise `cluster.memory_per_rank`."


@dataclass(frozen=True)
class Finding:
    """`queued` has no bound. `starting` has the job's, or `limit_s` if that is set."""

    state: Literal["running", "queued", "starting", "gone"]
    text: str = ""
    limit_s: float | None = None
    disruption: str = ""  # set when the cluster is taking the pod away
    node_dead: bool = False
    exit_record: ExitRecord | None = None


def timestamp(text: str) -> float:
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


def conditions(item: Json) -> dict[str, Json]:
    return {each["type"]: each for each in item.get("status", {}).get("conditions") or []}


def diagnose_pod(pod: Json, events: list[Json], timeout_s: float, may_fit: bool = True) -> Finding:
    """`may_fit` is false when no allowed node has the GPUs, even if it were idle."""
    status, known = pod["status"], conditions(pod)
    disruption = _disruption(pod)
    states = {each["name"]: each["state"] for each in status.get("containerStatuses", [])}
    state = states.get(CONTAINER, {})
    for helper in status.get("initContainerStatuses", []) if "waiting" in state else ():
        ended = helper["state"].get("terminated", {})
        if ended.get("exitCode") and not disruption:
            said = f"code {ended['exitCode']} ({ended.get('reason')}) {ended.get('message', '')}"
            return Finding("gone", f"its init container {helper['name']} ended with {said}".strip())
        if helper["state"].get("waiting", {}).get("reason") not in (None, "PodInitializing"):
            state = helper["state"]
    if status["phase"] in ("Failed", "Succeeded") or "terminated" in state:
        record = parse_exit_record(state.get("terminated", {}).get("message"))
        text = disruption or _ending(status, state, record)
        return Finding("gone", text, disruption=disruption, exit_record=record)
    if "running" in state:
        ready = [known.get(name, {}).get("status") for name in ("ContainersReady", "Ready")]
        if ready == ["True", "False"] and not pod["spec"].get("readinessGates"):
            text = f"the node {pod['spec']['nodeName']} has stopped reporting. Check that it is up."
            return Finding("gone", text, node_dead=True)
        return Finding("running", disruption=disruption)
    if disruption:
        return Finding("gone", disruption, disruption=disruption)
    if gates := pod["spec"].get("schedulingGates"):
        names = ", ".join(gate["name"] for gate in gates)
        return Finding(
            "queued", f"in the queue, held by {names}; `kubectl describe workloads` says why"
        )
    if not pod["spec"].get("nodeName"):
        return _unscheduled(known.get("PodScheduled", {}), events, timeout_s, may_fit)
    if not status.get("startTime"):  # the first thing that a kubelet writes
        text = f"the node {pod['spec']['nodeName']} has not taken up its pod. Check that it is up."
        return Finding("starting", text, min(timeout_s, _FAULT_S))
    return _starting(state.get("waiting", {}), events, timeout_s)


def _disruption(pod: Json) -> str:
    known = conditions(pod)
    for name in ("TerminationTarget", "DisruptionTarget"):  # Kueue's, and Kubernetes's own
        if (found := known.get(name)) and found["status"] == "True":
            return f"the pod was evicted ({found.get('reason')}): {found.get('message', '')}".strip(
                ": "
            )
    deleted = pod["metadata"].get("deletionTimestamp") and pod["spec"].get("nodeName")
    return DELETED if deleted else ""


def _ending(status: Json, state: Json, record: ExitRecord | None) -> str:
    ended = state.get("terminated", {})
    if status.get("reason"):
        return f"the pod failed ({status['reason']}): {status.get('message', '')}"
    if ended.get("reason") == "OOMKilled":
        return _OOM
    said = record.text if record else ended.get("message", "").strip()
    if ended.get("reason") == "StartError":
        return f"its container cannot start: {said}. Check `cluster.python` against the image."
    return f"its agent ended with code {ended.get('exitCode')}{': ' if said else ''}{said}"


def _latest(events: list[Json], *reasons: str) -> str:
    found = [event for event in events if event.get("reason") in reasons]
    found.sort(key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or "")
    return str(found[-1].get("message", "")) if found else ""


def _unscheduled(condition: Json, events: list[Json], timeout_s: float, may_fit: bool) -> Finding:
    said = re.sub(
        r" ?(no new claims to deallocate, )?preemption: .*", "", condition.get("message", "")
    )
    if not said:
        return Finding("starting", "the pod is not scheduled yet")
    text = f"the pod cannot be scheduled: {said}"
    if _latest(events, "TriggeredScaleUp", "Nominated"):
        return Finding("starting", f"{text} A node is being added.", max(timeout_s, _PULL_S))
    if re.search("unbound immediate|ephemeral volume", said):
        return Finding(
            "starting", f"{text} Check `cluster.volume_class`, or that the claim is bound."
        )
    if may_fit and re.search("Insufficient|Too many pods", said):
        return Finding("starting", f"{text} To wait longer, raise `cluster.start_timeout`.")
    remedy = "Check the job's nodes, ranks, claims, selector and tolerations."
    return Finding("starting", f"{text} {remedy}", min(timeout_s, _FAULT_S))


def _starting(waiting: Json, events: list[Json], timeout_s: float) -> Finding:
    reason, said = waiting.get("reason", ""), waiting.get("message", "")
    if reason in _HOPELESS:
        remedy = _IMAGE_REMEDY if "Image" in reason else "Check `cluster.pod` and `.run_as_user`."
        return Finding("gone", f"its container cannot be made ({reason}): {said}. {remedy}")
    if reason in ("ErrImagePull", "ImagePullBackOff"):
        text = f"the image cannot be pulled ({reason}): {said}. {_IMAGE_REMEDY}"
        return Finding("starting", text, min(timeout_s, _FAULT_S))
    if (pulling := _latest(events, "Pulling", "Pulled", "Failed")).startswith("Pulling"):
        return Finding("starting", pulling, max(timeout_s, _PULL_S))
    if mount := _latest(events, "FailedMount"):
        text = f"a volume cannot be mounted: {mount}. Check that its folder exists on the node."
        missing = re.search("does not exist|not a directory|not found", mount)
        return Finding("starting", text, min(timeout_s, _FAULT_S) if missing else None)
    trouble = _latest(events, "FailedCreatePodSandBox", "FailedAttachVolume", "Failed")
    return Finding("starting", f"the pod is starting{': ' if trouble else ''}{trouble or said}")


def diagnose_owner(owner: Json, events: list[Json], timeout_s: float) -> Finding:
    """For a Job or an AppWrapper that has no pod for this node yet."""
    status = owner.get("status", {})
    last = (status.get("conditions") or [{}])[-1]
    said = last.get("message") or last.get("reason") or ""
    if owner["kind"] == "AppWrapper":
        phase = status.get("phase") or status.get("state") or "not yet seen by its controller"
        text = f"the AppWrapper is {phase}{': ' if said else ''}{said}"
        if phase in ("Failed", "Succeeded", "Completed", "Terminating"):
            return Finding("gone", text)
        waits = phase in ("Suspended", "Suspending", "Pending") or owner["spec"].get("suspend")
        return Finding("queued" if waits else "starting", text)
    if owner["spec"].get("suspend"):
        return Finding("queued", "the Job is suspended")
    if status.get("failed") or status.get("succeeded"):
        return Finding("gone", f"its Job has ended. {said}".strip())
    if not (refusal := _latest(events, "FailedCreate")):
        return Finding("starting", "the pod is being created")
    text = f"the pod is refused: {refusal}"
    return Finding(
        "starting" if re.search("exceeded quota|calling webhook", refusal) else "gone", text
    )
