"""From every rank's stack to the one that is not like the others. Pure."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from nodestage.protocol.codec import Json

_MOST_FRAMES = 30
_MOST_GROUPS = 16
# A rank here is waiting for the others, and so is the victim.
_COLLECTIVE_FILE = re.compile(
    r"torch/(distributed/(distributed_c10d|rendezvous)|autograd/|nn/parallel/distributed)|horovod/"
)
_COLLECTIVE_CALL = re.compile(
    r"\b(all_?(reduce|gather)\w*|barrier|broadcast\w*|bcast|reduce_scatter\w*|all_?to_?all\w*)\(",
    re.IGNORECASE,
)


@dataclass
class _Group:
    """Processes that are in one state at one place."""

    state: str
    frames: list[Json]
    members: list[tuple[str, Json]]  # with their nodes

    @property
    def waits(self) -> bool:
        inner = self.frames[0] if self.frames else {"file": "", "source": ""}
        return bool(
            _COLLECTIVE_FILE.search(inner["file"]) or _COLLECTIVE_CALL.search(inner["source"])
        )

    @property
    def who(self) -> str:
        by_node: dict[str, list[Json]] = {}
        for node, record in self.members:
            by_node.setdefault(node, []).append(record)
        return "; ".join(f"{_names(records)} on {node}" for node, records in by_node.items())

    @property
    def where(self) -> str:
        if self.state or not self.frames:
            return self.state or "no Python stack"
        return "in {function} at {file}:{line}".format(**self.frames[0])


def describe_stacks(stacks: Mapping[str, list[Json] | None]) -> tuple[str, str]:
    """A sentence that points out the odd rank, and the stacks, with like ones shown once."""
    groups: dict[object, _Group] = {}
    for node, records in stacks.items():
        for record in sorted(records or [], key=lambda record: record["rank"] or 0):
            state = _state_of(record)
            # Nodes may keep one library at different paths.
            place = [(f["file"].rpartition("/")[2], f["line"]) for f in record["frames"]]
            group = groups.setdefault((state, *place), _Group(state, record["frames"], []))
            group.members.append((node, record))
    odd = _odd(list(groups.values()))
    if silent := [node for node, records in stacks.items() if records is None]:
        verdict = f"{', '.join(silent)} could not be asked, so look there first."
    elif odd:
        verdict = f"Odd one out: {', and '.join(f'{g.who} ({g.where})' for g in odd[:3])}."
    elif len(groups) == 1 and next(iter(groups.values())).waits:
        verdict = "Every rank waits in the same collective, so suspect the network or a GPU."
    else:
        verdict = "No rank stands out."
    shown = [*odd, *(group for group in groups.values() if group not in odd)]
    more = ["The others' stacks are in the logs."] if len(shown) > _MOST_GROUPS else []
    return verdict, "\n".join([*map(_show, shown[:_MOST_GROUPS]), *more])


def _state_of(record: Json) -> str:
    if record.get("exited"):
        return "exited"
    if record["frozen"]:
        return "frozen by a stop signal"
    return "blocked in the kernel, as on a dead mount" if record["in_kernel"] else ""


def _odd(groups: list[_Group]) -> list[_Group]:
    if frozen := [group for group in groups if group.state.startswith("frozen")]:
        return frozen
    if len(groups) < 2:
        return []
    largest = max(groups, key=lambda group: (len(group.members), group.waits))
    most = 2 * len(largest.members) > sum(len(group.members) for group in groups)
    working = [group for group in groups if not group.waits]
    if 0 < len(working) < len(groups):
        return working
    return [group for group in groups if group is not largest] if most else []


def _names(records: list[Json]) -> str:
    ranks = [str(record["rank"]) for record in records if record["rank"] is not None]
    names = [f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}"] if ranks else []
    others = (f"{r['program']} (pid {r['pid']})" for r in records if r["rank"] is None)
    return ", ".join([*names, *others])


def _show(group: _Group) -> str:
    lines = [f"{group.who}: {group.where if group.state or not group.frames else ''}".rstrip()]
    for frame in reversed(group.frames[:_MOST_FRAMES]):
        lines.append('  File "{file}", line {line}, in {function}'.format(**frame))
        lines += [f"    {frame['source']}"] if frame["source"] else []
    return "\n".join(lines)
