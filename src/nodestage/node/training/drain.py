"""The lead's decisions about checkpoints: which are complete, who uploads what, what to prune.

No IO happens here. A checkpoint is *wanted*; each node that holds part of it takes a snapshot;
the files are shared out; the nodes upload them; and the lead commits.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from nodestage.node.training.output import Commit, checkpoint_id
from nodestage.wire import Json

# How many times longer an entry must stand still when it looks unfinished.
PATIENCE = 15
_LEFT_OPEN_S = 60.0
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


@dataclass
class Wanted:
    id: str
    name: str
    signatures: dict[str, str]  # by node
    writers: list[str]
    written_ns: int
    owners: dict[str, list[Json]] | None = None  # by node, the files that it uploads

    def order_for(self, node: str) -> Json:
        upload = None if self.owners is None else [f["path"] for f in self.owners.get(node, [])]
        signature = self.signatures[node]
        return {"id": self.id, "name": self.name, "signature": signature, "upload": upload}


class Drain:
    def __init__(self, attempt: int, settle_s: float, keep: int | None) -> None:
        self.queue: list[Wanted] = []
        self._attempt = attempt
        self._settle_s = settle_s
        self._keep = keep
        self._count = 0
        self._taken: dict[str, dict[str, str]] = {}  # by name and node, the last signature wanted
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

    def consider(self, entries: dict[str, Json], *, exited: bool) -> None:
        """Want each complete entry. Call it only while no rank has failed or been killed."""
        found = []
        for name, held in _by_name(entries).items():
            writers = self._writers(name, held)
            temporary = bool(_TEMPORARY.fullmatch(name))
            shape = (len(writers), max(entry["files"] for entry in held.values()))
            usual = self._usual.get(series_of(name), shape)
            # A pause between two files, or a node that is late, must not pass for the end.
            unfinished = shape[0] < usual[0] or shape[1] < usual[1]
            wait_s = 0 if exited else self._settle_s * (PATIENCE if unfinished else 1)
            settled = all(entry["still_s"] >= wait_s for entry in held.values())
            if writers and settled and (not temporary or (exited and self._settle_s)):
                written_ns = 0 if temporary else max(e["written_ns"] for e in held.values())
                found.append((written_ns, name, held, writers, shape))
        for written_ns, name, held, writers, shape in sorted(found, key=lambda each: each[:2]):
            self._count += 1
            signatures = {node: entry["signature"] for node, entry in held.items()}
            self._taken[name] = signatures
            self._usual[series_of(name)] = shape
            new_id = checkpoint_id(self._attempt, self._count)
            self.queue.append(Wanted(new_id, name, signatures, writers, written_ns))
        # What would be pruned on arrival is not worth uploading; this bounds the backlog.
        skipped = surplus([wanted for wanted in self.queue if wanted.owners is None], self._keep)
        self.queue = [wanted for wanted in self.queue if wanted not in skipped]

    def advance(self, shares: dict[str, Json]) -> list[str]:
        """Drop what changed under its snapshot, and share out the next upload. Returns warnings."""
        for wanted in list(self.queue):
            if any(share.get("stale") for share in _shares_of(wanted, shares).values()):
                self.queue.remove(wanted)
                if self._taken.get(wanted.name) == wanted.signatures:
                    del self._taken[wanted.name]
        head = self.queue[0] if self.queue else None
        if head is None or head.owners is not None:
            return []
        snapshots = _shares_of(head, shares)
        if not all("files" in share for share in snapshots.values()):
            return []
        head.owners, clashes = share_out({n: s["files"] for n, s in snapshots.items()})
        return [f"several nodes wrote different {path}; {node}'s is kept" for path, node in clashes]

    def uploaded(self, shares: dict[str, Json]) -> Wanted | None:
        """The checkpoint at the head of the queue, once every node's share of it is durable."""
        head = self.queue[0] if self.queue else None
        if head and all(share.get("uploaded") for share in _shares_of(head, shares).values()):
            return head
        return None

    def snapshots_pending(self, shares: dict[str, Json]) -> bool:
        found = (share for wanted in self.queue for share in _shares_of(wanted, shares).values())
        return not all(found)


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


def _shares_of(wanted: Wanted, shares: dict[str, Json]) -> dict[str, Json]:
    return {node: shares.get(node, {}).get(wanted.id, {}) for node in wanted.signatures}
