"""Reads ILSVRC2012's validation labels, which only its devkit has, in an order of its own."""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from nodestage.errors import NodestageError
from nodestage.trainer.data.samples import Samples
from nodestage.trainer.data.tables import read_text
from nodestage.trainer.data.tree import Folder

GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
IMAGE = re.compile(r"ILSVRC2012_val_(\d{8})\.\w+")
_META = "meta.mat"
# MATLAB's level 5 files: the types of elements, and the classes of arrays.
_NUMBERS = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8"}
_NUMBERS |= {13: "u8", 16: "u1", 17: "u2", 18: "u4"}
_COMPRESSED = 15
_STRUCT, _CHAR, _DOUBLE = 2, 4, 6
_LARGEST_BYTES = 64 << 20


def find_devkit(folder: Folder, depth: int = 4, within: bool = False) -> Folder | None:
    """The folder that holds the ground truth. No tar is opened but the devkit's own."""
    if GROUND_TRUTH in folder.files:
        return folder
    for inner in folder.folders.values() if depth else ():
        named = within or "devkit" in inner.name.lower()
        worth_a_look = named or (not inner.is_tar and len(folder.folders) < 10)
        if worth_a_look and (found := find_devkit(inner, depth - 1, named)):
            return found
    return None


def read_devkit(devkit: Folder, folders: list[Folder]) -> Samples:
    if _META not in devkit.files:
        raise NodestageError(
            f"{devkit.path}{GROUND_TRUTH} numbers the classes in an order that only {_META} "
            "explains, and that is not beside it. Stage the whole devkit."
        )
    try:
        synsets = read_matlab(devkit.read(_META, _LARGEST_BYTES))["synsets"]
        wnids = {int(synset["ILSVRC2012_ID"][0]): synset["WNID"] for synset in synsets}
        truth = [wnids[int(word)] for word in read_text((devkit, GROUND_TRUTH)).split()]
    except (ValueError, LookupError, TypeError, struct.error, zlib.error) as error:
        raise NodestageError(
            f"The devkit in {devkit} cannot be read ({error!r}). Download it again."
        ) from None
    samples = Samples(folders[0].tree, "the ILSVRC2012 devkit")
    for name in (GROUND_TRUTH, _META):
        samples.mark_used(devkit, name)
    for folder in folders:
        for number, name in zip(folder.images, folder.image_names(), strict=True):
            match = IMAGE.fullmatch(name)
            if not match or not 1 <= int(match[1]) <= len(truth):
                raise NodestageError(
                    f"The devkit has no label for {folder.path}{name}. List it in `train.ignore`."
                )
            samples.add([number], truth[int(match[1]) - 1])
    return samples


def read_matlab(content: bytes) -> dict[str, Any]:
    """A `.mat` file's text, numbers and arrays of structures. Nodes need not have SciPy."""
    if content[124:128] != b"\0\1IM":
        raise ValueError("not a little-endian MATLAB 5 file")
    variables = {}
    for kind, data in _elements(content[128:]):
        if kind == _COMPRESSED:
            ((_, data),) = _elements(zlib.decompressobj().decompress(data, _LARGEST_BYTES))
        name, value = _array(data)
        variables[name] = value
    return variables


def _elements(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        kind, size = struct.unpack_from("<II", data, at)
        if kind >> 16:  # a few bytes that share the tag's eight
            yield kind & 0xFFFF, data[at + 4 : at + 4 + (kind >> 16)]
            at += 8
        else:
            yield kind, data[at + 8 : at + 8 + size]
            at += 8 + size + (0 if kind == _COMPRESSED else -size % 8)


def _array(data: bytes) -> tuple[str, Any]:
    if not data:
        return "", None
    (_, flags), _, (_, name), *parts = _elements(data)
    value: Any = None
    if flags[0] == _STRUCT:
        (_, width), (_, names), *cells = parts
        step = int.from_bytes(width, "little")
        keys = [names[at : at + step].partition(b"\0")[0] for at in range(0, len(names), step)]
        values = [_array(cell)[1] for _, cell in cells]
        rows = (values[at : at + len(keys)] for at in range(0, len(values), len(keys) or 1))
        value = [dict(zip(map(bytes.decode, keys), row, strict=True)) for row in rows]
    elif parts and (flags[0] == _CHAR or flags[0] >= _DOUBLE):
        value = np.frombuffer(parts[0][1], f"<{_NUMBERS[parts[0][0]]}").tolist()
        value = "".join(map(chr, value)) if flags[0] == _CHAR else value
    return name.decode(), value
