"""A user's code folder, chosen and packed for the nodes."""

from __future__ import annotations

import collections
import fnmatch
import functools
import glob
import hashlib
import io
import os
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nodestage.errors import JobError, explain
from nodestage.protocol.codec import digest
from nodestage.protocol.job import Location
from nodestage.stores import Store, open_store, scheme_of
from nodestage.stores.retries import retrying
from nodestage.system.units import format_size

LARGEST_BYTES = 512 << 20
_NEVER_SHIPPED = (".git", ".hg", "__pycache__", ".*_cache", ".ipynb_checkpoints")
# A folder that holds one of these is a Python environment.
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


@dataclass(frozen=True)
class Code:
    """The files of `train.code` that are sent to the nodes."""

    store: Store
    files: list[tuple[str, int, int, str]]  # path, size, mode, version

    @property
    def digest(self) -> str:
        return digest(self.files)

    @property
    def size_bytes(self) -> int:
        return sum(file[1] for file in self.files)

    @functools.cached_property
    def packed(self) -> bytes:
        """The files as a tar. They are read once, so all nodes and attempts get the same code."""
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as tar:
            for path, _, mode, _ in self.files:
                content = retrying(lambda path=path: self.store.get(path))  # type: ignore[misc]
                member = tarfile.TarInfo(path)
                member.size, member.mode = len(content), mode
                tar.addfile(member, io.BytesIO(content))
        return buffer.getvalue()

    def contents(self) -> dict[str, str]:
        """Return a digest of each file, as it is sent."""
        with tarfile.open(fileobj=io.BytesIO(self.packed)) as tar:
            files = ((member.name, tar.extractfile(member)) for member in tar)
            return {name: hashlib.sha256(f.read()).hexdigest()[:12] for name, f in files if f}


def choose_code(
    folder: str, patterns: list[str], leave_out: list[str], trials: str | None = None
) -> Code:
    """List the folder's files, without those that match `patterns` or lie under `leave_out`.

    `leave_out` is for paths that may be inside the folder and are not code, such as `output`.
    `trials` is a glob for the outputs of the job's other trials.
    """
    if trials:  # it may match the code's own folders too, but those hold no records
        marks = (f"{trials}/{mark}" for mark in ("records/*.claim.json", "packages/*-*.tar.gz"))
        found = (str(Path(path).parents[1]) for mark in marks for path in glob.iglob(mark))
        leave_out = [*leave_out, *set(found)]
    store = open_store(Location(folder))
    patterns = [p.removeprefix("./").strip("/") for p in (*patterns, *_NEVER_SHIPPED)]

    def excluded(path: str) -> bool:
        names = (path, path.rpartition("/")[2])
        matches = any(fnmatch.fnmatchcase(name, p) for name in names for p in patterns)
        return matches or store.url_of(path) in leave_out

    if scheme_of(folder):
        files = [
            (file.path, file.size or 0, 0o755, file.version)
            for file in retrying(store.scan).files
            if not any(excluded(str(p)) for p in (Path(file.path), *Path(file.path).parents[:-1]))
        ]
    else:
        try:
            files = list(_walk(Path(folder), "", excluded))
        except OSError as error:
            raise JobError(str(explain(error, f"train.code: cannot read {folder}"))) from None
    code = Code(store, sorted(files))
    if code.size_bytes > LARGEST_BYTES:
        sizes: collections.Counter[str] = collections.Counter()
        for path, size, _, _ in files:
            sizes[path.partition("/")[0]] += size
        largest = ", ".join(f"{n} ({format_size(size)})" for n, size in sizes.most_common(3))
        raise JobError(
            f"train.code: {store.url} holds {format_size(code.size_bytes)}, over the limit of "
            f"{format_size(LARGEST_BYTES)}. The largest parts are {largest}. "
            "Name them in `train.code_exclude`, or stage them as datasets."
        )
    return code


def _walk(
    root: Path, folder: str, excluded: Callable[[str], bool]
) -> Iterator[tuple[str, int, int, str]]:
    """Yield the regular files below `folder`. Links are followed unless they form a loop."""
    here = root / folder
    for name in os.listdir(here):
        path, full = f"{folder}/{name}" if folder else name, here / name
        if excluded(path):
            continue
        if full.is_file():
            found = full.stat()
            yield path, found.st_size, found.st_mode & 0o777, str(found.st_mtime_ns)
        elif full.is_dir() and not any((full / mark).exists() for mark in _ENVIRONMENT_MARKS):
            above = (root / parent for parent in Path(path).parents)
            if not any(parent.resolve().is_relative_to(full.resolve()) for parent in above):
                yield from _walk(root, path, excluded)
