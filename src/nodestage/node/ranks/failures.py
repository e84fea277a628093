"""Describing a failed rank from its exit code and its output. It does no IO."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass

from nodestage.protocol.coordination import Failure

_SHOWN_LINES = 30
_TRACEBACK = "Traceback (most recent call last)"
# How Open MPI and Hydra mark a rank's lines.
_TAG = re.compile(r"\[(?:[^\]]*,)?(\d+)\](?:<std\w+>:| )")
# What a rank says when it fails only because another did.
_SECONDARY = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|remote process exit|ncclRemoteError"
    r"|Failed to recv, got 0 bytes"
)
_EXCEPTION = re.compile(r"\w(Error|Exception)\b")
# What Python says of a mistake that the next start would meet again.
_LASTING = re.compile(
    r"\b(ModuleNotFoundError: No module named|ImportError: cannot import name"
    r"|(Syntax|Indentation|Tab)Error:)|: can't open file '|: No module named "
    r"|: error: (unrecognized arguments|the following arguments are required|argument )"
)
_NUMBER_OR_ADDRESS = re.compile(r"0x\w+|[\da-f]{8,}|\d+")


@dataclass(frozen=True)
class RankExit:
    """How one of a node's training processes ended."""

    rank: int | None  # None for mpirun, whose output is that of all the ranks
    code: int  # negative for a signal
    lines: list[str]  # the last that it printed
    at: float
    out_of_memory: bool = False  # the kernel has killed a process for that since it started


def describe_exit(
    exit_: RankExit, hosts: list[str], scratch: str, fatal_code: int | None = None
) -> Failure:
    """Return the failure that an exit stands for. `hosts` has the node of each rank."""
    code, name = exit_.code, "mpirun" if exit_.rank is None else f"rank {exit_.rank}"
    how = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
    if code == -signal.SIGKILL:
        how += (
            " for lack of memory (OOM). Raise `cluster.memory_per_rank`, or use less"
            if exit_.out_of_memory
            else ", perhaps for lack of memory"
        )
    first, tail = output_tail(exit_.lines, tagged=exit_.rank is None)
    if first is not None and first < len(hosts):
        how += f", after rank {first} failed on {hosts[first]}"
    last_first = tail.splitlines()[::-1]
    cause = next(filter(_EXCEPTION.search, last_first), last_first[0] if last_first else "")
    last = cause if _TRACEBACK in tail else "".join(last_first[:1])
    return Failure(
        message=f"{name} {how}" + (f". Its last output:\n{tail}" if tail else "."),
        signature=f"exit code {code}: {blank_details(cause, scratch)}",
        at=exit_.at,
        is_secondary=bool(_SECONDARY.search(tail)),
        restartable=code != fatal_code and not (code in (1, 2) and _LASTING.search(last)),
        exit_code=code,
    )


def blank_details(text: str, scratch: str) -> str:
    """Blank what differs when one fault is met twice: numbers, addresses and the node's folder."""
    return _NUMBER_OR_ADDRESS.sub("#", text.replace(scratch, "#"))


def output_tail(lines: list[str], *, tagged: bool) -> tuple[int | None, str]:
    """Return the end of the output, with its last traceback even if other lines have followed.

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
