"""Opening a dataset under `placement: stream`: as shards, by its listing, or once it is whole."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from nodestage.errors import NodestageError
from nodestage.streaming.files import DatasetFiles
from nodestage.trainer.data.agreement import DataRequest
from nodestage.trainer.data.arriving import CannotStream, StreamFailed
from nodestage.trainer.data.local import DatasetFolder, LocalDataset
from nodestage.trainer.data.nodes import Collective
from nodestage.trainer.data.samples import DataKeys
from nodestage.trainer.data.sharded import ShardedDataset, open_sharded


def open_dataset(
    request: DataRequest,
    source: DatasetFolder,
    keys: DataKeys,
    others: Sequence[Path],
    collective: Collective,
    *,
    training: bool,
) -> LocalDataset | ShardedDataset:
    """Open a dataset of any placement. Every rank must call it."""
    files, whole = DatasetFiles(source.path), dict[Path, Path]()

    def wait_for(error: CannotStream) -> None:
        if error.files.stream:
            whole[error.files.folder] = _once_whole(error, collective)

    def index() -> LocalDataset | CannotStream:
        own, *rest = (whole.get(path.resolve(), path) for path in (source.path, *others))
        try:
            folder = dataclasses.replace(source, path=own)
            return LocalDataset(
                folder, keys, rest, collective.advanced, training=training, whole=[*whole.values()]
            )
        except CannotStream as error:
            return error
        except StreamFailed as failure:
            raise failure.error from None

    if files.is_streamed:
        try:
            if key := _key_that_needs_all(request, training):
                raise CannotStream(files, f"`train.{key}` needs every image before the first step")
            if sharded := open_sharded(
                files, keys, collective, request.num_classes, training=training
            ):
                return sharded
        except CannotStream as error:
            wait_for(error)
    while isinstance(opened := collective.work(index), CannotStream):
        wait_for(opened)
    return opened


def _key_that_needs_all(request: DataRequest, training: bool) -> str | None:
    keys = {
        "shrink": request.shrink and training and not request.evaluate_only,
        "bad_images: skip": request.bad_images == "skip",
        "check_images: decode": request.check_images == "decode",
    }
    return next((key for key, is_set in keys.items() if is_set), None)


def _once_whole(why: CannotStream, collective: Collective) -> Path:
    files = why.files
    if files.placement and files.placement.window_bytes is not None:
        raise NodestageError(
            f"The dataset cannot be streamed, as {why}, and it does not fit on every node. Change "
            "that, or use `placement: partition`."
        )
    collective.say(f"the dataset cannot be streamed, as {why}. It is staged first")
    waiting = functools.partial(collective.advanced, "waiting for the data")
    with contextlib.closing(files.connect(waiting)) as connection:
        collective.work(connection.wait_until_published)
        return files.folder_for(connection)
