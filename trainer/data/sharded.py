"""A streamed dataset of WebDataset or TFRecord shards, whose samples no listing shows.

A few shards are read to learn how many bytes a sample takes. That gives the steps in an epoch.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from nodestage.errors import NodestageError
from nodestage.protocol.codec import digest
from nodestage.protocol.data_summary import DatasetFindings, SplitFacts, SplitFault
from nodestage.streaming.connection import Connection
from nodestage.streaming.files import DatasetFiles
from nodestage.trainer.data.arriving import CannotStream, Listing, StreamFailed
from nodestage.trainer.data.derived import Derived
from nodestage.trainer.data.layouts import SplitReader
from nodestage.trainer.data.local import shard_gaps
from nodestage.trainer.data.nodes import Collective
from nodestage.trainer.data.samples import NONE, DataKeys, NoSamples, Unlabelled, whole_number
from nodestage.trainer.data.shard_tables import Compressed, ShardTable, table_of
from nodestage.trainer.data.splits import TRAIN, SplitLocation, sounds_held_out
from nodestage.trainer.data.tree import Folder, Tree, is_shard_name

_MOST_SAMPLED, _SHARDS_PER_SAMPLED = 4, 64
_ACTIVITY = "reading shards"


class Shard(NamedTuple):
    path: str
    number: int  # in the stream
    size_bytes: int


class ShardReader:
    """Reads the tables of one dataset's shards."""

    def __init__(self, files: DatasetFiles, keys: DataKeys) -> None:
        self.files, self._keys = files, keys
        self.derived = Derived(files.folder, folder=files.notes)
        self._notes = self.derived.folder
        if not files.stream:
            self._notes /= f"shards-{digest(files.path_in_dataset(''))}"
            self._notes.mkdir(parents=True, exist_ok=True)

    def table(self, shard: Shard, held_by: Connection) -> ShardTable:
        folder, note = self.files.folder_for(held_by), self._notes / str(shard.number)
        return table_of(self.derived, folder, shard.path, self._keys, note)


class _Located(NamedTuple):
    splits: dict[str, SplitLocation]  # by role
    notes: list[str]
    ignore_matched: list[str]


@dataclass
class _Tally:
    """What some of a split's shards hold."""

    labels: Counter[str] = field(default_factory=Counter)
    size_bytes: int = 0
    layout: str = ""
    problem: NodestageError | None = None


class ShardedDataset:
    """Every rank must make it, and then all have the same `findings`."""

    def __init__(
        self,
        reader: ShardReader,
        located: _Located,
        collective: Collective,
        knows_classes: Callable[[Counter[str]], bool],
    ) -> None:
        self.reader, self._collective, locations = reader, collective, located.splits
        self.ranks: list[int] = collective.gather(collective.local_world)  # of each node
        self.shards = {role: _shards_in(at, reader.files) for role, at in locations.items()}
        if len(self.shards.get(TRAIN, self.ranks)) < len(self.ranks):
            raise CannotStream(reader.files, "it has fewer shards than the job has nodes")
        tallies = self._tally({role: _sampled(role, its) for role, its in self.shards.items()})
        if train := tallies.get(TRAIN):
            if isinstance(train.problem, Compressed | Unlabelled):
                why = (
                    "are compressed" if isinstance(train.problem, Compressed) else "hold no labels"
                )
                raise CannotStream(reader.files, f"its shards {why}")
            if not train.problem and not knows_classes(train.labels):
                tallies |= self._tally_all(numbered=_are_numbers(train.labels))
        facts = {role: self._facts(role, at, tallies[role]) for role, at in locations.items()}
        self.findings = DatasetFindings(facts, located.notes, 0, [], located.ignore_matched)
        self.is_counted = {
            role: tallies[role].size_bytes == sum(s.size_bytes for s in its)
            for role, its in self.shards.items()
        }

    def digest(self, role: str) -> str:
        return digest([[shard.path, shard.size_bytes] for shard in self.shards[role]])

    def _tally_all(self, numbered: bool) -> dict[str, _Tally]:
        if self.reader.files.stream:
            remedy = "set `train.num_classes`" if numbered else "label the samples with numbers"
            self._collective.say(
                f"every shard is read once to find the classes. To start at once, {remedy}"
            )
        return self._tally({TRAIN: self.shards[TRAIN]})

    def _tally(self, wanted: dict[str, list[Shard]]) -> dict[str, _Tally]:
        """Have the nodes share out the reading of these shards."""
        collective = self._collective
        pairs = [(role, shard) for role, shards in wanted.items() for shard in shards]
        own = pairs[collective.node :: len(self.ranks)] if collective.local_rank == 0 else []
        tallies = {role: _Tally() for role in wanted}
        for node in collective.gather(collective.work(lambda: self._read(own))):
            for role, its in node.items():
                tally = tallies[role]
                tally.labels += its.labels
                tally.size_bytes += its.size_bytes
                tally.layout, tally.problem = (
                    tally.layout or its.layout,
                    tally.problem or its.problem,
                )
        return tallies

    def _read(self, pairs: list[tuple[str, Shard]]) -> dict[str, _Tally]:
        tallies = {role: _Tally() for role, _ in pairs}
        advanced = functools.partial(self._collective.advanced, _ACTIVITY)
        upcoming = [shard.number for _, shard in pairs[1:]]
        with contextlib.closing(self.reader.files.connect(advanced)) as connection:
            for role, shard in pairs:
                connection.hold([shard.number], upcoming)
                tally, upcoming = tallies[role], []
                try:
                    table = self.reader.table(shard, connection)
                    tally.labels.update(table.label_counts())
                    tally.size_bytes += shard.size_bytes
                    tally.layout = table.layout
                except NodestageError as error:
                    tally.problem = tally.problem or error
                connection.release([shard.number])
                advanced()
        return tallies

    def _facts(self, role: str, at: SplitLocation, tally: _Tally) -> SplitFacts:
        if tally.problem:
            fault = (
                SplitFault.UNLABELLED if isinstance(tally.problem, Unlabelled) else SplitFault.WRONG
            )
            return SplitFacts(str(at), at.certain, False, str(tally.problem), fault)
        shards = self.shards[role]
        return SplitFacts(
            where=str(at),
            certain=at.certain,
            borrowed=False,
            layout=tally.layout,
            count=tally.labels.total() * sum(s.size_bytes for s in shards) // tally.size_bytes,
            labels=dict(sorted(tally.labels.items())),
            numbered=True,
            absent_shards=at.absent,
            shard_gaps=shard_gaps(at),
            digest=self.digest(role),
            doubts=list(_held_out_names(at, shards))[:1] if role == TRAIN else [],
        )


def _are_numbers(labels: Counter[str]) -> bool:
    return all((number := whole_number(label)) is not None and number >= 0 for label in labels)


def open_sharded(
    files: DatasetFiles,
    keys: DataKeys,
    collective: Collective,
    num_classes: int | None,
    *,
    training: bool,
) -> ShardedDataset | None:
    """Open a streamed dataset if it consists of shards. Raises CannotStream if they will not do."""
    reader = ShardReader(files, keys)
    if not (located := collective.work(lambda: _locate(reader, keys, collective, training))):
        return None
    if not collective.can_gather:
        raise NodestageError(
            "The dataset's shards are streamed, so the ranks must share them out. Call "
            "torch.distributed.init_process_group before creating the ImageLoader."
        )
    return ShardedDataset(
        reader, located, collective, lambda labels: bool(num_classes) and _are_numbers(labels)
    )


def _locate(
    reader: ShardReader, keys: DataKeys, collective: Collective, training: bool
) -> _Located | None:
    """Find the splits by their names alone. There are none unless all consist of shards."""
    if keys.train_labels or keys.val_labels or keys.val_rows not in (None, NONE):
        return None
    if not (keys.train_path or keys.val_path or any(map(is_shard_name, reader.files.names()))):
        return None
    waiting = functools.partial(collective.advanced, _ACTIVITY)
    with contextlib.closing(Listing(reader.files, waiting)) as listing:
        tree = Tree(reader.derived, ignore=keys.ignore, listing=listing, guesses_tars=True)
        try:
            splits = SplitReader(tree, keys)
            found = {TRAIN: splits.training_location()} if training else {}
            for role, location in splits.held_out(own_dataset=not training):
                if not location.borrowed:
                    found[role] = splits.validation_location(location)
                    if location.certain:
                        break
        except (CannotStream, NoSamples):
            return None
        except StreamFailed as failure:
            raise failure.error from None
        is_shards = all(_is_shards(location, reader.files) for location in found.values())
        matched = sorted(tree.ignore_matched)
        return _Located(found, splits.notes, matched) if found and is_shards else None


def _folders_in(location: SplitLocation) -> list[Folder]:
    tops = [top for top in location.folders if not top.is_tar]
    return [folder for top in tops for folder in top.walk(open_tars=False)]


def _shards_in(location: SplitLocation, files: DatasetFiles) -> list[Shard]:
    folders = _folders_in(location)
    inner = [each for folder in folders for each in folder.folders.values()]
    paths = {each.path[:-1] for each in (*location.folders, *inner) if each.is_tar}
    paths |= {folder.path + name for folder in folders for name in folder.records}
    paths |= {folder.path + name for folder, name in location.shards}
    shards = (Shard(path, *files.listing[path]) for path in sorted(paths))
    return [shard for shard in shards if shard.size_bytes]


def _is_shards(location: SplitLocation, files: DatasetFiles) -> bool:
    images = len(location.images) + sum(len(folder.images) for folder in _folders_in(location))
    shards = _shards_in(location, files)
    is_parquet = any(shard.path.lower().endswith(".parquet") for shard in shards)
    return len(shards) > images and not location.lists and not is_parquet


def _sampled(role: str, shards: list[Shard]) -> list[Shard]:
    count = min(_MOST_SAMPLED, len(shards) // _SHARDS_PER_SAMPLED + 1) if role == TRAIN else 1
    return [shards[len(shards) * number // count] for number in range(count)]


def _held_out_names(location: SplitLocation, shards: list[Shard]) -> Iterator[str]:
    tops = [folder.path for folder in location.folders if not folder.is_tar]
    for shard in shards:
        top = next((top for top in tops if shard.path.startswith(top)), shard.path)
        if any(map(sounds_held_out, filter(None, shard.path[len(top) :].split("/")))):
            yield (
                f"{shard.path} is named like a held-out split, and would be trained on. Name each "
                "split's own shards in `train.train_path` and `train.val_path`, or list it in "
                "`train.ignore`."
            )
