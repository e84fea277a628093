"""S3, GCS and Azure through obstore, which is several times faster than their fsspec drivers."""

from __future__ import annotations

import contextlib
import copy
import math
import os
import posixpath
import re
import time
import weakref
import zlib
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import obstore.exceptions

from nodestage.errors import NodestageError, NotFound, Refused, TransientError, explain
from nodestage.protocol.job import Location
from nodestage.stores import credentials
from nodestage.stores.base import (
    CHUNK_BYTES,
    EVERYTHING,
    FileInfo,
    Files,
    Listing,
    Search,
    WritableStore,
    between,
)
from nodestage.stores.bucket import Bucket
from nodestage.stores.cloud_options import AZURE_SCHEMES, GCS_SCHEMES, azure_settings, gcs_settings
from nodestage.stores.driver_errors import DriverError
from nodestage.stores.retries import retrying
from nodestage.stores.s3_options import s3_settings
from nodestage.system.parallel import in_background, in_parallel

_PAGE_FILES = 1000
_HEADS_AT_ONCE = 32
_LARGEST_COPY_BYTES = 5 << 30
_MOST_UPLOAD_PARTS = 10_000
_PART_BYTES = 5 << 20  # the least that S3 takes
_FEWEST_PARTS_AT_ONCE, _MOST_HELD_BYTES = 16, 512 << 20
# An upload may be silent for as long as so many bytes take, on top of the usual limit.
_BYTES_PER_SILENCE = 15_000_000
_ODD_KEY = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]")

_in_use: weakref.WeakValueDictionary[object, Bucket] = weakref.WeakValueDictionary()


class ObjectStore(WritableStore):
    shortest_span_bytes = 2 << 20

    def __init__(self, url: str, bucket: Bucket) -> None:
        scheme, _, rest = url.partition("://")
        place, _, key = rest.partition("/")
        self._key = key.strip("/")
        self._bucket = bucket
        self.url = f"{scheme.replace('s3a', 's3')}://{place}/{self._key}".rstrip("/")
        self.concurrency = bucket.concurrency

    @property
    def identity(self) -> str:
        return f"{self.url} at {self._bucket.endpoint}"

    def at(self, path: str) -> ObjectStore:
        inner = copy.copy(self)
        inner.url, inner._key = self.url_of(path), self._full(path)
        return inner

    def _full(self, path: str) -> str:
        return f"{self._key}/{path}" if self._key and path else self._key or path

    def _head(self, path: str) -> FileInfo | None:
        """Describe an object, if there is one. Rights on `data/*` do not cover `data`."""

        def ask() -> FileInfo:
            with self._errors("read", path):
                began = time.monotonic()
                try:
                    return _info(path, self._bucket.call(lambda d: d.head(self._full(path))))
                except FileNotFoundError:
                    self.concurrency.answered_after(time.monotonic() - began)
                    raise

        with contextlib.suppress(NotFound):
            return retrying(ask)
        return None

    def _pages(self, folder: str) -> Iterator[list[FileInfo]]:
        def begin(driver: Any) -> tuple[list[Any], Iterator[list[Any]]]:
            pages = iter(driver.list(self._full(folder) or None, chunk_size=_PAGE_FILES))
            return next(pages, []), pages

        skip = len(self._key) + 1 if self._key else 0
        page, rest = self._bucket.call(begin, self._bucket.silence_s)
        while page:
            found = (_info(meta["path"][skip:], meta) for meta in page)
            yield [file for file in found if file.path != folder]
            page = next(rest, [])

    def _under(self, folder: str) -> Iterator[FileInfo]:
        return (file for page in self._pages(folder) for file in page)

    def scan(self, search: Search = EVERYTHING) -> Listing:
        itself = in_background(lambda: self._head("") if self._key else None, "head")
        try:
            with self._errors("list"):
                listing = self._scan_folder(search, itself)
        except NodestageError:
            if itself.exception() or not itself.result():
                raise
            listing = None
        if not listing:
            if not (file := itself.result()):
                raise NotFound(f"There is nothing at {self.url}. Check the bucket and the path.")
            listing = Listing([file], [])
        return self._with_encoded_sizes(listing) if self._is_gcs else listing

    def _scan_folder(self, search: Search, itself: Future[FileInfo | None]) -> Listing | None:
        """List what lies under the root, or return None if that is nothing, or the root a file."""
        listing = Listing([], [])
        try:
            for page in self._pages(""):
                with contextlib.suppress(Refused):
                    if (file := itself.result()) and file.size:
                        return None
                for file in page:
                    listing.files.add(*file)
                if len(page) >= _PAGE_FILES - 1:
                    search.on_page(page)
        except obstore.exceptions.InvalidPathError as error:
            listing = Listing(self._among_odd_keys(search, error), [])
        if not listing.files:
            return None
        if markers := self._folder_markers(listing.files):
            kept = (file for file in listing.files if file.size or file.path not in markers)
            return Listing(kept, sorted(markers))
        return listing

    def _among_odd_keys(self, search: Search, error: Exception) -> Iterator[FileInfo]:
        """List a folder with keys such as `a//b`, which the driver can neither list nor read."""
        settings = self._bucket.settings
        if not (settings.is_s3 and (settings.credential or settings.config.get("skip_signature"))):
            raise NodestageError(
                f"Cannot list {self.url}: {DriverError.of(error).message}. Rename that object."
            )
        prefix = f"{self._key}/".lstrip("/")
        for key, size, etag in self._bucket.requests().objects(prefix):
            path = key[len(prefix) :] if size else key[len(prefix) :].removesuffix("/")
            if not _ODD_KEY.search(path):
                yield FileInfo(path, size, _quoted(etag))
            elif path and search.wants(path):
                raise NodestageError(
                    f"{self.url_of(path)!r} cannot be read, as its name is no plain path. Rename "
                    "it, or name it in `exclude`."
                )

    def _folder_markers(self, files: Files) -> set[str]:
        """Find the empty objects that stand for folders.

        The driver lists the marker `a/` as `a`. Only a real empty file answers to that name.
        """
        empty = {file.path for file in files if not file.size}
        if not empty:
            return empty
        parents = set()
        for folder in {file.path.rpartition("/")[0] for file in files}:
            while folder:
                parents.add(folder)
                folder = folder.rpartition("/")[0]
        unsure = sorted(empty - parents)
        heads = zip(unsure, in_parallel(self._head, unsure, _HEADS_AT_ONCE), strict=True)
        return (empty & parents) | {path for path, head in heads if head is None}

    @property
    def _is_gcs(self) -> bool:
        return self._bucket.settings.driver == "GCSStore"

    def _is_encoded(self, path: str, found: Any) -> bool:
        """Whether GCS holds the file compressed, as `gcloud storage cp -z` leaves it."""
        is_gzip = self._is_gcs and found.attributes.get("Content-Encoding") == "gzip"
        return is_gzip and not self._full(path).endswith((".gz", ".tgz"))

    def _with_encoded_sizes(self, listing: Listing) -> Listing:
        """Mark the size of each encoded file as unknown. A listing does not say which those are.

        They are compressed by suffix, so all are looked at only where a suffix's first file is.
        """

        def is_encoded(path: str) -> bool:
            with self._errors("read", path):
                full = self._full(path)
                found = self._bucket.call(lambda d: d.get(full, options={"head": True}))
                return self._is_encoded(path, found)

        def encoded_among(paths: list[str]) -> set[str]:
            found = in_parallel(lambda p: retrying(lambda: is_encoded(p)), paths, _HEADS_AT_ONCE)
            return {path for path, encoded in zip(paths, found, strict=True) if encoded}

        firsts: dict[str, str] = {}
        for file in listing.files:
            if file.size and len(firsts) < _HEADS_AT_ONCE:
                firsts.setdefault(_suffix(file.path), file.path)
        if not (suffixes := set(map(_suffix, encoded_among([*firsts.values()])))):
            return listing
        encoded = encoded_among([f.path for f in listing.files if _suffix(f.path) in suffixes])
        files = (f._replace(size=None) if f.path in encoded else f for f in listing.files)
        return Listing(files, listing.empty_folders)

    def read(self, file: FileInfo, start: int, end: int | None) -> Generator[bytes]:
        options: Any = {"if_match": file.version} if file.version else {}
        may_decode = self._is_gcs and file.size is None
        if (start or end not in (None, file.size)) and not may_decode:
            options["range"] = {"offset": start} if end is None else (start, end)
        with self._errors("read", file.path):
            found = self._get(file, options)
            if self._is_encoded(file.path, found):
                if not may_decode:
                    raise NodestageError(
                        f"{self.url_of(file.path)} is stored with Content-Encoding: gzip, unlike "
                        "the first file with its suffix. Store all of those in one way."
                    )
                yield from between(_gunzipped(found.stream(CHUNK_BYTES)), start, end)
            elif end is not None and end - start <= CHUNK_BYTES and not may_decode:
                yield found.bytes()  # one call into the driver, where a stream takes two
            else:
                chunks = found.stream(CHUNK_BYTES)
                yield from between(chunks, start, end) if may_decode else chunks

    def _get(self, file: FileInfo, options: Any) -> Any:
        began, full = time.monotonic(), self._full(file.path)
        try:
            found = self._bucket.call(lambda driver: driver.get(full, options=options))
        except (obstore.exceptions.PreconditionError, FileNotFoundError):
            if file.version:
                raise self.changed(file.path) from None
            raise
        except obstore.exceptions.GenericError as error:
            if DriverError.of(error).status == 416:  # it is shorter than it was
                raise self.changed(file.path) from None
            raise
        self.concurrency.answered_after(time.monotonic() - began)
        if not file.version and file.size not in (None, found.meta["size"]):
            raise self.changed(file.path)
        return found

    def connections_for(self, size_bytes: int) -> int:
        part_bytes = _part_bytes(size_bytes)
        most = min(
            max(self.concurrency.limit, _FEWEST_PARTS_AT_ONCE), _MOST_HELD_BYTES // part_bytes
        )
        return max(1, min(math.ceil(size_bytes / part_bytes), most))

    def put(self, path: str, content: bytes | Path) -> None:
        with self._errors("write", path):
            size = content.stat().st_size if isinstance(content, Path) else len(content)
            self._upload(self._full(path), content, size)

    def _upload(self, key: str, content: Any, size_bytes: int) -> None:
        """Upload, a large file in parts. The driver aborts an upload that it cannot finish."""
        at_once = self.connections_for(size_bytes)
        part_bytes = _evened_out(_part_bytes(size_bytes), size_bytes, at_once)
        # As many more as may share the link with it. Few limits are used, as each has a driver.
        sharing_bytes = min(min(size_bytes, part_bytes) * self.concurrency.most, _MOST_HELD_BYTES)
        limit_s = self._bucket.silence_s * 8 ** math.ceil(
            math.log(sharing_bytes // _BYTES_PER_SILENCE + 1, 8)
        )
        began = time.monotonic()
        self._bucket.call(
            lambda driver: driver.put(key, content, chunk_size=part_bytes, max_concurrency=at_once),
            limit_s,
        )
        if size_bytes < CHUNK_BYTES // 16:
            self.concurrency.answered_after(time.monotonic() - began)

    def create(self, path: str, content: bytes) -> bool:
        with self._errors("write", path):
            try:
                self._bucket.call(
                    lambda driver: driver.put(self._full(path), content, mode="create")
                )
            except obstore.exceptions.AlreadyExistsError:
                return False
            except obstore.exceptions.BaseError as error:
                if DriverError.of(error).status != 501:
                    raise
                self.exclusive = False
                if self._head(path):
                    return False
                self.put(path, content)
        return True

    def names(self, folder: str) -> list[str]:
        prefix, began = self._full(folder), time.monotonic()
        with self._errors("list", folder):
            found = self._bucket.call(
                lambda driver: driver.list_with_delimiter(prefix or None), self._bucket.silence_s
            )
        self.concurrency.answered_after(time.monotonic() - began)
        paths = {*found["common_prefixes"], *(meta["path"] for meta in found["objects"])}
        return sorted(path.rpartition("/")[2] for path in paths - {prefix})

    def files_in(self, folder: str) -> list[FileInfo]:
        with self._errors("list", folder):
            return [
                file._replace(path=file.path[len(folder) + 1 :]) for file in self._under(folder)
            ]

    def _files_at(self, path: str) -> list[FileInfo]:
        itself = self._head(path)
        return [itself] if itself and itself.size else list(self._under(path))

    def remove(self, path: str) -> None:
        with self._errors("remove", path):
            if keys := [self._full(file.path) for file in self._files_at(path)]:
                self._bucket.delete(keys)

    def move(self, path: str, to: str) -> None:
        def move_file(file: FileInfo) -> None:
            old, new = self._full(file.path), self._full(to + file.path[len(path) :])
            if file.size and file.size > _LARGEST_COPY_BYTES:
                self._upload(new, self.read(file, 0, file.size), file.size)
            elif file.size or self._head(file.path):
                self._bucket.call(lambda driver: driver.copy(old, new), 8 * self._bucket.silence_s)
            self._bucket.delete([old])

        with self._errors("move", path):
            files = self._files_at(path)
            is_large = any((file.size or 0) > _LARGEST_COPY_BYTES for file in files)
            in_parallel(move_file, files, 1 if is_large else _HEADS_AT_ONCE)

    def _explain(self, error: Exception, doing: str) -> NodestageError:
        found = DriverError.of(error)
        if known := found.explained(self._bucket.settings.driver, doing):
            return known
        if isinstance(error, obstore.exceptions.GenericError):
            return TransientError(f"{doing}: {found.message}")
        if isinstance(error, obstore.exceptions.BaseError | ValueError):
            return NodestageError(f"{doing}: {found.message}")
        return explain(error, doing)


def _info(path: str, meta: Any) -> FileInfo:
    return FileInfo(path, meta["size"], _quoted(meta["e_tag"] or ""))


def _quoted(etag: str) -> str:
    """Put an ETag in quotes. Azure lists it without them, and sends it with them."""
    return f'"{etag}"' if etag and not etag.endswith('"') else etag


def _suffix(path: str) -> str:
    return posixpath.splitext(path)[1]


def _evened_out(part_bytes: int, size_bytes: int, at_once: int) -> int:
    """Make the parts up to an eighth larger, if that spares a last round of only a few."""
    rounds = max(1, math.ceil(size_bytes / (part_bytes * at_once) - 1 / 8))
    return max(part_bytes, math.ceil(size_bytes / (rounds * at_once)))


def _part_bytes(size: int) -> int:
    return max(_PART_BYTES, size // _MOST_UPLOAD_PARTS + 1)


def _gunzipped(chunks: Iterable[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj(wbits=31)
    for chunk in chunks:
        while chunk:
            inflater = zlib.decompressobj(wbits=31) if inflater.eof else inflater
            yield inflater.decompress(chunk, CHUNK_BYTES)
            chunk = inflater.unconsumed_tail or inflater.unused_data
    yield inflater.flush()
    if not inflater.eof:
        raise EOFError("its gzip stream is cut short")


def open_objects(scheme: str, location: Location, silence_s: float) -> ObjectStore | None:
    """Open a store, or return None if the options are beyond this driver."""
    name, _, host = location.url.partition("://")[2].partition("/")[0].partition("@")
    if scheme in GCS_SCHEMES:
        settings = gcs_settings(location.options)
    elif scheme in AZURE_SCHEMES:
        settings = azure_settings(location.options, host)
    else:
        settings = s3_settings(location.options)
    if not settings:
        return None
    # Stores that are opened alike share their connections, and what the server has taught them.
    login = repr(location.options), *os.environ.items(), *credentials.lent
    key = name, settings.driver, repr(settings.config), silence_s, login
    return ObjectStore(location.url, _in_use.setdefault(key, Bucket(name, settings, silence_s)))
