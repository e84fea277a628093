"""What to show of a failed process's output. Pure."""

from __future__ import annotations

import re

_SHOWN_LINES = 30
_TRACEBACK = "Traceback (most recent call last)"
# How Open MPI and Hydra mark a rank's lines.
_TAG = re.compile(r"\[(?:[^\]]*,)?(\d+)\](?:<std\w+>:| )")


def output_tail(lines: list[str], *, tagged: bool) -> tuple[int | None, str]:
    """The end of the output, with its last traceback even if other lines have followed.

    In mpirun's `tagged` output, the first rank to raise is found, and only its lines are shown.
    """
    first = None
    if tagged:
        ranks = [int(tag[1]) if (tag := _TAG.match(line)) else None for line in lines]
        pairs = list(zip(ranks, lines, strict=True))
        first = next((rank for rank, line in pairs if _TRACEBACK in line), None)
        lines = [line for rank, line in pairs if first in (None, rank)]
    end = max(len(lines) - _SHOWN_LINES, 0)
    start = max((at for at, line in enumerate(lines) if _TRACEBACK in line), default=end)
    earlier = lines[start:end]
    if len(earlier) > _SHOWN_LINES:
        earlier[_SHOWN_LINES:] = ["…"]
    return first, "\n".join(earlier + lines[end:])
