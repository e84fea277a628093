"""JSON values."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from nodestage.errors import NodestageError

Json = dict[str, Any]


def digest(value: Any, length: int = 16) -> str:
    """A short name that depends only on a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def require_version(found: Any, known: int, what: str) -> None:
    if found != known:
        raise NodestageError(
            f"{what} has format version {found}, and this nodestage reads version {known}. "
            "Upgrade nodestage."
        )
