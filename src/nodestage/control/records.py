"""Reading from afar what `output` says of a job. `node/training/output.py` has the layout."""

from __future__ import annotations

import json
import os
import re

from nodestage.errors import NodestageError, NotFound
from nodestage.protocol.codec import Json, require_version
from nodestage.protocol.job import Location
from nodestage.spec import Job
from nodestage.stores import WritableStore, open_store
from nodestage.stores.base import retrying

_FORMAT = 1


class Records:
    def __init__(self, job: Job) -> None:
        assert job.output
        store = open_store(Location(job.output, job.output_options))
        if not isinstance(store, WritableStore):
            raise NodestageError(f"{store.url} cannot be a job's `output`. Choose another.")
        if store.is_local and job.cluster.kind != "local" and not os.path.isdir(store.url):
            raise NodestageError(
                f"This machine does not see {store.url}. If the job has run, ask one that does."
            )
        self._store = store

    def _numbers(self, folder: str, pattern: str) -> list[int]:
        names = retrying(lambda: self._store.names(folder))
        return sorted(int(found[1]) for name in names if (found := re.fullmatch(pattern, name)))

    def attempts(self) -> list[int]:
        return self._numbers("records", r"(\d+)\.claim\.json")

    def record(self, attempt: int, kind: str) -> Json | None:
        return self._read(f"records/{attempt:04d}.{kind}.json")

    def _read(self, path: str) -> Json | None:
        try:
            record: Json = json.loads(retrying(lambda: self._store.get(path)))
        except NotFound:
            return None
        except ValueError:
            raise NodestageError(f"{self._store.url_of(path)} is damaged. Remove it.") from None
        require_version(record.get("version"), _FORMAT, self._store.url_of(path))
        return record

    def last_checkpoint(self) -> str | None:
        """Of a job whose last attempt has recorded no result."""
        names = retrying(lambda: self._store.names("checkpoints"))
        last = max((name for name in names if re.fullmatch(r"[\d-]+\.json", name)), default=None)
        commit = self._read(f"checkpoints/{last}") if last else None
        return self._store.url_of("checkpoints/{id}/{name}".format(**commit)) if commit else None

    def ranks_with_logs(self, attempt: int) -> list[int]:
        return self._numbers(f"logs/{attempt:04d}", r"rank-(\d+)\.log")

    def log(self, attempt: int, rank: int) -> list[str]:
        content = retrying(lambda: self._store.get(f"logs/{attempt:04d}/rank-{rank}.log"))
        return content.decode(errors="replace").split("\n")[:-1]
