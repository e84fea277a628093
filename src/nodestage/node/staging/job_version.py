"""The version of a dataset that a job's checkpoints were made with, as `output` records it.

records/datasets/SOURCE-DIGEST.json          which listing of the source had that content
records/datasets/SOURCE-DIGEST.manifest.gz   that listing, for nodes that lack the copy
"""

from __future__ import annotations

import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nodestage.errors import NotFound
from nodestage.node.transfer.manifest import DAMAGED, Manifest
from nodestage.output.folder import Output
from nodestage.protocol.codec import decode, encode, require_version
from nodestage.stores import FileInfo
from nodestage.stores.retries import retrying
from nodestage.system.parallel import within

FORMAT = 1


@dataclass(frozen=True)
class VersionRecord:
    fingerprint: str
    listed_at: float
    manifest_crc32: int = 0
    manifest_bytes: int = 0


class JobVersion:
    """One dataset's content, by its digest. A record that is damaged counts as absent."""

    def __init__(self, output: Output, source_id: str, digest: str) -> None:
        self.digest = digest
        self._output = output
        self._store = output.store
        self._path = f"records/datasets/{source_id}-{digest}"

    def record(self) -> VersionRecord | None:
        path = f"{self._path}.json"
        with contextlib.suppress(NotFound, *DAMAGED):
            fields = json.loads(self._output.ask(lambda: self._store.get(path)))
            require_version(fields["version"], FORMAT, self._store.url_of(path))
            return decode(VersionRecord, fields)
        return None

    def manifest(self, record: VersionRecord, folder: Path) -> Manifest | None:
        with contextlib.suppress(NotFound, gzip.BadGzipFile, EOFError, zlib.error, *DAMAGED):
            packed = within(
                self._output.transfer_limit_s(record.manifest_bytes),
                lambda: retrying(lambda: self._store.get(f"{self._path}.manifest.gz")),
                self._store.url,
            )
            found = Manifest.from_chunks(gzip.GzipFile(fileobj=io.BytesIO(packed)), folder)
            return found if found.crc32 == record.manifest_crc32 else None
        return None

    def save(self, fingerprint: str, listed_at: float, manifest: Manifest) -> None:
        """Store the manifest, and then the record that names it."""
        packed = io.BytesIO()
        with gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=1) as file:
            file.writelines(manifest.chunks())
        content = packed.getvalue()
        within(
            self._output.transfer_limit_s(len(content)),
            lambda: retrying(lambda: self._store.put(f"{self._path}.manifest.gz", content)),
            self._store.url,
        )
        record = VersionRecord(fingerprint, listed_at, manifest.crc32, len(content))
        text = json.dumps({"version": FORMAT, **encode(record)}, indent=1)
        self._output.ask(lambda: self._store.put(f"{self._path}.json", text.encode()))


def changed_files(
    wanted: Iterable[FileInfo], current: Iterable[FileInfo]
) -> Iterator[tuple[FileInfo, FileInfo | None]]:
    """Yield each wanted file that is not known to be unchanged, with what stands in its place.

    Both are in the order of their paths' bytes.
    """

    def order(file: FileInfo) -> bytes:
        return file.path.encode("utf-8", "surrogateescape")

    others = iter(current)
    now = next(others, None)
    for file in wanted:
        while now and order(now) < order(file):
            now = next(others, None)
        if now != file or not file.version:
            yield file, now if now and now.path == file.path else None
