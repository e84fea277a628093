"""This node's copy of a dataset, or its share of one: indexed and checked once, then opened."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from nodestage.errors import NodestageError
from nodestage.protocol.codec import Json
from nodestage.trainer.data.check import bad_images
from nodestage.trainer.data.derived import Derived, DerivedDiskFull, OnProgress
from nodestage.trainer.data.index import SampleIndex, write_index
from nodestage.trainer.data.layouts import SplitReader
from nodestage.trainer.data.samples import DataKeys, NoSamples, Samples, Unlabelled
from nodestage.trainer.data.shrink import shrunk
from nodestage.trainer.data.splits import TRAIN, SplitLocation
from nodestage.trainer.data.tree import Tree

# Raise it whenever a dataset would be indexed otherwise, so that cached indexes are built again.
FORMAT = 1


@dataclasses.dataclass(frozen=True)
class DatasetFolder:
    path: Path
    partitioned: bool = False


class LocalDataset:
    """`facts` describes each split by role, or has its `problem`. Nodes decide on them together."""

    def __init__(
        self,
        source: DatasetFolder,
        choices: DataKeys,
        others: Sequence[Path],
        pulse: OnProgress,
        *,
        training: bool,
    ) -> None:
        if not source.path.is_dir():
            raise NodestageError(f"{source.path} is not a folder. Give the dataset's own folder.")
        self._source, self._choices, self._others = source, choices, others
        self._training = training
        self._derived = Derived(source.path, pulse)
        key = [FORMAT, dataclasses.asdict(choices), training, source.partitioned]
        key.append([str(path) for path in others])
        self._folder = self._derived.product("index", key, "indexing", self._make)
        record = json.loads((self._folder / "splits.json").read_text())
        self.facts: dict[str, Json] = record["splits"]
        self.notes: list[str] = record["notes"]

    def index(self, role: str) -> SampleIndex:
        return SampleIndex(self._derived.root, self._folder / role)

    def missing(self, role: str) -> list[str]:
        """The files that the split's list names, and that are not here."""
        names: list[str] = json.loads((self._folder / f"{role}.missing.json").read_text())
        return names

    def check(self, role: str, decode_all: bool, threads: int) -> dict[int, str]:
        key = [self._folder.name, role]
        return bad_images(self.index(role), self._derived, key, decode_all, threads)

    def shrunk(self, role: str, side: int, threads: int) -> SampleIndex:
        return shrunk(self.index(role), self._derived, [self._folder.name, role], side, threads)

    def _make(self, folder: Path) -> list[Path]:
        tree = Tree(self._derived)
        others = [Tree(self._derived, path).root for path in self._others]
        layout = SplitReader(tree.root, self._choices, others)
        splits: dict[str, Json] = {}

        def keep(role: str, place: SplitLocation, found: Samples | NodestageError) -> None:
            if isinstance(found, Samples):
                splits[role] = write_index(found, folder / role)
            else:
                kinds = {NoSamples: "empty", Unlabelled: "unlabelled"}
                splits[role] = {"problem": str(found), "kind": kinds.get(type(found), "wrong")}
            splits[role] |= {"where": str(place), "certain": place.certain}
            splits[role] |= {"borrowed": place.borrowed}

        training = None
        if self._training:
            try:
                training = layout.training()
            except NoSamples as error:  # a job that only evaluates needs none
                keep(TRAIN, SplitLocation(), error)
        for role, place in layout.held_out(own_dataset=not self._training):
            try:
                keep(role, place, samples := layout.validation(role, place))
                if training:
                    layout.keep_apart(training[1], samples)
            except DerivedDiskFull:
                raise
            except NodestageError as error:
                keep(role, place, error)
            # On a share, which split is the best depends on what the other nodes have.
            if place.certain and "count" in splits[role] and not self._source.partitioned:
                break
        if training:
            keep(TRAIN, *training)
        (folder / "splits.json").write_text(json.dumps({"splits": splits, "notes": layout.notes}))
        return tree.unpacked
