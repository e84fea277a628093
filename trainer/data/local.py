"""This node's copy of a dataset, or its share of one: indexed and checked once, then opened."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from nodestage.errors import NodestageError
from nodestage.protocol.codec import decode, encode
from nodestage.protocol.data_summary import DatasetFindings, SplitFacts, SplitFault
from nodestage.streaming.files import DatasetFiles
from nodestage.system.text import decode_utf8
from nodestage.trainer.data import parquet, visible
from nodestage.trainer.data.arriving import Listing
from nodestage.trainer.data.audit import Audit, Splits
from nodestage.trainer.data.check import ImageFindings, check_images
from nodestage.trainer.data.derived import Derived, DerivedDiskFull, OnProgress
from nodestage.trainer.data.index import SampleIndex, write_index
from nodestage.trainer.data.layouts import SplitReader
from nodestage.trainer.data.rewrite import rewritten, shrink
from nodestage.trainer.data.samples import DataKeys, NoSamples, Samples, Unlabelled
from nodestage.trainer.data.splits import TRAIN, SplitLocation
from nodestage.trainer.data.tree import Tree

# Raise it whenever a dataset would be indexed otherwise, so that cached indexes are built again.
FORMAT = 2
_FAULTS = {NoSamples: SplitFault.EMPTY, Unlabelled: SplitFault.UNLABELLED}
_ONE_OF = re.compile(r"(.*[-_])(\d+)-of-(\d{1,6})(?!\d)")


@dataclasses.dataclass(frozen=True)
class DatasetFolder:
    path: Path
    partitioned: bool = False


class LocalDataset:
    """Indexes the dataset when it is created. With `training` false, it is all for validation."""

    def __init__(
        self,
        source: DatasetFolder,
        keys: DataKeys,
        others: Sequence[Path],
        on_progress: OnProgress,
        *,
        training: bool,
        whole: Collection[Path] = (),
    ) -> None:
        """A stream is indexed by its listing, unless its folder is among those that are `whole`."""
        found = (DatasetFiles(path) for path in (source.path, *others) if path not in whole)
        self._streams = {files.folder: files for files in found if files.stream}
        self.stream = stream = self._streams.get(source.path.resolve())
        if not (stream or source.path.is_dir()):
            raise NodestageError(f"{source.path} is not a folder. Give the dataset's own folder.")
        self._source, self._keys, self._others = source, keys, others
        self._training = training
        self._derived = Derived(source.path, on_progress, stream.notes if stream else None)
        key = [FORMAT, dataclasses.asdict(keys), training, source.partitioned, [*map(str, others)]]
        self._folder = self._derived.product("index", key, "indexing", self._make)
        record = json.loads((self._folder / "findings.json").read_text())
        self.findings = decode(DatasetFindings, record)

    def index(self, role: str) -> SampleIndex:
        return SampleIndex(self._derived.root, self._folder / role, of_stream=bool(self.stream))

    def missing(self, role: str) -> list[str]:
        """The files that the split's list names, and that are not here."""
        return decode_utf8((self._folder / f"{role}.missing.txt").read_bytes()).split("\n")[:-1]

    def check(self, role: str, mode: str, threads: int) -> ImageFindings:
        if self.stream:  # its images are looked at as they are read
            return ImageFindings([], [], [])
        key = [self._folder.name, role]
        return check_images(self.index(role), self._derived, key, mode, threads)

    def prepared(
        self, role: str, converted: list[int], bits: int, side: int | None, threads: int
    ) -> SampleIndex:
        """The split's index, with those samples made visible, and then all shrunk to `side`."""
        index, key = self.index(role), [self._folder.name, role, converted, bits]
        rewrite = functools.partial(rewritten, derived=self._derived, threads=threads)
        if converted:
            convert = functools.partial(visible.convert, bits=bits)
            index = rewrite(index, np.array(converted), convert, kind="converted", key=key)
        if side:
            smaller = functools.partial(shrink, side=side)
            index = rewrite(index, np.arange(len(index)), smaller, kind="shrunk", key=[key, side])
        return index

    def _make(self, folder: Path) -> list[Path]:
        waiting = functools.partial(self._derived.advanced, "indexing")
        listings = {path: Listing(files, waiting) for path, files in self._streams.items()}
        try:
            return self._index_into(folder, listings)
        finally:
            for listing in listings.values():
                listing.close()
                vars(listing.files).pop("listing", None)  # it is large

    def _index_into(self, folder: Path, listings: dict[Path, Listing]) -> list[Path]:
        ignore, listing = self._keys.ignore, listings.get(self._derived.root)
        tree = Tree(self._derived, ignore=ignore, listing=listing)
        if shards := parquet.find_shards(tree):
            tree.require_whole("images in Parquet files have to be copied out")
            tree = Tree(self._derived, ignore=ignore, parquet=shards)
        others = [
            Tree(self._derived, path, ignore, listing=listings.get(path.resolve())).root
            for path in self._others
        ]
        reader = SplitReader(tree, self._keys, others)
        splits, facts = self._read_splits(reader)
        Audit(reader, splits).run()
        reader.lists.forget_images()
        for role, (location, samples) in splits.items():
            facts[role] = _facts(location, samples, write_index(samples, folder / role))
        findings = DatasetFindings(
            splits=facts,
            notes=reader.notes + [note for _, each in splits.values() for note in each.notes],
            label_files=len(np.unique([n for _, each in splits.values() for n in each.used])),
            left_out=list(tree.left_out.values()),
            ignore_matched=sorted(
                tree.ignore_matched.union(*(o.tree.ignore_matched for o in others))
            ),
        )
        (folder / "findings.json").write_text(json.dumps(encode(findings)))
        return tree.unpacked

    def _read_splits(self, reader: SplitReader) -> tuple[Splits, dict[str, SplitFacts]]:
        """The splits that could be read, and the problems of those that could not."""
        splits: Splits = {}
        problems: dict[str, SplitFacts] = {}

        def failed(role: str, at: SplitLocation, error: NodestageError) -> None:
            fault = _FAULTS.get(type(error), SplitFault.WRONG)
            problems[role] = SplitFacts(str(at), at.certain, at.borrowed, str(error), fault)

        if self._training:
            try:
                splits[TRAIN] = reader.training()
            except NoSamples as error:  # a job that only evaluates needs none
                failed(TRAIN, SplitLocation(), error)
        for role, location in reader.held_out(own_dataset=not self._training):
            try:
                splits[role] = location, reader.validation(role, location)
            except DerivedDiskFull:
                raise
            except NodestageError as error:
                failed(role, location, error)
                continue
            if TRAIN in splits:
                reader.keep_apart(splits[TRAIN][1], splits[role][1])
            # On a share, which split is the best depends on what the other nodes have.
            if location.certain and not self._source.partitioned:
                break
        return splits, problems


def _facts(location: SplitLocation, samples: Samples, digest: str) -> SplitFacts:
    return SplitFacts(
        where=str(location),
        certain=location.certain,
        borrowed=location.borrowed,
        layout=samples.layout,
        count=len(samples),
        labels=samples.label_counts(),
        numbered=samples.numbered,
        class_names=samples.class_names,
        listed=samples.listed,
        first_missing=decode_utf8(bytes(samples.missing[: samples.missing.find(b"\n")])) or None,
        absent_shards=location.absent,
        shard_gaps=shard_gaps(location),
        digest=digest,
        doubts=samples.doubts,
    )


def shard_gaps(location: SplitLocation) -> list[str]:
    """The absent ones of shards that are named like `train-00002-of-00004`."""
    tops = [top for top in location.folders if not top.is_unopened_tar]
    folders = [inner for top in tops for inner in top.walk(open_tars=False)]
    paths = [*location.paths, *(f.path + name for f in folders for name in f.records)]
    present: dict[tuple[str, int, str], set[int]] = {}
    paths += [inner.path for f in folders for inner in f.folders.values() if inner.is_tar]
    for match in filter(None, map(_ONE_OF.match, paths)):
        present.setdefault((match[1], len(match[2]), match[3]), set()).add(int(match[2]))
    return [
        f"{start}{n:0{digits}}-of-{total}"
        for (start, digits, total), here in present.items()
        for first in [int(int(total) in here)]
        for n in range(first, first + int(total))
        if n not in here
    ]
