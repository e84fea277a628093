"""Choosing the hosts and volume claims of a job's pods.

Rights beyond the namespace improve the choice, and are not needed.
"""

from __future__ import annotations

import functools
from collections.abc import Collection

from kubernetes.utils import parse_quantity

from nodestage.clusters.base import AllocationRequest
from nodestage.clusters.kubernetes.api import Api, Forbidden
from nodestage.clusters.kubernetes.pods import (
    NAME_LABEL,
    NODE_LABEL,
    PodPlacement,
    pinned_to,
)
from nodestage.errors import NodestageError, NotFound
from nodestage.protocol.codec import Json
from nodestage.spec.cluster import Cluster

_SELECTED_NODE = "volume.kubernetes.io/selected-node"
_HOST_LABEL = "kubernetes.io/hostname"


def _devices_of(pod: Json) -> dict[str, int]:
    """Count a stored pod's extended resources, such as GPUs and network cards."""
    counts: dict[str, int] = {}
    for container in pod["spec"]["containers"]:
        for name, amount in container.get("resources", {}).get("limits", {}).items():
            if "/" in name:
                counts[name] = counts.get(name, 0) + int(parse_quantity(amount))
    return counts


class Placement:
    def __init__(self, spec: Cluster, api: Api) -> None:
        self.has_volume_claims = bool(spec.claims or spec.claim_class or spec.claim_selector)
        self._spec = spec
        self._api = api

    @functools.cached_property
    def _claims(self) -> dict[str, str | None]:
        """Each volume claim's host, where that can be told."""
        spec = self._spec
        if spec.claims:
            return {claim: host for host, claim in spec.claims.items()}
        selector = ",".join(f"{key}={value}" for key, value in spec.claim_selector.items())
        return {
            claim["metadata"]["name"]: self._host_of(claim)
            for claim in self._api.find("PersistentVolumeClaim", labelSelector=selector)
            if spec.claim_class in (None, claim["spec"].get("storageClassName"))
            and not claim["metadata"].get("ownerReferences")  # a pod's own
        }

    def _host_of(self, claim: Json) -> str | None:
        notes = {**claim["metadata"].get("annotations", {}), **claim["metadata"].get("labels", {})}
        host: str | None = notes.get(NODE_LABEL) or notes.get(_SELECTED_NODE)
        if host or not (name := claim["spec"].get("volumeName")):
            return host
        try:
            volume = self._api.get(f"/api/v1/persistentvolumes/{name}")
        except (Forbidden, NotFound):
            return None
        terms = volume["spec"].get("nodeAffinity", {}).get("required", {}).get("nodeSelectorTerms")
        rules = (rule for term in terms or [] for rule in term.get("matchExpressions", []))
        label = next((str(rule["values"][0]) for rule in rules if rule["key"] == _HOST_LABEL), None)
        nodes = (self._nodes or {}).items()  # a node's name may differ from that label
        return next(
            (n for n, node in nodes if node["metadata"]["labels"].get(_HOST_LABEL) == label), label
        )

    @functools.cached_property
    def _nodes(self) -> dict[str, Json] | None:
        """The nodes that the selector allows, or None without the right to list them."""
        selector = ",".join(f"{key}={value}" for key, value in self._spec.node_selector.items())
        try:
            listed = self._api.get("/api/v1/nodes", labelSelector=selector)
        except Forbidden:
            return None
        return {node["metadata"]["name"]: node for node in listed["items"]}

    def _fit_hosts(self) -> list[str] | None:
        nodes = self._nodes
        return None if nodes is None else [name for name, n in nodes.items() if self._is_fit(n)]

    def _is_fit(self, node: Json) -> bool:
        """Whether the pods tolerate the node's taints. Cordoned and dead nodes have taints too."""
        tolerated = {self._spec.gpu_resource, *(t.get("key") for t in self._spec.tolerations)}
        taints = [t for t in node["spec"].get("taints", []) if t["effect"] != "PreferNoSchedule"]
        return None in tolerated or all(taint["key"] in tolerated for taint in taints)

    def may_fit(self, pod: Json) -> bool:
        """Whether a node that the pod may use has its GPUs and other devices, or may have."""
        pinned = pinned_to(pod)
        if self._nodes is None or pinned is None:
            return True
        offers = (node["status"]["allocatable"] for n, node in self._nodes.items() if n in pinned)
        wanted = _devices_of(pod).items()
        return any(
            all(parse_quantity(offer.get(name, 0)) >= count for name, count in wanted)
            for offer in offers
        )

    def candidates(self) -> list[str]:
        fit = self._fit_hosts()
        if not self.has_volume_claims:
            return fit or []
        hosts = dict.fromkeys(self._claims.values())
        return [host for host in hosts if host and (fit is None or host in fit)]

    def place_pods(
        self, request: AllocationRequest, *, ask: bool, avoided: Collection[str] = ()
    ) -> list[PodPlacement]:
        """Choose where each pod may go. `avoided` hosts are taken only if no others will do.

        Without `ask`, the choice is made from the job file alone where it can be.
        """
        nodes = request.job.nodes
        if not isinstance(self._spec.nodes, int):
            places = [PodPlacement(node, (node.name,), self._claim_on(node.name)) for node in nodes]
        elif self.has_volume_claims:
            chosen = zip(nodes, self._choose(request, ask, avoided), strict=False)
            places = [
                PodPlacement(n, (host,) if host else (), claim) for n, (claim, host) in chosen
            ]
        else:
            places = [PodPlacement(node, (), None, tuple(sorted(avoided))) for node in nodes]
        if self._spec.admission != "kueue" or not all(place.hosts for place in places):
            return places
        # Kueue counts each different affinity as a pod set, so like nodes share one.
        return [
            PodPlacement(
                s.node, tuple(o.hosts[0] for o in places if o.node.ranks == s.node.ranks), s.claim
            )
            for s in places
        ]

    def _claim_on(self, host: str) -> str | None:
        if not self.has_volume_claims:
            return None
        if claim := next((name for name, at in self._claims.items() if at == host), None):
            return claim
        raise NodestageError(
            f"{host} has no claim among those found ({', '.join(self._claims) or 'none'}). Label "
            f"its claim {NODE_LABEL}={host}, or name the claims in `cluster.claims`."
        )

    def _choose(
        self, request: AllocationRequest, ask: bool, avoided: Collection[str]
    ) -> list[tuple[str, str | None]]:
        """Rank the volume claims, with their hosts: idle ones first, then those with the data."""
        fit, busy = (self._fit_hosts(), self._busy_claims()) if ask else (None, set())
        order = {host: rank for rank, host in enumerate(request.prefer)}
        ranked = sorted(
            self._claims.items(),
            key=lambda pair: (
                pair[1] in avoided,
                bool(order) and pair[1] not in order,  # it did not answer
                pair[0] in busy,
                order.get(pair[1] or "", 0),
            ),
        )
        usable: dict[str, tuple[str, str | None]] = {}
        for claim, host in ranked:
            if fit is None or host is None or host in fit:
                usable.setdefault(host or claim, (claim, host))
        if len(usable) < len(request.slots):
            raise NodestageError(
                f"The job needs {len(request.slots)} nodes with a claim each, and {len(usable)} "
                f"can be used in the namespace {self._api.namespace}. See `nodestage volumes`."
            )
        return list(usable.values())

    def _busy_claims(self) -> set[str]:
        return {
            volume["persistentVolumeClaim"]["claimName"]
            for pod in self._api.find("Pod", labelSelector=NAME_LABEL)
            if pod["status"]["phase"] in ("Pending", "Running")
            and _devices_of(pod).get(self._spec.gpu_resource)
            for volume in pod["spec"]["volumes"]
            if "persistentVolumeClaim" in volume
        }

    def check(self, places: list[PodPlacement]) -> None:
        """Refuse now what would leave a pod pending, or training on the wrong disk."""
        if not self.has_volume_claims:
            return
        found = {c["metadata"]["name"]: c for c in self._api.find("PersistentVolumeClaim")}
        for place in places:
            if place.claim not in found:
                raise NodestageError(
                    f"{place.node.name}: the claim {place.claim} does not exist in the namespace "
                    f"{self._api.namespace}. Correct `cluster.claims`, or see `nodestage volumes`."
                )
            if found[place.claim]["spec"].get("volumeMode") == "Block":
                raise NodestageError(
                    f"{place.node.name}: the claim {place.claim} is a raw block device, and "
                    "scratch needs a file system. Make it again with `volumeMode: Filesystem`."
                )
