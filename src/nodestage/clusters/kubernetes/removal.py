"""Deleting a run's objects, also from dead nodes and from under Kueue's finalizer."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection

from nodestage.clusters.base import Handle
from nodestage.clusters.kubernetes.api import RIGHTS, Api, Forbidden
from nodestage.clusters.kubernetes.diagnosis import diagnose_pod
from nodestage.clusters.kubernetes.listing import Listing
from nodestage.clusters.kubernetes.objects import KUEUE_GROUPS, workload_name
from nodestage.clusters.kubernetes.pods import SLOT_NOTE
from nodestage.errors import TransientError
from nodestage.protocol.codec import Json
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import Deadline
from nodestage.system.parallel import in_parallel

CALLS_AT_ONCE = 8
_KUEUE_FINALIZER = "kueue.x-k8s.io/managed"


def remove(listing: Listing, handle: Handle, lost: Collection[str], timing: Timing) -> None:
    """Delete the run's objects, and wait while their agents save and clean up.

    A pod on a dead node would never go, so it is deleted by force.
    """
    api, waiting, asked = listing.api, Deadline(), set()
    remedy = "Look at their finalizers."
    found = listing.of(handle.run, fresh=True, patient=True)
    while found:
        waited_s = waiting.elapsed_s
        grace_s = max(item["spec"].get("terminationGracePeriodSeconds", 0) for item in found)
        if waited_s > grace_s + timing.teardown_s:
            names = ", ".join(item["metadata"]["name"] for item in found[:8])
            raise TransientError(f"{names} cannot be removed. {remedy}")
        late = waited_s > grace_s + timing.teardown_s / 12  # a live kubelet has killed it by now
        owners: list[tuple[Json, bool]] = []
        pods: list[tuple[Json, bool]] = []
        for item in found:
            force = item["kind"] == "Pod" and (late or _has_nothing_to_save(item, lost))
            if (item["metadata"]["uid"], force) not in asked:
                asked.add((item["metadata"]["uid"], force))
                (pods if item["kind"] == "Pod" else owners).append((item, force))
        for batch in (owners, pods):
            in_parallel(lambda pair: api.delete(*pair), batch, CALLS_AT_ONCE)
        if all(map(_is_held_by_kueue, found)) and not _end_workload(api, handle, found):
            command = f"kubectl -n {api.namespace} delete workload {workload_name(handle)}"
            remedy = f"Kueue holds them until `{command}`, which this account may not do. {RIGHTS}"
        time.sleep(min(0.2 + waited_s / 10, 2))
        found = listing.of(handle.run, patient=True)


def _has_nothing_to_save(pod: Json, lost: Collection[str]) -> bool:
    return (
        pod["metadata"]["annotations"].get(SLOT_NOTE) in lost
        or not pod["status"].get("startTime")
        or diagnose_pod(pod, []).node_dead
    )


def _is_held_by_kueue(item: Json) -> bool:
    """Whether it has been deleted for good, and stays only for Kueue's finalizer."""
    metadata = item["metadata"]
    is_deleted = metadata.get("deletionGracePeriodSeconds") == 0
    return is_deleted and _KUEUE_FINALIZER in metadata.get("finalizers", [])


def _end_workload(api: Api, handle: Handle, pods: list[Json]) -> bool:
    """Have Kueue let go of the pods, and return whether this account may.

    It does so by itself only once every pod has a final phase, which one on a dead node never gets.
    This frees the quota too, so it waits until the other pods have ended.
    """
    with contextlib.suppress(Forbidden):
        for group in KUEUE_GROUPS:
            name = workload_name(handle)
            api.delete({"kind": "Workload", "apiVersion": group, "metadata": {"name": name}})
        return True
    # Kueue's role for users only reads Workloads, but Kubernetes's `edit` may patch pods.
    with contextlib.suppress(Forbidden):
        in_parallel(lambda pod: api.remove_finalizer(pod, _KUEUE_FINALIZER), pods, CALLS_AT_ONCE)
        return True
    return False


def may_end_workloads(api: Api) -> bool:
    """Whether this account has one of the two rights that `_end_workload` tries."""
    return api.may("delete", "workloads", "kueue.x-k8s.io") or api.may("patch", "pods")
