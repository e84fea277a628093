"""The flow's decisions, with no flow."""

import itertools
from dataclasses import replace
from types import SimpleNamespace as Fake

import pytest

from nodestage.control import lifecycle
from nodestage.control.adoption import Adoption, decide_adoption
from nodestage.control.lifecycle import Action, FailureEvidence, TrainingState, Trigger, decide_exit
from nodestage.errors import (
    AttemptFailed,
    Interrupted,
    LeftAlone,
    NodeLost,
    NodestageError,
    Stopped,
    Unreachable,
)
from nodestage.protocol.attempt import NodeResult
from nodestage.protocol.endings import AttemptStatus, Ending, ErrorRecord
from nodestage.protocol.job import Continuation
from nodestage.protocol.replies import AgentStatus
from nodestage.protocol.restarts import GiveUp, Restarts, decide_restart
from nodestage.protocol.timing import Timing

# For training that is: not started, adopted, running, ended.
EXITS = {
    Trigger.CANCEL: "CANCEL CANCEL CANCEL CANCEL",
    Trigger.SHUTDOWN: "CANCEL DETACH DETACH DETACH",
    Trigger.FAILURE: "ABORT DETACH ABORT ABORT",
    Trigger.UNREACHABLE: "ABORT DETACH DETACH ABORT",
    Trigger.CRASH: "CLEAN_UP DETACH DETACH DETACH",
}


@pytest.mark.parametrize("trigger", Trigger)
def test_what_happens_to_the_nodes(trigger):
    actions = [decide_exit(trigger, training, False).action.name for training in TrainingState]
    assert actions == EXITS[trigger].split()


def test_adopted_training_that_has_lost_a_node_is_aborted():
    assert decide_exit(Trigger.FAILURE, TrainingState.ADOPTED, True).action is Action.ABORT


def test_a_broken_connection_is_waited_out_only_while_ranks_run():
    timing, running = Timing(), TrainingState.RUNNING
    assert not lifecycle.stops_other_nodes(Unreachable(""), running)
    assert lifecycle.stops_other_nodes(Unreachable(""), TrainingState.NOT_STARTED)
    assert not lifecycle.stops_other_nodes(KeyError("a fault of the flow"), running)
    assert lifecycle.stops_other_nodes(NodeLost(""), running)
    assert lifecycle.waits_for_connection(running, timing.outage_s, timing)
    assert not lifecycle.waits_for_connection(running, timing.outage_s + 1, timing)
    assert not lifecycle.waits_for_connection(TrainingState.RANKS_ENDED, 0, timing)


def test_the_likeliest_cause_does_not_depend_on_the_order():
    lost, failed, stopped = NodeLost(""), NodestageError(""), Stopped("")
    for errors in itertools.permutations([lost, failed, stopped]):
        assert lifecycle.likeliest_cause(errors) is lost
    assert lifecycle.likeliest_cause([stopped, failed]) is failed


def result(error=None, status=None, **fields):
    status = status or Ending.of(error).status
    return NodeResult(status, error and ErrorRecord.of(error), **fields)


def test_the_coordinator_s_verdict_beats_the_failure_that_the_flow_saw_first():
    def ends_in(verdict, seen=None, b_answers=True):
        results = {"a": verdict, "b": verdict if b_answers else None}
        results = {node: each for node, each in results.items() if each}
        return lifecycle.attempt_error(results, ["a", "b"], seen)

    crash, secondary, lost = AttemptFailed("b: crash", "sig"), AttemptFailed("a"), NodeLost("b")
    assert ends_in(result()) is None
    assert ends_in(result(), lost, b_answers=False) is None  # it was lost after the work was done
    assert ends_in(result(crash), secondary).signature == "sig"
    assert ends_in(result(crash), lost, b_answers=False) is lost
    assert ends_in(None, lost) is lost
    assert type(ends_in(None)) is NodeLost
    assert type(ends_in(result(Interrupted("")), lost, b_answers=False)) is Interrupted
    assert type(ends_in(result(status=AttemptStatus.CANCELLED), secondary)) is Stopped
    assert ends_in(result(), fatal := NodestageError("no such program")) is fatal
    assert "kept in a:/kept, b:/kept." in str(ends_in(result(crash, undelivered=["/kept"])))


@pytest.mark.parametrize(
    ("evidence", "kind"),
    [
        (FailureEvidence(), NodeLost),
        (FailureEvidence(cancelled=True, scheduler_ending=Ending.INTERRUPTED), Stopped),
        (FailureEvidence(scheduler_ending=Ending.CANCELLED), Stopped),
        (FailureEvidence(scheduler_ending=Ending.INTERRUPTED), Interrupted),
        (FailureEvidence(completed=True, scheduler_ending=Ending.CANCELLED), LeftAlone),
    ],
)
def test_a_failure_may_turn_out_to_be_something_else(evidence, kind):
    assert type(lifecycle.explain_failure(NodeLost("a"), evidence)) is kind


def test_other_nodes_are_quoted_without_changing_the_signature():
    gone = dict.fromkeys("bcde", "killed")
    error = lifecycle.explain_failure(NodeLost("a is lost", "sig"), FailureEvidence(gone=gone))
    assert (str(error), error.signature) == ("a is lost\nb: killed\nc: killed\nd: killed", "sig")


def attempts_made(errors, checkpoints=lambda number: None, renewable=True):
    restarts = Restarts(5, renewable)
    for number in range(1, 20):
        decision = decide_restart(restarts, errors(number), checkpoints(number))
        if isinstance(decision, GiveUp):
            return number
        restarts = decision.restarts
    return None


def test_a_failure_that_repeats_with_no_checkpoint_stops_early():
    def same(number):
        return AttemptFailed(f"rank {number} failed", "KeyError")

    assert attempts_made(same) == 3
    assert attempts_made(same, checkpoints=str) == 6
    assert attempts_made(same, checkpoints=lambda number: str(min(number, 3))) == 5
    assert attempts_made(lambda number: AttemptFailed("the same words", f"n{number} lost")) == 6
    assert attempts_made(lambda _: NodestageError("no restart mends this")) == 1


def test_interruptions_are_free_while_they_bring_checkpoints():
    def interrupted(_):
        return Interrupted("time is up.")

    assert attempts_made(interrupted, checkpoints=str) is None
    assert attempts_made(interrupted) == 3
    assert attempts_made(interrupted, checkpoints=lambda number: str(min(number, 4))) == 7
    assert attempts_made(interrupted, checkpoints=str, renewable=False) == 1


@pytest.mark.parametrize(
    ("found", "at_once", "after_a_minute", "after_an_hour"),
    [
        ({}, "USE", "USE", "USE"),
        ({"code_digest": "older"}, "REPLACE", "REPLACE", "REPLACE"),
        ({"code_digest": "older", "training": True}, "USE", "USE", "USE"),
        ({"finished": True}, "REPLACE", "REPLACE", "REPLACE"),
        ({"finished": True, "watched": True}, "WAIT", "WAIT", "REFUSE"),
        ({"job": "another", "watched": True}, "WAIT", "REFUSE", "REFUSE"),
        ({"job": "another", "training": True}, "REFUSE", "REFUSE", "REFUSE"),
    ],
)
def test_whether_agents_are_adopted(found, at_once, after_a_minute, after_an_hour):
    job = Fake(
        digest="job", fresh_token=None, code_digest="code", timing=Timing(), continuation=None
    )
    status = replace(AgentStatus("job", "", [], "code", None, False, False, False), **found)
    decisions = [decide_adoption(job, status, waited_s) for waited_s in (0, 60, 3600)]
    assert decisions == [Adoption[name] for name in (at_once, after_a_minute, after_an_hour)]


@pytest.mark.parametrize(
    ("mine", "theirs", "training", "decision"),
    [
        ("run-1", "run-1", True, "USE"),  # a retry
        ("run-2", "run-1", True, "REFUSE"),
        ("run-2", None, True, "REFUSE"),
        ("run-2", None, False, "REPLACE"),
        (None, "run-1", True, "USE"),
        (None, "run-1", False, "REPLACE"),
    ],
)
def test_no_run_is_adopted_in_place_of_a_chosen_checkpoint(mine, theirs, training, decision):
    mine, theirs = (token and Continuation(token, "step-1") for token in (mine, theirs))
    job = Fake(
        digest="job", fresh_token=None, code_digest="code", timing=Timing(), continuation=mine
    )
    status = AgentStatus("job", "", [], "code", None, training, False, False, continuation=theirs)
    assert decide_adoption(job, status, 0) is Adoption[decision]
