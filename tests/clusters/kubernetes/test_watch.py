"""An allocation's status, from objects as the API server lists them, with no cluster at hand."""

import json
import threading
import time

import pytest

from nodestage.clusters import Handle
from nodestage.clusters.kubernetes import watch as watching
from nodestage.clusters.kubernetes.api import Forbidden
from nodestage.clusters.kubernetes.diagnosis import Patience, diagnose_pod, timestamp
from nodestage.clusters.kubernetes.listing import Listing
from nodestage.clusters.kubernetes.pods import (
    CONTAINER,
    HANDLE_NOTE,
    RUN_LABEL,
    SLOT_NOTE,
    TIMEOUT_NOTE,
)
from nodestage.clusters.kubernetes.removal import remove
from nodestage.clusters.kubernetes.watch import KubernetesWatch
from nodestage.errors import TransientError
from nodestage.protocol.codec import encode
from nodestage.protocol.endings import Ending
from nodestage.protocol.mailbox import ExitReason, ExitRecord
from nodestage.protocol.timing import Timing
from support import wait_for

CREATED = "2025-01-01T00:00:00Z"


def pod(state, conditions=(), node="host", slot="a", **metadata):
    notes = {HANDLE_NOTE: "{}", SLOT_NOTE: slot, TIMEOUT_NOTE: "300"}
    return {
        "kind": "Pod",
        "metadata": {
            "name": "pod-0",
            "uid": "1",
            "creationTimestamp": CREATED,
            "annotations": notes,
            "labels": {RUN_LABEL: "name-1"},
            **metadata,
        },
        "spec": {"nodeName": node},
        "status": {
            "phase": "Pending",
            "startTime": CREATED,
            "conditions": list(conditions),
            "containerStatuses": [{"name": CONTAINER, "state": state}],
        },
    }


class FakeApi:
    """Serves fixed objects and events, and counts the requests."""

    def __init__(self, items, age_s=10, events=()):
        self.items, self.age_s, self.events = items, age_s, list(events)
        self.requests, self.failure, self.changed = [], None, threading.Event()
        self.namespace = "training"

    def now(self):
        return timestamp(CREATED) + self.age_s

    def path(self, kind, group):
        return kind

    def get(self, kind, **_):
        self.requests.append(kind)
        if self.failure:
            raise self.failure
        items = self.items if kind == "Pod" else []
        return {"apiVersion": "v1", "metadata": {"resourceVersion": "1"}, "items": items}

    def find(self, kind, **_):
        self.requests.append(kind)
        return self.events

    def wait_for_change(self, *_):
        self.changed.wait(30)


def watch_of(api, slots="a", scale=1, listing=None, run="name-1"):
    handle = Handle("name", run, tuple(slots), "digest")
    listing = listing or Listing(api, "none")
    return KubernetesWatch(listing, handle, Timing().scaled(scale), lambda _: True)


def status_of(item, age_s=10, events=(), scale=1):
    return watch_of(FakeApi([item], age_s, events), scale=scale).status(True)


def event(reason, message="", at_s=0, first_s=None, version="1"):
    def time_of(seconds):
        return f"2025-01-01T00:{seconds // 60:02}:{seconds % 60:02}Z"

    return {
        "metadata": {"resourceVersion": version},
        "involvedObject": {"uid": "1"},
        "reason": reason,
        "message": message,
        "firstTimestamp": time_of(at_s if first_s is None else first_s),
        "lastTimestamp": time_of(at_s),
    }


def test_an_exit_record_is_passed_on_and_shown_as_its_text():
    record = ExitRecord(ExitReason.STUCK, "its disk hangs")
    status = status_of(pod({"terminated": {"exitCode": 1, "message": json.dumps(encode(record))}}))
    assert status.exits == {"a": record}
    assert status.gone == {"a": "its agent ended with code 1: its disk hangs"}


@pytest.mark.parametrize("message", ["Traceback", "3", '{"level": "error"}'])
def test_any_other_termination_message_is_shown_as_it_is(message):
    status = status_of(pod({"terminated": {"exitCode": 1, "message": message}}))
    assert (status.exits, status.gone) == ({}, {"a": f"its agent ended with code 1: {message}"})


def test_a_deleted_pod_is_a_cancel_unless_it_was_evicted():
    running, evicted = {"running": {}}, [{"type": "TerminationTarget", "status": "True"}]
    assert status_of(pod(running)).ending is None
    assert status_of(pod(running, deletionTimestamp=CREATED)).ending is Ending.CANCELLED
    assert status_of(pod(running, evicted, deletionTimestamp=CREATED)).ending is Ending.INTERRUPTED


@pytest.mark.parametrize(("scale", "limit_s"), [(0.25, 3600), (10, 36000)])
def test_a_pull_may_outlast_the_start_timeout(scale, limit_s):
    starting, pulling = pod({"waiting": {}}), [event("Pulling", "Pulling x")]
    assert status_of(starting, 301, scale=scale).gone
    assert status_of(starting, limit_s - 1, pulling, scale).waiting == {"a": "Pulling x"}
    assert status_of(starting, limit_s + 1, pulling, scale).gone == {"a": "Pulling x"}


@pytest.mark.parametrize(
    ("said", "may_fit", "patience"),
    [
        ("1 Insufficient nvidia.com/gpu.", True, Patience.USUAL),
        ("1 Insufficient nvidia.com/gpu.", False, Patience.SHORT),
        ("1 Too many pods.", False, Patience.USUAL),
        ("1 node(s) had untolerated taint.", True, Patience.SHORT),
    ],
)
def test_only_busy_named_nodes_are_worth_the_whole_wait(said, may_fit, patience):
    pending = pod({}, [{"type": "PodScheduled", "status": "False", "message": said}], node=None)
    assert diagnose_pod(pending, [], lambda: may_fit).patience is Patience.USUAL
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["host"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    pending["spec"]["affinity"] = {"nodeAffinity": required}
    assert diagnose_pod(pending, [], lambda: may_fit).patience is patience


def test_a_pool_that_is_scaled_to_zero_gets_the_start_timeout_and_longer_once_it_grows():
    said = "0/2 nodes are available: 2 node(s) didn't match Pod's node affinity/selector."
    pending = pod({}, [{"type": "PodScheduled", "status": "False", "message": said}], node=None)
    del pending["metadata"]["annotations"][HANDLE_NOTE]  # as in a Job's pod
    refusal = [event("NotTriggerScaleUp", "1 max node group size reached")]
    assert status_of(pending, 299).waiting
    assert "max node group size" in status_of(pending, 301, refusal).gone["a"]
    assert status_of(pending, 3000, [event("TriggeredScaleUp")]).waiting


BACKING_OFF = {"waiting": {"reason": "ImagePullBackOff", "message": 'Back-off pulling image "x"'}}
BUSY = 'Failed to pull image "x": unexpected status code 429 Too Many Requests'
MISSING = 'Failed to pull image "x": failed to resolve reference "x": x: not found'


@pytest.mark.parametrize(
    ("events", "patience"),
    [
        ([("Failed", BUSY, 1), ("Pulling", "", 12)], Patience.LONG),
        ([("Failed", BUSY, 5, 5, "99"), ("Pulling", "", 5, 0, "100")], Patience.LONG),
        ([("Pulling", "", 5, 0, "99"), ("Failed", BUSY, 5, 5, "100")], Patience.USUAL),
        ([("Failed", MISSING, 1), ("Failed", "Error: ImagePullBackOff", 2)], Patience.SHORT),
        ([("Failed", MISSING, 1), ("Pulled", "", 20)], Patience.USUAL),
    ],
)
def test_only_an_image_that_is_not_to_be_had_fails_early(events, patience):
    assert diagnose_pod(pod(BACKING_OFF), [event(*each) for each in events]).patience is patience


@pytest.mark.parametrize(
    ("state", "ending"),
    [
        ({"waiting": {}}, event("Pulled", "", 900, 600)),
        ({"waiting": {}}, event("Failed", BUSY, 900, 600)),
        (BACKING_OFF, event("Failed", BUSY, 900, 600)),
    ],
)
def test_the_start_timeout_begins_anew_when_a_long_pull_ends(state, ending):
    events = [event("Pulling"), ending]
    assert status_of(pod(state), 899, events).waiting and status_of(pod(state), 901, events).gone


@pytest.mark.parametrize(
    "said",
    [
        "driver name ebs.csi.aws.com not found in the list of registered CSI drivers",
        "failed to fetch PVC from API server: no relationship found between node 'a' and this",
    ],
)
def test_a_mount_that_fails_for_now_is_waited_for(said):
    found = diagnose_pod(pod({"waiting": {}}), [event("FailedMount", said)])
    assert found.patience is Patience.USUAL
    assert "start_timeout" in found.text and "folder" not in found.text


def test_slow_relabelling_and_a_best_effort_eviction_name_their_remedies():
    waiting = {"reason": "CreateContainerError", "message": "context deadline exceeded"}
    assert "SELinux" in status_of(pod({"waiting": waiting})).waiting["a"]
    target = {"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}
    evicted = pod({"running": {}}, [target])
    assert "memory_per_rank" not in status_of(evicted).why
    evicted["status"]["qosClass"] = "BestEffort"
    assert "memory_per_rank" in status_of(evicted).why


def test_requests_do_not_grow_with_the_nodes_even_when_they_fail():
    slots = [f"n{n}" for n in range(512)]
    api = FakeApi([pod({"waiting": {}}, slot=slot, uid=slot) for slot in slots])
    watch = watch_of(api, slots)
    assert all(len(watch.status(False).waiting) == 512 for _ in slots)
    assert api.requests == ["Job", "Pod", "Event"]
    api.failure = TransientError("down")
    for slot in slots:
        with pytest.raises(TransientError):
            watch.status(fresh=slot == "n0")
    assert len(api.requests) == 4


def test_allocations_of_one_process_share_their_listings():
    runs = [f"name-{n}" for n in range(64)]
    listing = Listing(api := FakeApi([]), "none")
    for run in runs:
        listing.of(run)
    api.items = [pod({}, labels={RUN_LABEL: run}) for run in runs]
    api.requests.clear()
    found = [listing.of(run, fresh=run == runs[0]) for run in runs]
    assert found == [[{**item, "apiVersion": "v1"}] for item in api.items]
    assert api.requests == ["Job", "Pod"]


def test_pods_that_are_still_are_listed_again_only_once_a_watch_ends(monkeypatch):
    monkeypatch.setattr(watching, "_STILL_S", 0)
    monkeypatch.setattr(watching, "_LONGEST_PAUSE_S", 0)
    watch = watch_of(api := FakeApi([pod({"running": {}})]))
    watch.status(False)
    api.items = []
    time.sleep(0.05)
    assert not watch.status(False).gone and api.requests == ["Job", "Pod"]
    api.changed.set()
    wait_for(lambda: watch.status(False).gone)


def test_an_account_that_cannot_free_pods_from_kueue_is_told_the_command():
    def refuse(item, *arguments):
        if item["kind"] == "Workload" or "kueue.x-k8s.io/managed" in arguments:
            raise Forbidden("no")

    held = {"finalizers": ["kueue.x-k8s.io/managed"], "deletionGracePeriodSeconds": 0}
    api = FakeApi([pod({"running": {}}, **held)])
    api.delete = api.remove_finalizer = refuse
    handle = Handle("name", "name-1", ("a",), "digest")
    with pytest.raises(
        TransientError, match="kubectl -n training delete workload nodestage-name-1"
    ):
        remove(Listing(api, "kueue"), handle, [], Timing(teardown_s=0.15))
