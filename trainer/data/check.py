"""Finds the images that DALI cannot decode, or would not show as they look, before training.

The quick check reads both ends of each file. One that looks wrong is bad only if decoding fails.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nodestage.protocol.codec import decode, encode
from nodestage.trainer.data import visible
from nodestage.trainer.data.derived import Derived
from nodestage.trainer.data.index import Ints, SampleIndex
from nodestage.trainer.data.tree import impostor

_ACTIVITY = "checking images"
_TAIL_BYTES = 16
_AT_ONCE = 1024
_DECODED_AT_ONCE = 32
_READERS = 8
_SPOT_CHECKED = 64
_ENDINGS = {b"\xff\xd8\xff": b"\xff\xd9", b"\x89PNG\r\n\x1a\n": b"IEND\xaeB`\x82"}


@dataclass
class ImageFindings:
    bad: list[tuple[int, str]]  # samples, with what is wrong
    transparent: list[int]  # samples that need a background to be seen
    deep: list[tuple[int, int]]  # samples of more than 8 bits, with the bits that they use


def check_images(
    index: SampleIndex, derived: Derived, key: object, mode: str, threads: int
) -> ImageFindings:
    """`mode` is `train.check_images`. With none, all are read only if a few need converting."""
    found = ImageFindings([], [], [])

    def make(folder: Path) -> None:
        every = range(len(index))
        few = np.arange(0, len(index), len(index) // _SPOT_CHECKED + 1)
        if mode != "none" or _look_at_ends(index, few)[1]:
            suspects, unusual = _look_at_all(index, derived)
            tried = {"quick": suspects, "decode": every, "none": []}[mode]
            bad = _undecodable(index, tried, derived, threads) if tried else []
            found.bad = [(sample, diagnose(index.read(sample))) for sample in bad]
            _examine(index, sorted({*unusual} - {*bad}), found, derived, threads)
        (folder / "found.json").write_text(json.dumps(encode(found)))

    folder = derived.product("checked", [key, mode], _ACTIVITY, make)
    return decode(ImageFindings, json.loads((folder / "found.json").read_text()))


def diagnose(image: bytes) -> str:
    """What is wrong with an image that could not be decoded."""
    if what := impostor(image[:64]):
        return what.partition(".")[0]
    if re.match(rb"GIF8|....ftyp", image, re.DOTALL):
        return "a GIF, HEIC or AVIF, which DALI does not decode"
    for start, ending in _ENDINGS.items():
        if image.startswith(start):
            return "damaged" if image.endswith(ending) else "cut short"
    return "not an image that can be decoded"


def _looks_whole(head: bytes, tail: bytes, length: int) -> bool:
    if head.startswith(b"BM"):
        return int.from_bytes(head[2:6], "little") == length
    if head.startswith(b"RIFF") and head[8:16] in (b"WEBPVP8 ", b"WEBPVP8L"):
        return int.from_bytes(head[4:8], "little") + 8 == length
    return any(head.startswith(start) and tail.endswith(end) for start, end in _ENDINGS.items())


def _look_at_ends(index: SampleIndex, samples: Ints) -> tuple[list[int], list[int]]:
    """The samples that look damaged, and those that may be transparent or deep."""
    suspects, unusual = [], []
    for sample, file, at, length in zip(samples.tolist(), *index.locate(samples), strict=True):
        size, fd = min(length, _TAIL_BYTES), os.open(file, os.O_RDONLY)
        try:
            head = os.pread(fd, min(length, visible.HEAD_BYTES), at)
            tail = os.pread(fd, size, at + length - size)
        finally:
            os.close(fd)
        if not _looks_whole(head, tail, length):
            suspects.append(sample)
        if not visible.is_plain(head):
            unusual.append(sample)
    return suspects, unusual


def _look_at_all(index: SampleIndex, derived: Derived) -> tuple[list[int], list[int]]:
    def look(first: int) -> tuple[list[int], list[int]]:
        derived.advanced(_ACTIVITY)
        return _look_at_ends(index, np.arange(first, min(first + _AT_ONCE, len(index))))

    with ThreadPoolExecutor(_READERS) as pool:
        found = list(pool.map(look, range(0, len(index), _AT_ONCE)))
    return [s for each, _ in found for s in each], [s for _, each in found for s in each]


def _examine(
    index: SampleIndex, samples: list[int], found: ImageFindings, derived: Derived, threads: int
) -> None:
    with ThreadPoolExecutor(threads) as pool:
        for first in range(0, len(samples), _AT_ONCE):
            batch = samples[first : first + _AT_ONCE]
            answers = pool.map(lambda sample: visible.examine(index.read(sample)), batch)
            for sample, (transparent, bits) in zip(batch, answers, strict=True):
                found.transparent += [sample] * transparent
                found.deep += [(sample, bits)] if bits else []
                derived.advanced(_ACTIVITY)


def _undecodable(
    index: SampleIndex, samples: Sequence[int], derived: Derived, threads: int
) -> list[int]:
    from nodestage.trainer.pipeline import Decoder

    decoder, bad = Decoder(_DECODED_AT_ONCE, threads), []
    for first in range(0, len(samples), _DECODED_AT_ONCE):
        images = {s: index.read(s) for s in samples[first : first + _DECODED_AT_ONCE]}
        if not decoder.decodes(list(images.values())):
            bad += [sample for sample, image in images.items() if not decoder.decodes([image])]
        derived.advanced(_ACTIVITY)
    return bad
