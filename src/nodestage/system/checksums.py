"""CRC-32, which guards every byte that is staged, passed to a peer or restored."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path

try:
    from zlib_ng.zlib_ng import crc32  # the same values, four times as fast
except ImportError:  # the shipped copy is built for one version of Python
    from zlib import crc32

__all__ = ["crc32", "crc32_of", "joined_crc32"]

_BUFFER_BYTES = 1 << 18
# Polynomials as CRC-32 writes them, with the lowest power in the highest bit.
_POLYNOMIAL, _ONE, _X_TO_THE_8 = 0xEDB88320, 1 << 31, 1 << 23


def crc32_of(path: Path) -> int:
    found, buffer = 0, memoryview(bytearray(_BUFFER_BYTES))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            found = crc32(buffer[:count], found)
    return found


def joined_crc32(spans: Iterable[tuple[int, int]]) -> int:
    """Return the CRC-32 of spans that follow each other, from each one's length and CRC-32."""
    whole = 0
    for length, part in spans:
        whole = _multiply(whole, _shift_for(length)) ^ part if whole else part
    return whole


def _multiply(a: int, b: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        product ^= b * (a >> bit & 1)
        b = b >> 1 ^ _POLYNOMIAL * (b & 1)
    return product


@functools.lru_cache(256)
def _shift_for(length: int) -> int:
    """Return x to the power of the bits in so many bytes."""
    if length < 2:
        return _X_TO_THE_8 if length else _ONE
    half = _shift_for(length // 2)
    return _multiply(_multiply(half, half), _shift_for(length % 2))
