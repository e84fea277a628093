"""Any other URL, through fsspec and whichever driver the node has for it."""

from __future__ import annotations

import contextlib
import copy
import posixpath
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

from nodestage.errors import NodestageError, TransientError, explain
from nodestage.protocol.job import Location
from nodestage.stores.base import (
    CHUNK_BYTES,
    EVERYTHING,
    FileInfo,
    Listing,
    Search,
    WritableStore,
    status_error,
)
from nodestage.stores.concurrency import Concurrency
from nodestage.system.redaction import public_url

# Drivers name the field that changes with the content differently.
_VERSION_FIELDS = (
    *("ETag", "etag", "generation", "md5Hash", "sha", "blob_id", "CRC", "chksum"),
    *("mtime", "LastModified", "last_modified", "updated", "modify", "date_time", "created"),
)


def _version(info: dict[str, Any]) -> str:
    return "-".join(str(info[name]) for name in _VERSION_FIELDS if info.get(name) is not None)


def _files_under(driver: Any, root: str) -> list[FileInfo]:
    skip = len(root.strip("/"))
    found = driver.find(root, detail=True)
    # Of a root that is itself a file, some drivers tell only the name.
    infos = ((name, info or driver.info(name)) for name, info in found.items())
    return [
        FileInfo(name.lstrip("/")[skip:].lstrip("/"), info["size"], _version(info))
        for name, info in infos
        if info["type"] != "directory" and not name.endswith("/")
    ]


class FsspecStore(WritableStore):
    exclusive = False  # fsspec has no exclusive create that every driver honours
    atomic = False

    def __init__(self, location: Location) -> None:
        self.url = "::".join(map(public_url, location.url.rstrip("/").split("::")))
        self._location = location
        self._place = [location.options.get(k) for k in ("host", "account_name", "endpoint_url")]
        with self._errors("open"):
            first, root = self._connect()
        self._root: str = root.rstrip("/") or root
        self._idle = [first]
        self._is_shared: bool = first.async_impl
        self.concurrency = Concurrency(16 if self._is_shared else 1, adapts=False)

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        options = self._location.options | {"skip_instance_cache": True}
        return fsspec.core.url_to_fs(self._location.url, **options)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def _driver(self, verb: str, path: str = "") -> Generator[Any]:
        """Lend a driver. One that is not built on asyncio has one connection, and so one user.

        After an error that may pass, all are given up, and the next call connects anew.
        """
        with self._errors(verb, path):
            try:
                driver = self._idle[0] if self._is_shared else self._idle.pop()
            except IndexError:
                driver, _ = self._connect()
        is_sound = True
        try:
            with self._errors(verb, path):
                yield driver
        except TransientError:
            is_sound = self._is_shared
            if not is_sound:
                self._idle.clear()
            raise
        finally:
            if is_sound and not self._is_shared:
                self._idle.append(driver)

    @property
    def identity(self) -> str:
        return f"{self.url} at {self._place}"

    def _full(self, path: str) -> str:
        return posixpath.join(self._root, path) if path else self._root

    def at(self, path: str) -> FsspecStore:
        inner = copy.copy(self)
        inner.url, inner._root = self.url_of(path), self._full(path)
        return inner

    def scan(self, search: Search = EVERYTHING) -> Listing:
        with self._driver("list") as driver:
            driver.invalidate_cache()
            itself = driver.info(self._root)
            if itself["type"] == "file":
                return Listing([FileInfo("", itself["size"], _version(itself))], [])
            return Listing(_files_under(driver, self._root), [])

    def read(self, file: FileInfo, start: int, end: int | None) -> Generator[bytes]:
        with (
            self._driver("read", file.path) as driver,
            driver.open(self._full(file.path), "rb") as stream,
        ):
            if start:
                stream.seek(start)
            while end is None or start < end:
                chunk = stream.read(CHUNK_BYTES if end is None else min(CHUNK_BYTES, end - start))
                if not chunk:
                    if file.size not in (None, driver.size(self._full(file.path))):
                        raise self.changed(file.path)
                    break
                start += len(chunk)
                yield chunk

    def put(self, path: str, content: bytes | Path) -> None:
        full = self._full(path)
        with self._driver("write", path) as driver:
            self._make_folder_for(driver, full)
            if isinstance(content, Path):
                driver.put_file(str(content), full)
            else:
                driver.pipe_file(full, content)

    @staticmethod
    def _make_folder_for(driver: Any, full: str) -> None:
        """Some drivers make it level by level, and fail at one that a rival has just made."""
        for _ in range(full.count("/")):
            with contextlib.suppress(OSError):
                driver.makedirs(posixpath.dirname(full), exist_ok=True)
                return
        driver.makedirs(posixpath.dirname(full), exist_ok=True)

    def create(self, path: str, content: bytes) -> bool:
        folder, name = posixpath.split(path)
        if name in self.names(folder):
            return False
        self.put(path, content)
        return True

    def names(self, folder: str) -> list[str]:
        with self._driver("list", folder) as driver, contextlib.suppress(FileNotFoundError):
            driver.invalidate_cache()
            found = driver.ls(self._full(folder), detail=False)
            return sorted(posixpath.basename(name.rstrip("/")) for name in found)
        return []

    def files_in(self, folder: str) -> list[FileInfo]:
        with self._driver("list", folder) as driver, contextlib.suppress(FileNotFoundError):
            driver.invalidate_cache()
            return _files_under(driver, self._full(folder))
        return []

    def remove(self, path: str) -> None:
        with self._driver("remove", path) as driver, contextlib.suppress(FileNotFoundError):
            driver.rm(self._full(path), recursive=True)

    def move(self, path: str, to: str) -> None:
        """Move file by file, which is all that every driver can do."""
        with self._driver("move", path) as driver, contextlib.suppress(FileNotFoundError):
            driver.invalidate_cache()
            for file in _files_under(driver, self._full(path)):
                old, new = (self._full(f"{at}/{file.path}".rstrip("/")) for at in (path, to))
                self._make_folder_for(driver, new)
                driver.mv(old, new)
        self.remove(path)

    def _explain(self, error: Exception, doing: str) -> NodestageError:
        if isinstance(error, ImportError) and self.url.startswith("s3"):
            return NodestageError(
                f"{doing}: the shipped S3 driver does not fit {sys.executable}, which has another "
                "processor type or an older Python. Install obstore or s3fs on the node."
            )
        if isinstance(error, ImportError):
            return NodestageError(
                f"{doing}: {sys.executable} lacks the driver ({error}). Install it on the node."
            )
        status = getattr(error, "status", None) or getattr(error, "code", None)
        if isinstance(status, int) and status >= 400:
            return status_error(status, doing)
        names = "".join(kind.__name__ for kind in type(error).__mro__)
        closed = type(error) is OSError and error.errno is None  # as paramiko's dead socket
        if (
            closed
            or isinstance(error, EOFError)
            or any(w in names for w in ("Timeout", "Connect", "_temp", "SSHException"))
        ):
            return TransientError(f"{doing}: {error}")
        return explain(error, doing)
