"""One node's pod. Pure."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from nodestage.clusters.base import AllocationRequest, Handle
from nodestage.protocol.codec import Json
from nodestage.protocol.job import Node, Training
from nodestage.protocol.mailbox import ANY_ADDRESS, ECHO_VARIABLE
from nodestage.protocol.timing import Timing
from nodestage.spec.cluster import Cluster
from nodestage.system.processes import RUN_VARIABLE

CONTAINER = "nodestage"
DEFAULT_SCRATCH = "/scratch"
HOME = "/nodestage"
BUNDLE, MAILBOX = f"{HOME}/bundle", f"{HOME}/mailbox"

NAME_LABEL = "nodestage/allocation"
RUN_LABEL = "nodestage/run"
NODE_LABEL = "nodestage/node"  # on a volume claim: where its volume is
SLOT_NOTE = "nodestage/slot"
HANDLE_NOTE = "nodestage/handle"
TIMEOUT_NOTE = "nodestage/start-timeout"

_NO_MESH = {"sidecar.istio.io/inject": "false"}
# An autoscaler that packs pods onto fewer nodes would interrupt the whole job to move one.
_STAY_PUT = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}
# CRI-O gives every cached file its SELinux label at each start. It skips that for a pod that asks,
# if the runtime class allows it to ask.
_NO_RELABELLING = {"io.kubernetes.cri-o.TrySkipVolumeSELinuxLabel": "true"}
_ENTRYPOINT_VARIABLE = "NODESTAGE_ENTRYPOINT"
_NVIDIA_ENTRYPOINT = "/opt/nvidia/nvidia_entrypoint.sh"
_DEFAULT_UID = 1000
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_BUNDLE_POLL_S = 0.05
# The image has nothing of ours. The flow sends the bundle through exec once this is running.
# GKE mounts the driver where no search path leads. A pod's command replaces the image's entrypoint,
# and NVIDIA's is what lets its CUDA run on an older driver.
_WAIT_FOR_BUNDLE = f"""\
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
for name, part in ("PATH", "bin"), ("LD_LIBRARY_PATH", "lib64"):
    folder = "/usr/local/nvidia/" + part
    if os.path.isdir(folder):
        os.environ[name] = ":".join(filter(None, [os.environ.get(name), folder]))
command = [sys.executable, "{BUNDLE}"] + sys.argv[1:]
if os.access(os.environ.get("{_ENTRYPOINT_VARIABLE}", ""), os.X_OK):
    command.insert(0, os.environ["{_ENTRYPOINT_VARIABLE}"])
for _ in range({{polls}}):
    if os.path.isdir("{BUNDLE}"):
        os.execv(command[0], command)
    time.sleep({_BUNDLE_POLL_S})
sys.exit("No flow was there to give this pod its work. Run the job again.")
"""
_MERGE_KEYS = {"volumeMounts": "mountPath", "ports": "containerPort"}


@dataclass(frozen=True)
class PodPlacement:
    """Where one node's pod may go."""

    node: Node
    hosts: tuple[str, ...]  # any of these; none for anywhere
    claim: str | None
    avoided: tuple[str, ...] = ()  # hosts to keep off, if there are others


def make_pod(
    spec: Cluster, request: AllocationRequest, handle: Handle, place: PodPlacement, openshift: bool
) -> Json:
    """Build the pod, with the job's overlays merged into it."""
    run_labels = {NAME_LABEL: handle.name, RUN_LABEL: handle.run}
    uid = spec.run_as_user
    if uid == "auto":
        uid = "none" if openshift else _DEFAULT_UID  # OpenShift assigns one, and refuses others
    ids = {} if uid == "none" else {"runAsUser": uid, "runAsGroup": uid, "fsGroup": uid}
    ranks = place.node.ranks if request.runs_ranks else 1
    taint = {"key": spec.gpu_resource, "operator": "Exists", "effect": "NoSchedule"}
    pod_spec = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": _grace_period_s(request.job.training, spec.timing),
        "enableServiceLinks": False,
        "serviceAccountName": spec.service_account,
        "automountServiceAccountToken": None if spec.service_account else False,
        "priorityClassName": spec.priority_class,
        "imagePullSecrets": [{"name": name} for name in spec.pull_secrets],
        "nodeSelector": dict(spec.node_selector),
        "affinity": _affinity(request, handle, place),
        # Staging asks for no GPU, and has to reach the same nodes.
        "tolerations": [*([] if spec.gpus is False else [taint]), *spec.tolerations],
        "securityContext": {
            "runAsNonRoot": uid != 0,
            **ids,
            # Or every start would walk the whole cache, and make it writable.
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [_container(spec, request, handle, place.node, ranks)],
        "volumes": [
            {"name": "scratch", **_scratch_volume(spec, place)},
            {
                "name": "shm",
                "emptyDir": {"medium": "Memory", "sizeLimit": quantity(spec.shm_per_rank * ranks)},
            },
            {"name": "nodestage", "emptyDir": {}},
        ],
    }
    pod = {
        "metadata": {
            "labels": {"app.kubernetes.io/managed-by": "nodestage", **run_labels, **_NO_MESH},
            "annotations": {
                SLOT_NOTE: place.node.name,
                TIMEOUT_NOTE: f"{spec.start_timeout:g}",
                **_STAY_PUT,
                **(_NO_RELABELLING if openshift else {}),
            },
        },
        "spec": {key: value for key, value in pod_spec.items() if value not in (None, [], {})},
    }
    merged: Json = overlay(pod, spec.pod)
    if request.runs_ranks:
        merged = overlay(merged, spec.training_pod)
    # As plain containers, the overlay's would keep the pod and its GPUs after the agent has ended.
    ours, *others = merged["spec"]["containers"]
    if others:
        sidecars = [{**container, "restartPolicy": "Always"} for container in others]
        first = merged["spec"].get("initContainers", [])
        merged["spec"] |= {"containers": [ours], "initContainers": [*first, *sidecars]}
    return merged


def _grace_period_s(training: Training | None, timing: Timing) -> int:
    """How long a deleted pod gets before it is killed."""
    if training is None:
        return math.ceil(timing.teardown_s / 2)
    upload_s = timing.exit_s - timing.save_s
    return math.ceil(training.stop_grace_s + upload_s)


def is_best_effort(spec: Cluster) -> bool:
    """Whether training's pods ask for neither CPU nor memory."""
    pod = overlay(
        overlay({"spec": {"containers": [{"name": CONTAINER}]}}, spec.pod), spec.training_pod
    )
    asked = pod["spec"]["containers"][0].get("resources") or {}
    names = {*(asked.get("requests") or ()), *(asked.get("limits") or ())}
    return not (spec.cpus_per_rank or spec.memory_per_rank or names & {"cpu", "memory"})


def pinned_to(pod: Json) -> set[str] | None:
    """The hosts that the pod's affinity names, or None if it admits others too."""
    required = pod["spec"].get("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED, {})
    hosts: set[str] = set()
    for term in required.get("nodeSelectorTerms", []):
        rules = [rule for rule in term.get("matchFields", []) if rule["operator"] == "In"]
        if not rules:
            return None
        hosts |= set.intersection(*(set(rule["values"]) for rule in rules))
    return hosts or None


def quantity(size_bytes: int) -> str:
    for power, unit in ((4, "Ti"), (3, "Gi"), (2, "Mi")):
        if size_bytes % 1024**power == 0:
            return f"{size_bytes // 1024**power}{unit}"
    return str(size_bytes)


def _container(
    spec: Cluster, request: AllocationRequest, handle: Handle, node: Node, ranks: int
) -> Json:
    cpus, memory = spec.cpus_per_rank, spec.memory_per_rank
    if not request.runs_ranks:
        cpus, memory = spec.upkeep.cpus or cpus, spec.upkeep.memory or memory
    wanted = {
        "cpu": cpus and str(cpus * ranks),
        "memory": memory and quantity(memory * ranks),
        spec.gpu_resource: request.wants_gpus and str(node.ranks),
    }
    amounts = {name: amount for name, amount in wanted.items() if amount}
    env = {RUN_VARIABLE: handle.run_on(node.name), ECHO_VARIABLE: "1"}
    if request.wants_gpus:
        env[_ENTRYPOINT_VARIABLE] = _NVIDIA_ENTRYPOINT
    else:
        env["NVIDIA_VISIBLE_DEVICES"] = "void"  # CUDA images otherwise get every GPU unasked
    program = _WAIT_FOR_BUNDLE.format(polls=round(spec.timing.provision_s / _BUNDLE_POLL_S))
    arguments = ["agent", MAILBOX, node.name, ANY_ADDRESS]
    return {
        "name": CONTAINER,
        "image": spec.image,
        "command": [spec.python or "python3", "-c", program, *arguments],
        "env": [{"name": name, "value": value} for name, value in env.items()],
        **({"resources": {"requests": amounts, "limits": dict(amounts)}} if amounts else {}),
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {"name": "scratch", "mountPath": node.scratch},
            {"name": "shm", "mountPath": "/dev/shm"},
            {"name": "nodestage", "mountPath": HOME},
        ],
    }


def _scratch_volume(spec: Cluster, place: PodPlacement) -> Json:
    if place.claim:
        return {"persistentVolumeClaim": {"claimName": place.claim}}
    if spec.host_path:  # never created, or an unmounted disk would pass for one
        return {"hostPath": {"path": spec.host_path, "type": "Directory"}}
    size = spec.volume_size and quantity(spec.volume_size)
    if not spec.volume_class:
        return {"emptyDir": {"sizeLimit": size} if size else {}}
    claim = {
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": spec.volume_class,
        "resources": {"requests": {"storage": size}},
    }
    return {"ephemeral": {"volumeClaimTemplate": {"spec": claim}}}


def _affinity(request: AllocationRequest, handle: Handle, place: PodPlacement) -> Json:
    """Build the pod's affinity. With `nodeName`, volumes would not bind, nor queues apply."""

    def named(host: str, operator: str = "In") -> Json:
        return {"matchFields": [{"key": "metadata.name", "operator": operator, "values": [host]}]}

    affinity: Json = {}
    if place.hosts:
        affinity["nodeAffinity"] = {_REQUIRED: {"nodeSelectorTerms": list(map(named, place.hosts))}}
    elif request.warm or place.avoided:
        warm = (host for host in request.warm if host not in place.avoided)
        liked = [{"weight": 50 if place.avoided else 100, "preference": named(h)} for h in warm]
        liked += [{"weight": 100, "preference": named(h, "NotIn")} for h in place.avoided]
        affinity["nodeAffinity"] = {"preferredDuringSchedulingIgnoredDuringExecution": liked}
    if len(handle.nodes) > 1 and len(place.hosts) != 1:
        peers = {"matchLabels": {RUN_LABEL: handle.run}}
        apart = {"labelSelector": peers, "topologyKey": "kubernetes.io/hostname"}
        affinity["podAntiAffinity"] = {_REQUIRED: [apart]}
    return affinity


def overlay(base: Any, extra: Any, field: str = "") -> Any:
    """Merge `extra` into `base`. List items of one name are merged, and others are added."""
    if isinstance(base, dict) and isinstance(extra, dict):
        return base | {key: overlay(base.get(key), value, key) for key, value in extra.items()}
    if not (isinstance(base, list) and isinstance(extra, list)) or field in ("command", "args"):
        return extra
    key, merged = _MERGE_KEYS.get(field, "name"), list(base)
    for item in extra:
        name = (
            item.get(key, CONTAINER if field == "containers" else None)
            if isinstance(item, dict)
            else None
        )
        at = next((i for i, old in enumerate(merged) if name and old.get(key) == name), None)
        if at is None:
            merged.append(item)
        else:  # a volume or a variable has one source
            merged[at] = overlay(merged[at], item) if field == "containers" else item
    return merged
