"""Reads Parquet through pyarrow: shards with a column of encoded images, or a table of labels.

Parquet compresses its pages, so the images are copied out once, into the cache.
"""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Generator, Iterator
from typing import Any

from nodestage.errors import NodestageError
from nodestage.trainer.data import limits
from nodestage.trainer.data.json_tables import Record, Records
from nodestage.trainer.data.samples import NONE, DataKeys, Samples, Unlabelled
from nodestage.trainer.data.splits import SPLIT_FLAGS, SPLIT_TITLES, File, plain
from nodestage.trainer.data.tree import FileList, Tree, impostor

_IMAGE_COLUMNS = ("image", "img", "jpg", "png")
_LABEL_COLUMNS = ("label", "labels", "class", "cls", "target", "category")
_ROWS_AT_ONCE = 64


def find_shards(tree: Tree) -> set[str]:
    """The paths of the Parquet files with images, if they are what the dataset consists of."""
    folders = list(tree.root.walk(open_tars=False))
    files = [(f, n) for f in folders for n in f.other_names() if n.lower().endswith(".parquet")]
    if not files or any(f.records or any(i.is_tar for i in f.folders.values()) for f in folders):
        return set()
    loose, rows = sum(len(folder.images) for folder in folders), {}
    if not loose:
        tree.require_whole("images in Parquet files have to be copied out")
    for folder, name in files:
        try:
            with _opened((folder, name)) as shard:
                if _image_columns(shard):
                    rows[folder.path + name] = shard.metadata.num_rows
        except NodestageError:
            if not loose:  # or else it is reported with the other files that were not used
                raise
    return set(rows) if sum(rows.values()) > loose else set()


def has_images(file: File) -> bool:
    with _opened(file) as shard:
        return bool(_image_columns(shard))


def read_shards(tree: Tree, shards: list[File], keys: DataKeys) -> Samples:
    samples = Samples(tree, "Parquet")
    splits: dict[str, set[str]] = {}  # the values of the columns that may give each row's split
    for folder, name in shards:
        path, part = folder.path + name, folder.slice_of(name)
        lengths: list[int] = []
        labels: list[str] = []
        with _opened((folder, name)) as shard:
            image = _choose(path, "image", keys.image_key, _image_columns(shard), _IMAGE_COLUMNS)
            others = [c for c in shard.schema_arrow.names if c not in _image_columns(shard)]
            label = _choose(path, "label", keys.label_key, others, _LABEL_COLUMNS)
            names = _class_names(shard, label)
            if len(samples) and names != samples.class_names:
                raise NodestageError(
                    f"{path} names other classes than the shards before it. Choose one set of "
                    "shards with `train.train_path` and `train.val_path`."
                )
            for column in others:
                if column != label and plain(column) in (*SPLIT_TITLES, *SPLIT_FLAGS):
                    values = shard.read([column])[column].to_pylist()
                    splits.setdefault(column, set()).update(map(str, values))
            samples.class_names = names
            tree.credit(part, part.length)
            tree.require_credit(path, _declared_bytes(shard))
            pack = tree.unpack(
                f"{path}:{image}", _images(shard, path, image, label, lengths, labels)
            )
        offsets = itertools.accumulate(lengths[:-1], initial=0)
        numbers = [str(n) for n in range(1, len(lengths) + 1)]
        rows = FileList(tree, f"{path}, row ", numbers, pack.file, offsets, lengths)
        for number, text in enumerate(labels, rows.first):
            samples.add([number], text)
        samples.mark_used(folder, name)
    samples.doubts += [
        f"Shards such as {path} have rows of several splits, by their column `{column}`. Write "
        "files named for each split, or use all rows alike with `train.val_rows: none`."
        for column, values in splits.items()
        if len(values) > 1 and keys.val_rows != NONE
    ]
    return samples


def table_records(file: File) -> Records:
    def records() -> Iterator[Record]:
        with _opened(file) as table:
            file[0].tree.credit(part := file[0].slice_of(file[1]), part.length)
            file[0].tree.require_credit(file[0].path + file[1], _declared_bytes(table))
            batches = table.iter_batches(4096)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)

    return records


@contextlib.contextmanager
def _opened(file: File) -> Generator[Any]:
    folder, name = file
    path, part = folder.path + name, folder.slice_of(name)
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise NodestageError(
            f"{path} is Parquet, which needs pyarrow. Install it in the nodes' Python."
        ) from None
    try:
        with pyarrow.OSFile(folder.tree.on_disk(part.file)) as whole:
            source = whole
            if folder.files.container:
                source = pyarrow.BufferReader(folder.read(name))
            opened = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            if opened.metadata.num_rows > limits.ROWS:
                raise NodestageError(
                    f"{path} has more than {limits.ROWS:,} rows, which is the limit. Divide it."
                )
            yield opened
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        if getattr(error, "errno", None):
            raise
        what = impostor(folder.read(name, 64)) or f"damaged ({error}). Download it again"
        raise NodestageError(f"{path} cannot be read as Parquet: it is {what}.") from None


def _image_columns(shard: Any) -> list[str]:
    """The columns of bytes, and those of Hugging Face's {bytes, path}."""
    return [
        column.name
        for column in shard.schema_arrow
        if str(column.type).startswith(("binary", "large_binary"))
        or (str(column.type).startswith("struct") and column.type.get_field_index("bytes") >= 0)
    ]


def _choose(
    path: str, what: str, key: str | None, columns: list[str], usual: tuple[str, ...]
) -> str:
    found = [column for name in usual for column in columns if column.lower() == name]
    found = (
        [key] * (key in columns)
        if key
        else found or columns * (what == "image" and len(columns) == 1)
    )
    if not found:
        raise (Unlabelled if what == "label" else NodestageError)(
            f"{path} has no column {key or usual[0]}. Set `train.{what}_key` to the column with "
            f"the {what}s: one of {', '.join(columns) or 'none'}."
        )
    return found[0]


def _class_names(shard: Any, column: str) -> list[str]:
    """The names of a Hugging Face `ClassLabel`'s numbers."""
    try:
        features = json.loads(shard.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        return [str(name) for name in features[column]["names"]]
    except (LookupError, TypeError, ValueError):
        return []


def _declared_bytes(shard: Any) -> int:
    return sum(shard.metadata.row_group(n).total_byte_size for n in range(shard.num_row_groups))


def _images(
    shard: Any, path: str, image: str, label: str, lengths: list[int], labels: list[str]
) -> Iterator[bytes]:
    """The images' bytes, a batch at a time. Appends each one's length and label to the lists."""
    absent = (None, -1) if _class_names(shard, label) else (None,)  # as a `ClassLabel` has it
    for batch in shard.iter_batches(_ROWS_AT_ONCE, columns=[image, label], use_threads=False):
        chunk = bytearray()
        for row in batch.to_pylist():
            where, value = f"{path}, row {len(lengths) + 1},", row[label]
            content = row[image].get("bytes") if isinstance(row[image], dict) else row[image]
            value = value[0] if isinstance(value, list) and len(value) == 1 else value
            if value in absent:
                raise Unlabelled(f"{where} has no {label}. Complete the row or remove it.")
            if not isinstance(value, str | int | float):
                raise NodestageError(
                    f"{where} does not have one label. Set `train.label_key` to a column with one."
                )
            chunk += content or b""
            lengths.append(len(content or b""))
            labels.append(str(value).strip())
        yield bytes(chunk)
