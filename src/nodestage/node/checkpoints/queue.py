"""Deciding which candidates are complete checkpoints, who uploads what, and what to prune.

It does no IO. A complete candidate becomes *pending*; each node that holds some of it takes a
snapshot; each file is assigned to one node; the nodes upload; and the coordinator commits.

While `output` is behind, only the newest few are held, which bounds the room that snapshots take.
A script's other checkpoints are *deferred*, and are uploaded later if it still has them.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from nodestage.output.folder import checkpoint_id
from nodestage.output.logs import may_be_log
from nodestage.protocol.checkpoints import (
    Candidate,
    CheckpointOrder,
    Commit,
    CommitFile,
    Identity,
    Snapshot,
    SnapshotFile,
    SnapshotStatus,
    UndeliveredNote,
)
from nodestage.system.deadline import Clock

Candidates = Mapping[str, Mapping[str, Candidate]]  # by node, then by name
Snapshots = Mapping[str, Mapping[str, Snapshot]]  # by node, then by checkpoint id

# How many times longer a candidate must stand still when it looks unfinished.
UNFINISHED_FACTOR = 15
_HELD_OF_A_SERIES, _HELD_IN_ALL = 2, 8
_TEMPORARY = re.compile(r"(\.|tmp[-_.]).*|.*\.(tmp|temp|part|partial|lock)", re.DOTALL)


class _Named(Protocol):
    @property
    def name(self) -> str: ...


N = TypeVar("N", bound=_Named)


def series_of(name: str) -> str:
    """Return the name without its numbers: `step-100` and `step-2000` are of one series."""
    return re.sub(r"\d+(\.\d+)?(e[-+]?\d+)?", "#", name)


def surplus(oldest_first: Sequence[N], keep: int | None) -> list[N]:
    """Return all but the newest `keep` of each series."""
    if keep is None:
        return []
    seen: dict[str, int] = {}
    extra = []
    for item in reversed(oldest_first):
        series = series_of(item.name)
        seen[series] = seen.get(series, 0) + 1
        if seen[series] > keep:
            extra.append(item)
    return extra


class _Shape(NamedTuple):
    writers: int  # nodes
    files: int  # the most on one node


@dataclass(eq=False)
class PendingCheckpoint:
    """A complete candidate that is not committed yet."""

    id: str
    name: str
    signatures: dict[str, str]  # by node
    writers: list[str]
    written_ns: int
    queued_at: float
    owners: dict[str, list[CommitFile]] | None = None  # by node, the files that it uploads

    def as_commit(self, identity: Identity) -> Commit:
        assert self.owners is not None
        files = [file for owned in self.owners.values() for file in owned]
        return Commit(self.id, self.name, files, self.writers, self.written_ns, identity)

    def snapshots_in(self, snapshots: Snapshots) -> dict[str, Snapshot | None]:
        """Return the snapshot of each node that is to take one, or None while it has not."""
        return {node: snapshots.get(node, {}).get(self.id) for node in self.signatures}

    def statuses_in(self, snapshots: Snapshots) -> set[SnapshotStatus | None]:
        return {each.status if each else None for each in self.snapshots_in(snapshots).values()}


class CheckpointQueue:
    def __init__(
        self, attempt: int, settle_s: float, keep: int | None, clock: Clock = time.monotonic
    ) -> None:
        self.pending: list[PendingCheckpoint] = []  # oldest first
        self.deferred: list[PendingCheckpoint] = []
        self._uploading: PendingCheckpoint | None = None
        # A lost node has some of each of these. The other nodes keep their snapshots.
        self._stranded: list[PendingCheckpoint] = []
        self._attempt = attempt
        self._settle_s = settle_s
        self._keep = keep
        self._clock = clock
        self._count = 0
        self._scans_when_settled: dict[tuple[object, ...], Mapping[str, int]] = {}
        self._queued: dict[str, dict[str, str]] = {}  # by name and node, the last signature queued
        self._stale: dict[str, dict[str, str]] = {}  # the same, of the last that had changed
        self._usual: dict[str, _Shape] = {}  # by series

    @property
    def not_uploaded(self) -> list[str]:
        return [checkpoint.name for checkpoint in (*self.deferred, *self.pending)]

    @property
    def lag_s(self) -> float:
        """For how long the oldest pending checkpoint has waited."""
        now = self._clock()
        return now - min((checkpoint.queued_at for checkpoint in self.pending), default=now)

    def learn_from(self, restored: Commit, nodes: Iterable[str]) -> None:
        """Take the restored checkpoint's shape as the usual one of its series."""
        if set(restored.nodes) <= set(nodes):
            files = len(restored.files) // len(restored.nodes)
            self._usual[series_of(restored.name)] = _Shape(len(restored.nodes), files)

    def unsettled(self, candidates: Candidates) -> list[str]:
        """Return the candidates that have changed since they were last queued."""
        by_name = _by_name(candidates)
        return sorted(name for name, held in by_name.items() if self._writers(name, held))

    def being_saved(self, candidates: Candidates, left_open_s: float) -> list[str]:
        """Return those worth holding up a cancel for: no log, and no file just left open."""
        by_name = _by_name(candidates)
        return [
            name
            for name in self.unsettled(candidates)
            if not may_be_log(name)
            and any(
                each.still_s is not None or each.unchanged_s < left_open_s
                for each in by_name[name].values()
            )
        ]

    def _writers(self, name: str, held: Mapping[str, Candidate]) -> list[str]:
        queued = self._queued.get(name, {})
        return [node for node, each in held.items() if each.signature != queued.get(node)]

    def consider(
        self, candidates: Candidates, *, exited: bool, scans: Mapping[str, int] | None = None
    ) -> None:
        """Queue each complete candidate. Call it only while no rank has failed or been killed.

        `scans` counts the looks of each node whose ranks run. A node may be slow, frozen or cut
        off, so that it has none of a candidate is believed only from a look that began afterwards.
        """
        found, scans = [], scans or {}
        scans_when_settled: dict[tuple[object, ...], Mapping[str, int]] = {}
        for name, held in _by_name(candidates).items():
            writers = self._writers(name, held)
            temporary = bool(_TEMPORARY.fullmatch(name))
            shape = _Shape(len(writers), max(each.files for each in held.values()))
            wait_s = 0 if exited else self._settle_s_for(name, shape)
            settled = all(c.still_s is not None and c.still_s >= wait_s for c in held.values())
            if not (writers and settled and (not temporary or (exited and self._settle_s))):
                continue
            key = (name, *sorted((node, each.signature) for node, each in held.items()))
            then = scans_when_settled[key] = self._scans_when_settled.get(key, scans)
            if all(count >= then.get(node, 0) + 2 for node, count in scans.items()):
                written_ns = 0 if temporary else max(each.written_ns for each in held.values())
                found.append((written_ns, name, held, writers, shape))
        self._scans_when_settled = scans_when_settled
        for written_ns, name, held, writers, shape in sorted(found, key=lambda each: each[:2]):
            self._count += 1
            signatures = self._queued[name] = {node: each.signature for node, each in held.items()}
            self._usual[series_of(name)] = shape
            new_id = checkpoint_id(self._attempt, self._count)
            self.pending.append(
                PendingCheckpoint(new_id, name, signatures, writers, written_ns, self._clock())
            )
        # What would be pruned on arrival is not worth uploading.
        skipped = surplus([*self.deferred, *self._waiting()], self._keep)
        self.pending = [each for each in self.pending if each not in skipped]
        self.deferred = [
            each for each in self.deferred if each not in skipped and _is_intact(each, candidates)
        ]

    def _settle_s_for(self, name: str, shape: _Shape) -> float:
        """Wait longer for less than usual: a pause between files, or a late node, is no end."""
        usual = self._usual.get(series_of(name), shape)
        unfinished = shape.writers < usual.writers or shape.files < usual.files
        return self._settle_s * (UNFINISHED_FACTOR if unfinished else 1)

    def _waiting(self) -> list[PendingCheckpoint]:
        return [each for each in self.pending if each is not self._uploading]

    def hold_only_the_newest(self) -> list[str]:
        """Defer all but the newest few, and return their names."""
        waiting = self._waiting()
        extra = surplus(waiting, _HELD_OF_A_SERIES)
        held = [each for each in waiting if each not in extra][-_HELD_IN_ALL:]
        extra = [each for each in waiting if each not in held]
        self.pending = [each for each in self.pending if each not in extra]
        self.deferred += extra
        return [each.name for each in extra]

    def orders_for(
        self, node: str, snapshots: Mapping[str, Snapshot], identity: Identity
    ) -> list[CheckpointOrder]:
        """Return what one node is to hold. It gets each commit record too, to deliver it alone."""
        orders = []
        for each in (*self._stranded, *self.pending):
            if node not in each.signatures:
                continue
            snapshot, note = snapshots.get(each.id), None
            if each.owners is not None and not (snapshot and snapshot.is_noted):
                own = [file.path for file in each.owners.get(node, [])]
                note = UndeliveredNote(each.as_commit(identity), own, self._keep)
            upload = each is self._uploading
            orders.append(CheckpointOrder(each.id, each.name, each.signatures[node], upload, note))
        return orders

    def give_up_on(self, lost: set[str], snapshots: Snapshots) -> None:
        """Stop waiting for what needs a lost node. It may be delivered once that node is back."""
        for checkpoint in [each for each in self.pending if lost & set(each.signatures)]:
            if checkpoint is not self.uploaded(snapshots):
                self.done(checkpoint)
                self._stranded += [checkpoint] if checkpoint.owners is not None else []
        self.deferred = [each for each in self.deferred if not lost & set(each.signatures)]

    def done(self, checkpoint: PendingCheckpoint) -> None:
        self.pending.remove(checkpoint)
        self._uploading = None if checkpoint is self._uploading else self._uploading

    def advance(
        self, snapshots: Snapshots, *, behind: bool = False, ended: bool = False
    ) -> list[str]:
        """Drop what changed under its snapshot, and assign the uploads. Return warnings.

        Once the ranks have `ended` no node looks again, so a change would be found for ever.
        """
        clashes, warnings = [], []
        for checkpoint in list(self.pending):
            name, statuses = checkpoint.name, checkpoint.statuses_in(snapshots)
            if SnapshotStatus.STALE in statuses:
                self.done(checkpoint)
                if ended and self._stale.get(name) == checkpoint.signatures:
                    warnings.append(f"not kept, as it changed after the ranks ended: {name}")
                elif self._queued.get(name) == checkpoint.signatures:
                    del self._queued[name]
                self._stale[name] = checkpoint.signatures
            elif checkpoint.owners is None and statuses == {SnapshotStatus.TAKEN}:
                taken = checkpoint.snapshots_in(snapshots).items()
                checkpoint.owners, found = assign_files({n: s.files for n, s in taken if s})
                clashes += found
        if not self.pending and self.deferred:
            self.pending.append(self.deferred.pop())
        ready = [each for each in self.pending if each.owners is not None]
        if self._uploading is None and ready:
            self._uploading = ready[-1 if behind else 0]
        warnings += [f"several nodes wrote different {path}; {n}'s is kept" for path, n in clashes]
        return warnings

    def uploaded(self, snapshots: Snapshots) -> PendingCheckpoint | None:
        """Return the checkpoint that is being uploaded, once every node's files are durable."""
        head = self._uploading
        return head if head and head.statuses_in(snapshots) == {SnapshotStatus.UPLOADED} else None

    def awaits_snapshots(self, snapshots: Snapshots) -> bool:
        """Return whether some pending checkpoint could not yet be delivered by a later run."""
        found = (each for one in self.pending for each in one.snapshots_in(snapshots).values())
        return not all(each and each.is_noted for each in found)


def assign_files(
    files: Mapping[str, list[SnapshotFile]],
) -> tuple[dict[str, list[CommitFile]], list[tuple[str, str]]]:
    """Give each path to one node: the first that wrote it anew, or else the first that has it.

    Also returns the (path, chosen node) of each path that nodes wrote differently.
    """
    copies: dict[str, list[tuple[str, SnapshotFile]]] = {}
    for node, held in files.items():
        for file in held:
            copies.setdefault(file.path, []).append((node, file))
    owners: dict[str, list[CommitFile]] = {node: [] for node in files}
    clashes = []
    for path, found in sorted(copies.items()):
        rivals = [(node, file) for node, file in found if not file.restored] or found
        node, file = rivals[0]
        owners[node].append(CommitFile(path, file.size, file.crc32))
        if len({(rival.size, rival.crc32) for _, rival in rivals}) > 1:
            clashes.append((path, node))
    return owners, clashes


def _by_name(candidates: Candidates) -> dict[str, dict[str, Candidate]]:
    by_name: dict[str, dict[str, Candidate]] = {}
    for node, held in candidates.items():
        for name, candidate in held.items():
            by_name.setdefault(name, {})[node] = candidate
    return by_name


def _is_intact(checkpoint: PendingCheckpoint, candidates: Candidates) -> bool:
    """Return whether the script's own copy is still what was queued, on every node."""
    return all(
        (found := candidates.get(node, {}).get(checkpoint.name)) and found.signature == signature
        for node, signature in checkpoint.signatures.items()
    )
