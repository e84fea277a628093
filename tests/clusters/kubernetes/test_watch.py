"""An allocation's status, from objects as the API server lists them, with no cluster at hand."""

import json
from types import SimpleNamespace as Fake

import pytest

from nodestage.clusters import Handle
from nodestage.clusters.kubernetes.diagnosis import Patience, diagnose_pod, timestamp
from nodestage.clusters.kubernetes.pods import CONTAINER, HANDLE_NOTE, SLOT_NOTE, TIMEOUT_NOTE
from nodestage.clusters.kubernetes.watch import KubernetesWatch
from nodestage.protocol.codec import encode
from nodestage.protocol.endings import Ending
from nodestage.protocol.mailbox import ExitReason, ExitRecord
from nodestage.protocol.timing import Timing

CREATED = "2025-01-01T00:00:00Z"


def pod(state, conditions=(), node="host", **metadata):
    notes = {HANDLE_NOTE: "{}", SLOT_NOTE: "a", TIMEOUT_NOTE: "300"}
    return {
        "kind": "Pod",
        "metadata": {
            "name": "pod-0",
            "uid": "1",
            "creationTimestamp": CREATED,
            "annotations": notes,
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


def status_of(item, age_s=10, events=(), scale=1):
    api = Fake(now=lambda: timestamp(CREATED) + age_s, find=lambda *_, **__: list(events))
    handle = Handle("name", "name-1", ("a",), "digest")
    return KubernetesWatch(
        api, handle, Timing().scaled(scale), lambda: [item], lambda _: True
    ).status(True)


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
    starting, pulling = pod({"waiting": {}}), [{"reason": "Pulling", "message": "Pulling x"}]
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
def test_only_busy_nodes_are_worth_the_whole_wait(said, may_fit, patience):
    pending = pod({}, [{"type": "PodScheduled", "status": "False", "message": said}], node=None)
    assert diagnose_pod(pending, [], lambda: may_fit).patience is patience
