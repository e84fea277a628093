"""The lead's decisions about checkpoints: which are complete, who uploads what, what to prune.

No IO happens here. A checkpoint is *wanted*; each node that holds part of it takes a snapshot;
the files are shared out; the nodes upload them; and the lead commits.

While `output` is behind, only the newest few are held, which bounds the room that snapshots take.
A script's other checkpoints are put off, and are sent from its own copies if it still has them.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Protocol, TypeVar

from nodestage.output.folder import checkpoint_id
from nodestage.protocol.checkpoints import Commit, CommitFile
from nodestage.protocol.codec import Json

# How many times longer an entry must stand still when it looks unfinished.
PATIENCE = 15
_LEFT_OPEN_S = 60.0
_HELD_OF_A_SERIES, _HELD_IN_ALL = 2, 8
_LOG = re.compile(r".*\.(log|txt|csv|jsonl|out)|.*tfevents.*|logs?|runs|tb|tensorboard|wandb")
_TEMPORARY = re.compile(r"(\.|tmp[-_.]).*|.*\.(tmp|temp|part|partial|lock)", re.DOTALL)


class _Named(Protocol):
    @property
    def name(self) -> str: ...


N = TypeVar("N", bound=_Named)


def series_of(name: str) -> str:
    """`step-100` and `step-2000` are of one series; `best.pt` is of another."""
    return re.sub(r"\d+(\.\d+)?(e[-+]?\d+)?", "#", name)


def surplus(oldest_first: Sequence[N], keep: int | None) -> list[N]:
    """All but the newest `keep` of each series."""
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


@dataclass(eq=False)
class PendingCheckpoint:
    id: str
    name: str
    signatures: dict[str, str]  # by node
    writers: list[str]
    written_ns: int
    wanted_at: float
    owners: dict[str, list[Json]] | None = None  # by node, the files that it uploads

    def as_commit(self, identity: Json) -> Commit:
        assert self.owners is not None
        files = [CommitFile(**file) for owned in self.owners.values() for file in owned]
        return Commit(self.id, self.name, files, self.writers, self.written_ns, identity)


class CheckpointQueue:
    def __init__(self, attempt: int, settle_s: float, keep: int | None) -> None:
        self.queue: list[PendingCheckpoint] = []  # oldest first
        self.deferred: list[PendingCheckpoint] = []
        self.sending: PendingCheckpoint | None = None
        self._stranded: list[
            PendingCheckpoint
        ] = []  # a lost node has a part; the others keep theirs
        self._attempt = attempt
        self._settle_s = settle_s
        self._keep = keep
        self._count = 0
        self._settled_at: dict[tuple[object, ...], Json] = {}  # the nodes' scans at that time
        self._taken: dict[str, dict[str, str]] = {}  # by name and node, the last signature wanted
        self._stale: dict[str, dict[str, str]] = {}  # the same, of the last that had changed
        self._usual: dict[str, tuple[int, int]] = {}  # by series: writing nodes, most files on one

    def learn_from(self, restored: Commit, nodes: Iterable[str]) -> None:
        if set(restored.nodes) <= set(nodes):
            files = len(restored.files) // len(restored.nodes)
            self._usual[series_of(restored.name)] = (len(restored.nodes), files)

    def unsettled(self, entries: dict[str, Json]) -> list[str]:
        """The entries that have changed since they were last wanted."""
        return sorted(name for name, held in _by_name(entries).items() if self._writers(name, held))

    def being_saved(self, entries: dict[str, Json]) -> list[str]:
        """Those worth holding up a cancel for: no log, and no file that is just left open."""
        by_name = _by_name(entries)
        return [
            name
            for name in self.unsettled(entries)
            if not _LOG.fullmatch(name)
            and any(
                e["still_s"] >= 0 or e["unchanged_s"] < _LEFT_OPEN_S for e in by_name[name].values()
            )
        ]

    def _writers(self, name: str, held: dict[str, Json]) -> list[str]:
        taken = self._taken.get(name, {})
        return [node for node, entry in held.items() if entry["signature"] != taken.get(node)]

    def consider(
        self, entries: dict[str, Json], *, exited: bool, scans: Json | None = None
    ) -> None:
        """Want each complete entry. Call it only while no rank has failed or been killed.

        `scans` counts the looks of each node whose ranks run. A node may be slow, frozen or cut
        off, so its having no part in an entry is believed only from a look that began afterwards.
        """
        found, scans = [], scans or {}
        settled_at: dict[tuple[object, ...], Json] = {}
        for name, held in _by_name(entries).items():
            writers = self._writers(name, held)
            temporary = bool(_TEMPORARY.fullmatch(name))
            shape = (len(writers), max(entry["files"] for entry in held.values()))
            usual = self._usual.get(series_of(name), shape)
            # A pause between two files, or a node that is late, must not pass for the end.
            unfinished = shape[0] < usual[0] or shape[1] < usual[1]
            wait_s = 0 if exited else self._settle_s * (PATIENCE if unfinished else 1)
            settled = all(entry["still_s"] >= wait_s for entry in held.values())
            if not (writers and settled and (not temporary or (exited and self._settle_s))):
                continue
            key = (name, *sorted((node, entry["signature"]) for node, entry in held.items()))
            then = settled_at[key] = self._settled_at.get(key, scans)
            if all(count >= then.get(node, 0) + 2 for node, count in scans.items()):
                written_ns = 0 if temporary else max(e["written_ns"] for e in held.values())
                found.append((written_ns, name, held, writers, shape))
        self._settled_at = settled_at
        for written_ns, name, held, writers, shape in sorted(found, key=lambda each: each[:2]):
            self._count += 1
            signatures = {node: entry["signature"] for node, entry in held.items()}
            self._taken[name] = signatures
            self._usual[series_of(name)] = shape
            new_id = checkpoint_id(self._attempt, self._count)
            self.queue.append(
                PendingCheckpoint(new_id, name, signatures, writers, written_ns, time.monotonic())
            )
        # What would be pruned on arrival is not worth uploading.
        skipped = surplus([*self.deferred, *self._waiting()], self._keep)
        self.queue = [wanted for wanted in self.queue if wanted not in skipped]
        self.deferred = [
            wanted
            for wanted in self.deferred
            if wanted not in skipped and _is_unchanged(wanted, entries)
        ]

    def _waiting(self) -> list[PendingCheckpoint]:
        return [wanted for wanted in self.queue if wanted is not self.sending]

    @property
    def lag_s(self) -> float:
        return time.monotonic() - min((w.wanted_at for w in self.queue), default=time.monotonic())

    def hold_only_the_newest(self) -> list[str]:
        """Returns the names of those that are put off."""
        waiting = self._waiting()
        extra = surplus(waiting, _HELD_OF_A_SERIES)
        held = [wanted for wanted in waiting if wanted not in extra][-_HELD_IN_ALL:]
        extra = [wanted for wanted in waiting if wanted not in held]
        self.queue = [wanted for wanted in self.queue if wanted not in extra]
        self.deferred += extra
        return [wanted.name for wanted in extra]

    def orders_for(self, node: str, shares: Json, identity: Json) -> list[Json]:
        """Each node gets the commit record too, so that its share can be delivered without us."""
        orders = []
        for wanted in (each for each in (*self._stranded, *self.queue) if node in each.signatures):
            order: Json = {"id": wanted.id, "name": wanted.name, "send": wanted is self.sending}
            if wanted.owners is not None and not shares.get(wanted.id, {}).get("noted"):
                own = [file["path"] for file in wanted.owners.get(node, [])]
                commit = asdict(wanted.as_commit(identity))
                order["note"] = {"commit": commit, "own": own, "keep": self._keep}
            orders.append({**order, "signature": wanted.signatures[node]})
        return orders

    def give_up_on(self, lost: set[str], shares: dict[str, Json]) -> None:
        """What needs a lost node holds up nothing else, and may be delivered once that is back."""
        for wanted in [each for each in self.queue if lost & set(each.signatures)]:
            if wanted is not self.uploaded(shares):
                self.done(wanted)
                self._stranded += [wanted] if wanted.owners is not None else []
        self.deferred = [each for each in self.deferred if not lost & set(each.signatures)]

    def done(self, wanted: PendingCheckpoint) -> None:
        self.queue.remove(wanted)
        self.sending = None if wanted is self.sending else self.sending

    def advance(
        self, shares: dict[str, Json], *, behind: bool = False, ended: bool = False
    ) -> list[str]:
        """Drop what changed under its snapshot, and share out the uploads. Returns warnings.

        Once the ranks have `ended` no node looks again, so a change would be found for ever.
        """
        clashes, warnings = [], []
        for wanted in list(self.queue):
            snapshots = _shares_of(wanted, shares)
            if any(share.get("stale") for share in snapshots.values()):
                self.done(wanted)
                if ended and self._stale.get(wanted.name) == wanted.signatures:
                    warnings.append(f"not kept, as it changed after the ranks ended: {wanted.name}")
                elif self._taken.get(wanted.name) == wanted.signatures:
                    del self._taken[wanted.name]
                self._stale[wanted.name] = wanted.signatures
            elif wanted.owners is None and all("files" in share for share in snapshots.values()):
                wanted.owners, found = share_out({n: s["files"] for n, s in snapshots.items()})
                clashes += found
        if not self.queue and self.deferred:
            self.queue.append(self.deferred.pop())
        ready = [wanted for wanted in self.queue if wanted.owners is not None]
        if self.sending is None and ready:
            self.sending = ready[-1 if behind else 0]
        warnings += [f"several nodes wrote different {path}; {n}'s is kept" for path, n in clashes]
        return warnings

    def uploaded(self, shares: dict[str, Json]) -> PendingCheckpoint | None:
        """The checkpoint that is being sent, once every node's share of it is durable."""
        head = self.sending
        if head and all(share.get("uploaded") for share in _shares_of(head, shares).values()):
            return head
        return None

    def snapshots_pending(self, shares: dict[str, Json]) -> bool:
        found = (share for wanted in self.queue for share in _shares_of(wanted, shares).values())
        return not all(share.get("noted") for share in found)


def share_out(files: dict[str, list[Json]]) -> tuple[dict[str, list[Json]], list[tuple[str, str]]]:
    """Give each path to one node: the first that wrote it anew, or else the first that has it.

    Also returns the (path, chosen node) of each path that nodes wrote differently.
    """
    copies: dict[str, list[tuple[str, Json]]] = {}
    for node, held in files.items():
        for file in held:
            copies.setdefault(file["path"], []).append((node, file))
    owners: dict[str, list[Json]] = {node: [] for node in files}
    clashes = []
    for path, found in sorted(copies.items()):
        rivals = [(node, file) for node, file in found if not file["restored"]] or found
        node, file = rivals[0]
        owners[node].append({key: file[key] for key in ("path", "size", "crc32")})
        if len({(rival["size"], rival["crc32"]) for _, rival in rivals}) > 1:
            clashes.append((path, node))
    return owners, clashes


def _by_name(entries: dict[str, Json]) -> dict[str, dict[str, Json]]:
    by_name: dict[str, dict[str, Json]] = {}
    for node, held in entries.items():
        for name, entry in held.items():
            by_name.setdefault(name, {})[node] = entry
    return by_name


def _is_unchanged(wanted: PendingCheckpoint, entries: dict[str, Json]) -> bool:
    found = {node: entries.get(node, {}).get(wanted.name, {}) for node in wanted.signatures}
    return {node: entry.get("signature") for node, entry in found.items()} == wanted.signatures


def _shares_of(wanted: PendingCheckpoint, shares: dict[str, Json]) -> dict[str, Json]:
    return {node: shares.get(node, {}).get(wanted.id, {}) for node in wanted.signatures}
