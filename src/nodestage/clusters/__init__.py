"""Back ends. Each only places agents and carries messages; nothing else asks which it is."""

from __future__ import annotations

import importlib

from nodestage.clusters.base import Backend, ClusterLayout, Handle, Request, Status
from nodestage.spec import Job

__all__ = ["Backend", "ClusterLayout", "Handle", "Request", "Status", "open_cluster"]

# Imported on use: the Kubernetes client alone takes a good part of a second.
_BACK_ENDS = {
    "local": ("local", "LocalCluster"),
    "ssh": ("ssh", "SshCluster"),
    "slurm": ("slurm.cluster", "SlurmCluster"),
    "kubernetes": ("kubernetes.cluster", "KubernetesCluster"),
}


def open_cluster(job: Job) -> Backend:
    module, name = _BACK_ENDS[job.cluster.kind]
    cluster: Backend = getattr(importlib.import_module(f"{__name__}.{module}"), name)(job)
    return cluster
