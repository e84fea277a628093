"""S3 and its look-alikes through obstore, which is several times faster than s3fs."""

from __future__ import annotations

import re
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import certifi
import obstore.exceptions
import obstore.store

from nodestage.errors import NodestageError, NotFound, TransientError, explain
from nodestage.redact import public_url
from nodestage.stores.base import CHUNK_BYTES, FileInfo, Files, Listing, WritableStore, status_error
from nodestage.stores.s3_options import s3_config
from nodestage.wire import Location

_LARGEST_COPY_BYTES = 5 << 30
_MOST_UPLOAD_PARTS = 10_000


class S3Store(WritableStore):
    readers = 32

    def __init__(self, location: Location) -> None:
        bucket, _, key = location.url.partition("://")[2].partition("/")
        self._key = key.strip("/")
        self.url = f"s3://{bucket}/{self._key}".rstrip("/")
        config, client = s3_config(location.options)
        self._endpoint = public_url(config.get("endpoint", ""))
        # Retrying is ours to do: it reports progress and stops on request.
        settings: Any = {
            "config": config,
            "client_options": client,
            "retry_config": {"max_retries": 0},
        }
        with self._errors("open"):
            try:
                self._s3 = obstore.store.S3Store(bucket, **settings)
            except obstore.exceptions.GenericError as error:
                if "No CA certificates" not in str(error):  # as in a minimal image
                    raise
                client["root_certificate"] = Path(certifi.where()).read_bytes()
                self._s3 = obstore.store.S3Store(bucket, **settings)

    @property
    def identity(self) -> str:
        return f"{self.url} at {self._endpoint}"

    def _full(self, path: str) -> str:
        return "/".join(filter(None, (self._key, path)))

    def _head(self, path: str) -> FileInfo | None:
        try:
            return _info(path, self._s3.head(self._full(path)))
        except FileNotFoundError:
            return None

    def _under(self, folder: str) -> Iterator[FileInfo]:
        skip = len(self._key) + 1 if self._key else 0
        pages = self._s3.list(self._full(folder) or None, chunk_size=1000)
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
        """The driver lists the marker `a/` as `a`. Only a real empty file answers to that name."""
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
                yield from self._s3.get(self._full(file.path), options=options).stream(CHUNK_BYTES)
            except (obstore.exceptions.PreconditionError, FileNotFoundError):
                if file.version:
                    raise self.changed(file.path) from None
                raise

    def put(self, path: str, content: bytes | Path) -> None:
        with self._errors("write", path):
            size = content.stat().st_size if isinstance(content, Path) else len(content)
            self._s3.put(self._full(path), content, chunk_size=_part_bytes(size))

    def create(self, path: str, content: bytes) -> bool:
        with self._errors("write", path):
            try:
                self._s3.put(self._full(path), content, mode="create")
            except obstore.exceptions.AlreadyExistsError:
                return False
            except obstore.exceptions.BaseError as error:
                if _status(error) != 501:
                    raise
                self.exclusive = False
                if self._head(path):
                    return False
                self._s3.put(self._full(path), content)
        return True

    def names(self, folder: str) -> list[str]:
        with self._errors("list", folder):
            found = self._s3.list_with_delimiter(self._full(folder) or None)
        paths = {*found["common_prefixes"], *(meta["path"] for meta in found["objects"])}
        return sorted(path.rpartition("/")[2] for path in paths - {self._full(folder)})

    def _files_at(self, path: str) -> list[FileInfo]:
        itself = self._head(path)
        return [itself] if itself and itself.size else list(self._under(path))

    def remove(self, path: str) -> None:
        with self._errors("remove", path):
            if keys := [self._full(file.path) for file in self._files_at(path)]:
                self._s3.delete(keys)

    def move(self, path: str, to: str) -> None:
        with self._errors("move", path):
            for file in self._files_at(path):
                old, new = self._full(file.path), self._full(to + file.path[len(path) :])
                if file.size and file.size > _LARGEST_COPY_BYTES:
                    content = self.read(file, 0, file.size)
                    self._s3.put(new, content, chunk_size=_part_bytes(file.size))
                elif file.size or self._head(file.path):
                    self._s3.copy(old, new)
                self._s3.delete(old)

    def _explain(self, error: Exception, doing: str) -> NodestageError:
        text = str(error).partition("\n\nDebug source")[0]
        if status := _status(error):
            code = re.search(r"<Code>(\w+)</Code>", text)
            if code and code[1] == "RequestTimeout":
                return TransientError(f"{doing}: the server timed out.")
            return status_error(status, doing, f"({code[1]})" if code else "")
        if "redirect" in text.lower():
            return NodestageError(f"{doing}: the bucket is in another region. Set AWS_REGION.")
        if "InvalidCertificate" in str(error):
            return NodestageError(f"{doing}: bad certificate. Name your CA in AWS_CA_BUNDLE.")
        if "/latest/api/token" in text:
            return NodestageError(
                f"{doing}: no credentials were found. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or `anon: true` in `storage_options` for a public bucket."
            )
        if isinstance(error, obstore.exceptions.GenericError):
            return TransientError(f"{doing}: {text}")
        if isinstance(error, obstore.exceptions.BaseError | ValueError):
            return NodestageError(f"{doing}: {text}")
        return explain(error, doing)


def _info(path: str, meta: Any) -> FileInfo:
    return FileInfo(path, meta["size"], meta["e_tag"] or "")


def _status(error: Exception) -> int | None:
    match = re.search(r"non-2xx status code: (\d{3})", str(error))
    return int(match[1]) if match else None


def _part_bytes(size: int) -> int:
    return max(8 << 20, size // _MOST_UPLOAD_PARTS + 1)
