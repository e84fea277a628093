"""Finding the images that DALI cannot decode, before training meets them.

The quick check reads both ends of each file. Only the decoder condemns one that looks wrong.
"""

from __future__ import annotations

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from nodestage.trainer.data.derived import Derived
from nodestage.trainer.data.index import SampleIndex
from nodestage.trainer.data.tree import impostor

_ACTIVITY = "checking images"
_END_BYTES = 16
_AT_ONCE = 1024
_DECODED_AT_ONCE = 32
_READERS = 8
_ENDINGS = {b"\xff\xd8\xff": b"\xff\xd9", b"\x89PNG\r\n\x1a\n": b"IEND\xaeB`\x82"}


def bad_images(
    index: SampleIndex, derived: Derived, key: object, decode_all: bool, threads: int
) -> dict[int, str]:
    """By sample, what is wrong with it."""

    def make(folder: Path) -> None:
        suspects = list(range(len(index))) if decode_all else _suspects(index, derived)
        bad = _undecodable(index, suspects, derived, threads) if suspects else []
        found = [(sample, diagnose(index.read(sample))) for sample in bad]
        (folder / "bad.json").write_text(json.dumps(found))

    folder = derived.product("checked", [key, decode_all], _ACTIVITY, make)
    return dict(json.loads((folder / "bad.json").read_text()))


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
    if head.startswith(b"RIFF") and head[8:] in (b"WEBPVP8 ", b"WEBPVP8L"):
        return int.from_bytes(head[4:8], "little") + 8 == length
    return any(head.startswith(start) and tail.endswith(end) for start, end in _ENDINGS.items())


def _suspects(index: SampleIndex, derived: Derived) -> list[int]:
    def look(first: int) -> list[int]:
        samples, found = np.arange(first, min(first + _AT_ONCE, len(index))), []
        for sample, file, at, length in zip(samples.tolist(), *index.locate(samples), strict=True):
            size, fd = min(length, _END_BYTES), os.open(file, os.O_RDONLY)
            try:
                head, tail = os.pread(fd, size, at), os.pread(fd, size, at + length - size)
            finally:
                os.close(fd)
            found += [] if _looks_whole(head, tail, length) else [sample]
        derived.pulse(_ACTIVITY)
        return found

    with ThreadPoolExecutor(_READERS) as pool:
        return [s for found in pool.map(look, range(0, len(index), _AT_ONCE)) for s in found]


def _undecodable(
    index: SampleIndex, samples: list[int], derived: Derived, threads: int
) -> list[int]:
    from nodestage.trainer.pipeline import Decoder

    decoder, bad = Decoder(_DECODED_AT_ONCE, threads), []
    for first in range(0, len(samples), _DECODED_AT_ONCE):
        images = {s: index.read(s) for s in samples[first : first + _DECODED_AT_ONCE]}
        if not decoder.decodes(list(images.values())):
            bad += [sample for sample, image in images.items() if not decoder.decodes([image])]
        derived.pulse(_ACTIVITY)
    return bad
