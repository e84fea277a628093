"""A source whose numbered parts, such as `x.tar.partaa` and `x.tar.partab`, read as one file."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Generator

from nodestage.errors import NodestageError
from nodestage.node.context import Context
from nodestage.protocol.codec import digest
from nodestage.protocol.peers import ListedFile, ListingDetails
from nodestage.stores import FileInfo, Listing, Source, Store, open_source
from nodestage.stores.base import EVERYTHING, Search

_ARCHIVE = r"\.(?:zip|tar|tgz|gz|bz2|xz|zstd?)"
_PART = re.compile(
    r"(.*[^/])[._-]part[._-]?(\d+|[a-z]{2,4})(?<!partial)"
    rf"|(.*{_ARCHIVE})(?:[._-]?(\d+)|[._-](?!gz|xz)([a-z]{{2}}))",
    re.DOTALL,
)
_FIRST = re.compile(r"a+|0*[01]")


def _split(path: str) -> tuple[str, str]:
    """Return the whole's path and the part's number, which is empty for a file that is no part."""
    found = _PART.fullmatch(path)
    whole, number = filter(None, found.groups()) if found else (path, "")
    return whole, number


def is_first_part(path: str) -> bool:
    """Whether it is named like the first part of an archive."""
    whole, number = _split(path)
    return bool(_FIRST.fullmatch(number) and re.search(rf"{_ARCHIVE}\Z", whole))


def _value(number: str) -> int:
    if number.isdecimal():
        return int(number)
    return sum((ord(letter) - ord("a")) * 26**at for at, letter in enumerate(reversed(number)))


def open_dataset(context: Context, name: str) -> Source:
    source = open_source(context.source(name), context.job.timing)
    return _Joining(source) if context.dataset(name).unpack == "always" else source


class _Joining(Source):
    """The source of a dataset with `unpack: always`. If it comes to one file, that has no path."""

    def __init__(self, inner: Source) -> None:
        self._inner = inner
        self.url, self.is_local = inner.url, inner.is_local

    @property
    def identity(self) -> str:
        return self._inner.identity

    @property
    def basename(self) -> str:
        return self._inner.basename

    def scan(self, search: Search = EVERYTHING) -> Listing:
        listing = self._inner.scan(Search(search.wants))
        groups: dict[str, list[FileInfo]] = {}
        for file in listing.files:
            if not file.path or search.wants(file.path):
                groups.setdefault(_split(file.path)[0], []).append(file)
        if len(groups) == 1:
            groups = {"": groups.popitem()[1]}
        joined, parts = Listing([], listing.empty_folders), {}
        for path, files in groups.items():
            if [file.path for file in files] == [path]:
                joined.files.add(*files[0])
                continue
            parts[path] = files = self._in_order(files)
            size = files[0].size if len(files) == 1 else sum(file.size or 0 for file in files)
            joined.files.add(path, size, digest(files) if all(f.version for f in files) else "")
        joined.details = dataclasses.replace(
            listing.details, parts={k: [*v] for k, v in parts.items()}
        )
        return joined

    def _in_order(self, files: list[FileInfo]) -> list[FileInfo]:
        numbers = {file: _split(file.path)[1] for file in files}
        if list(numbers.values()) == [""]:
            return files
        files = sorted(files, key=lambda file: _value(numbers[file]))
        first = _value(numbers[files[0]]) if _FIRST.fullmatch(numbers[files[0]]) else -1
        for expected, file in enumerate(files, first):
            if not numbers[file]:
                problem = "lies beside its own parts. Name it, or them, in `exclude`"
            elif _value(numbers[file]) != expected:
                problem = "is a part of an archive, and the part before it is missing. Add that"
            elif file.size is None:
                problem = "has no known size, so it cannot be joined. Download and join the parts"
            else:
                continue
            raise NodestageError(f"{file.path} in {self.url} {problem}.")
        return files

    def store_for(self, details: ListingDetails) -> Store:
        inner = self._inner.store_for(details)
        return _Joined(inner, details.parts) if details.parts else inner


class _Joined(Store):
    def __init__(self, inner: Store, parts: dict[str, list[ListedFile]]) -> None:
        self._inner = inner
        self._parts = parts
        self.url, self.concurrency, self.ranges = inner.url, inner.concurrency, inner.ranges
        self.is_web = inner.is_web
        self.is_local, self.shortest_span_bytes = inner.is_local, inner.shortest_span_bytes

    def at(self, path: str) -> Store:
        return self._inner.at(path)

    def scan(self, search: Search = EVERYTHING) -> Listing:
        return self._inner.scan(search)

    def read(self, file: FileInfo, start: int, end: int | None) -> Generator[bytes]:
        at = 0
        for part in (FileInfo(*each) for each in self._parts.get(file.path, [file])):
            if part.size is None:
                yield from self._inner.read(part, start, end)
                return
            first, last = max(start - at, 0), part.size if end is None else min(end - at, part.size)
            if first < last:
                for chunk in self._inner.read(part, first, last):
                    first += len(chunk)
                    yield chunk
                if first != last:  # the caller goes on from here
                    return
            at += part.size
