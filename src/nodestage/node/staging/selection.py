"""Which files a node keeps: those that the patterns allow and that fall to its share. Pure."""

from __future__ import annotations

import re
from collections.abc import Sequence

from nodestage.node.archives.formats import is_archive
from nodestage.protocol.job import ResolvedDataset
from nodestage.system.patterns import matcher

_LEAST_COST_BYTES = 4096  # what a file takes on a disk
_SUFFIXES = re.compile(r"(?<=.)(\.[A-Za-z][A-Za-z0-9_]*)+\Z", re.DOTALL)
# The names of shards and of their indexes, which may lie in another folder.
_SHARD = re.compile(r"\.(idx|index|tar|tgz|tfrecords?|rec|bin|jsonl)(\.|\Z)|-\d+-of-\d+")


def sample_keys(path: str) -> list[str]:
    """Return the keys that keep files together: `7.jpg` and `7.cls`; a shard and its index."""
    folder, _, name = path.rpartition("/")
    stem = _SUFFIXES.sub("", name)  # `cat.0.jpg` and `cat.1.jpg` are two samples
    return [f"{folder}/{stem}", *([stem] if _SHARD.search(name) else [])]


class Partitioner:
    """Assigns samples in the order met, each to the node that is furthest below its share.

    A class's files come together in a listing, so every node gets its share of every class.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        self._weights = weights
        self._loads = [0.0] * len(weights)
        self._owners: dict[str, int] = {}

    @property
    def excess(self) -> float:
        """The most that any node has been given, over its share."""
        pairs = zip(self._loads, self._weights, strict=True)
        return max(load / weight for load, weight in pairs) / (sum(self._loads) or 1)

    def pin(self, path: str, node: int) -> None:
        self._owners.update(dict.fromkeys(sample_keys(path), node))

    def node_of(self, path: str, size_bytes: int) -> int:
        keys, cost = sample_keys(path), max(size_bytes, _LEAST_COST_BYTES)
        node = next((self._owners[key] for key in keys if key in self._owners), None)
        if node is None:
            pairs = zip(self._loads, self._weights, strict=True)
            after = [(load + cost / 2) / weight for load, weight in pairs]
            node = after.index(min(after))
        self._owners.update(dict.fromkeys(keys, node))
        self._loads[node] += cost
        return node


def weigh(
    ranks: Sequence[int], capacities: Sequence[float], size_bytes: float
) -> list[float] | None:
    """Return shares that follow the ranks, capped by capacity. None if the data does not fit."""
    if sum(capacities) < size_bytes or min(capacities) <= 0:
        return None
    shares: dict[int, float] = {}
    while open_ := [node for node in range(len(ranks)) if node not in shares]:
        left, total = size_bytes - sum(shares.values()), sum(ranks[node] for node in open_)
        fair = {node: left * ranks[node] / total for node in open_}
        capped = {node: capacities[node] for node in open_ if fair[node] > capacities[node]}
        if not capped and not shares:
            return [count / sum(ranks) for count in ranks]
        shares |= capped or fair
    return [shares[node] / size_bytes for node in range(len(ranks))]


class Selection:
    def __init__(
        self, dataset: ResolvedDataset, basename: str, weights: Sequence[float] = (), index: int = 0
    ) -> None:
        """With `weights`, the node of this index keeps only its share."""
        self.nested = dataset.unpack == "nested"
        self.always = dataset.unpack == "always"
        self.narrows = bool(dataset.include or dataset.exclude or weights)
        self.partitioner = Partitioner(weights) if weights else None
        self.dataset = dataset
        self._basename = basename
        self._weights = weights
        self._index = index
        self._include = matcher(dataset.include) if dataset.include else None
        self._exclude = matcher(dataset.exclude)
        self._everywhere = matcher(dataset.everywhere)

    def unpacks(self, listed: str) -> bool:
        if self.always:
            return True
        if listed:
            return self.nested and is_archive(listed)
        return self.dataset.unpack != "never" and is_archive(self._basename)

    def wants(self, listed: str) -> bool:
        """Whether the patterns allow a listed file, or any in a folder whose path ends in `/`."""
        if not (listed and self.narrows):
            return True
        return self.allows(listed.rstrip("/"), listed.endswith("/") or self.unpacks(listed))

    def allows(self, path: str, packed: bool = False) -> bool:
        """Whether the patterns allow a path. For an archive, `include` applies to what is in it."""
        included = packed or self._include is None or self._include.match(path)
        return bool(included) and not self._exclude.match(path)

    def goes_to_one_node(self, listed: str) -> bool:
        """Whether a listed file goes to one node only, when there are shares."""
        return (
            not self.unpacks(listed) and self.allows(listed) and not self._everywhere.match(listed)
        )

    def keeps(self, path: str, size_bytes: int) -> bool:
        """Whether this node keeps a file. All must ask about the same files in the same order."""
        if not self.allows(path):
            return False
        if self.partitioner is None or self._everywhere.match(path):
            return True
        return self.partitioner.node_of(path, size_bytes) == self._index

    def for_archive(self, salt: int) -> Selection:
        """Start anew for an archive. `salt` keeps many small ones from favouring one node."""
        made = Selection(self.dataset, self._basename, self._weights, self._index)
        if made.partitioner and salt:
            for number in range(salt % (4 * len(self._weights))):
                made.partitioner.node_of(f"\0{number}", 0)
        return made

    def why_empty(self, url: str) -> str:
        if self.partitioner:
            return f"{url} has too few files to give this node a share. Use `placement: replicate`."
        if self.narrows:
            return f"No file of {url} is left by `include` and `exclude`. Check the patterns."
        return f"{url} holds no files. Check the path and its mount."
