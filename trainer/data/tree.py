"""A dataset as folders and files, in which a tar is one more folder, read where it lies.

A folder is listed only when it is asked for, so what a job does not use costs nothing.
"""

from __future__ import annotations

import functools
import lzma
import os
import posixpath
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from nodestage.errors import NodestageError
from nodestage.node.archives.sniffing import HEAD_BYTES, decompressor_for, describe_mistake
from nodestage.node.archives.tar_index import index_tar
from nodestage.trainer.data.derived import Derived

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
)
TAR_SUFFIX = re.compile(r"(?<=.)\.(tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz))\Z", re.IGNORECASE)
_RECORDS = re.compile(
    r"(\.(tfrecords?|tfrec|records?)(-\d+(-of-\d+)?)?|[-_]\d+-of-\d+)(\.(gz|gzip|zz|zlib))?\Z",
    re.IGNORECASE,
)
# DALI's index files carry their shards' names. They hold no labels, so ours is built anew.
_INDEX_FOLDER = re.compile(r"(.*[-_])?(idx|index|indexes|indices)([-_]files)?/\Z", re.IGNORECASE)
_ZIP_OR_ZSTD = (b"PK\x03\x04", b"\x28\xb5\x2f\xfd")


class FileSlice(NamedTuple):
    file: str  # from the dataset's root
    offset: int
    length: int


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_litter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def impostor(head: bytes) -> str | None:
    """What a file that begins so really is, with the remedy, if that is a common mistake."""
    if head.startswith(_ZIP_OR_ZSTD):
        return "a zip or zstd archive. Set `unpack: nested` for the dataset"
    return describe_mistake(head)


class Tree:
    def __init__(self, derived: Derived, path: Path | None = None) -> None:
        self.derived = derived
        self.path = str(path.resolve() if path else derived.root)
        self.root = Folder(self, "", None)
        self.unpacked: list[Path] = []

    def pulse(self) -> None:
        self.derived.pulse("indexing")

    def read(self, span: FileSlice, most: int | None = None) -> bytes:
        fd = os.open(f"{self.path}/{span.file}", os.O_RDONLY)
        try:
            return os.pread(fd, min(span.length, most or span.length), span.offset)
        finally:
            os.close(fd)

    def decompressed(self, name: str, span: FileSlice, bare_zlib: bool = False) -> FileSlice:
        """The span itself, unless its content turns out to be compressed."""
        if not (decompress := decompressor_for(self.read(span, HEAD_BYTES), bare_zlib)):
            return span
        with open(f"{self.path}/{span.file}", "rb") as file:
            file.seek(span.offset)
            window: Any = _Window(file, span.length)
            chunks = decompress(window)
            path = self.derived.unpacked(f"{self.path}/{name}", _guarded(chunks, name))
        self.unpacked.append(path)
        return FileSlice(os.path.relpath(path, self.path), 0, path.stat().st_size)


class Folder:
    def __init__(
        self, tree: Tree, path: str, parent: Folder | None, tar: FileSlice | None = None
    ) -> None:
        """`path` is empty for the root, and else ends with a slash."""
        self.tree, self.path, self.parent = tree, path, parent
        self.is_tar = tar is not None
        self._tar = tar
        name = posixpath.basename(path[:-1])
        self.name = TAR_SUFFIX.sub("", name) if tar else name
        self._content: tuple[dict[str, FileSlice | None], dict[str, Folder]] | None = None

    def __str__(self) -> str:
        return self.path.removesuffix("/" * self.is_tar) or "the dataset"

    @property
    def files(self) -> dict[str, FileSlice | None]:
        """By name, where a file lies within a tar, or None for a file of its own."""
        return self._listed()[0]

    @property
    def folders(self) -> dict[str, Folder]:
        return self._listed()[1]

    @functools.cached_property
    def images(self) -> list[str]:
        return sorted(filter(is_image, self.files))

    @functools.cached_property
    def records(self) -> list[str]:
        """The files that are named like TFRecord shards."""
        if any(_INDEX_FOLDER.match(f"{part}/") for part in self.path.split("/")):
            return []
        return sorted(name for name in self.files if not is_image(name) and _RECORDS.search(name))

    @functools.cached_property
    def has_samples(self) -> bool:
        inner = sorted(self.folders.values(), key=lambda folder: folder.is_tar)
        return bool(self.images or self.records) or any(f.has_samples for f in inner)

    def span(self, name: str) -> FileSlice:
        path = self.path + name
        return self.files[name] or FileSlice(path, 0, os.stat(f"{self.tree.path}/{path}").st_size)

    def read(self, name: str) -> bytes:
        return self.tree.read(self.span(name))

    def walk(self) -> Iterator[Folder]:
        yield self
        for name in sorted(self.folders):
            yield from self.folders[name].walk()

    def without(self, paths: set[str]) -> Folder:
        """This folder, but for the files and folders at those paths."""
        if not any(path.startswith(self.path) for path in paths):
            return self
        rest = Folder(self.tree, self.path, self.parent, self._tar)
        rest._content = (
            {name: span for name, span in self.files.items() if self.path + name not in paths},
            {name: f.without(paths) for name, f in self.folders.items() if f.path not in paths},
        )
        return rest

    def _listed(self) -> tuple[dict[str, FileSlice | None], dict[str, Folder]]:
        if self._content is None:
            self._content = {}, {}
            try:
                self._list_tar(self._tar) if self._tar else self._list_disk()
            except BaseException:
                self._content = None
                raise
            self.tree.pulse()
        return self._content

    def _list_disk(self) -> None:
        with os.scandir(f"{self.tree.path}/{self.path}") as entries:
            for entry in entries:
                if is_litter(entry.name):
                    continue
                if entry.is_file():
                    self._add(entry.name, None)
                elif entry.is_dir() and not (entry.is_symlink() and self._leads_up(entry.path)):
                    self.folders[entry.name] = Folder(self.tree, f"{self.path}{entry.name}/", self)

    def _leads_up(self, link: str) -> bool:
        folder: Folder | None = self
        while folder and not os.path.samefile(link, f"{self.tree.path}/{folder.path}"):
            folder = folder.parent
        return folder is not None

    def _list_tar(self, tar: FileSlice) -> None:
        tar = self.tree.decompressed(str(self), tar)
        if what := impostor(self.tree.read(tar, 64)):
            raise NodestageError(f"{self} is not a tar: it is {what}.")
        file = f"{self.tree.path}/{tar.file}"
        found = index_tar(file, tar.offset, tar.length, str(self), self.tree.pulse)
        for path, (offset, length) in found.items():
            *parents, name = parts = path.split("/")
            if any(map(is_litter, parts)):
                continue
            folder = self
            for parent in parents:
                if parent not in folder.folders:
                    inner = Folder(self.tree, f"{folder.path}{parent}/", folder)
                    inner._content = {}, {}
                    folder.folders[parent] = inner
                folder = folder.folders[parent]
            folder._add(name, FileSlice(tar.file, offset, length))

    def _add(self, name: str, span: FileSlice | None) -> None:
        files, folders = self._listed()
        files[name] = span
        if not is_image(name) and TAR_SUFFIX.search(name):
            folders[name] = Folder(self.tree, f"{self.path}{name}/", self, self.span(name))
            del files[name]


class _Window:
    """The next so many bytes of a file."""

    def __init__(self, file: IO[bytes], length: int) -> None:
        self._file, self._left = file, length

    def read(self, size: int) -> bytes:
        data = self._file.read(min(size, self._left))
        self._left -= len(data)
        return data


def _guarded(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    try:
        yield from chunks
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise NodestageError(
            f"{name} is damaged or cut short ({error}). Download it again."
        ) from None
