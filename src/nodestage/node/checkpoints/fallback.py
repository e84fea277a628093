"""Deciding whether a script's failure shows that the checkpoint it resumed from is torn."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from nodestage.output.catalog import resume_point
from nodestage.protocol.checkpoints import Commit, Trust


@dataclass(frozen=True)
class Blame:
    revised: list[Commit] = field(default_factory=list)  # records to write again
    falls_back: bool = False
    remark: str = ""


def blame_for(
    signature: str, resumed: Commit | None, commits: Collection[Commit], last_signature: str
) -> Blame:
    """Judge a script that raised soon after its start, before it began to save.

    `last_signature` is that of the failure before this resume: one that comes again is the script's
    own. So is one that comes from a whole checkpoint too, and then the rejection is taken back.
    """
    if resumed and resumed.trust is Trust.PROVISIONAL:
        if signature in (last_signature, resumed.rejected_for):
            return Blame()
        rejected = _revised(replace(resumed, rejected_for=signature), Trust.REJECTED)
        fallback = resume_point([rejected, *(each for each in commits if each.id != resumed.id)])
        then = f"goes back to {fallback.label}" if fallback else "starts again from the beginning"
        remark = (
            f"The script failed at once on {resumed.label}, which was never known to be whole, "
            f"so the job {then}. To try it again, run with `--resume-from {resumed.id}`."
        )
        return Blame([rejected], falls_back=True, remark=remark)
    cleared = [c for c in commits if c.trust is Trust.REJECTED and c.rejected_for == signature]
    if not cleared:
        return Blame()
    names = ", ".join(each.label for each in cleared)
    remark = f"It fails in the same way without {names}, so the job will resume from that again."
    return Blame([_revised(each, Trust.PROVISIONAL) for each in cleared], remark=remark)


def _revised(commit: Commit, trust: Trust) -> Commit:
    return replace(commit, trust=trust, revision=commit.revision + 1)
