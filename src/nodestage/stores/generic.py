"""Any other URL, through fsspec and whichever driver the node has for it."""

from __future__ import annotations

import contextlib
import posixpath
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

from nodestage.errors import NodestageError, TransientError, explain
from nodestage.protocol.job import Location
from nodestage.stores.base import CHUNK_BYTES, FileInfo, Listing, WritableStore, status_error
from nodestage.system.redaction import public_url

# Drivers name the field that changes with the content differently.
_VERSION_FIELDS = (
    *("ETag", "etag", "generation", "md5Hash", "sha", "blob_id", "CRC", "chksum"),
    *("mtime", "LastModified", "last_modified", "updated", "modify", "date_time", "created"),
)


def _version(info: dict[str, Any]) -> str:
    return "-".join(str(info[name]) for name in _VERSION_FIELDS if info.get(name) is not None)


class FsspecStore(WritableStore):
    exclusive = False  # fsspec has no exclusive create that every driver honours
    atomic = False

    def __init__(self, location: Location) -> None:
        import fsspec

        self.url = "::".join(map(public_url, location.url.rstrip("/").split("::")))
        self._place = [location.options.get(k) for k in ("host", "account_name", "endpoint_url")]
        with self._errors("open"):
            self._fs, root = fsspec.core.url_to_fs(location.url, **location.options)
        self._root: str = root.rstrip("/") or root
        # Drivers that are not built on asyncio share one connection or file among their callers.
        self.readers = 16 if self._fs.async_impl else 1

    @property
    def identity(self) -> str:
        return f"{self.url} at {self._place}"

    def _full(self, path: str) -> str:
        return posixpath.join(self._root, path) if path else self._root

    def scan(self) -> Listing:
        with self._errors("list"):
            self._fs.invalidate_cache()
            itself = self._fs.info(self._root)
            if itself["type"] == "file":
                return Listing([FileInfo("", itself["size"], _version(itself))], [])
            found = self._fs.find(self._root, detail=True)
        skip = len(self._root.strip("/"))
        files = [
            FileInfo(name.lstrip("/")[skip:].lstrip("/"), info["size"], _version(info))
            for name, info in found.items()
            if info["type"] != "directory" and not name.endswith("/")
        ]
        return Listing(files, [])

    def read(self, file: FileInfo, start: int, end: int | None) -> Generator[bytes]:
        with self._errors("read", file.path), self._fs.open(self._full(file.path), "rb") as stream:
            if start:
                stream.seek(start)
            while end is None or start < end:
                chunk = stream.read(CHUNK_BYTES if end is None else min(CHUNK_BYTES, end - start))
                if not chunk:
                    break
                start += len(chunk)
                yield chunk

    def put(self, path: str, content: bytes | Path) -> None:
        full = self._full(path)
        with self._errors("write", path):
            self._fs.makedirs(posixpath.dirname(full), exist_ok=True)
            if isinstance(content, Path):
                self._fs.put_file(str(content), full)
            else:
                self._fs.pipe_file(full, content)

    def create(self, path: str, content: bytes) -> bool:
        folder, name = posixpath.split(path)
        if name in self.names(folder):
            return False
        self.put(path, content)
        return True

    def names(self, folder: str) -> list[str]:
        with self._errors("list", folder), contextlib.suppress(FileNotFoundError):
            self._fs.invalidate_cache()
            found = self._fs.ls(self._full(folder), detail=False)
            return sorted(posixpath.basename(name.rstrip("/")) for name in found)
        return []

    def files_in(self, folder: str) -> list[FileInfo]:
        root = self._full(folder)
        with self._errors("list", folder), contextlib.suppress(FileNotFoundError):
            self._fs.invalidate_cache()
            return [
                FileInfo(name.lstrip("/")[len(root.strip("/")) + 1 :], info["size"], "")
                for name, info in self._fs.find(root, detail=True).items()
                if info["type"] != "directory" and not name.endswith("/")
            ]
        return []

    def remove(self, path: str) -> None:
        with self._errors("remove", path), contextlib.suppress(FileNotFoundError):
            self._fs.rm(self._full(path), recursive=True)

    def move(self, path: str, to: str) -> None:
        folder, name = posixpath.split(path)
        if name in self.names(folder):
            with self._errors("move", path):
                self._fs.makedirs(posixpath.dirname(self._full(to)), exist_ok=True)
                self._fs.mv(self._full(path), self._full(to), recursive=True)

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
        if isinstance(error, EOFError) or any(w in names for w in ("Timeout", "Connect", "_temp")):
            return TransientError(f"{doing}: {error}")
        return explain(error, doing)
