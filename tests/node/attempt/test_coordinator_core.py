"""The coordinator's orders and the attempt's verdict, under a fake clock."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from nodestage.errors import NodestageError, ResumeFailed
from nodestage.node.attempt.coordinator_core import CoordinatorCore, Observed
from nodestage.node.attempt.verdict import judge
from nodestage.node.checkpoints.claim import Claimed
from nodestage.protocol.attempt import StopKind
from nodestage.protocol.checkpoints import (
    CommitFile,
    FileChange,
    Scan,
    Snapshot,
    SnapshotStatus,
    Trust,
    UploadError,
)
from nodestage.protocol.coordination import Failure, NodePhase, NodeState, StopStage
from nodestage.protocol.endings import Ending
from nodestage.protocol.job import Node, Program
from nodestage.protocol.stack_report import Frame, StackRecord
from nodestage.protocol.timing import Timing
from support.records import commit_of, training

TIMING = Timing()
CRASH = Failure("rank 1 exited with code 1.", "crash", at=2)
TAKEN = Snapshot(SnapshotStatus.TAKEN, [CommitFile("c", 1, 0)])


class Gang:
    """Nodes a and b, which send their states to a core once in each fake second."""

    def __init__(self, commits=(), scratch_lasts=True, **fields):
        self.now = 0
        self.states = {node: NodeState(node) for node in "ab"}
        self.observed = Observed()
        self.notices = []
        job = SimpleNamespace(
            nodes=[Node(node, 1, "/scratch", 1) for node in "ab"],
            training=training(**fields),
            timing=TIMING,
            scratch_lasts=scratch_lasts,
        )
        self.core = CoordinatorCore(
            job, Claimed(2, commits=list(commits), last_signature="old"), {}, lambda: self.now
        )

    def tick(self):
        self.now += 1
        for state in self.states.values():
            self.core.hear(state)
        self.actions = self.core.tick(self.observed)
        self.notices += [notice.text for notice in self.actions.notices]
        if self.actions.start:
            self.core.start(29500)
        self.orders = {node: self.core.hear(state) for node, state in self.states.items()}
        return self

    def set(self, nodes, **fields):
        self.states |= {node: replace(self.states[node], **fields) for node in nodes}
        return self.tick()

    def in_folder(self, node, **fields):
        return self.set(node, folder=replace(self.states[node].folder, **fields))

    def scan(self, node, *changes, last=False):
        scans = self.states[node].folder.scans
        return self.in_folder(node, scans=[*scans, Scan(len(scans) + 1, list(changes), last=last)])

    def end(self, **fields):
        self.set(self.states, phase=NodePhase.CLOSED, **fields)
        for node in self.states:
            self.scan(node, last=True)
        return self

    def start(self):
        return self.set("ab", phase=NodePhase.READY).set("ab", phase=NodePhase.RUNNING)

    def seconds_until(self, condition):
        began = self.now
        while not condition():
            assert self.tick().now < began + 2000
        return self.now - began

    def seconds_until_stop(self, stage):
        return self.seconds_until(lambda: self.orders["a"].stop is stage)

    def close(self, **fields):
        assert self.end(**fields).actions.over
        return judge(self.core.facts)


def commit(number):
    return commit_of(number, f"step-{number}")


def test_the_ranks_start_once_every_node_is_ready_and_the_attempt_completes():
    gang = Gang().set("a", phase=NodePhase.READY)
    assert gang.orders["a"].master_port is None
    assert gang.set("b", phase=NodePhase.READY).orders["a"].master_port == 29500
    assert not gang.set("a", phase=NodePhase.CLOSED).actions.over
    assert gang.close().ending is Ending.COMPLETED


@pytest.mark.parametrize(("joined", "limit_s"), [(1, TIMING.peer_silence_s), (0, TIMING.join_s)])
def test_a_silent_node_is_lost_and_stays_lost(joined, limit_s):
    gang = Gang().start() if joined else Gang()
    state, silent_from = gang.states.pop("b"), gang.now
    gang.tick().seconds_until_stop(StopStage.KILL)
    assert (gang.now - silent_from, gang.actions.silent_nodes) == (limit_s + 1, ["b"])
    assert gang.core.hear(state).stop is StopStage.KILL
    verdict = gang.close(killed=True)
    assert (verdict.ending, verdict.error.signature) == (Ending.FAILED, "lost b")


def test_the_flow_s_word_that_a_node_is_lost_needs_no_wait():
    gang = Gang().start()
    gang.observed = Observed(lost_nodes={"b"})
    assert gang.tick().orders["a"].stop is StopStage.KILL


@pytest.mark.parametrize(("restartable", "ending"), [(True, Ending.FAILED), (False, Ending.FATAL)])
def test_a_crash_stops_every_node_and_outranks_the_failures_that_it_caused(restartable, ending):
    gang = Gang().start().set("a", failures=[Failure("peer gone", "", at=1, is_secondary=True)])
    assert gang.orders["a"].stop is None
    gang.set("b", failures=[replace(CRASH, restartable=restartable)])
    assert gang.orders["a"].stop is StopStage.KILL
    verdict = gang.close(killed=True)
    assert (verdict.ending, str(verdict.error)) == (ending, f"b: {CRASH.message}")
    assert not restartable or verdict.error.signature == CRASH.signature


def test_the_real_failure_is_awaited_only_briefly():
    gang = Gang().start().set("a", failures=[replace(CRASH, is_secondary=True)])
    assert gang.seconds_until_stop(StopStage.KILL) == TIMING.straggler_s


def hang(rank, function, timeout_s):
    gang = Gang(hang_timeout_s=timeout_s).start()
    gang.seconds_until(lambda: gang.orders["a"].hung)
    waiting = StackRecord(1 - rank, [Frame("t.py", 1, "step", "barrier()")])
    assert gang.set("a", stacks=[waiting]).orders["a"].stop is None
    gang.set("b", stacks=[StackRecord(rank, [Frame("t.py", 9, function, "")], pid=timeout_s)])
    assert gang.orders["a"].stop is StopStage.KILL
    return gang.close(killed=True).error


def test_a_hang_s_signature_says_where_and_neither_which_rank_nor_for_how_long():
    one, same, other = hang(0, "read", 20), hang(1, "read", 50), hang(0, "save", 20)
    assert "no progress for 21 s. Odd one out: rank 0 on b" in str(one)
    assert one.signature == same.signature != other.signature


def test_hung_ranks_are_killed_although_a_node_gives_no_stacks():
    gang = Gang(hang_timeout_s=5).start()
    gang.seconds_until(lambda: gang.orders["a"].hung)
    assert gang.seconds_until_stop(StopStage.KILL) == TIMING.stacks_s + 1


@pytest.mark.parametrize("takes_sigterm", [True, False])
def test_a_cancel_goes_through_its_stages_and_ranks_may_then_die(takes_sigterm):
    gang = Gang(program=Program(takes_sigterm=takes_sigterm)).start()
    assert gang.set("b", stop_request=StopKind.CANCEL).orders["a"].stop is StopStage.SAVE
    if takes_sigterm:
        assert gang.seconds_until_stop(StopStage.TERM) == 11
    assert gang.seconds_until_stop(StopStage.KILL) == 11
    assert gang.close(killed=True, failures=[CRASH]).ending is Ending.CANCELLED


def test_a_save_under_way_holds_up_a_cancel_but_not_for_ever():
    gang = Gang().start().scan("a", FileChange("c", (0, 0, 0), is_open=True))
    began = gang.set("a", stop_request=StopKind.CANCEL).now
    while gang.orders["a"].stop is StopStage.SAVE:
        gang.scan("a", FileChange("c", (gang.now, 0, 0), is_open=True))
    assert gang.now - began == TIMING.save_s + 1
    assert gang.notices == ["waiting for c to be complete"]


def test_a_node_that_raises_the_save_flag_late_gets_its_whole_grace():
    gang = Gang().start().set("b", in_grace=True).set("a", stop_request=StopKind.CANCEL)
    for _ in range(25):
        gang.tick()
    assert gang.orders["a"].stop is StopStage.SAVE and gang.notices == []
    assert gang.set("b", in_grace=False).orders["a"].stop is StopStage.TERM


def test_a_cancel_after_a_crash_does_not_hide_it():
    gang = Gang().start().set("b", failures=[CRASH]).set("a", stop_request=StopKind.CANCEL)
    assert gang.close(killed=True).ending is Ending.FAILED


def test_an_interruption_counts_unless_the_work_was_done_or_the_user_cancels_too():
    signal = {"stop_request": StopKind.INTERRUPT, "interruption": "taken back"}
    verdict = Gang().start().set("b", **signal).close()
    assert (verdict.ending, str(verdict.error)) == (Ending.INTERRUPTED, "b: taken back.")
    assert Gang().start().close(**signal).ending is Ending.COMPLETED
    assert Gang().start().close(**signal, cut_short=True).ending is Ending.INTERRUPTED
    cancelled = Gang().start().set("b", **signal).set("a", stop_request=StopKind.CANCEL)
    assert cancelled.close().ending is Ending.CANCELLED


def test_an_abort_is_never_a_success():
    gang = Gang().start().set("b", stop_request=StopKind.ABORT)
    assert gang.orders["a"].stop is StopStage.KILL
    assert gang.close(killed=True).ending is Ending.FAILED


def test_a_superseded_attempt_stops_for_good():
    gang = Gang().start()
    gang.observed = Observed(superseded=NodestageError("taken over"))
    assert gang.tick().orders["b"].stop is StopStage.KILL
    assert gang.close(killed=True).ending is Ending.FATAL


def test_an_end_that_cannot_be_recorded_is_a_failure():
    gang = Gang().start()
    gang.close()
    verdict = judge(replace(gang.core.facts, record_error=NodestageError("no room")))
    assert (verdict.ending, str(verdict.error)) == (Ending.FATAL, "no room")


def test_damage_on_one_node_sends_all_back_to_an_earlier_checkpoint_while_there_is_one():
    older, newer = commit(1), commit(2)
    gang = Gang([older, newer]).set("a", resume_id=newer.id, phase=NodePhase.READY)
    gang.set("b", resume_id=newer.id, damaged_url="url")
    assert (gang.actions.damaged, gang.orders["a"].resume.commit) == (newer, older)
    gang.set("b", resume_id=older.id, damaged_url=None, phase=NodePhase.READY)
    assert gang.orders["a"].master_port is None
    gang.set("a", resume_id=older.id, damaged_url="url", phase=NodePhase.PREPARING)
    assert "no sound checkpoint before it" in str(gang.close(killed=True).error)


@pytest.mark.parametrize(
    ("failure", "after_s", "saves", "falls_back"),
    [
        (replace(CRASH, exit_code=1), 5, False, True),
        (replace(CRASH, exit_code=-9), 5, False, False),
        (replace(CRASH, exit_code=137), 5, False, False),
        (replace(CRASH, exit_code=1, signature="old"), 5, False, False),
        (replace(CRASH, exit_code=1), TIMING.resume_s + 9, False, False),
        (replace(CRASH, exit_code=1), 5, True, False),
    ],
)
def test_only_a_new_error_soon_after_the_start_is_blamed_on_a_provisional_checkpoint(
    failure, after_s, saves, falls_back
):
    doubtful = replace(commit(2), trust=Trust.PROVISIONAL)
    gang = Gang([commit(1), doubtful]).set("ab", resume_id=doubtful.id).start()
    gang.seconds_until(lambda: gang.now > after_s)
    if saves:
        gang.scan("a", FileChange("last.pt", (1, 1, 1), is_open=True))
    error = gang.set("b", failures=[failure]).close(killed=True).error
    assert isinstance(error, ResumeFailed) == ("goes back to step-1" in str(error)) == falls_back
    assert [each.trust for each in gang.core.facts.blame.revised] == [Trust.REJECTED] * falls_back


def with_last_checkpoint(gang):
    gang.start().scan("a", FileChange("c", (1, 1, 1))).end()
    return gang.in_folder("a", snapshots={"0002-000001": TAKEN})


def test_the_attempt_ends_only_when_its_last_checkpoint_is_committed():
    gang = with_last_checkpoint(Gang())
    assert gang.orders["a"].folder.checkpoints[0].upload and not gang.actions.commit
    gang.in_folder("a", snapshots={"0002-000001": Snapshot(SnapshotStatus.UPLOADED)})
    assert gang.actions.commit[1].files == [CommitFile("c", 1, 0)] and not gang.actions.over
    gang.observed = Observed(committed=gang.actions.commit)
    assert gang.close().ending is Ending.COMPLETED


@pytest.mark.parametrize(
    ("transient", "scratch_lasts", "limit_s"),
    [(False, True, 1), (True, True, TIMING.upload_s), (True, False, TIMING.last_upload_s)],
)
def test_output_is_awaited_longer_where_the_checkpoint_would_be_lost(
    transient, scratch_lasts, limit_s
):
    gang = with_last_checkpoint(Gang(scratch_lasts=scratch_lasts))
    noted = {"0002-000001": Snapshot(SnapshotStatus.NOTED)}
    gang.in_folder("a", snapshots=noted, upload_error=UploadError("down", transient))
    assert 1 + gang.seconds_until(lambda: gang.actions.over) == limit_s
    assert str(gang.close().error) == "A checkpoint could not be saved. a: down"
