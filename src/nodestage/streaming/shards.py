"""`nodestage.shards`: a rank's files of a dataset, one after another."""

from __future__ import annotations

import contextlib
import hashlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nodestage.errors import NodestageError
from nodestage.protocol.codec import require_version
from nodestage.streaming.dealing import files_for
from nodestage.streaming.files import DatasetFiles
from nodestage.streaming.ranks import Place, own_node, own_rank, own_worker, within_node
from nodestage.system.patterns import matcher

FORMAT = 1
_ANNOUNCED = 512  # files ahead; the agent brings in as many of them as its window allows
_OF_NEXT_EPOCH = 2


def shards(
    dataset: str | os.PathLike[str],
    epoch: int = 0,
    *,
    pattern: str | Sequence[str] | None = None,
    seed: int = 0,
    shuffle: bool = True,
    rank: int | None = None,
    world_size: int | None = None,
) -> Shards:
    """Return this rank's files for an epoch. Over all ranks and workers, each file comes once.

    Args:
        dataset: The name of one of the job's datasets, or a folder.
        epoch: With `seed`, it decides which rank gets which files, and in what order.
        pattern: Only the files that match, as for the job file's `include`.
        shuffle: If false, the files come in the order of their names in every epoch.
        rank, world_size: For ranks that read the same data, as under tensor parallelism.
    """
    if (rank is None) != (world_size is None):
        raise ValueError("give both rank and world_size, or neither")
    place = own_rank() if rank is None or world_size is None else Place(rank, world_size)
    if not 0 <= place.number < place.among:
        raise ValueError(f"rank must be from 0 to {place.among - 1}, not {place.number}")
    patterns = [pattern] if isinstance(pattern, str) else list(pattern or ["*"])
    return Shards(DatasetFiles.of(dataset), patterns, place, seed if shuffle else None, epoch)


class Shards:
    """Yields paths on the local disk. A file may be evicted once the next is asked for."""

    def __init__(
        self, files: DatasetFiles, patterns: list[str], rank: Place, seed: int | None, epoch: int
    ) -> None:
        self._rank, self._seed, self._epoch = rank, seed, epoch
        self._readers = rank  # among those that see the same files
        paths = list(filter(matcher(patterns).match, files.listing))
        if not paths:
            raise NodestageError(
                f"No file in {files.folder} matches {', '.join(patterns)}. Correct the pattern."
            )
        if files.placement and (everywhere := files.placement.everywhere) is not None:
            if not (local := within_node(rank)):
                raise NodestageError(
                    "The dataset is partitioned, so each node's ranks must read their own node's "
                    "share. Leave out `rank` and `world_size`, or use `placement: stream`."
                )
            self._readers, on_all = local, matcher(everywhere).match
            if own_node():  # the first node alone reads the files that all nodes have
                paths = [path for path in paths if not on_all(files.path_in_dataset(path))]
        self._paths = paths
        self._numbers = [files.listing[path][0] for path in paths]
        self._sizes = [files.listing[path][1] for path in paths]
        listed = "".join(f"{path}\0{n}\0" for path, n in zip(paths, self._sizes, strict=True))
        self._digest = hashlib.sha256(os.fsencode(listed)).hexdigest()[:16]
        del files.listing  # it is large, and this object may be sent to workers
        self._files = files
        self._own = self._order(epoch)
        self._skipped: set[int] = set()  # as the loaded states say
        self._loaded: list[Mapping[str, Any]] | None = None  # those that are of these files
        self._done: list[int] = []

    def _order(self, epoch: int) -> list[int]:
        reader, count = self._readers
        return files_for(reader, self._sizes, [1] * count, self._seed, epoch)

    def _for_worker(self, files: list[int]) -> list[int]:
        worker, count = own_worker()
        return files[worker :: count or 1]

    def _left(self) -> list[int]:
        return [file for file in self._for_worker(self._own) if file not in self._skipped]

    def __len__(self) -> int:
        """How many files a pass yields here. Ranks get about equal bytes, but not equal counts."""
        return len(self._left())

    def __iter__(self) -> Iterator[Path]:
        if self._loaded is not None and (why := self._why_not_exact(self._loaded)):
            warnings.warn(f"The resume is not exact: {why}.", stacklevel=2)
        left, self._done = self._left(), []
        with contextlib.closing(self._files.connect()) as connection:
            later = self._for_worker(self._order(self._epoch + 1)) if connection.is_needed else []
            numbers = [self._numbers[file] for file in left + later[:_OF_NEXT_EPOCH]]
            announced = 1
            for at, file in enumerate(left):
                end = min(at + _ANNOUNCED, len(left)) if at < len(left) - 1 else len(numbers)
                connection.hold([numbers[at]], numbers[announced:end])
                announced = end
                yield self._files.folder_for(connection) / self._paths[file]
                connection.release([numbers[at]])
                self._done.append(file)

    def state_dict(self) -> dict[str, Any]:
        """Return, in plain values, which files are finished. The one in hand is not."""
        return {
            "version": FORMAT,
            "epoch": self._epoch,
            "seed": self._seed,
            "files": self._digest,
            "reader": [*self._rank, *own_worker()],
            "done": sorted({*self._done, *self._skipped}),
        }

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """From now on leave out what is finished, by this reader's state or by everyone's.

        A pass warns of whatever is not exact, as only then is it known which worker makes it.
        """
        states = [state] if isinstance(state, Mapping) else list(state)
        for each in states:
            require_version(each.get("version"), FORMAT, "The state of `shards`")
            if each["epoch"] != self._epoch:
                raise ValueError(
                    f"the state is of epoch {each['epoch']}, and these shards of {self._epoch}"
                )
        self._loaded = [each for each in states if each["files"] == self._digest]
        self._skipped = {file for each in self._loaded for file in each["done"]}

    def _why_not_exact(self, states: list[Mapping[str, Any]]) -> str | None:
        if not states:
            return "the files are not the same, so the epoch starts from its top"
        readers = {tuple(each["reader"]) for each in states if each["seed"] == self._seed}
        if (*self._rank, *own_worker()) in readers:
            return None
        _, ranks, _, workers = states[0]["reader"]
        if own_worker().among and not workers and not self._skipped:
            return (
                "the state was saved outside the DataLoader's workers, which alone know what is "
                "finished, so the epoch starts from its top. Save the state of each worker"
            )
        if len({tuple(each["reader"]) for each in states}) == ranks * (workers or 1):
            return (
                "the ranks, workers or seed differ, so the files that are left come in a new order"
            )
        return (
            "the state is another rank's or worker's, so some files of this epoch come again. "
            "Save the state of each, and load them all as a list"
        )
