"""The ranks' stacks, and finding the rank that is not like the others. It does no IO."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

_MOST_FRAMES = 30
_MOST_GROUPS = 16
_MOST_NAMED = 3
# A rank that is here only waits for the others, so it is not the cause.
_COLLECTIVE_FILE = re.compile(
    r"torch/(distributed/(distributed_c10d|rendezvous)|autograd/|nn/parallel/distributed)|horovod/"
)
_COLLECTIVE_CALL = re.compile(
    r"\b(all_?(reduce|gather)\w*|barrier|broadcast\w*|bcast|reduce_scatter\w*|all_?to_?all\w*)\(",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    source: str


@dataclass(frozen=True)
class StackRecord:
    """Where one process is. It has no rank if its launcher sets none of the usual variables."""

    rank: int | None
    frames: list[Frame] = field(default_factory=list)  # the main thread's, innermost first
    pid: int = 0
    program: str = ""
    frozen: bool = False
    in_kernel: bool = False
    exited: bool = False

    @property
    def condition(self) -> str:
        """Why it does not run, in words, or nothing if it does."""
        if self.exited:
            return "exited"
        if self.frozen:
            return "frozen by a stop signal"
        return "blocked in the kernel, as on a dead mount" if self.in_kernel else ""


Stacks = Mapping[str, list[StackRecord] | None]  # by node; None if it could not be asked


@dataclass
class _Group:
    """Processes that are in one condition at one place."""

    first: StackRecord
    by_node: dict[str, list[StackRecord]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(map(len, self.by_node.values()))

    @property
    def waits(self) -> bool:
        return any(
            _COLLECTIVE_FILE.search(inner.file) or _COLLECTIVE_CALL.search(inner.source)
            for inner in self.first.frames[:1]
        )

    @property
    def who(self) -> str:
        return "; ".join(f"{_names(records)} on {node}" for node, records in self.by_node.items())

    @property
    def where(self) -> str:
        if self.first.condition or not self.first.frames:
            return self.first.condition or "no Python stack"
        inner = self.first.frames[0]
        return f"in {inner.function} at {inner.file}:{inner.line}"


def describe_stacks(stacks: Stacks) -> tuple[str, str]:
    """Return a sentence that points out the odd rank, and the stacks, with like ones shown once."""
    groups = _groups(stacks)
    odd = _odd(groups)
    if silent := [node for node, records in stacks.items() if records is None]:
        finding = f"{', '.join(silent)} could not be asked, so look there first."
    elif odd:
        named = (f"{group.who} ({group.where})" for group in odd[:_MOST_NAMED])
        finding = f"Odd one out: {', and '.join(named)}."
    elif len(groups) == 1 and groups[0].waits:
        finding = "Every rank waits in the same collective, so suspect the network or a GPU."
    else:
        finding = "No rank stands out."
    shown = [*odd, *(group for group in groups if group not in odd)]
    more = ["The others' stacks are in the logs."] if len(shown) > _MOST_GROUPS else []
    return finding, "\n".join([*map(_show, shown[:_MOST_GROUPS]), *more])


def hang_places(stacks: Stacks) -> list[str]:
    """Return where the odd ranks are, or all if none is odd, without saying which ranks."""
    groups = _groups(stacks)
    return sorted({group.where for group in _odd(groups) or groups})


def _groups(stacks: Stacks) -> list[_Group]:
    groups: dict[object, _Group] = {}
    for node, records in stacks.items():
        for record in sorted(records or [], key=lambda record: record.rank or 0):
            # Nodes may keep one library at different paths.
            place = [(frame.file.rpartition("/")[2], frame.line) for frame in record.frames]
            group = groups.setdefault((record.condition, *place), _Group(record))
            group.by_node.setdefault(node, []).append(record)
    return list(groups.values())


def _odd(groups: list[_Group]) -> list[_Group]:
    if frozen := [group for group in groups if group.first.frozen]:
        return frozen
    if len(groups) < 2:
        return []
    largest = max(groups, key=lambda group: (group.size, group.waits))
    most = 2 * largest.size > sum(group.size for group in groups)
    working = [group for group in groups if not group.waits]
    if 0 < len(working) < len(groups):
        return working
    return [group for group in groups if group is not largest] if most else []


def _names(records: list[StackRecord]) -> str:
    ranks = [str(record.rank) for record in records if record.rank is not None]
    names = [f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}"] if ranks else []
    others = (f"{each.program} (pid {each.pid})" for each in records if each.rank is None)
    return ", ".join([*names, *others])


def _show(group: _Group) -> str:
    frames = group.first.frames
    lines = [f"{group.who}: {group.where if group.first.condition or not frames else ''}".rstrip()]
    for frame in reversed(frames[:_MOST_FRAMES]):
        lines.append(f'  File "{frame.file}", line {frame.line}, in {frame.function}')
        lines += [f"    {frame.source}"] if frame.source else []
    return "\n".join(lines)
