"""An attempt's files on one node, and what of them goes to `output` besides checkpoints."""

from __future__ import annotations

import contextlib
import json
import tarfile
from pathlib import Path

from nodestage.node.scratch import OUTBOX
from nodestage.node.staging.streams import chunks_of
from nodestage.node.staging.tree import inside_path
from nodestage.node.training.output import METRICS
from nodestage.stores import WritableStore
from nodestage.stores.base import retrying
from nodestage.wire import Json


class Workspace:
    def __init__(self, run: Path, job_key: str) -> None:
        self.root = run
        self.temporary = run / "tmp"
        self.code = run / "code"
        self.checkpoints = run / "checkpoints"
        self.logs = run / "logs"
        self.reports = run / "reports"  # the built-in trainer's progress, metrics and summary
        self.outbox = run / OUTBOX / job_key
        self.save_flag = run / "save-now"
        self.recipe = run / "recipe.json"
        self._saved: dict[Path, tuple[int, int]] = {}
        for folder in (self.code, self.checkpoints, self.logs, self.reports, self.temporary):
            folder.mkdir(exist_ok=True)

    def unpack_code(self, archive: Path) -> None:
        """The orchestrator packs plain files only."""
        with tarfile.open(archive) as tar:
            for member in tar:
                target = self.code / inside_path(member.name)
                target.parent.mkdir(parents=True, exist_ok=True)
                if content := tar.extractfile(member):
                    with target.open("wb") as file:
                        file.writelines(chunks_of(content))
                    target.chmod(member.mode & 0o755)

    def report(self, name: str) -> Json | None:
        with contextlib.suppress(FileNotFoundError):
            record: Json = json.loads((self.reports / f"{name}.json").read_text())
            return record
        return None

    def save_logs(self, store: WritableStore, attempt: int) -> None:
        """Upload the logs and metrics that have changed since the last call."""
        files = {log: f"logs/{attempt:04d}/{log.name}" for log in self.logs.iterdir()}
        if (self.reports / METRICS).exists():
            files[self.reports / METRICS] = METRICS
        for local, remote in files.items():
            found = local.stat()
            if self._saved.get(local) != (stamp := (found.st_size, found.st_mtime_ns)):
                retrying(lambda local=local, remote=remote: store.put(remote, local))  # type: ignore[misc]
                self._saved[local] = stamp
