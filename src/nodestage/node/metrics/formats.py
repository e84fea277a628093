"""Scalars from TensorBoard's event files and from JSON lines, which may still be growing.

A reader yields each whole record's scalars. It leaves the file before one that is unfinished.
"""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

Scalars = tuple[float, dict[str, float]]  # a step, and the values logged at it
Reader = Callable[[BinaryIO], Iterator[Scalars]]

_LONGEST_RECORD = 1 << 16  # a longer one holds an image, a graph or a text
_STEP_KEYS = ("step", "global_step", "_step", "current_steps", "iteration", "iter", "epoch")
# The numbers of the fields that are read, in TensorBoard's event.proto, summary.proto and
# tensor.proto. Nodes have no protobuf package.
_STEP, _SUMMARY = 2, 5
_VALUE = 1
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _CONTENT, _FLOAT_VAL, _DOUBLE_VAL = 1, 4, 5, 6
_PACKING_OF_DTYPE = {1: "<f", 2: "<d"}


def reader_for(path: str) -> Reader | None:
    name = path.rpartition("/")[2]
    return read_events if "tfevents" in name else read_lines if name.endswith(".jsonl") else None


def read_lines(file: BinaryIO) -> Iterator[Scalars]:
    """Read objects that have a step. Other lines, such as those of predictions, give nothing."""
    while (line := file.readline(_LONGEST_RECORD)).endswith(b"\n") or len(line) == _LONGEST_RECORD:
        try:
            values = dict(_numbers(json.loads(line), ""))
        except (ValueError, OverflowError, RecursionError):
            values = {}
        key = next((key for key in _STEP_KEYS if key in values), None)
        yield (values.pop(key), values) if key else (0, {})
    file.seek(-len(line), os.SEEK_CUR)


def _numbers(value: object, name: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _numbers(item, f"{name}/{key}" if name else key)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield name, float(value)


def read_events(file: BinaryIO) -> Iterator[Scalars]:
    """Read records of a length, its checksum, an event and its checksum."""
    size = os.fstat(file.fileno()).st_size
    while (start := file.tell()) + 12 <= size:
        length = int.from_bytes(file.read(12)[:8], "little")
        if (end := start + 16 + length) > size:
            file.seek(start)
            return
        event = file.read(length) if length <= _LONGEST_RECORD else b""
        file.seek(end)
        try:
            yield _scalars_of(event)
        except (IndexError, ValueError, TypeError, AttributeError, OverflowError, struct.error):
            yield 0, {}


def _scalars_of(event: bytes) -> Scalars:
    fields, found = dict(_fields(event)), {}
    for number, encoded in _fields(fields.get(_SUMMARY, b"")):
        value = dict(_fields(encoded)) if number == _VALUE else {}
        tensor = dict(_fields(value.get(_TENSOR, b"")))
        packing = _PACKING_OF_DTYPE.get(tensor.get(_DTYPE, 1))
        held = (tensor.get(field) for field in (_CONTENT, _FLOAT_VAL, _DOUBLE_VAL))
        raw = value.get(_SIMPLE_VALUE) or next(filter(None, held), b"")
        if packing and len(raw) == struct.calcsize(packing):
            found[value.get(_TAG, b"").decode()] = struct.unpack(packing, raw)[0]
    return float(fields.get(_STEP, 0)), found


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Yield a protobuf message's fields: a varint as a number, and any other as its bytes."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        if (wire_type := key & 7) in (0, 2):
            number, at = _varint(message, at)
        else:
            number = 8 if wire_type == 1 else 4
        yield key >> 3, message[at : at + number] if wire_type else number
        at += number if wire_type else 0


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := message[at]) & 0x80 and shift < 64:
        value, shift, at = value | (byte & 0x7F) << shift, shift + 7, at + 1
    return value | byte << shift, at + 1
