"""Comparing what a save has written with what earlier saves of its series wrote."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nodestage.output.layout import is_shard, is_unfinished, without_numbers
from nodestage.protocol.checkpoints import Shape

_HASH = re.compile(r"(?<![\da-z])(?=[a-f]*\d)[\da-f]{8,}(?![\da-z])")
_SHARD = "shard:"  # begins the slots in which each file is another rank's or piece's
MARKER = "marker:"  # begins the slots that stand for a marker, and for no file
_TINY_BYTES = 4096  # the sizes of such files say nothing
_SHORT_SIZE, _SAME_SIZE = 0.5, 0.99


class Shortfall(enum.IntEnum):
    NONE = 0
    FILES = 1  # the script may mean to save less now, which its next save would show
    SHARDS = 2  # a rank or a node is missing


@dataclass(frozen=True)
class Comparison:
    shortfall: Shortfall = Shortfall.NONE
    missing: str = ""  # in words
    lacks_a_node: bool = False
    is_emptied: bool = False  # a large file has next to no bytes now, as on a full disk


@functools.lru_cache(maxsize=1 << 14)
def slot_of(path: str) -> str:
    """Return the path without its numbers. In `2-of-8`, the 8 says what kind of file it is."""
    total = "".join(re.findall(r"-of-\d+", path))
    return (_SHARD if is_shard(path) else "") + without_numbers(_HASH.sub("#", path)) + total


def shape_of(
    sizes: Mapping[tuple[str, str], int], markers: Mapping[str, int], gang: tuple[int, int] | None
) -> Shape:
    """Describe a save by the size of each (node, path) that it wrote, and its markers' counts."""
    slots = {MARKER + name: (count, 0) for name, count in markers.items() if count}
    for (_, path), size in sizes.items():
        if not is_unfinished(path):
            count, size_bytes = slots.get(slot := slot_of(path), (0, 0))
            slots[slot] = count + 1, size_bytes + size
    return Shape(slots, len({node for node, _ in sizes}), gang)


def least_of(shapes: Sequence[Shape]) -> Shape:
    """Return what all of these have, since a script may write some files only now and then."""
    common = set.intersection(*(set(shape.slots) for shape in shapes))
    slots = {slot: min(shape.slots[slot] for shape in shapes) for slot in common}
    gangs = {shape.gang for shape in shapes}
    return Shape(slots, min(s.writers for s in shapes), gangs.pop() if len(gangs) == 1 else None)


def compare(shape: Shape, usual: Shape, *, is_habit: bool = True) -> Comparison:
    """Return what a save lacks. On other nodes than before, only the kinds of file compare.

    What only one save has shown is no habit yet, as some of it may be written just at start-up.
    """
    same_gang, found, is_emptied = shape.gang == usual.gang, [], False
    if lacking := max(usual.writers - shape.writers, 0) if same_gang else 0:
        shortfall = Shortfall.SHARDS if is_habit else Shortfall.FILES
        found.append((shortfall, f"the files of {lacking} of {usual.writers} nodes"))
    for slot, (count, size_bytes) in sorted(usual.slots.items()):
        has, has_bytes = shape.slots.get(slot, (0, 0))
        name = slot.removeprefix(_SHARD).removeprefix(MARKER)
        if not has or (same_gang and has < count):
            is_a_shard = has and (lacking or slot.startswith(_SHARD))
            files = f"{count - has} of {count} like {name}" if count > 1 else f"`{name}`"
            missing = found[0][1] if lacking else files
            found.append((Shortfall.SHARDS if is_a_shard else Shortfall.FILES, missing))
        elif same_gang and size_bytes > _TINY_BYTES and has_bytes < size_bytes * _SHORT_SIZE:
            found.append((Shortfall.FILES, f"half of the usual bytes of {name}"))
            is_emptied |= has_bytes <= _TINY_BYTES
    shortfall, missing = max(found, key=lambda each: each[0], default=(Shortfall.NONE, ""))
    return Comparison(shortfall, missing, bool(lacking), is_emptied)


def is_like(shape: Shape, confirmed: Shape) -> bool:
    """Return whether every node has written the same files as for a confirmed save."""
    return (
        shape.gang == confirmed.gang
        and compare(shape, confirmed).shortfall is Shortfall.NONE
        and all(shape.slots[slot][1] >= n * _SAME_SIZE for slot, (_, n) in confirmed.slots.items())
    )
