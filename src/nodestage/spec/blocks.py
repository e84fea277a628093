"""Prefect's blocks, as a job, as its cluster or as values in it. The caller supplies the reader."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Generator
from contextvars import ContextVar
from typing import Any

PREFIX = "prefect.blocks."

# From a block's type and name to its fields. It raises ValueError, with the remedy.
Reader = Callable[[str, str], dict[str, Any]]

_reader: ContextVar[Reader | None] = ContextVar("block_reader", default=None)
_values_read: set[str] = set()


@contextlib.contextmanager
def reading_blocks(reader: Reader) -> Generator[None]:
    """Let the job files that are loaded meanwhile read blocks through `reader`."""
    token = _reader.set(reader)
    try:
        yield
    finally:
        _reader.reset(token)


def _read(kind: str, name: str) -> dict[str, Any]:
    if (read := _reader.get()) is None:
        raise ValueError("Prefect's blocks can be read only by a flow or a command")
    return read(kind, name)


def is_block(location: str) -> bool:
    """Whether a job or a cluster is given as one of our blocks, and not as a file."""
    return location.startswith(f"{PREFIX}nodestage-")


def block_text(reference: str, kind: str) -> tuple[str, str]:
    """Return the YAML in a block of this kind, and its folder if it has one."""
    if not reference.startswith(prefix := f"{PREFIX}{kind}."):
        raise ValueError(f"this takes a block that is named like {prefix}NAME")
    fields = _read(kind, reference.removeprefix(prefix))
    return fields.get("text") or "", (fields.get("folder") or "").strip()


def block_value(reference: str) -> str:
    """Read the field of a block that a reference names, as text."""
    parts = reference.removeprefix(PREFIX).split(".")
    if len(parts) < 2 or not all(parts):
        raise ValueError(f"write a block like ${{{PREFIX}secret.NAME}}, or TYPE.NAME.FIELD")
    kind, name, *fields = parts
    value: Any = _read(kind, name)
    for field in fields or ["value"]:
        if not isinstance(value, dict) or value.get(field) is None:
            known = f"; it has {', '.join(value)}" if isinstance(value, dict) else ""
            raise ValueError(f"the block {kind}/{name} has nothing in `{field}`{known}")
        value = value[field]
    _values_read.add(text := value if isinstance(value, str) else json.dumps(value))
    return text


def block_values_in(job: dict[str, Any]) -> list[str]:
    """List the values in the job that came from blocks. All are secrets, under whatever key."""
    text = json.dumps(job, default=str)
    return sorted(value for value in _values_read.copy() if json.dumps(value)[1:-1] in text)
