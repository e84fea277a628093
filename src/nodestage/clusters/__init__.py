"""The back ends. Each starts agents on nodes, and carries messages to and from them.

Code outside this package goes by what a back end declares, and not by its name: `ClusterLayout`
here, and `spec.cluster.KindTraits` for what must be known while the job file is read.
"""

from __future__ import annotations

import importlib

from nodestage.clusters.base import AllocationRequest, Backend, ClusterLayout, Handle, Status
from nodestage.spec import Job

__all__ = ["AllocationRequest", "Backend", "ClusterLayout", "Handle", "Status", "open_cluster"]

# Imported on use: the Kubernetes client alone takes a good part of a second.
_BACK_ENDS = {
    "local": ("local", "LocalCluster"),
    "ssh": ("ssh", "SshCluster"),
    "slurm": ("slurm.cluster", "SlurmCluster"),
    "kubernetes": ("kubernetes.cluster", "KubernetesCluster"),
}


def open_cluster(job: Job) -> Backend:
    """Make the back end that the job names."""
    module, name = _BACK_ENDS[job.cluster.kind]
    cluster: Backend = getattr(importlib.import_module(f"{__name__}.{module}"), name)(job)
    return cluster
