"""Reading one agent's events, once each and in order, from its journal and from the relay."""

from __future__ import annotations

from typing import NamedTuple

from nodestage.clusters import Backend, Handle
from nodestage.protocol.codec import Json
from nodestage.protocol.events import Heartbeat
from nodestage.protocol.relay import HeldEvents


class Batch(NamedTuple):
    records: list[Json]
    has_gap: bool  # some events before or among them are no longer kept


class JournalReader:
    def __init__(self, cluster: Backend, handle: Handle, slot: str) -> None:
        self._cluster = cluster
        self._handle = handle
        self._slot = slot
        self._cursor = self._next = 0
        self._relayed_below = 0  # the journal repeats these events when it is next written
        self._heard_below = 0  # `_new_heartbeats` has returned those with a lower number

    def read(self, held: HeldEvents | None, *, quiet: bool = False) -> Batch:
        """Return the next events. `held` is what the relay has just now, if it was asked.

        With `quiet` it does not wait for one, and leaves the journal alone if the relay will do.
        """
        skips_journal = quiet and held and self._next >= held.written
        records = [] if skips_journal else self._read_journal(wait=not quiet)
        if held and not records:
            ahead = [event for event in held.events if event["n"] >= self._next]
            records = [event for at, event in enumerate(ahead, self._next) if event["n"] == at]
            if not records:
                return Batch(self._new_heartbeats(ahead), False)
            self._relayed_below = records[-1]["n"] + 1
        has_gap = False
        for record in records:
            number = record.get("n", self._next - 1)
            has_gap |= number > self._next
            self._next = number + 1
        return Batch(records, has_gap)

    def _new_heartbeats(self, events: list[Json]) -> list[Json]:
        """Return the heartbeats among these events that have not been returned yet.

        The events follow some that the relay lacks, so the others wait for the node's own journal.
        """
        new = [e for e in events if e["n"] >= self._heard_below and e["kind"] == Heartbeat.kind]
        self._heard_below = new[-1]["n"] + 1 if new else self._heard_below
        return new

    def _read_journal(self, wait: bool) -> list[Json]:
        while True:
            found, self._cursor = self._cluster.read(self._handle, self._slot, self._cursor, wait)
            below = self._relayed_below
            new = [record for record in found if record.get("n", below) >= below]
            if new or not found:
                return new
