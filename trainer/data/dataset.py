"""Opens a run's data: each node reads its own copy, and all get the same classes and splits."""

from __future__ import annotations

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import TypeVar

from nodestage.errors import NodestageError
from nodestage.protocol.codec import digest
from nodestage.protocol.data_summary import DataSummary, NodeFindings, NodeSummary, UnusableImages
from nodestage.streaming.files import DatasetFiles
from nodestage.trainer.data.agreement import DataRequest as DataRequest
from nodestage.trainer.data.agreement import SharedSplit, agree
from nodestage.trainer.data.check import ImageFindings
from nodestage.trainer.data.classes import ClassMap
from nodestage.trainer.data.index import SampleIndex
from nodestage.trainer.data.local import LocalDataset
from nodestage.trainer.data.nodes import Collective as Collective
from nodestage.trainer.data.samples import NONE
from nodestage.trainer.data.shard_set import ShardSet
from nodestage.trainer.data.sharded import ShardedDataset
from nodestage.trainer.data.splits import TRAIN
from nodestage.trainer.data.streamed import open_dataset
from nodestage.trainer.data.visible import FULL_BITS

T = TypeVar("T")
_ABSENT = "{} is not in the dataset"
_MOST_NAMED = 20  # in an error, of which only the last lines are shown


@dataclass(frozen=True)
class Split:
    index: SampleIndex | ShardSet | None  # None on a node whose share has none of it
    samples: int  # over all nodes; of streamed shards, an estimate
    shares: tuple[int, ...]  # each node's count, if it is partitioned
    digest: str
    description: str
    stream: DatasetFiles | None = None  # if the samples are files that may not have arrived


@dataclass(frozen=True)
class Data:
    classes: list[str]
    train: Split | None
    val: Split | None
    left_out: int  # bad images, and those that are listed and absent
    shrink: int | None
    summary: DataSummary


class LocalData:
    """This node's datasets for training and for validation, which may be one, indexed."""

    def __init__(self, request: DataRequest, collective: Collective) -> None:
        self._request = request
        keys, others, val = request.choices, request.others, request.val
        if val is None:
            self.train = open_dataset(
                request, request.train, keys, others, collective, training=True
            )
            self.val, self.findings = self.train, NodeFindings(self.train.findings)
            return
        alone = dataclasses.replace(keys, val_path=NONE, val_labels=None)
        apart = dataclasses.replace(keys, train_path=None, train_labels=None)
        self.train = open_dataset(
            request, request.train, alone, [*others, val.path], collective, training=True
        )
        self.val = open_dataset(
            request, val, apart, [*others, request.train.path], collective, training=False
        )
        self.findings = NodeFindings(self.train.findings, self.val.findings)

    def summarize(self, nodes: list[NodeFindings], first: bool) -> NodeSummary:
        """What `open_data` would find. Only the `first` node counts what all nodes have alike."""
        agreed, unusable = agree(self._request, nodes), UnusableImages()
        used = [(s, d) for s, d in ((agreed.train, self.train), (agreed.val, self.val)) if s]
        for shared, local in used[-1:] if self._request.evaluate_only else used:
            assert isinstance(local, LocalDataset)  # `nodestage data` has whole copies
            bad = _LocalSplit(shared, local, self._request, Collective()).check_own()
            if first or shared.partitioned:
                unusable.count += len(bad)
                unusable.examples += bad[:_MOST_NAMED]
            if first and shared.absent_count > 0:
                unusable.count += shared.absent_count
                # A share's list also names the files that the other nodes have.
                names = [f"a file that {shared.layout} names"]
                names = names if shared.partitioned else local.missing(shared.role)
                unusable.examples += map(_ABSENT.format, names[:_MOST_NAMED])
        return NodeSummary(agreed.summary, unusable)


def open_data(request: DataRequest, collective: Collective) -> Data:
    """Every rank must call it."""
    local = LocalData(request, collective)
    nodes = collective.gather(local.findings) if request.partitioned else [local.findings]
    agreed = agree(request, nodes)
    for note in agreed.summary.notes:
        collective.say(note)
    if agreed.summary.refusal:
        raise NodestageError(agreed.summary.refusal)
    train = agreed.train and _split(agreed.train, local.train, request, collective)
    val = agreed.val and _split(agreed.val, local.val, request, collective)
    used = [each for each in (train, val) if each]
    checked = used[-1:] if request.evaluate_only else used
    unusable = [line for each in checked for line in each.check()]
    _report_unusable(unusable, request, collective)
    bits = _usual_bits(checked[:1], collective) or _usual_bits(checked[1:], collective)
    shrink = None if request.evaluate_only else request.shrink
    return Data(
        agreed.summary.classes,
        train.open(agreed.classes, bits, shrink) if train else None,
        val.open(agreed.classes, bits, None) if val else None,
        len(unusable),
        shrink,
        agreed.summary,
    )


def _report_unusable(lines: list[str], request: DataRequest, collective: Collective) -> None:
    if lines and request.bad_images == "fail":
        for line in lines[_MOST_NAMED:]:
            collective.say(line)
        more = f"\n  and {len(lines) - _MOST_NAMED:,} more, in the log" * (len(lines) > _MOST_NAMED)
        listing = "".join(f"\n  {line}" for line in lines[:_MOST_NAMED])
        raise NodestageError(
            f"{len(lines):,} image(s) cannot be used:{listing}{more}\nMend or remove them in the "
            "source, or leave them out with `train.bad_images: skip`."
        )
    for line in lines:
        collective.say(f"left out: {line}")


def _usual_bits(splits: list[_LocalSplit | _ShardedSplit], collective: Collective) -> int:
    """The bits that most deep images fit in, or 0. One scale keeps brightness comparable."""
    depths = sum((each.depths for each in splits), Counter[int]())
    ordered = sorted(depths.elements())
    usual = ordered[len(ordered) // 2] if ordered else 0
    if usual >= FULL_BITS and (dark := sum(bits <= 12 for bits in ordered)):
        collective.say(
            f"{dark:,} 16-bit image(s) use at most 12 of their bits, and are nearly black"
        )
    return usual


def _split(
    shared: SharedSplit,
    local: LocalDataset | ShardedDataset,
    request: DataRequest,
    collective: Collective,
) -> _LocalSplit | _ShardedSplit:
    if isinstance(local, ShardedDataset):
        return _ShardedSplit(shared, local)
    return _LocalSplit(shared, local, request, collective)


class _ShardedSplit:
    """A split of streamed shards. Its images are looked at as they are read."""

    def __init__(self, shared: SharedSplit, dataset: ShardedDataset) -> None:
        self._shared, self._dataset = shared, dataset
        self.depths: Counter[int] = Counter()

    def check(self) -> list[str]:
        return []

    def open(self, classes: ClassMap, bits: int, shrink: int | None) -> Split:
        shared, dataset = self._shared, self._dataset
        shares = tuple(shared.count * ranks // sum(dataset.ranks) for ranks in dataset.ranks)
        how = "" if dataset.is_counted[shared.role] else "; a count that goes by the shards' sizes"
        return Split(
            ShardSet(dataset, shared.role, classes),
            shared.count,
            shares,
            dataset.digest(shared.role),
            f"{shared} ({shared.layout}{how})",
        )


class _LocalSplit:
    """This node's part of a split. Every rank must make the same calls in the same order."""

    def __init__(
        self, shared: SharedSplit, local: LocalDataset, request: DataRequest, collective: Collective
    ) -> None:
        self._shared, self._local, self._role = shared, local, shared.role
        self._request, self._collective = request, collective
        own = local.findings.splits.get(shared.role)
        self._own = own if own and shared.counts(own) else None
        self._images = ImageFindings([], [], [])
        self.depths: Counter[int] = Counter()  # over all nodes: deep images by their bits

    def _of_all(self, own: T) -> list[T]:
        return self._collective.gather(own) if self._shared.partitioned else [own]

    def check_own(self) -> list[str]:
        """Check this node's images, and return a line for each that is bad."""
        if not (self._own and self._own.count):
            return []
        request, index = self._request, self._local.index(self._role)
        self._images = self._local.check(self._role, request.check_images, request.threads)
        return [f"{index.name(sample)} is {what}" for sample, what in self._images.bad]

    def check(self) -> list[str]:
        """Check the images. Returns a line for each sample that cannot be used, on any node."""
        lines = [
            line for each in self._of_all(self._collective.work(self.check_own)) for line in each
        ]
        self.depths = sum(self._of_all(Counter(bits for _, bits in self._images.deep)), Counter())
        return [*lines, *map(_ABSENT.format, self._missing())]

    def _missing(self) -> list[str]:
        if self._shared.absent_count <= 0:
            return []
        own = self._local.missing(self._role) if self._own and self._own.listed else None
        first, *others = [each for each in self._of_all(own) if each is not None]
        return sorted(set(first).intersection(*others)) if others else first

    def open(self, classes: ClassMap, bits: int, shrink: int | None) -> Split:
        shared, own, images = self._shared, self._own, self._images
        bad = [sample for sample, _ in images.bad]
        deep = [sample for sample, _ in images.deep if bits < FULL_BITS]

        def open_index() -> SampleIndex | None:
            if not own or len(bad) == own.count:
                return None
            converted, threads = sorted(images.transparent + deep), self._request.threads
            index = self._local.prepared(self._role, converted, bits, shrink, threads)
            known = classes.classes_of(shared.labels, shared.numbered)
            return index.with_classes([known[label] for label in own.labels]).without(bad)

        index = self._collective.work(open_index)
        facts = [
            len(index or ()),
            digest([own and own.digest, bad]),
            len(images.transparent),
            len(deep),
        ]
        counts, digests, *converted = zip(*self._collective.gather(facts), strict=True)
        if not shared.partitioned and len(set(digests)) > 1:
            raise NodestageError(
                f"The nodes do not find the same samples in {shared}: they count {list(counts)}. "
                "Give them the same version of DALI, and run `nodestage cache verify`."
            )
        if not sum(counts) or (self._role == TRAIN and not all(counts)):
            raise NodestageError(f"No usable image is left in {shared}. Mend them in the source.")
        transparent, scaled = (sum(each) if shared.partitioned else each[0] for each in converted)
        if transparent:
            self._collective.say(
                f"{transparent:,} transparent image(s) in {shared} get a plain ground"
            )
        if scaled:
            self._collective.say(
                f"{scaled:,} deep image(s) in {shared} are scaled from {bits} bits"
            )
        description = f"{shared} ({shared.layout})"
        if not shared.partitioned:
            return Split(index, counts[0], (), digests[0], description, self._local.stream)
        return Split(index, sum(counts), counts, digest(digests), description)
