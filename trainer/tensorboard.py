"""Writes scalars in TensorBoard's event format, so that nodes need not have TensorBoard."""

from __future__ import annotations

import struct
import time
from pathlib import Path

from nodestage.trainer.data.records import masked_crc


class EventFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / f"events.out.tfevents.{int(time.time())}.nodestage"
        self._write(0, _field(3, b"brain.Event:2"))

    def scalars(self, step: int, values: dict[str, float | None]) -> None:
        summary = b"".join(
            _field(1, _field(1, tag.encode()) + b"\x15" + struct.pack("<f", value))
            for tag, value in values.items()
            if value is not None and abs(value) < 3e38
        )
        self._write(step, _field(5, summary))

    def _write(self, step: int, content: bytes) -> None:
        event = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + _varint(step) + content
        length = struct.pack("<Q", len(event))
        with self._path.open("ab") as file:
            file.write(length + masked_crc(length) + event + masked_crc(event))


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
