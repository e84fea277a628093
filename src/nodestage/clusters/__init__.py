"""Back ends. Each only places agents and carries messages; nothing else asks which it is."""

from __future__ import annotations

from nodestage.clusters.base import Cluster, Handle, Layout, Request, Status
from nodestage.clusters.local import LocalCluster
from nodestage.spec import models

__all__ = ["Cluster", "Handle", "Layout", "Request", "Status", "open_cluster"]


def open_cluster(spec: models.Cluster) -> Cluster:
    return {"local": LocalCluster}[spec.kind](spec)
