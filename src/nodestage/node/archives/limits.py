"""What an archive may hold. Each limit lies above real use, and keeps memory and time bounded."""

from __future__ import annotations

from nodestage.errors import NodestageError
from nodestage.stores.base import MOST_FILES
from nodestage.system.units import format_size

DEEPEST_NESTING = 4
FREE_EXPANSION_BYTES = 2 << 30
MOST_EXPANSION = 500
MOST_ZIP_MEMBERS = 20_000_000  # a zip's index is held in memory
LARGEST_HEADER_BYTES = 16 << 20  # one tar member's names, attributes and map of holes
LONGEST_NAME_BYTES = 255  # of Linux's file systems
LONGEST_PATH_BYTES = 3500  # Linux's 4,096, less the way to the cache
DEEPEST_PATH = 200


class Expansion:
    """Counts what comes out of one archive, and out of those within it, before it is written."""

    def __init__(self, packed_bytes: int) -> None:
        self.packed_bytes = packed_bytes
        self._bytes = self._members = 0

    def check(self, size_bytes: int) -> None:
        most_bytes = FREE_EXPANSION_BYTES + MOST_EXPANSION * self.packed_bytes
        if self._bytes + size_bytes > most_bytes:
            raise NodestageError(
                f"its {format_size(self.packed_bytes)} would expand to over "
                f"{format_size(most_bytes)}, and the limit is {MOST_EXPANSION} times an archive's "
                f"size, plus {format_size(FREE_EXPANSION_BYTES)}. If it really holds that much, "
                "stage it as a folder or as a plain tar."
            )

    def add(self, size_bytes: int, members: int = 0) -> None:
        self.check(size_bytes)
        self._bytes += size_bytes
        self._members += members
        if self._members > MOST_FILES:
            raise NodestageError(f"it holds over {MOST_FILES:,} files. Pack them into shards.")


def check_length(path: str) -> None:
    encoded = path.encode("utf-8", "surrogateescape")
    if len(encoded) <= LONGEST_NAME_BYTES:
        return
    names = encoded.split(b"/")
    if max(map(len, names)) > LONGEST_NAME_BYTES:
        problem = f"has a name of over {LONGEST_NAME_BYTES} bytes"
    elif len(names) > DEEPEST_PATH:
        problem = f"lies more than {DEEPEST_PATH} folders deep"
    elif len(encoded) > LONGEST_PATH_BYTES:
        problem = f"is over {LONGEST_PATH_BYTES:,} bytes long"
    else:
        return
    raise NodestageError(f"{path[:300]!r} {problem}. Shorten it, or name it in `exclude`.")
