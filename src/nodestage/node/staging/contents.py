"""Making sure that what came from a source is the data, before it is published."""

from __future__ import annotations

import collections
import hashlib
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from nodestage.errors import NodestageError, NotTheData
from nodestage.node.archives import formats, sniffing
from nodestage.node.archives.streams import chunks_of
from nodestage.node.staging.joined import is_first_part
from nodestage.node.transfer.manifest import Manifest, UnitKind
from nodestage.node.transfer.origin import OriginReader
from nodestage.node.transfer.tree import inside_path
from nodestage.protocol.job import ResolvedDataset
from nodestage.stores import FileInfo, Store
from nodestage.system.cgroups import usable_cpus
from nodestage.system.parallel import in_parallel

_MOST_LOOKED_AT = 10_000
_MAY_BE_A_PAGE = re.compile(r"\.([sx]?html?|xml|php|aspx?|txt|md|svg|warc)\Z", re.IGNORECASE)
_UNREADABLE_ARCHIVE = re.compile(r"\.(7z|rar)(\.\d+)?\Z", re.IGNORECASE)


class Published(NamedTuple):
    """A file, or one part of a joined one, with the checksum that it should have."""

    url: str
    size: int | None
    checksum: str | None


class Checksum:
    """Compares a file with what is published of it. Bytes count only if they come in order."""

    def __init__(self, parts: list[Published]) -> None:
        self.at = 0
        self._parts = collections.deque(parts)
        self._begin_part()

    def _begin_part(self) -> None:
        _, size, checksum = self._parts[0]
        self._algorithm, _, self._expected = (checksum or "md5").partition(":")
        self._part_ends = self.at + (size or 0) if len(self._parts) > 1 else sys.maxsize
        is_blob = self._algorithm == "git"
        header = b"blob %d\0" % (size or 0) if is_blob else b""
        name = "sha1" if is_blob else self._algorithm
        self._state = hashlib.new(name, header, usedforsecurity=False)

    def passing(self, chunks: Iterable[bytes], start: int) -> Iterator[bytes]:
        for chunk in chunks:
            while start <= self.at < start + len(chunk):
                new = memoryview(chunk)[self.at - start : self._part_ends - start]
                self._state.update(new)
                self.at += len(new)
                if self.at == self._part_ends:
                    self.verify()
                    self._parts.popleft()
                    self._begin_part()
            start += len(chunk)
            yield chunk

    def verify(self) -> None:
        """Check the part that has just passed, which at the end is the last."""
        if self._expected and (found := self._state.hexdigest()) != self._expected:
            raise NotTheData(
                f"{self._parts[0].url} has the checksum {self._algorithm}:{found}, and should have "
                f"{self._expected}. Check the URL and the checksum, or run again in case it was "
                "damaged on the way."
            )


def refuse_stand_in(store: Store, file: FileInfo, name: str, head: bytes) -> None:
    """Raise if a file that begins so only stands where the real one should."""
    may_be_a_page = not store.is_web or _MAY_BE_A_PAGE.search(name)
    if what := sniffing.describe_stand_in(head, pages=not may_be_a_page):
        raise NotTheData(
            f"{store.url_of(file.path)} is {what}. To stage it all the same, set `unpack: never`."
        )


class ContentCheck:
    def __init__(
        self, dataset: ResolvedDataset, manifest: Manifest, origin: OriginReader, basename: str
    ) -> None:
        self._dataset = dataset
        self._manifest = manifest
        self._origin = origin
        self._basename = basename
        if dataset.checksum and manifest.files > 1:
            raise NodestageError(
                f"`checksum` is for a source of one file, and {dataset.source} has "
                f"{manifest.files:,}. Remove it."
            )

    def checksum_for(self, file: FileInfo) -> Checksum | None:
        store, details = self._origin.store, self._manifest.details
        if given := self._dataset.checksum:
            return Checksum([Published(store.url_of(file.path), file.size, given)])
        listed = details.parts.get(file.path, [file])
        parts = [
            Published(store.url_of(p), size, details.checksums.get(p)) for p, size, _ in listed
        ]
        return Checksum(parts) if any(part.checksum for part in parts) else None

    def check(self, root: Path, stop_if_asked: Callable[[], None]) -> None:
        """Check the files that were copied as they are. Archives were checked as they passed."""

        if not (first := list(itertools.islice(self._plain_files(), _MOST_LOOKED_AT))):
            return
        self._look_at(root, first)
        if self._has_checksums:
            files = self._plain_files()
            while batch := list(itertools.islice(files, _MOST_LOOKED_AT)):
                in_parallel(lambda f: self._verify(root, f, stop_if_asked), batch, usable_cpus())

    @property
    def _has_checksums(self) -> bool:
        return bool(self._manifest.details.checksums or self._dataset.checksum)

    def check_file(self, root: Path, file: FileInfo) -> None:
        """Check one file of several, which is used before the others have come."""
        if self._origin.store.is_web:
            self._look_at(root, [file], warn=False)
        if self._has_checksums:
            self._verify(root, file, lambda: None)

    def _verify(self, root: Path, file: FileInfo, stop_if_asked: Callable[[], None]) -> None:
        path = root / inside_path(file.path or self._basename)
        # One that an older copy or a stream's view shares has been verified before.
        if (checksum := self.checksum_for(file)) and os.lstat(path).st_nlink == 1:
            with path.open("rb", 0) as content:
                for _ in checksum.passing(chunks_of(content), 0):
                    self._origin.meter.note_progress()
                    stop_if_asked()
            checksum.verify()

    def _plain_files(self) -> Iterator[FileInfo]:
        units = (u for u in self._manifest.units() if u.kind is not UnitKind.ARCHIVE)
        return (FileInfo(*file) for unit in units if not unit.offset for file in unit.files)

    def _look_at(self, root: Path, files: list[FileInfo], warn: bool = True) -> None:
        """Refuse what stands in for a file, and point out an archive that is still packed."""
        store, details = self._origin.store, self._manifest.details
        if self._dataset.unpack == "never":
            return
        names = [file.path or self._basename for file in files]
        packed = [name for name in names if is_first_part(name) or _UNREADABLE_ARCHIVE.search(name)]
        is_one_file = not files[0].path
        for file, name in zip(files, names, strict=True):
            if not (is_one_file or (store.is_web and (details.members or details.is_pattern))):
                break
            with (root / inside_path(name)).open("rb") as content:
                head = content.read(sniffing.HEAD_BYTES)
                # A PyTorch file is a zip too, so a name that says what it is counts for more.
                says_little = "." not in name or formats.is_archive(name)
                if is_one_file and says_little and formats.is_packed(content, head):
                    packed.append(name)
            refuse_stand_in(store, file, name, head)
        if packed and warn:
            remedy = (
                "Pack it again with `zip` or `tar`"
                if _UNREADABLE_ARCHIVE.search(packed[0])
                else "Set `unpack: always` to unpack it"
            )
            self._origin.meter.warn(
                f"{packed[0]} is an archive, or a part of one, and is staged as it is. "
                f"{remedy}, or set `unpack: never` if that is meant."
            )
