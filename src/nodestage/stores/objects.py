"""S3, GCS and Azure through obstore, which is several times faster than their fsspec drivers."""

from __future__ import annotations

import functools
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import certifi
import obstore.exceptions
import obstore.store

from nodestage.errors import NodestageError, NotFound, TransientError, explain
from nodestage.protocol.codec import Json
from nodestage.protocol.job import Location
from nodestage.stores.base import CHUNK_BYTES, FileInfo, Files, Listing, WritableStore, status_error
from nodestage.stores.cloud_options import GCS_SCHEMES, azure_config, gcs_config
from nodestage.stores.driver_errors import DriverError, DriverFault
from nodestage.stores.s3_options import s3_config
from nodestage.system.redaction import public_url

_LARGEST_COPY_BYTES = 5 << 30
_MOST_UPLOAD_PARTS = 10_000


class ObjectStore(WritableStore):
    readers = 32

    def __init__(self, url: str, driver: str, config: Json, client: Json) -> None:
        scheme, _, rest = url.partition("://")
        place, _, key = rest.partition("/")
        self._key = key.strip("/")
        self.url = f"{scheme.replace('s3a', 's3')}://{place}/{self._key}".rstrip("/")
        self._is_s3 = driver == "S3Store"
        names = ("endpoint", "base_url", "account_name")
        self._endpoint = public_url(next((config[name] for name in names if name in config), ""))
        # Retrying is ours to do: it reports progress and stops on request.
        settings = {"config": config, "client_options": client, "retry_config": {"max_retries": 0}}
        make = functools.partial(
            getattr(obstore.store, driver), place.partition("@")[0], **settings
        )
        with self._errors("open"):
            try:
                self._objects: Any = make()
            except obstore.exceptions.GenericError as error:
                if DriverError.of(error).fault is not DriverFault.NO_CERTIFICATES:
                    raise
                client["root_certificate"] = Path(certifi.where()).read_bytes()
                self._objects = make()

    @property
    def identity(self) -> str:
        return f"{self.url} at {self._endpoint}"

    def _full(self, path: str) -> str:
        return "/".join(filter(None, (self._key, path)))

    def _head(self, path: str) -> FileInfo | None:
        try:
            return _info(path, self._objects.head(self._full(path)))
        except FileNotFoundError:
            return None

    def _under(self, folder: str) -> Iterator[FileInfo]:
        skip = len(self._key) + 1 if self._key else 0
        pages = self._objects.list(self._full(folder) or None, chunk_size=1000)
        found = (_info(meta["path"][skip:], meta) for page in pages for meta in page)
        return (file for file in found if file.path != folder)

    def scan(self) -> Listing:
        with self._errors("list"):
            itself = self._head("") if self._key else None
            if itself and itself.size:
                return Listing([itself], [])
            listing = Listing(self._under(""), [])
            files = listing.files
            if not files and itself:
                return Listing([itself], [])
            if not files:
                raise NotFound(f"There is nothing at {self.url}. Check the bucket and the path.")
            markers = self._folder_markers(files)
        if markers:
            kept = (file for file in files if file.size or file.path not in markers)
            return Listing(kept, sorted(markers))
        return listing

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
        with ThreadPoolExecutor(self.readers) as pool:
            heads = zip(unsure, pool.map(self._head, unsure), strict=True)
            return (empty & parents) | {path for path, head in heads if head is None}

    def read(self, file: FileInfo, start: int, end: int | None) -> Generator[bytes]:
        options: Any = {"if_match": file.version} if file.version else {}
        if start or end not in (None, file.size):
            options["range"] = {"offset": start} if end is None else (start, end)
        with self._errors("read", file.path):
            try:
                yield from self._objects.get(self._full(file.path), options=options).stream(
                    CHUNK_BYTES
                )
            except (obstore.exceptions.PreconditionError, FileNotFoundError):
                if file.version:
                    raise self.changed(file.path) from None
                raise

    def put(self, path: str, content: bytes | Path) -> None:
        with self._errors("write", path):
            size = content.stat().st_size if isinstance(content, Path) else len(content)
            self._objects.put(self._full(path), content, chunk_size=_part_bytes(size))

    def create(self, path: str, content: bytes) -> bool:
        with self._errors("write", path):
            try:
                self._objects.put(self._full(path), content, mode="create")
            except obstore.exceptions.AlreadyExistsError:
                return False
            except obstore.exceptions.BaseError as error:
                if DriverError.of(error).status != 501:
                    raise
                self.exclusive = False
                if self._head(path):
                    return False
                self._objects.put(self._full(path), content)
        return True

    def names(self, folder: str) -> list[str]:
        with self._errors("list", folder):
            found = self._objects.list_with_delimiter(self._full(folder) or None)
        paths = {*found["common_prefixes"], *(meta["path"] for meta in found["objects"])}
        return sorted(path.rpartition("/")[2] for path in paths - {self._full(folder)})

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
                self._objects.delete(keys)

    def move(self, path: str, to: str) -> None:
        with self._errors("move", path):
            for file in self._files_at(path):
                old, new = self._full(file.path), self._full(to + file.path[len(path) :])
                if file.size and file.size > _LARGEST_COPY_BYTES:
                    content = self.read(file, 0, file.size)
                    self._objects.put(new, content, chunk_size=_part_bytes(file.size))
                elif file.size or self._head(file.path):
                    self._objects.copy(old, new)
                self._objects.delete(old)

    def _explain(self, error: Exception, doing: str) -> NodestageError:
        found = DriverError.of(error)
        if found.status:
            if found.code == "RequestTimeout":
                return TransientError(f"{doing}: the server timed out.")
            return status_error(found.status, doing, f"({found.code})" if found.code else "")
        if self._is_s3 and found.fault is DriverFault.REDIRECT:
            return NodestageError(f"{doing}: the bucket is in another region. Set AWS_REGION.")
        if found.fault is DriverFault.BAD_CERTIFICATE:
            return NodestageError(f"{doing}: bad certificate. Name your CA in AWS_CA_BUNDLE.")
        if found.fault is DriverFault.NO_CREDENTIALS:
            return NodestageError(
                f"{doing}: no credentials were found. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or `anon: true` in `storage_options` for a public bucket."
            )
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


def _part_bytes(size: int) -> int:
    return max(8 << 20, size // _MOST_UPLOAD_PARTS + 1)


def open_objects(scheme: str, location: Location, silence_s: float) -> ObjectStore | None:
    """Open a store, or return None if the options are beyond this driver."""
    # A large object may take hours, so the bound is on silence and not on the whole request.
    client: Json = {
        "allow_http": True,
        "timeout": "7d",
        "read_timeout": f"{silence_s * 1000:.0f}ms",
    }
    if scheme in ("s3", "s3a"):
        s3, tls = s3_config(location.options)
        return ObjectStore(location.url, "S3Store", s3, client | tls)
    if scheme in GCS_SCHEMES:
        driver, config = "GCSStore", gcs_config(location.options)
    else:
        host = location.url.partition("://")[2].partition("/")[0].partition("@")[2]
        driver, config = "AzureStore", azure_config(location.options, host)
    return None if config is None else ObjectStore(location.url, driver, config, client)
