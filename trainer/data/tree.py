"""A dataset as folders and files, in which a tar is one more folder, read where it lies.

Each file has a number. All else refers to images by it, which keeps millions of them small.
"""

from __future__ import annotations

import bisect
import copy
import fnmatch
import functools
import itertools
import lzma
import os
import posixpath
import re
import zlib
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from nodestage.errors import NodestageError
from nodestage.node.archives.sniffing import HEAD_BYTES, decompressor_for, describe_mistake
from nodestage.node.archives.tar_index import index_tar
from nodestage.protocol.data_summary import LeftOutFiles
from nodestage.system.units import format_size
from nodestage.trainer.data import limits
from nodestage.trainer.data.arriving import CannotStream, Listing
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


def impostor(head: bytes) -> str | None:
    """What a file that begins so really is, with the remedy, if that is a common mistake."""
    if head.startswith(_ZIP_OR_ZSTD):
        return "a zip or zstd archive. Set `unpack: nested` for the dataset"
    return describe_mistake(head)


class FileList:
    """The files of one folder in sorted order, or the records of one shard.

    They are numbered from `first`. With a `container`, they lie in that file at `offsets`.
    """

    def __init__(
        self,
        tree: Tree,
        prefix: str,
        names: Sequence[str],
        container: str | None = None,
        offsets: Iterable[int] = (),
        lengths: Iterable[int] = (),
    ) -> None:
        self.prefix, self.container = prefix, container
        self.offsets, self.lengths = array("Q", offsets), array("Q", lengths)
        self._names = "".join(names)
        self._starts = array("I", itertools.accumulate(map(len, names), initial=0))
        self.first = tree.file_count
        tree.file_count += len(names)
        tree.lists.append(self)
        tree.firsts.append(self.first)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, row: int) -> str:
        return self._names[self._starts[row] : self._starts[row + 1]]

    def __iter__(self) -> Iterator[str]:
        return (self._names[start:end] for start, end in itertools.pairwise(self._starts))

    def __contains__(self, name: str) -> bool:
        return self.number_of(name) is not None

    def number_of(self, name: str) -> int | None:
        row = bisect.bisect_left(self, name)
        return self.first + row if row < len(self) and self[row] == name else None


class Tree:
    """`ignore` is `train.ignore`. If `parquet` has paths, only those files hold samples.

    With a `listing`, the files may not have arrived, and no tar can be opened. If it
    `guesses_tars`, each is taken to hold samples.
    """

    def __init__(
        self,
        derived: Derived,
        path: Path | None = None,
        ignore: Sequence[str] = (),
        parquet: Collection[str] = (),
        listing: Listing | None = None,
        guesses_tars: bool = False,
    ) -> None:
        self.derived, self.parquet = derived, parquet
        self.listing, self.guesses_tars = listing, guesses_tars
        self.path = str(path.resolve() if path else derived.root)
        self.root = Folder(self, "", None)
        self.lists: list[FileList] = []
        self.firsts: list[int] = []
        self.file_count = 0
        self.unpacked: list[Path] = []
        self.left_out: dict[str, LeftOutFiles] = {}
        self.ignore_matched: set[str] = set()
        self._ignore = {pattern: _ignore_regex(pattern) for pattern in ignore}
        self._may_unpack_bytes = limits.EXPANSION_ALLOWANCE_BYTES

    def advanced(self) -> None:
        self.derived.advanced("indexing")

    def list_of(self, number: int) -> FileList:
        return self.lists[bisect.bisect_right(self.firsts, number) - 1]

    def path_of(self, number: int) -> str:
        files = self.list_of(number)
        return files.prefix + files[number - files.first]

    def leave_out(self, reason: str, example: str, count: int = 1) -> None:
        if count:
            tally = self.left_out.setdefault(reason, LeftOutFiles(reason, example))
            tally.count, tally.example = tally.count + count, min(tally.example, example)

    def why_skipped(self, path: str) -> str | None:
        """Why a file or folder is not listed at all, if it is not."""
        if "/." in f"/{path}" or "/__MACOSX/" in f"/{path}/":
            return "hidden"
        matched = self._ignore and [p for p, r in self._ignore.items() if r.match(f"/{path}/")]
        self.ignore_matched.update(matched)
        return "matched by `train.ignore`" if matched else None

    def on_disk(self, path: str) -> str:
        """Where to open a file."""
        return str(self.listing.fetch(path)) if self.listing else f"{self.path}/{path}"

    def size_of(self, path: str) -> int:
        return self.listing.size_of(path) if self.listing else os.stat(self.on_disk(path)).st_size

    def require_whole(self, why: str) -> None:
        """Give up, if the files may not have arrived."""
        if self.listing:
            raise CannotStream(self.listing.files, why)

    def read(self, part: FileSlice, most: int | None = None) -> bytes:
        with open(self.on_disk(part.file), "rb") as file:
            file.seek(part.offset)
            return file.read(min(part.length, most or part.length))

    def decompressed(self, name: str, part: FileSlice, bare_zlib: bool = False) -> FileSlice:
        """A decompressed copy of `part`, or `part` itself if it is not compressed."""
        if not (decompress := decompressor_for(self.read(part, HEAD_BYTES), bare_zlib)):
            return part
        self.require_whole(f"{name} is compressed")
        with open(self.on_disk(part.file), "rb") as file:
            file.seek(part.offset)
            window: Any = _Window(file, part.length, functools.partial(self.credit, part))
            return self.unpack(name, _guarded(decompress(window), name))

    def credit(self, source: FileSlice, read_bytes: int) -> None:
        """Raise what may be unpacked, for bytes read from the dataset's own files."""
        if not source.file.startswith("../"):
            self._may_unpack_bytes += limits.EXPANSION * read_bytes

    def require_credit(self, name: str, size_bytes: int) -> None:
        if size_bytes > self._may_unpack_bytes:
            raise NodestageError(
                f"{name} expands to more than {limits.EXPANSION} times its size, plus "
                f"{format_size(limits.EXPANSION_ALLOWANCE_BYTES)}, which is the limit. Images do "
                "not compress so well. If it is sound, stage it uncompressed."
            )

    def unpack(self, name: str, chunks: Iterable[bytes]) -> FileSlice:
        """Write what `name` expands to into the cache, within the limit on expansion."""

        def counted() -> Iterator[bytes]:
            for chunk in chunks:
                self.require_credit(name, len(chunk))
                self._may_unpack_bytes -= len(chunk)
                yield chunk

        path = self.derived.unpacked(f"{self.path}/{name}", counted())
        self.unpacked.append(path)
        return FileSlice(os.path.relpath(path, self.path), 0, path.stat().st_size)


def _ignore_regex(pattern: str) -> re.Pattern[str]:
    """Matches `/PATH/` if the pattern names it or a folder above it. `./` ties it to the top."""
    start = "/" if pattern.startswith("./") else "*/"
    return re.compile(fnmatch.translate(f"{start}{pattern.removeprefix('./').strip('/')}/*"))


class Folder:
    def __init__(
        self, tree: Tree, path: str, parent: Folder | None, tar: FileSlice | None = None
    ) -> None:
        """`path` is empty for the root, and else ends with a slash."""
        self.tree, self.path, self.parent, self.tar = tree, path, parent, tar
        self.is_tar = tar is not None
        name = posixpath.basename(path[:-1])
        self.name = TAR_SUFFIX.sub("", name) if tar else name
        self._content: tuple[FileList, dict[str, Folder]] | None = None

    def __str__(self) -> str:
        return self.path.removesuffix("/" * self.is_tar) or "the dataset"

    @property
    def files(self) -> FileList:
        return self._listed()[0]

    @property
    def folders(self) -> dict[str, Folder]:
        return self._listed()[1]

    @property
    def is_unopened_tar(self) -> bool:
        return self.is_tar and self._content is None

    @functools.cached_property
    def images(self) -> Sequence[int]:
        """The numbers of its images, in the order of their names."""
        files = () if self.tree.parquet else self.files
        return array("I", (n for n, name in enumerate(files, self.files.first) if is_image(name)))

    def image_names(self) -> Iterator[str]:
        files = self.files
        return (files[number - files.first] for number in self.images)

    def other_names(self) -> Iterator[str]:
        """The names of the files that are not images."""
        every = len(self.files) == len(self.images)
        return itertools.filterfalse(is_image, () if every else self.files)

    @functools.cached_property
    def records(self) -> list[str]:
        """The names of its TFRecord or Parquet shards."""
        if self.tree.parquet:
            return [name for name in self.files if self.path + name in self.tree.parquet]
        if any(_INDEX_FOLDER.match(f"{part}/") for part in self.path.split("/")):
            return []
        return list(filter(_RECORDS.search, self.other_names()))

    @functools.cached_property
    def has_samples(self) -> bool:
        if self.is_tar and self.tree.guesses_tars:
            return True
        inner = sorted(self.folders.values(), key=lambda folder: folder.is_tar)
        return bool(self.images or self.records) or any(f.has_samples for f in inner)

    def slice_of(self, name: str) -> FileSlice:
        files, path = self.files, self.path + name
        if not files.container:
            return FileSlice(path, 0, self.tree.size_of(path))
        row = bisect.bisect_left(files, name)
        return FileSlice(files.container, files.offsets[row], files.lengths[row])

    def read(self, name: str, most: int | None = None) -> bytes:
        return self.tree.read(self.slice_of(name), most)

    def walk(self, open_tars: bool = True) -> Iterator[Folder]:
        yield self
        for _, inner in sorted(self.folders.items()):
            if open_tars or not inner.is_unopened_tar:
                yield from inner.walk(open_tars)

    def without(self, paths: set[str]) -> Folder:
        """This folder, but for the images, shards and folders at those paths."""
        if not (paths := {path for path in paths if path.startswith(self.path)}):
            return self
        inner = {name: f.without(paths) for name, f in self.folders.items() if f.path not in paths}
        rest = self.with_images(n for n in self.images if self.tree.path_of(n) not in paths)
        rest.records = [name for name in self.records if self.path + name not in paths]
        rest._content = self.files, inner
        return rest

    def with_images(self, numbers: Iterable[int]) -> Folder:
        """This folder with only those images, and nothing below it."""
        part = copy.copy(self)
        vars(part).pop("has_samples", None)
        part._content, part.images, part.records = (self.files, {}), array("I", numbers), []
        return part

    def with_files(self, names: list[str]) -> Folder:
        """This folder as if it held only those files, whose names may have slashes."""
        part = Folder(self.tree, self.path, self.parent)
        part._content = FileList(self.tree, self.path, names), {}
        return part

    def _listed(self) -> tuple[FileList, dict[str, Folder]]:
        if self._content is None:
            if self.tar:
                self._list_tar(self.tar)
            elif self.tree.listing:
                self._list_stream(self.tree.listing)
            else:
                self._list_disk()
            self.tree.advanced()
        assert self._content
        return self._content

    def _list_disk(self) -> None:
        tree, names, folders = self.tree, [], {}
        with os.scandir(f"{tree.path}/{self.path}") as entries:
            for entry in entries:
                path = self.path + entry.name
                if reason := tree.why_skipped(path):
                    below = sum(len(files) for _, _, files in os.walk(entry.path))
                    tree.leave_out(reason, path, below if entry.is_dir() else 1)
                elif entry.is_file() and is_tar_name(entry.name):
                    whole = FileSlice(path, 0, entry.stat().st_size)
                    folders[entry.name] = Folder(tree, f"{path}/", self, whole)
                elif entry.is_file():
                    names.append(entry.name)
                elif entry.is_dir() and not (entry.is_symlink() and self._leads_up(entry.path)):
                    folders[entry.name] = Folder(tree, f"{path}/", self)
                else:
                    tree.leave_out("a broken or circular link, or a special file", path)
        names.sort()
        self._content = FileList(tree, self.path, names), folders

    def _list_stream(self, listing: Listing) -> None:
        tree, names, folders = self.tree, [], {}
        for name, is_file in listing.entries(self.path):
            path = self.path + name
            if reason := tree.why_skipped(path):
                tree.leave_out(reason, path, 1 if is_file else listing.count_below(f"{path}/"))
            elif is_file and not is_tar_name(name):
                names.append(name)
            else:
                tar = FileSlice(path, 0, listing.size_of(path)) if is_file else None
                folders[name] = Folder(tree, f"{path}/", self, tar)
        self._content = FileList(tree, self.path, sorted(names)), folders

    def _leads_up(self, link: str) -> bool:
        return any(os.path.samefile(link, f"{self.tree.path}/{f.path}") for f in self._and_above())

    def _and_above(self) -> Iterator[Folder]:
        yield self
        yield from self.parent._and_above() if self.parent else ()

    def _list_tar(self, tar: FileSlice) -> None:
        tree = self.tree
        tree.require_whole(f"{self} has to be looked into")
        if sum(folder.is_tar for folder in self._and_above()) > limits.TAR_DEPTH:
            raise NodestageError(
                f"{self} is a tar within {limits.TAR_DEPTH} others, which is over the limit. "
                "Unpack it in the source."
            )
        tar = tree.decompressed(str(self), tar)
        if what := impostor(tree.read(tar, 64)):
            raise NodestageError(f"{self} is not a tar: it is {what}.")
        top = _TarFolder(self)
        file = f"{tree.path}/{tar.file}"
        found = index_tar(file, tar.offset, tar.length, str(self), tree.advanced)
        for path, (offset, length) in found:
            if reason := tree.why_skipped(self.path + path):
                tree.leave_out(reason, self.path + path)
            else:
                top.add(path, FileSlice(tar.file, offset, length))
        top.finish(tar.file)


def is_shard_name(name: str) -> bool:
    return not is_image(name) and bool(TAR_SUFFIX.search(name) or _RECORDS.search(name))


def is_tar_name(name: str) -> bool:
    return not is_image(name) and bool(TAR_SUFFIX.search(name))


class _TarFolder:
    """Collects a folder's members, packed, while its tar is scanned."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._names, self._offsets, self._lengths = bytearray(), array("Q"), array("Q")
        self._inner: dict[str, _TarFolder] = {}
        self._tars: dict[str, Folder] = {}

    def add(self, path: str, member: FileSlice) -> None:
        folder = self._folder
        name, _, below = path.partition("/")
        if below:
            if name not in self._inner:
                self._inner[name] = _TarFolder(Folder(folder.tree, f"{folder.path}{name}/", folder))
            self._inner[name].add(below, member)
        elif is_tar_name(name):
            self._tars[name] = Folder(folder.tree, f"{folder.path}{name}/", folder, member)
        else:
            self._names += os.fsencode(name) + b"/"
            self._offsets.append(member.offset)
            self._lengths.append(member.length)

    def finish(self, container: str) -> Folder:
        """Give the folder its content. Of members with one name, the last counts."""
        folder = self._folder
        rows = {name: row for row, name in enumerate(os.fsdecode(bytes(self._names)).split("/"))}
        names = sorted(filter(None, rows))
        offsets, lengths = ([c[rows[n]] for n in names] for c in (self._offsets, self._lengths))
        inner = {name: self._inner.pop(name).finish(container) for name in list(self._inner)}
        files = FileList(folder.tree, folder.path, names, container, offsets, lengths)
        folder._content = files, inner | self._tars
        return folder


class _Window:
    """Reads the next `length` bytes of a file, and reports how many to `on_read`."""

    def __init__(self, file: IO[bytes], length: int, on_read: Callable[[int], None]) -> None:
        self._file, self._left, self._on_read = file, length, on_read

    def read(self, size: int) -> bytes:
        data = self._file.read(min(size, self._left))
        self._left -= len(data)
        self._on_read(len(data))
        return data


def _guarded(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    try:
        yield from chunks
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise NodestageError(
            f"{name} is damaged or cut short ({error}). Download it again."
        ) from None
