"""Deciding what to evict. Pure: the cache gathers the figures and acts on the answer."""

from __future__ import annotations

from dataclasses import dataclass

from nodestage.errors import NodestageError
from nodestage.system.units import format_size


class NoSpace(NodestageError):
    """The dataset does not fit, even with everything evicted that may be."""

    may_pass = False  # half-filled copies are in each other's way, so one has to start again


@dataclass(frozen=True)
class Space:
    bytes: float
    inodes: float

    def __add__(self, other: Space) -> Space:
        return Space(self.bytes + other.bytes, self.inodes + other.inodes)

    def __sub__(self, other: Space) -> Space:
        return Space(self.bytes - other.bytes, self.inodes - other.inodes)

    def holds(self, other: Space) -> bool:
        return self.bytes >= other.bytes and self.inodes >= other.inodes


NOTHING = Space(0, 0)


@dataclass(frozen=True)
class EntryUsage:
    """The space that an entry takes, and whether it may be evicted."""

    key: str
    taken: Space
    promised: Space  # what it may still write, if it is being filled
    in_use: bool
    last_used: float


def choose_evictions(
    needed: Space,
    free: Space,
    limit_bytes: float,
    usages: list[EntryUsage],
    for_saves_bytes: int = 0,
) -> tuple[list[str], Space]:
    """Return the keys to evict, least recently used first, and the space that is then free.

    `free` includes what the new entry already holds. Raises NoSpace, so that nothing is
    evicted, if evicting all that is idle would not be enough.
    """
    on_disk = free - sum((usage.promised for usage in usages), Space(for_saves_bytes, 0))
    under_limit = limit_bytes - sum(u.taken.bytes + u.promised.bytes for u in usages)
    idle = sorted((u for u in usages if not u.in_use), key=lambda u: u.last_used)
    evicted: list[str] = []
    while not (available := Space(min(on_disk.bytes, under_limit), on_disk.inodes)).holds(needed):
        if not idle:
            saves = f" Running jobs keep {format_size(for_saves_bytes)} more for their checkpoints."
            said = _shortfall(needed, on_disk, under_limit, limit_bytes, usages)
            raise NoSpace(said + saves * bool(for_saves_bytes and needed.bytes > on_disk.bytes))
        victim = idle.pop(0)
        evicted.append(victim.key)
        on_disk += victim.taken
        under_limit += victim.taken.bytes
    return evicted, available


def over_limit(limit_bytes: float, usages: list[EntryUsage]) -> list[str]:
    """Return the idle keys to evict, least recently used first, to come nearest the limit."""
    excess = sum(u.taken.bytes + u.promised.bytes for u in usages) - limit_bytes
    evicted = []
    for usage in sorted(usages, key=lambda u: u.last_used):
        if excess > 0 and not usage.in_use:
            evicted.append(usage.key)
            excess -= usage.taken.bytes
    return evicted


def _shortfall(
    needed: Space, on_disk: Space, under_limit: float, limit_bytes: float, usages: list[EntryUsage]
) -> str:
    busy = sum(u.taken.bytes + u.promised.bytes for u in usages if u.in_use)
    others = f" Running jobs hold, or pins keep, {format_size(busy)} of the cache." if busy else ""
    needs = f"needs at least {format_size(needed.bytes)}"
    if needed.bytes > on_disk.bytes:
        return (
            f"{needs}, and {format_size(max(on_disk.bytes, 0))} is free.{others} "
            "Free some space, or point `cluster.scratch` at a larger disk."
        )
    if needed.bytes > under_limit:
        return (
            f"{needs}, and {format_size(max(under_limit, 0))} is free under the limit of "
            f"{format_size(limit_bytes)}.{others} Raise `cluster.cache_limit`."
        )
    return (
        f"needs at least {needed.inodes:.0f} inodes, and {max(on_disk.inodes, 0):.0f} are free. "
        "Remove other files from the disk, or pack the dataset into shards."
    )
