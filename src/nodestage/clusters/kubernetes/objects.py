"""The objects that are submitted for a set of pods, under each kind of admission. Pure."""

from __future__ import annotations

import json
import math

import yaml

from nodestage.clusters.base import Handle
from nodestage.clusters.kubernetes.pods import (
    HANDLE_NOTE,
    NAME_LABEL,
    RUN_LABEL,
    TIMEOUT_NOTE,
    overlay,
)
from nodestage.protocol.codec import Json
from nodestage.spec.cluster import Cluster

APPWRAPPER_GROUPS = {
    "appwrapper": "workload.codeflare.dev/v1beta2",
    "mcad": "workload.codeflare.dev/v1beta1",
}
KUEUE_GROUPS = ("kueue.x-k8s.io/v1beta2", "kueue.x-k8s.io/v1beta1")
_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_APPWRAPPER_NOTE = "workload.codeflare.dev.appwrapper/"
# What has ended goes by itself after this long, even if no flow is there to remove it.
_KEPT_S = 120


def make_objects(
    spec: Cluster, handle: Handle, namespace: str | None, pods: list[Json]
) -> list[Json]:
    """Wrap the pods in the objects that `cluster.admission` calls for.

    They are named for the allocation and not for the run, so creating the first takes the name.
    """
    name = f"nodestage-{handle.name}"
    where = {"namespace": namespace} if namespace else {}
    root = {
        **where,
        "labels": {NAME_LABEL: handle.name, RUN_LABEL: handle.run},
        "annotations": {
            HANDLE_NOTE: json.dumps(handle.to_json()),
            TIMEOUT_NOTE: f"{spec.start_timeout:g}",
        },
    }
    if spec.admission == "none":
        return [_job({"name": f"{name}-{n}", **root}, pod) for n, pod in enumerate(pods)]
    bare = [
        overlay(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"{name}-{n}", **where}}, pod
        )
        for n, pod in enumerate(pods)
    ]
    if spec.admission == "kueue":
        group = {
            "labels": {
                _QUEUE_LABEL: spec.queue,
                "kueue.x-k8s.io/pod-group-name": workload_name(handle),
            },
            "annotations": {
                "kueue.x-k8s.io/pod-group-total-count": str(len(pods)),
                "kueue.x-k8s.io/retriable-in-group": "false",
            },
        }
        return [overlay(pod, {"metadata": overlay(root, group)}) for pod in bare]
    head = {"apiVersion": APPWRAPPER_GROUPS[spec.admission], "kind": "AppWrapper"}
    body = _appwrapper(spec, bare) if spec.admission == "appwrapper" else _mcad(bare)
    return [overlay({**head, "metadata": {"name": name, **root}}, body)]


def workload_name(handle: Handle) -> str:
    """The name of a run's pod group, which Kueue gives to its Workload."""
    return f"nodestage-{handle.run}"


def _job(metadata: Json, pod: Json) -> Json:
    """Wrap one pod in a Job. A Job for them all would give each pod the same volume claim."""
    spec = {"backoffLimit": 0, "ttlSecondsAfterFinished": _KEPT_S, "template": pod}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def _appwrapper(spec: Cluster, pods: list[Json]) -> Json:
    # The flow restarts the job itself, and bounds the start itself.
    notes = {
        "retryLimit": "0",
        "warmupGracePeriodDuration": f"{math.ceil(spec.timing.image_pull_s / 3600)}h",
        "failureGracePeriodDuration": f"{math.ceil(spec.timing.exit_s / 60)}m",
        "successTTLDuration": f"{_KEPT_S}s",
    }
    return {
        "metadata": {
            "labels": {_QUEUE_LABEL: spec.queue} if spec.queue else {},
            "annotations": {_APPWRAPPER_NOTE + key: value for key, value in notes.items()},
        },
        "spec": {
            "components": [
                {"podSets": [{"replicas": 1, "path": "template"}], "template": pod} for pod in pods
            ]
        },
    }


def _mcad(pods: list[Json]) -> Json:
    def item(pod: Json) -> Json:
        asked = pod["spec"]["containers"][0].get("resources", {})
        limits = asked.get("limits", {})  # each is also the request, unless one is given
        amounts = {"requests": limits | asked.get("requests", {}), "limits": limits}
        return {
            "replicas": 1,
            "custompodresources": [{"replicas": 1, **amounts}],
            "generictemplate": pod,
        }

    return {"spec": {"resources": {"GenericItems": list(map(item, pods))}}}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Go reads more words as numbers and truth values than PyYAML does.
        ambiguous = data.lower() in ("y", "n") or (data[:1].isdigit() and " " not in data)
        style = "|" if "\n" in data else "'" if ambiguous else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(objects: list[Json]) -> str:
    plain = json.loads(json.dumps(objects))
    return yaml.dump_all(plain, Dumper=_Dumper, sort_keys=False, explicit_start=True, width=200)
