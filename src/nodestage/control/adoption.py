"""Deciding what a run does with the agents that it finds under its job's name. It does no IO."""

from __future__ import annotations

import enum

from nodestage.protocol.job import ResolvedJob
from nodestage.protocol.replies import AgentStatus


class Adoption(enum.Enum):
    USE = "they run this very job, or are ready to"
    REPLACE = "they have nothing left to do, or are for other settings, and no one needs them"
    WAIT = "they are ending, or their flow may have just died"
    REFUSE = "another run is using them, with other settings"


def decide_adoption(job: ResolvedJob, found: AgentStatus, waited_s: float) -> Adoption:
    """Decide what to do about live agents, from the first one's status and the time waited.

    Changed code does not keep a run from following a live job, but does get idle agents replaced.
    """
    same = found.job == job.digest and job.fresh_token in (None, found.fresh_token)
    # A plain run follows a live job however that began, but carries out no dead run's request.
    same &= job.continuation == found.continuation or (found.live and not job.continuation)
    if same and not found.finished and (found.live or found.code_digest == job.code_digest):
        return Adoption.USE
    if not found.live:
        return Adoption.REPLACE
    if found.finished:
        return Adoption.WAIT if waited_s <= job.timing.outage_s else Adoption.REFUSE
    if found.training:
        return Adoption.REFUSE
    return Adoption.WAIT if waited_s <= job.timing.presence_s else Adoption.REFUSE
