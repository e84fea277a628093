"""Sizes and durations as people write them."""

from __future__ import annotations

import re
from decimal import Decimal

_NUMBER = r"(\d{1,20}(?:\.\d*)?|\.\d+)"
_SIZE = re.compile(_NUMBER + r"\s*(?:([kmgtp])(i?))?b?", re.IGNORECASE)
_SPAN = re.compile(_NUMBER + r"\s*(ms|s|sec|seconds?|m|min|minutes?|h|hours?|d|days?)?")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_size(text: str) -> int:
    """Parse a size such as `500GiB`, `500 GB` or `500Gi`. Units with an `i` count in 1024s."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 500GiB or 1.5 TB")
    number, prefix, binary = match.groups()
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def parse_rate(text: str) -> float:
    """Parse a rate, to bytes a second: `500MB/s`, `4Gbit/s` or `200 Mbps`."""
    match = re.fullmatch(r"(.*?)(bits?/s|bit|bps|b/s|Bps|B/s|B)", text.strip())
    if not match or not _SIZE.fullmatch(match[1]):
        raise ValueError(f"{text!r} is not a rate; write it like 500MB/s or 4Gbit/s")
    return parse_size(match[1]) / (8 if match[2].startswith("b") else 1)


def parse_seconds(text: str) -> float:
    """Parse a time such as `90`, `90s`, `1.5 min` or `1:30:00`."""
    text = text.strip().lower()
    if clock := re.fullmatch(r"(\d{1,9}):([0-5]\d):([0-5]\d)", text):
        return float(int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3]))
    match = _SPAN.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a duration; write it like 30s, 5m or 1:30:00")
    unit = match[2] or "s"
    return float(match[1]) * (0.001 if unit == "ms" else _SECONDS[unit[0]])


def parse_slurm_time(text: str) -> float:
    """Parse Slurm's `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` and `D-H:M:S`, or `90m`, to seconds."""
    match = re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", text.strip())
    if not match:
        return parse_seconds(text)
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return float(int(match[1] or 0) * 86400 + sum(map(int.__mul__, parts, units)))


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(size_bytes) < 1024:
            return f"{size_bytes:.0f} B" if unit == "B" else f"{size_bytes:.1f} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.1f} PiB"


def format_duration(seconds: float) -> str:
    """Format a time that was measured, such as `2 min 5 s`."""
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def format_seconds(seconds: float) -> str:
    """Format a time limit in round figures, such as `5 min`."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
