"""Deciding how far one save can be trusted, from what is known of it. It does no IO."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from nodestage.node.checkpoints.frameworks import Marking, Recognised
from nodestage.node.checkpoints.shapes import Comparison, Shortfall
from nodestage.protocol.checkpoints import Trust


class RanksState(enum.Enum):
    RUNNING = enum.auto()
    FINISHED = enum.auto()  # all exited 0, and none had been signalled
    STOPPED = enum.auto()  # all exited 0 or 143 after SIGTERM
    CRASHED = enum.auto()  # one failed, hung or was killed, so a closed file may be cut short


@dataclass(frozen=True)
class Evidence:
    ranks: RanksState
    is_open: bool  # a process still has one of its files open for writing
    is_unrenamed: bool  # its folder still has a temporary name
    has_unfinished: bool  # a file in it has
    has_older_files: bool  # it was written over an earlier save, of which some is left
    has_marker: bool | None  # `train.checkpoint_marker`; None if that does not apply
    framework: Recognised
    comparison: Comparison  # with the last saves of its series
    has_confirmed: bool  # an earlier save of its series is known to be whole
    is_like_confirmed: bool
    moved_on: bool  # every node that wrote it has begun the next save
    signalled: bool  # it began after SIGTERM
    settled: bool  # it has not changed for `train.checkpoint_settle`


@dataclass(frozen=True)
class Finding:
    trust: Trust | None  # None if it is not to be committed as it is
    problem: str = ""  # why not, unless it only has to settle
    sets_precedent: bool = False  # the script went on from it, so the next like it is not short


def judge_save(evidence: Evidence) -> Finding:
    """Return the trust that a save has earned. Silence alone never earns more than provisional."""
    if evidence.is_open:
        return Finding(None, "a process keeps one of its files open for writing")
    if evidence.is_unrenamed:
        return Finding(None, "it still has a temporary name")
    if evidence.has_marker is not None:
        problem = "the file that `train.checkpoint_marker` names has not been written for it"
        return Finding(Trust.WHOLE) if evidence.has_marker else Finding(None, problem)
    if evidence.ranks is RanksState.FINISHED:
        return Finding(Trust.WHOLE)
    comparison, framework = evidence.comparison, evidence.framework
    lacks = f"it lacks {comparison.missing}, which the checkpoint before it had"
    if comparison.shortfall is Shortfall.SHARDS:
        return Finding(None, f"{lacks}; if that is meant, set `train.checkpoint_marker`")
    is_short = comparison.shortfall is Shortfall.FILES and not framework.files_vary
    if evidence.moved_on:
        return Finding(None, lacks, not comparison.is_emptied) if is_short else Finding(Trust.WHOLE)
    if evidence.has_unfinished:
        return Finding(None, "one of its files still has a temporary name")
    # Once a save is confirmed, its shape says better than the table what this script writes.
    is_waiting = framework.marking is Marking.WAITING and not evidence.has_confirmed
    if is_short or is_waiting:
        # A script may well save less when it is told to stop, and it has exited as it should.
        is_last_word = evidence.ranks is RanksState.STOPPED and evidence.signalled
        is_torn = evidence.has_older_files or comparison.lacks_a_node or comparison.is_emptied
        if is_last_word and not is_torn and not (is_short and framework.marking is Marking.WAITING):
            return Finding(Trust.PROVISIONAL)
        return Finding(None, lacks if is_short else f"it lacks {framework.missing}")
    return _judge_complete(evidence)


def _judge_complete(evidence: Evidence) -> Finding:
    """Judge a save of which nothing is known to be missing."""
    is_marked = evidence.framework.marking is Marking.CONFIRMED
    if evidence.ranks is RanksState.CRASHED:
        if is_marked and evidence.framework.is_atomic:
            return Finding(Trust.WHOLE)
        return Finding(None, "the ranks did not all exit 0, and it had not settled")
    if is_marked or (evidence.ranks is RanksState.STOPPED and evidence.signalled):
        return Finding(Trust.WHOLE)
    if not evidence.settled and evidence.ranks is RanksState.RUNNING:
        return Finding(None)
    return Finding(Trust.WHOLE if evidence.is_like_confirmed else Trust.PROVISIONAL)
