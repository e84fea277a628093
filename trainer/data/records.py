"""Reads TFRecords: the framing, and enough of `tf.train.Example` to find two features."""

from __future__ import annotations

import functools
import mmap
import struct
from array import array
from collections.abc import Iterator
from typing import Any

from nodestage.errors import NodestageError
from nodestage.system.text import decode_utf8
from nodestage.trainer.data.samples import DataKeys, Samples, Unlabelled
from nodestage.trainer.data.splits import File
from nodestage.trainer.data.tree import FileList, FileSlice, Tree, impostor

_IMAGE_KEYS = ("image/encoded", "image", "image_raw", "img", "encoded", "jpeg")
_LABEL_KEYS = ("image/class/label", "label", "class", "target", "image/label")
_HEAD, _TAIL = 12, 4  # a record's length with its checksum; its data's checksum
_BYTES, _FLOATS = 1, 2


@functools.cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [(value >> 1) ^ (0x82F63B78 * (value & 1)) for value in table]
    return table


def masked_crc(data: bytes) -> bytes:
    """CRC-32C as records carry it. Slow, so only for a few bytes at a time."""
    crc, table = 0xFFFFFFFF, _crc_table()
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _is_head(head: bytes) -> bool:
    return len(head) == _HEAD and masked_crc(head[:8]) == head[8:]


def read_shards(tree: Tree, shards: list[File], keys: DataKeys) -> Samples:
    tree.require_whole("its TFRecords have to be looked into")
    samples = Samples(tree, "TFRecords")
    for folder, name in shards:
        path, part = folder.path + name, folder.slice_of(name)
        samples.mark_used(folder, name)
        if not _is_head(tree.read(part, _HEAD)):
            part = tree.decompressed(path, part, bare_zlib=True)
        if not part.length:
            continue  # a writer with more shards than records leaves such files
        if not _is_head(tree.read(part, _HEAD)):
            what = impostor(tree.read(part, 64)) or "something else. List it in `train.ignore`"
            raise NodestageError(f"{path} is not a TFRecord file: it is {what}.")
        offsets, lengths = array("Q"), array("Q")
        with (
            open(f"{tree.path}/{part.file}", "rb") as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
        ):
            for start, end, label in _examples(data, part, path, keys):
                samples.add([tree.file_count + len(offsets)], label)
                offsets.append(start)
                lengths.append(end - start)
                tree.advanced()
        numbers = [str(n) for n in range(1, len(offsets) + 1)]
        FileList(tree, f"{path}, record ", numbers, part.file, offsets, lengths)
    return samples


def _examples(
    data: Any, part: FileSlice, path: str, keys: DataKeys
) -> Iterator[tuple[int, int, str]]:
    at, end, number = part.offset, part.offset + part.length, 1
    while at < end:
        head, start = data[at : at + _HEAD], at + _HEAD
        stop = start + int.from_bytes(head[:8], "little")
        if not _is_head(head) or stop + _TAIL > end:
            raise NodestageError(
                f"{path} is damaged or cut short at record {number}. Download it again."
            )
        try:
            yield _example(data, _features(data, start, stop), keys)
        except NodestageError as error:
            raise type(error)(f"{path}, record {number}, {error}") from None
        except (ValueError, IndexError, struct.error):
            raise NodestageError(
                f"{path}, record {number}, is not a tf.train.Example. Write the shard again."
            ) from None
        at, number = stop + _TAIL, number + 1


def _example(
    data: Any, features: dict[str, tuple[int, int]], keys: DataKeys
) -> tuple[int, int, str]:
    def first_value(key: str, usual: tuple[str, ...]) -> tuple[int, int, int]:
        given = getattr(keys, key)
        for name in [given] if given else usual:
            for kind, start, end in _fields(data, *features.get(name, (0, 0))):
                for _, value_start, value_end in _fields(data, start, end):
                    return kind, value_start, value_end
        raise (Unlabelled if key == "label_key" else NodestageError)(
            f"has no value for {given or usual[0]}. Set `train.{key}` to one of its features: "
            f"{', '.join(sorted(features))}."
        )

    kind, start, end = first_value("image_key", _IMAGE_KEYS)
    if kind != _BYTES:
        raise NodestageError("holds numbers for its image. It must hold a JPEG or PNG as bytes.")
    kind, label_start, label_end = first_value("label_key", _LABEL_KEYS)
    if kind == _BYTES:
        return start, end, decode_utf8(data[label_start:label_end]).strip()
    if kind == _FLOATS:
        (value,), after = struct.unpack_from("<f", data, label_start), label_start + 4
    else:
        value, after = _varint(data, label_start)
        value -= (value >> 63) << 64
    if after != label_end:
        raise NodestageError("has several labels. Set `train.label_key` to a feature with one.")
    return start, end, str(value)


def _features(data: Any, start: int, end: int) -> dict[str, tuple[int, int]]:
    found = {}
    for _, map_start, map_end in _fields(data, start, end):
        for _, entry_start, entry_end in _fields(data, map_start, map_end):
            parts = {number: (a, b) for number, a, b in _fields(data, entry_start, entry_end)}
            key_start, key_end = parts.get(1, (0, 0))
            found[decode_utf8(data[key_start:key_end])] = parts.get(2, (0, 0))
    return found


def _fields(data: Any, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """A protocol buffer's fields: each one's number, and where its value starts and ends."""
    while at < end:
        tag, start = _varint(data, at)
        if tag & 7 == 2:
            length, start = _varint(data, start)
            at = start + length
        elif tag & 7 == 0:
            at = _varint(data, start)[1]
        else:
            at = start + {1: 8, 5: 4}.get(tag & 7, end)
        if at > end:
            raise ValueError
        yield tag >> 3, start, at


def _varint(data: Any, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise ValueError
