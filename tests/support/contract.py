"""What every back end must do. Subclass `Contract`, and supply the fixture `plan`."""

import contextlib
import dataclasses

import pytest

from nodestage.control.agent_client import AgentClient
from nodestage.errors import LeftAlone, NodeLost
from nodestage.protocol.mailbox import ExitReason
from nodestage.protocol.steps import GetStatus, Probe
from nodestage.protocol.timing import Timing
from support import wait_for

SECRET = "planted-secret-value"


@contextlib.contextmanager
def started(cluster, request):
    handle = cluster.submit(request)
    try:
        wait_for(lambda: not cluster.status(handle).waiting, 120)
        for node in handle.nodes * 2:
            cluster.provision(handle, node, request)
        yield handle
    finally:
        cluster.release(handle)
        cluster.close()


class Contract:
    """`plan` has two nodes or more, and SECRET in a dataset's storage options.

    `kill` is a fixture too: a function of (handle, node) that kills that agent.
    """

    @pytest.fixture
    def handle(self, plan):
        with started(plan.cluster, plan.request) as handle:
            wait_for(lambda: all(plan.cluster.read(handle, n, 0)[0] for n in handle.nodes))
            yield handle

    def test_render_changes_nothing_and_shows_no_secret(self, plan):
        before = plan.cluster.list()
        text = plan.cluster.render(plan.request)
        assert text == plan.cluster.render(plan.request)
        assert plan.request.name in text
        assert not any(each in text for each in (SECRET, *plan.request.secrets.token.split(".")))
        assert plan.cluster.list() == before

    def test_a_second_submit_adopts_the_first(self, plan, handle):
        assert plan.cluster.submit(plan.request) == handle
        assert [each for each in plan.cluster.list() if each.name == handle.name] == [handle]
        assert plan.cluster.status(handle).gone == {}

    def test_messages_arrive_in_order_and_events_can_be_read_again(self, plan, handle):
        cluster, node = plan.cluster, handle.nodes[-1]
        messages = [GetStatus().message("test") for _ in range(5)]
        ids = [message.id for message in messages]
        for message in messages:
            cluster.send(handle, node, message)
        events, cursor = [], 0

        def all_answered():
            nonlocal cursor
            more, cursor = cluster.read(handle, node, cursor)
            events.extend(more)
            return any(event.get("id") == ids[-1] for event in events)

        wait_for(all_answered)
        assert [event["id"] for event in events if event["kind"] == "reply"] == ids
        assert [event["n"] for event in events] == list(range(len(events)))
        cluster.close()  # as a broken connection would
        assert cluster.read(handle, node, 0)[0][: len(events)] == events

    def test_a_dead_agent_is_reported_and_the_others_go_on(self, plan, handle, kill):
        first, last = handle.nodes[0], handle.nodes[-1]
        kill(handle, last)
        assert list(wait_for(lambda: plan.cluster.status(handle).gone)) == [last]
        assert plan.cluster.status(handle).exits == {}
        with pytest.raises(NodeLost, match=last):
            AgentClient(plan.cluster, handle, last, "test", Timing()).ask(Probe())
        assert AgentClient(plan.cluster, handle, first, "test", Timing()).ask(Probe()).cpus >= 1

    def test_an_agent_that_exits_for_lack_of_work_says_so(self, plan):
        cluster, job = plan.cluster, plan.request.job
        job = dataclasses.replace(job, nodes=job.nodes[:1], timing=Timing().scaled(0.125))
        with started(cluster, dataclasses.replace(plan.request, job=job)) as handle:
            (node,) = handle.nodes
            status = wait_for(lambda: (found := cluster.status(handle)).gone and found)
            record = status.exits[node]
            assert record.reason is ExitReason.IDLE
            assert record.text in status.gone[node] and "{" not in status.gone[node]
            with pytest.raises(LeftAlone, match=record.text):
                AgentClient(cluster, handle, node, "test", Timing()).ask(Probe())

    def test_release_frees_the_name_and_can_be_repeated(self, plan, handle):
        cluster = plan.cluster
        cluster.release(handle)
        assert handle not in cluster.list()
        assert set(cluster.status(handle).gone) == set(handle.nodes)
        successor = cluster.submit(plan.request)
        try:
            cluster.release(handle)
            assert successor != handle and successor in cluster.list()
        finally:
            cluster.release(successor)
