"""`nodestage volumes`: the objects that offer each node's disk as a volume claim. Pure."""

from __future__ import annotations

import re

from nodestage.clusters.kubernetes.pods import NODE_LABEL, quantity
from nodestage.errors import JobError
from nodestage.protocol.codec import Json
from nodestage.spec.values import parse_nodes
from nodestage.system.units import parse_size


def local_volumes(nodes: str, path: str, size: str, namespace: str, name: str) -> list[Json]:
    try:
        hosts, capacity = parse_nodes(nodes), quantity(parse_size(size))
    except ValueError as error:
        raise JobError(f"--nodes, --size: {error}.") from None
    if isinstance(hosts, int):
        raise JobError("--nodes: name the nodes, as `kubectl get nodes` does.")
    if not path.startswith("/") or path.startswith("/dev/"):
        raise JobError("--path: give the folder where the disk is mounted, and not the device.")
    for text in (namespace, name, *hosts):
        if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?", text):
            raise JobError(f"{text!r}: use at most 63 lower-case letters, digits, - and dots.")
    objects: list[Json] = [
        {
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "metadata": {"name": name},
            "provisioner": "kubernetes.io/no-provisioner",
            "volumeBindingMode": "WaitForFirstConsumer",
        }
    ]
    common = {
        "storageClassName": name,
        "accessModes": ["ReadWriteOnce"],
        "volumeMode": "Filesystem",
    }
    for host in hosts:
        claim = {"name": f"{name}-{host}", "namespace": namespace}
        # Some clouds label a node with its short name.
        labels = list(dict.fromkeys([host, host.partition(".")[0] if host[0].isalpha() else host]))
        there = {"key": "kubernetes.io/hostname", "operator": "In", "values": labels}
        volume = {
            **common,
            "capacity": {"storage": capacity},
            "persistentVolumeReclaimPolicy": "Retain",
            "local": {"path": path},
            "claimRef": claim,  # binds in a moment; the claim's `volumeName` takes far longer
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [there]}]}},
        }
        metadata = {"name": f"{name}-{namespace}-{host}"}
        objects += [
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": volume},
            {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "metadata": {**claim, "labels": {NODE_LABEL: host}},
                "spec": {**common, "resources": {"requests": {"storage": capacity}}},
            },
        ]
    return objects
